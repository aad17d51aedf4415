/** Copies, since a V8 slice retains the original string. Drops a split surrogate pair at either end. */
function copySlice(text: string, start: number, end?: number): string {
  return structuredClone(text.slice(start, end).replace(/^[\udc00-\udfff]|[\ud800-\udbff]$/g, ''))
}

/** Returns at most `maxLength` characters from the start of `text`. A truncated result ends with `…`. */
export function truncateEnd(text: string, maxLength: number): string {
  return text.length <= maxLength ? text : `${copySlice(text, 0, maxLength - 1)}…`
}

/** Returns at most `maxLength` characters from the end of `text`. A truncated result starts with `…`. */
export function truncateStart(text: string, maxLength: number): string {
  return text.length <= maxLength ? text : `…${copySlice(text, text.length - maxLength + 1)}`
}

/** One page of `text`. Following `nextOffset` until it is absent yields every character once. */
export function getTextPage(
  text: string,
  offset: number,
  size: number,
): { text: string; nextOffset?: number } {
  let end = offset + size
  if (end >= text.length) return { text: text.slice(offset) }
  if (/[\ud800-\udbff]/.test(text.charAt(end - 1))) end += 1
  return { text: text.slice(offset, end), nextOffset: end < text.length ? end : undefined }
}

export function formatCount(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? '' : 's'}`
}
