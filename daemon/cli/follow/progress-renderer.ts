import { clearLine, cursorTo } from 'node:readline'
import { formatDuration } from '../format.ts'
import { toSingleLine, renderText, applyStyle, type Text } from '../output.ts'
import { truncateToWidth } from '../table.ts'

const PIPED_COLUMNS = 200

export const createLineTruncator = (stream: NodeJS.WriteStream) => (line: string) =>
  truncateToWidth(line, ((stream.isTTY && stream.columns) || PIPED_COLUMNS) - 1)

/** Writes progress to stderr. On a TTY, the last line is a status line that is redrawn. */
export class ProgressRenderer {
  readonly truncateLine = createLineTruncator(process.stderr)
  readonly #isInteractive = process.stderr.isTTY && process.env.TERM !== 'dumb'
  readonly #startedAt = Date.now()
  readonly #redrawTimer = setInterval(() => this.#drawStatus(), 1000).unref()
  #statusText = ''
  #isDrawn = false
  #isPrompting = false

  printLines(...lines: Text[]): void {
    this.#clearStatus()
    for (const line of lines) process.stderr.write(`${renderText([line], process.stderr)}\n`)
    this.#drawStatus()
  }

  setStatusLine(text: string): void {
    const hasChanged = text !== this.#statusText
    this.#statusText = text
    if (this.#isInteractive) this.#drawStatus()
    else if (hasChanged) this.printLines(`… ${toSingleLine(text)}`)
  }

  /** Prints `label` and suspends redrawing until `readLine` settles. */
  async promptInput<T>(label: string, readLine: () => Promise<T>): Promise<T> {
    this.#clearStatus()
    this.#isPrompting = true
    process.stderr.write(renderText([applyStyle('bold', label)], process.stderr))
    try {
      return await readLine()
    } catch (error) {
      process.stderr.write('\n')
      throw error
    } finally {
      this.#isPrompting = false
    }
  }

  close(): void {
    clearInterval(this.#redrawTimer)
    this.#clearStatus()
    this.#statusText = ''
  }

  #drawStatus(): void {
    if (!this.#isInteractive || this.#isPrompting || !this.#statusText) return
    this.#clearStatus()
    const text = this.truncateLine(
      `… ${formatDuration(Date.now() - this.#startedAt)} ${toSingleLine(this.#statusText)}`,
    )
    process.stderr.write(renderText([applyStyle('dim', text)], process.stderr))
    this.#isDrawn = true
  }

  #clearStatus(): void {
    if (!this.#isDrawn) return
    cursorTo(process.stderr, 0)
    clearLine(process.stderr, 0)
    this.#isDrawn = false
  }
}
