// Extracts the value for `outputSchema` from an agent's answer.
import { z } from 'zod'
import { tryParseJson } from '../utils/parse.ts'
import type { TaskRecord } from './documents.ts'
import { listViolations, type JsonSchema } from './output-schema.ts'

const MAX_OUTPUT_CHARS = 100_000
const MAX_START_COUNT = 200
const SUMMARY_LINE = /\n\s*\{\s*"changes"[^\n]*\}$/
const CLOSED_FENCE = /^```[^\n]*\n([^]*?)\n```/gm

/** Returns the JSON value that ends `text`, or else that of its last code fence. Prose may precede it. */
function findFinalValue(text: string): unknown {
  const lineStarts = [...text.matchAll(/^\S/gm)].map(({ index }) => index).slice(-MAX_START_COUNT)
  const suffixes = [0, ...lineStarts].map((index) => text.slice(index))
  const afterProse = suffixes.map((suffix) => suffix.replace(/^[^\n{[]*/, ''))
  const fenced = [...text.matchAll(CLOSED_FENCE)].slice(-1).map(([, content = '']) => content)
  return [...suffixes, ...afterProse, ...fenced]
    .values()
    .map((json) => tryParseJson(z.unknown(), json))
    .find((value) => value !== undefined)
}

/** An answer without any JSON keeps the `output` of an earlier turn. */
export function checkOutput(
  schema: JsonSchema,
  answer: string,
  { output, outputFailure }: TaskRecord,
): Pick<TaskRecord, 'output' | 'outputFailure'> {
  const text = answer
    .slice(-2 * MAX_OUTPUT_CHARS)
    .replaceAll('\r\n', '\n')
    .trim()
  const createFailure = (errors: string[]) => ({
    output: undefined,
    outputFailure: { errors, count: (outputFailure?.count ?? 0) + 1 },
  })
  // The last line is the summary, unless the schema has those fields.
  const value = findFinalValue(`\n${text}`.replace(SUMMARY_LINE, '').trim())
  if (value === undefined) {
    if (output) return { output, outputFailure }
    const lastValue = findFinalValue(text)
    return lastValue !== undefined &&
      schemaNamesSummary(schema) &&
      listViolations(schema, lastValue).length === 0
      ? { output: { value: lastValue }, outputFailure }
      : createFailure([`the answer does not end with a JSON value of at most ${MAX_OUTPUT_CHARS} characters`])
  }
  const errors =
    JSON.stringify(value).length > MAX_OUTPUT_CHARS
      ? [`the value is longer than ${MAX_OUTPUT_CHARS} characters`]
      : listViolations(schema, value)
  return errors.length > 0 ? createFailure(errors) : { output: { value }, outputFailure }
}

const schemaNamesSummary = (schema: JsonSchema) => JSON.stringify(schema).includes('"changes"')
