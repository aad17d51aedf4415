import { getMedian } from './measure.ts'

/** Rounds to three significant digits; no measurement is more precise. */
export const formatNumber = (value: number) => Number(value.toPrecision(3)).toLocaleString('en-US')
export const formatMs = (value: number) => `${formatNumber(value)} ms`
export const formatMb = (value: number) => `${formatNumber(value)} MB`

export function formatTable(header: string[], rows: string[][]): string {
  return [header, header.map(() => '---'), ...rows].map((cells) => `| ${cells.join(' | ')} |`).join('\n')
}

export interface Target {
  text: string
  /** Returns undefined if the run is inconclusive. */
  isMet(sidecar: number, ratio: number): boolean | undefined
}

/** A row of the targets table, with one value per round. Lower is better. */
export interface Comparison {
  name: string
  unit: string
  sidecar: number[]
  baseline?: number[]
  target?: Target
}

export const expectSpeedup = (factor: number): Target => ({
  text: `${factor}x lower`,
  isMet: (_, ratio) => ratio >= factor,
})

export const allowSlowdown = (factor: number): Target => ({
  text: factor === 1 ? 'no higher' : `at most ${factor}x as high`,
  isMet: (_, ratio) => ratio >= 1 / factor,
})

function formatRange(values: number[], unit: string): string {
  const [low, high] = [formatNumber(Math.min(...values)), formatNumber(Math.max(...values))]
  return `${formatNumber(getMedian(values))}${unit}${low === high ? '' : ` (${low}–${high})`}`
}

export function formatComparisons(comparisons: Comparison[]): string {
  const rows = comparisons.map(({ name, unit, sidecar, baseline, target }) => {
    const ratios = baseline?.map((value, round) => value / (sidecar[round] ?? NaN)) ?? []
    const hasRatio = ratios.length > 0 && ratios.every(Number.isFinite)
    const isMet = target?.isMet(getMedian(sidecar), getMedian(ratios))
    const sidecarRange = baseline || sidecar.length === 1 ? '' : `sidecar: ${formatRange(sidecar, unit)}`
    return [
      name,
      formatNumber(getMedian(sidecar)) + unit,
      baseline ? formatNumber(getMedian(baseline)) + unit : '',
      hasRatio ? formatRange(ratios, 'x') : sidecarRange,
      target?.text ?? '',
      isMet === undefined ? '' : isMet ? 'yes' : '**no**',
    ]
  })
  return formatTable(['Measure', 'Sidecar', 'Baseline', 'Baseline ÷ sidecar (range)', 'Target', 'Met'], rows)
}
