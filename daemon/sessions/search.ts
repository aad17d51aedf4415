import type { LogEntry } from '../../shared/sessions.ts'

export const MAX_QUERY_WORDS = 12

const normalizeText = (text: string) =>
  text
    .normalize('NFKC')
    .toLowerCase()
    .replace(/\p{Cc}/gu, ' ')

/** Only user and assistant messages: tool events and dsh's injected context would match every query. */
export function isSearchable({ type, source }: LogEntry): boolean {
  return type === 'assistant/message' || (type === 'user/message' && source === 'user')
}

/** The padding makes every character, including the last two, the start of a trigram. */
export const toSearchText = (text: string) => `${normalizeText(text)}  `

/** Drops single Latin letters: they occur in nearly every session, and a lookup would scan the whole index. */
export function splitWords(query: string): string[] {
  return [...new Set(normalizeText(query).split(/\s+/))].filter((word) => !/^[a-z]?$/.test(word))
}

/**
 * Builds a condition for sessions that contain all `words`. MATCH needs at least three characters, so shorter
 * words, including most Chinese ones, use a trigram prefix lookup.
 */
export function buildMatchQuery(words: string[]): { sql: string; bindings: Record<string, string> } {
  const bindings: Record<string, string> = {}
  const selects = words.map((word, index) => {
    const name = `word${index}`
    const isShort = /^.{1,2}$/u.test(word)
    bindings[name] = isShort ? word : `"${word.replaceAll('"', '""')}"`
    return isShort
      ? `SELECT doc >> 32 FROM trigrams WHERE term >= :${name} AND term <= :${name} || char(0x10ffff)`
      : `SELECT rowid >> 32 FROM texts WHERE texts MATCH :${name}`
  })
  return { sql: selects.map((select) => `key IN (${select})`).join(' AND '), bindings }
}
