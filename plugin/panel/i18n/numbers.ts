const UNITS = [
  ['day', 86_400_000],
  ['hour', 3_600_000],
  ['minute', 60_000],
  ['second', 1000],
] as const

export function createNumberFormatters(locale: string) {
  const compact = new Intl.NumberFormat(locale, { notation: 'compact', maximumFractionDigits: 1 })
  const dateTime = new Intl.DateTimeFormat(locale, { dateStyle: 'medium', timeStyle: 'short' })
  return {
    locale,
    formatCount: (value: number) => compact.format(value),
    formatTime: (time: number) => dateTime.format(time),
    /** Uses the largest unit in which the value is at least 2. */
    formatDuration: (ms: number) => {
      const [unit, unitMs] = UNITS.find(([, unitMs]) => ms >= 2 * unitMs) ?? UNITS[3]
      const value = Math.max(ms, 0) / unitMs
      const maximumFractionDigits = value < 10 ? 1 : 0
      return value.toLocaleString(locale, {
        style: 'unit',
        unit,
        unitDisplay: 'narrow',
        maximumFractionDigits,
      })
    },
  }
}
