const UNIT_MS: Record<string, number> = {
  s: 1000,
  m: 60_000,
  h: 3_600_000,
  d: 86_400_000,
  w: 604_800_000,
}

export const TIME_FORMATS = 'an ISO date or time, an age such as 7d, or epoch milliseconds'

/** Parses a duration such as `90s` or `30d`. Returns NaN for invalid `text`. */
export function parseMilliseconds(text: string): number {
  const [, amount, unit = ''] = /^(\d{1,6})\s*([a-z]+)$/i.exec(text.trim()) ?? []
  return Number(amount) * (UNIT_MS[unit.toLowerCase()] ?? NaN)
}

/** Parses one of `TIME_FORMATS` to epoch ms, or to NaN. A date or time without an offset is local. */
export function parseTime(input: string): number {
  const text = input.trim()
  // A shorter number is probably in seconds, or a date without separators.
  if (/^(0|\d{12,16})$/.test(text)) return Number(text)
  const [, date, time = 'T00:00'] = /^(\d{4}-\d\d-\d\d)([T ].+)?$/i.exec(text) ?? []
  return date ? Date.parse(date + time) : Date.now() - parseMilliseconds(text)
}
