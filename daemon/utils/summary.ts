/** The agent's unverified report. `evidence` contains the measurements. */
export interface Summary {
  changes: string
  verification: string
  leftovers: string
}

const KEYS = {
  changes: ['changes', '改动'],
  verification: ['verification', '验证'],
  leftovers: ['leftovers', 'leftover', '遗留'],
}
const OBJECT_START = /\{\s{0,200}"[^"\n]{0,100}"\s{0,20}:/y
const NON_STRING_CHARACTER = /[\s\d[\]:,.+\-aeflnrstuE]/
/** Limits scanning to this multiple of the text length. Overlapping candidates would otherwise take quadratic time. */
const MAX_SCAN_PASSES = 8

/** Returns the last JSON object in `text` that has a non-empty summary key, with or without a code fence. */
export function parseSummary(text: string): Summary | undefined {
  let remainingCharacters = MAX_SCAN_PASSES * text.length
  for (let start = text.length; start > 0 && remainingCharacters > 0;) {
    start = text.lastIndexOf('{', start - 1)
    if (start < 0) break
    OBJECT_START.lastIndex = start
    if (!OBJECT_START.test(text)) continue
    const { end, isClosed } = scanObject(text, start)
    remainingCharacters -= end - start
    const summary = isClosed ? toSummary(text.slice(start, end)) : undefined
    if (summary) return summary
  }
  return undefined
}

/** Stops at the matching brace, or at the first character that is invalid in JSON. */
function scanObject(text: string, start: number): { end: number; isClosed: boolean } {
  let depth = 0
  let isInString = false
  let index = start
  for (; index < text.length; index++) {
    const char = text.charAt(index)
    if (isInString) {
      if (char === '\n') break
      if (char === '\\') index++
      else if (char === '"') isInString = false
    } else if (char === '"') isInString = true
    else if (char === '{') depth++
    else if (char === '}') {
      if (--depth === 0) return { end: index + 1, isClosed: true }
    } else if (!NON_STRING_CHARACTER.test(char)) break
  }
  return { end: index, isClosed: false }
}

function toSummary(json: string): Summary | undefined {
  try {
    const object = JSON.parse(json) as Record<string, unknown>
    const readField = (names: string[]) => names.map((name) => toText(object[name])).find(Boolean) ?? ''
    const summary = {
      changes: readField(KEYS.changes),
      verification: readField(KEYS.verification),
      leftovers: readField(KEYS.leftovers),
    }
    return Object.values(summary).some(Boolean) ? summary : undefined
  } catch {
    return undefined
  }
}

function toText(value: unknown): string {
  if (value == null) return ''
  if (Array.isArray(value)) return value.map(toText).filter(Boolean).join('; ')
  return typeof value === 'string' ? value.trim() : JSON.stringify(value)
}
