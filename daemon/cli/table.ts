import stringWidth from 'string-width'
import { toSingleLine, toPlainText, renderText, applyStyle, type Text } from './output.ts'

const COLUMN_GAP = 2
const MIN_LAST_COLUMN_WIDTH = 20

/** Truncates single-line `text` to at most `columns` terminal columns. */
export function truncateToWidth(text: string, columns: number): string {
  if (stringWidth(text) <= columns) return text
  let prefix = ''
  let width = 1
  for (const { segment } of new Intl.Segmenter().segment(text)) {
    if ((width += stringWidth(segment)) > columns) break
    prefix += segment
  }
  return `${prefix}…`
}

/** Formats left-aligned columns, truncating the last to fit a total width of `columns`. */
export function formatTable(rows: Text[][], columns = Infinity): string {
  const cells = rows.map((row) =>
    row.map((cell) => {
      const text = toSingleLine(toPlainText(cell))
      return { text, style: typeof cell === 'string' ? undefined : cell.style, width: stringWidth(text) }
    }),
  )
  const widths: number[] = []
  for (const row of cells) row.forEach(({ width }, i) => (widths[i] = Math.max(widths[i] ?? 0, width)))
  const remainingWidth = columns - widths.slice(0, -1).reduce((sum, width) => sum + width + COLUMN_GAP, 0)

  const formatRow = (row: (typeof cells)[number]) =>
    row.flatMap(({ text, style, width }, i) =>
      i === widths.length - 1
        ? applyStyle(style, truncateToWidth(text, Math.max(remainingWidth, MIN_LAST_COLUMN_WIDTH)))
        : [applyStyle(style, text), ' '.repeat((widths[i] ?? 0) - width + COLUMN_GAP)],
    )
  return cells.map((row) => renderText(formatRow(row)).trimEnd()).join('\n')
}

/** Returns one row per value, with `label` in the first row only. */
export const labelRows = (label: string, values: string[]) =>
  values.map((value, index) => [index === 0 ? label : '', value])

/** Prints a table with a header row, limited to the terminal width. */
export function printTable(header: string[], rows: Text[][]): void {
  const columns = (process.stdout.isTTY && process.stdout.columns) || Infinity
  console.log(formatTable([header.map((title) => applyStyle('bold', title)), ...rows], columns))
}
