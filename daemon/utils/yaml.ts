// Parses the YAML files that users write.
import { isScalar, isPair, LineCounter, parse, parseDocument, visit, type ErrorCode } from 'yaml'
import { AppError, getErrno, getErrorMessage } from '../../shared/errors.ts'
import { createErrorWithFix } from './errors.ts'

const QUOTE_FIX = 'a value that starts with a symbol needs quotes'
const INDENT_FIX = 'write one `key: value` per line, and align the keys, and the items of a list'
const YAML_FIXES: Partial<Record<ErrorCode, string>> = {
  TAB_AS_INDENT: 'indent with spaces',
  DUPLICATE_KEY: 'remove one of the duplicates',
  MULTIPLE_DOCS: 'remove the ---',
  BAD_DQ_ESCAPE: 'a value with a backslash needs single quotes',
  BAD_INDENT: `${INDENT_FIX}; close each [ and {`,
  BLOCK_AS_IMPLICIT_KEY: `${INDENT_FIX}; a value with ": " needs quotes`,
}

/** Additional rules of one kind of file. Each check returns the problem, if there is one. */
export interface YamlChecks {
  /** Whether a scalar below these keys keeps its YAML type, because no schema converts it. */
  isJson?: (keys: string[]) => boolean
  checkLine?: (line: string, lineNumber: number) => string | undefined
  checkScalar?: (source: string, lineNumber: number) => string | undefined
}

/**
 * Returns a `checkLine` for the lines that match `pattern`. Text that is copied from a web page has these spaces,
 * and neither YAML nor a shell splits words at them.
 */
export const rejectNoBreakSpaces =
  (pattern = /^/) =>
  (line: string, lineNumber: number) =>
    pattern.test(line) && /^[^#]*[\u00a0\u202f]/.test(line)
      ? `a no-break space at line ${lineNumber} (replace it with a space)`
      : undefined

/** Every scalar but null is returned as a string, for `parseInput` to convert. An error names `path` and the line. */
export function parseYaml(bytes: Uint8Array, path: string, checks: YamlChecks = {}): unknown {
  try {
    // The parser does not treat a lone CR as a line break, and would parse the whole file as its first comment.
    return parseText(new TextDecoder('utf-8', { fatal: true }).decode(bytes).replace(/\r\n?/g, '\n'), checks)
  } catch (error) {
    const cause = `Cannot read ${path}: ${getErrorMessage(error)}.`
    throw getErrno(error) === 'ERR_ENCODING_INVALID_ENCODED_DATA'
      ? createErrorWithFix(cause, 'Correct it, and save it as UTF-8.')
      : new AppError('invalid_input', cause)
  }
}

/** Errors contain only a kind and a line number: the parser's messages quote the source, which can contain a secret. */
function parseText(text: string, { checkLine, checkScalar, isJson }: YamlChecks): unknown {
  const lineCounter = new LineCounter()
  // With this schema, a token such as 0123 or 1e5 is not converted.
  const document = parseDocument(text, { schema: 'failsafe', customTags: ['null'], lineCounter })
  const createError = (kind: string, offset = 0, fix = QUOTE_FIX) =>
    new Error(`${kind} at line ${lineCounter.linePos(offset).line} (${fix})`)
  for (const [index, line] of text.split('\n').entries()) {
    const problem = checkLine?.(line, index + 1)
    if (problem) throw new Error(problem)
  }
  // Includes warnings: a passphrase that starts with ! or & would otherwise parse as a tag or anchor with no value.
  const [firstError] = [...document.errors, ...document.warnings]
  // A file that contains only `port:1` parses as one scalar, without an error.
  const badKey = /^\w+(:[^ \t\n]|[=：]| +[^\s:])/m.exec(text)
  if (badKey && (firstError || isScalar(document.contents)))
    throw createError('no key', badKey.index, 'write `key: value` in ASCII, with a space after the colon')
  const fence = /^```/m.exec(text)
  if (firstError && fence) throw createError('a Markdown fence', fence.index, 'remove any ``` lines')
  if (firstError) {
    const { code, pos } = firstError
    throw createError(code.toLowerCase().replaceAll('_', ' '), pos[0], YAML_FIXES[code])
  }
  visit(document, {
    Scalar(key, scalar, ancestors) {
      const { anchor, source, range, type } = scalar
      const isTyped =
        key !== 'key' &&
        type === 'PLAIN' &&
        isJson?.(ancestors.filter(isPair).map((pair) => String(pair.key)))
      if (isTyped && /^[\w.+-]+$/.test(source ?? '')) scalar.value = parse(source ?? '')
      const problem = checkScalar?.(source ?? '', lineCounter.linePos(range?.[0] ?? 0).line)
      if (problem) throw new Error(problem)
      if (anchor && !source) throw createError('an anchor without a value', range?.[0])
    },
    Alias(_key, alias) {
      if (!alias.resolve(document)) throw createError('an unknown alias', alias.range?.[0])
    },
  })
  return document.toJS()
}
