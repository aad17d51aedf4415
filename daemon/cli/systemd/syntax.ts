// Unit file syntax, per systemd.syntax(7). User input must pass through `escapeValue` or `quoteWords`.
import { AppError } from '../../../shared/errors.ts'
import { quoteValue } from '../../utils/parse.ts'

/** Marks generated unit files, the only ones that may be overwritten or removed. */
export const UNIT_HEADER = '# Written by `dsh-sidecar service install`. Make changes with `systemctl edit`.'

/** An array value produces one line per element. */
export type Section = Record<string, string | string[] | undefined>

export function formatUnitFile(sections: Record<string, Section>): string {
  const blocks = Object.entries(sections).map(([name, settings]) => {
    const lines = Object.entries(settings).flatMap(([key, values = []]) =>
      [values].flat().map((value) => `${key}=${value}`),
    )
    return [`[${name}]`, ...lines].join('\n')
  })
  return `${UNIT_HEADER}\n${blocks.join('\n\n')}\n`
}

/** Escapes the value of a setting that is read verbatim, except for `%` specifiers. */
export function escapeValue(text: string): string {
  if (/[\\\s]$/.test(text)) throw createSyntaxError(text, 'ends in a backslash or a space')
  return escapeSpecifiers(text)
}

/** Quotes the values of a setting that is split into words. */
export function quoteWords(...texts: string[]): string {
  const quoteWord = (word: string) =>
    /^[\w@%+=:,./-]+$/.test(word) ? word : `"${word.replace(/["\\]/g, '\\$&')}"`
  return texts.map((text) => quoteWord(escapeSpecifiers(text))).join(' ')
}

/** Formats an `ExecStart` value. The `:` prefix disables `$NAME` expansion. */
export function formatCommand(executable: string, ...args: string[]): string {
  if (/["'\\]/.test(executable)) throw createSyntaxError(executable, 'has a quote or a backslash')
  return quoteWords(`:${executable}`, ...args)
}

function escapeSpecifiers(text: string): string {
  if (/\p{Cc}/u.test(text)) throw createSyntaxError(text, 'has a control character')
  return text.replaceAll('%', '%%')
}

function createSyntaxError(text: string, problem: string): AppError {
  return new AppError(
    'invalid_input',
    `${quoteValue(text)} ${problem}, which a unit file cannot contain. Rename it.`,
  )
}
