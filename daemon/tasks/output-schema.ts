// Compiles a caller's JSON Schema, and validates values against it.
import { runInNewContext } from 'node:vm'
import { Ajv } from 'ajv'
import addFormats from 'ajv-formats'
import { Ajv2019 } from 'ajv/dist/2019.js'
import { Ajv2020 } from 'ajv/dist/2020.js'
import { apiName, AppError, buildMessage, getErrorMessage } from '../../shared/errors.ts'
import { truncateEnd } from '../utils/text.ts'

export type JsonSchema = Record<string, unknown>

const MAX_SCHEMA_CHARS = 32_000
const MAX_SCHEMA_DEPTH = 32
const MAX_ERROR_COUNT = 20
const COMPILE_TIMEOUT_MS = 3000
const VALIDATE_TIMEOUT_MS = 500

/** A pattern or a `$ref` can take exponential time, which would block every other call. */
function runWithTimeout<T>(action: () => T, timeoutMs: number): T {
  try {
    return runInNewContext('action()', { action }, { timeout: timeoutMs }) as T
  } catch (error) {
    // This error belongs to the other context, so it is not an instance of `Error`.
    if ((error as { code?: string }).code !== 'ERR_SCRIPT_EXECUTION_TIMEOUT') throw error
    throw new Error(`it takes more than ${timeoutMs} ms to evaluate`, { cause: error })
  }
}

/** `$schema` selects the draft, and defaults to 2020-12, as in MCP. */
function compileSchema({ $schema, $async: _async, ...schema }: JsonSchema) {
  const draft = typeof $schema === 'string' ? $schema : ''
  const Validator = /draft-0\d/.test(draft) ? Ajv : draft.includes('2019-09') ? Ajv2019 : Ajv2020
  const ajv = new Validator({ strict: false, allErrors: true, logger: false })
  addFormats.default(ajv)
  return runWithTimeout(() => ajv.compile(schema), COMPILE_TIMEOUT_MS)
}

function exceedsDepth(value: unknown, maxDepth: number): boolean {
  if (typeof value !== 'object' || value === null) return false
  return maxDepth === 0 || Object.values(value).some((child) => exceedsDepth(child, maxDepth - 1))
}

export function requireValidSchema(schema: JsonSchema, subject = apiName('outputSchema')): void {
  try {
    if (exceedsDepth(schema, MAX_SCHEMA_DEPTH))
      throw new Error(`it is nested more than ${MAX_SCHEMA_DEPTH} levels deep`)
    if (JSON.stringify(schema).length > MAX_SCHEMA_CHARS)
      throw new Error(`it is longer than ${MAX_SCHEMA_CHARS} characters`)
    compileSchema(schema)
  } catch (error) {
    throw new AppError(
      'invalid_input',
      buildMessage`${subject} cannot be used: ${truncateEnd(getErrorMessage(error), 500)}. Pass a valid, self-contained JSON Schema within the limits.`,
    )
  }
}

/** Returns one line for each violation, and none if `value` matches. */
export function listViolations(schema: JsonSchema, value: unknown): string[] {
  try {
    const validate = compileSchema(schema)
    runWithTimeout(() => validate(value), VALIDATE_TIMEOUT_MS)
    return (validate.errors ?? [])
      .slice(0, MAX_ERROR_COUNT)
      .map(({ instancePath, message, params }) =>
        truncateEnd(`${instancePath || 'the value'} ${message} ${JSON.stringify(params)}`, 300),
      )
  } catch (error) {
    return [`the value could not be validated: ${getErrorMessage(error)}`]
  }
}
