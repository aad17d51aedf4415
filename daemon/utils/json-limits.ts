/** Maximum nesting of objects and arrays in a request. Valid requests have at most about ten levels. */
export const MAX_JSON_DEPTH = 64
/** Parsing and validating this many values blocks the event loop for tens of milliseconds. */
export const MAX_JSON_VALUE_COUNT = 20_000

/**
 * Describes the limit that `json` exceeds, if any. Scans without parsing, because parsing such JSON takes many
 * times its size in memory.
 */
export function findExceededLimit(json: string, maxDepth = MAX_JSON_DEPTH): string | undefined {
  let depth = 0
  let valueCount = 1
  let isInString = false
  for (let index = 0; index < json.length; index++) {
    const character = json[index]
    if (character === '"') isInString = !isInString
    else if (isInString) index += character === '\\' ? 1 : 0
    else if (character === '}' || character === ']') depth--
    else if ((character === '{' || character === '[') && ++depth > maxDepth)
      return `is nested more than ${maxDepth} levels deep`
    else if (character === ',' && ++valueCount > MAX_JSON_VALUE_COUNT)
      return `has more than ${MAX_JSON_VALUE_COUNT} values`
  }
  return undefined
}
