// All command output is escaped here, so that agent text cannot inject terminal control sequences.
import { styleText } from 'node:util'
import { NAME } from '../utils/package.ts'

export type Style = 'bold' | 'dim' | 'red' | 'green' | 'yellow' | 'cyan'
export type Text = string | { text: string; style: Style | undefined }

/** Control characters except tab and newline, bidirectional controls, and line and paragraph separators. */
const UNSAFE_CHARACTERS = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu

export const applyStyle = (style: Style | undefined, text: string): Text => ({ text, style })

export const toPlainText = (part: Text) => (typeof part === 'string' ? part : part.text)

/** Replaces unsafe characters with JSON escapes, so that JSON text keeps its value. */
export function escapeControlCharacters(text: string): string {
  return text.replace(
    UNSAFE_CHARACTERS,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  )
}

export function toSingleLine(text: string): string {
  return escapeControlCharacters(text.trim().replace(/\r?\n|\t/g, ' '))
}

/** Prefixes every line with `prefix`, so that `text` cannot be mistaken for the CLI's own output. */
export function indentText(text: string, prefix = '  '): string {
  return prefix + text.trimEnd().split(/\r?\n/).join(`\n${prefix}`)
}

/** Escapes and joins `parts`. Styles apply only if `stream`, NO_COLOR, FORCE_COLOR and TERM allow them. */
export function renderText(parts: Text[], stream: NodeJS.WriteStream = process.stdout): string {
  const renderPart = (part: Text) =>
    typeof part !== 'string' && part.style && part.text
      ? styleText(part.style, escapeControlCharacters(part.text), { stream })
      : escapeControlCharacters(toPlainText(part))
  return parts.map(renderPart).join('')
}

export function printLine(...parts: Text[]): void {
  process.stdout.write(`${renderText(parts)}\n`)
}

export function printJson(value: unknown, indent = 2): void {
  printLine(JSON.stringify(value, null, indent))
}

/** Writes `message` to stderr, so that stdout contains only results. */
export function printNotice(message: string): void {
  console.error(`${NAME}: ${escapeControlCharacters(message)}`)
}
