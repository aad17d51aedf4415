import { z } from 'zod'
import { findExceededLimit } from './json-limits.ts'

const TRUE_PATTERN = /^(true|yes|on|1)$/i
const FALSE_PATTERN = /^(false|no|off|0)$/i
const NUMBER_PATTERN = /^[+-]?\d+(\.\d+)?(e[+-]?\d+)?$/i

/** Makes `session_id`, `SessionID` and `sessionId` the same name, and `Read_Only` the same as `read-only`. */
export function foldName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]/g, '')
}

/**
 * Coerces `value` to the type of `schema`: quoted numbers and booleans, JSON in a string, a single item for an
 * array, a different letter case, and null or "" for undefined. Returns any other value unchanged, for the
 * schema to reject. Recursion depth is bounded by `schema`, not by the input.
 */
export function normaliseValue(schema: z.core.$ZodType, value: unknown): unknown {
  if (value == null) return undefined
  if (schema instanceof z.ZodOptional || schema instanceof z.ZodDefault) {
    return typeof value === 'string' && value.trim() === ''
      ? undefined
      : normaliseValue(schema.unwrap(), value)
  }
  if (schema instanceof z.ZodPipe) return normaliseValue(schema.in, value)
  if (schema instanceof z.ZodObject) return normaliseObject(schema, tryParseJson(value, '{'))
  if (schema instanceof z.ZodRecord) return tryParseJson(value, '{')
  if (schema instanceof z.ZodArray) {
    const list = tryParseJson(value, '[')
    return (Array.isArray(list) ? list : [list]).map((item) => normaliseValue(schema.element, item))
  }
  if (schema instanceof z.ZodString) return typeof value === 'number' ? String(value) : value
  if (typeof value !== 'string' && typeof value !== 'number') return value

  const text = String(value).trim()
  if (schema instanceof z.ZodNumber && NUMBER_PATTERN.test(text)) return Number(text)
  if (schema instanceof z.ZodBoolean && (TRUE_PATTERN.test(text) || FALSE_PATTERN.test(text)))
    return TRUE_PATTERN.test(text)
  if (schema instanceof z.ZodEnum) return findMatchingName(schema.options.map(String), text) ?? value
  return value
}

/** Returns the element of `names` that equals `inputName`, ignoring case and separators. */
export function findMatchingName(names: string[], inputName: string): string | undefined {
  if (names.includes(inputName)) return inputName
  const foldedName = foldName(inputName)
  return names.find((name) => foldName(name) === foldedName)
}

function normaliseObject(schema: z.ZodObject, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value
  const shape: z.core.$ZodShape = schema.shape
  const namesByFoldedName = new Map(Object.keys(shape).map((name) => [foldName(name), name]))
  const fields = new Map<string, unknown>()
  for (const [inputName, rawValue] of Object.entries(value)) {
    const name = namesByFoldedName.get(foldName(inputName))
    // A second spelling of a field keeps its name, so the schema rejects it as an unknown key.
    const isKnown =
      name !== undefined && (name === inputName || !(Object.hasOwn(value, name) || fields.has(name)))
    const field = isKnown && shape[name] ? normaliseValue(shape[name], rawValue) : rawValue
    if (field != null) fields.set(isKnown ? name : inputName, field)
  }
  return Object.fromEntries(fields)
}

/** Parses `value` if it is JSON text that starts with `openingBracket`. Returns any other value unchanged. */
export function tryParseJson(value: unknown, openingBracket: string): unknown {
  if (typeof value !== 'string' || !value.trimStart().startsWith(openingBracket)) return value
  if (findExceededLimit(value)) return value
  try {
    return JSON.parse(value)
  } catch {
    return value
  }
}
