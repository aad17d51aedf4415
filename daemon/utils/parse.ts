import { closest, distance } from 'fastest-levenshtein'
import { z } from 'zod'
import { apiName, AppError, buildMessage, type Message } from '../../shared/errors.ts'
import { foldName, normaliseValue } from './normalise.ts'
import { truncateEnd } from './text.ts'

const MAX_ISSUES = 5
const UNIT_SUFFIXES: Record<string, string> = { string: ' characters', array: ' items' }
const TYPE_NAMES: Record<string, string> = {
  string: 'a string',
  number: 'a number',
  int: 'an integer',
  boolean: 'true or false',
  array: 'an array',
  object: 'an object',
  record: 'an object',
}

/** Normalises and validates `input`. The error starts with `subject`, and lists each invalid field. */
export function parseInput<S extends z.ZodType>(schema: S, input: unknown, subject: Message): z.output<S> {
  const result = schema.safeParse(normaliseValue(schema, input ?? {}), { reportInput: true })
  if (result.success) return result.data
  const issues = result.error.issues
    .slice(0, MAX_ISSUES)
    .flatMap((issue, index) => buildMessage`${index > 0 ? '; ' : ''}${describeIssue(issue, schema)}`)
  throw new AppError('invalid_input', buildMessage`${subject}: ${issues}.`)
}

/** Truncates and quotes untrusted `text` for a message, and escapes its control characters. */
export function quoteValue(text: string): string {
  return JSON.stringify(truncateEnd(text, 200))
}

function describeIssue(issue: z.core.$ZodIssue, schema: z.ZodType): Message {
  if (issue.code !== 'unrecognized_keys')
    return buildMessage`${issue.path.length > 0 ? apiName(issue.path.join('.')) : 'the input'} ${describeConstraint(issue)}`
  const keys = issue.path.length === 0 && schema instanceof z.ZodObject ? Object.keys(schema.shape) : []
  return issue.keys
    .slice(0, MAX_ISSUES)
    .map((key) => describeUnknownKey([...issue.path, key].join('.'), keys))
    .join('; ')
}

function describeConstraint(issue: z.core.$ZodIssue): string {
  switch (issue.code) {
    case 'invalid_type':
      if (issue.input === undefined && typeof issue.path.at(-1) === 'number')
        return 'is empty (in YAML, a lone ~ needs quotes)'
      if (issue.input !== undefined && issue.path.join('.').endsWith('Ms'))
        return 'must be a number of milliseconds'
      return issue.input === undefined
        ? 'is required'
        : `must be ${TYPE_NAMES[issue.expected] ?? issue.expected}`
    case 'invalid_value':
      return `must be one of ${issue.values.join(', ')}`
    case 'too_small':
      return issue.origin === 'number' || issue.minimum !== 1
        ? `must be at least ${issue.minimum}${UNIT_SUFFIXES[issue.origin] ?? ''}`
        : 'must not be empty'
    case 'too_big':
      return `must be at most ${issue.maximum}${UNIT_SUFFIXES[issue.origin] ?? ''}`
    default:
      return issue.message
  }
}

function describeUnknownKey(key: string, keys: string[]): string {
  const message = `unknown key ${quoteValue(key)}`
  if (keys.length === 0) return message
  const truncatedKey = truncateEnd(key, 100)
  const folded = foldName(truncatedKey)
  const closestKey = closest(truncatedKey, keys)
  const suggestion =
    distance(folded, foldName(closestKey)) <= Math.max(2, folded.length / 3)
      ? closestKey
      : keys.find(
          (name) => folded.length > 3 && (foldName(name).includes(folded) || folded.includes(foldName(name))),
        )
  if (suggestion && foldName(suggestion) === folded)
    return `${suggestion} is given twice, once as ${quoteValue(key)}`
  return suggestion
    ? `${message} (did you mean ${suggestion}?)`
    : `${message} (the keys are ${keys.join(', ')})`
}

/** Returns undefined if `json` is not valid JSON or does not match `schema`. */
export function tryParseJson<S extends z.ZodType>(schema: S, json: string): z.output<S> | undefined {
  try {
    return schema.parse(JSON.parse(json))
  } catch {
    return undefined
  }
}
