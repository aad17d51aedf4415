import { expect, test } from 'vitest'
import { checkOutput } from '../../daemon/tasks/output.ts'
import { listViolations, requireValidSchema } from '../../daemon/tasks/output-schema.ts'

const SCHEMA = { type: 'object', properties: { count: { type: 'integer' } }, required: ['count'] }
const SUMMARY = '{"changes":"a","verification":"","leftovers":""}'

test.each([
  '{"count":2}',
  `{"count":2}\n${SUMMARY}`,
  `I counted {"count":1} first.\r\n{\r\n  "count": 2\r\n}\r\n\r\n${SUMMARY}\r\n`,
  `Result: {"count":2}\n${SUMMARY}`,
  `\`\`\`json\n{"count":1}\n\`\`\`\nCorrected:\n\`\`\`json\n{"count":2}\n\`\`\`\nThat is all.\n${SUMMARY}`,
])('the output of %j is its final value', (answer) => {
  expect(checkOutput(SCHEMA, answer, {}).output).toEqual({ value: { count: 2 } })
})

test('the summary line is not the output, unless the schema has its fields', () => {
  expect(checkOutput({ type: 'object' }, `Done.\n${SUMMARY}`, {}).outputFailure.count).toBe(1)
  expect(checkOutput({ required: ['changes'] }, SUMMARY, {}).output.value.changes).toBe('a')
})

test('null and false are values', () => {
  expect(checkOutput({ type: 'null' }, `null\n${SUMMARY}`, {}).output).toEqual({ value: null })
  expect(checkOutput({ type: 'boolean' }, 'I checked.\nfalse', {}).output).toEqual({ value: false })
})

test('a later answer keeps the output if it has no value, and loses it if its value is invalid', () => {
  const output = { value: { count: 2 } }
  expect(checkOutput(SCHEMA, `Fixed.\n${SUMMARY}`, { output }).output).toEqual(output)
  expect(checkOutput(SCHEMA, '{"count":"2"}', { output })).toMatchObject({
    output: undefined,
    outputFailure: { errors: [expect.stringContaining('/count must be integer')] },
  })
})

test.each([
  [{ type: 'strng' }, /schema is invalid/],
  [{ $ref: 'other.json' }, /can't resolve/],
  [{ description: 'x'.repeat(40_000) }, /32000 characters/],
  [Array.from({ length: 40 }).reduce((items) => ({ items }), {}), /32 levels/],
])('an unusable schema is rejected (%#)', (schema, message) => {
  expect(() => requireValidSchema(schema)).toThrow(message)
})

test('draft 7 is selected by $schema, and a pattern with exponential cost times out', () => {
  const tuple = { $schema: 'http://json-schema.org/draft-07/schema#', items: [{ type: 'string' }] }
  expect(listViolations(tuple, [1])).toEqual([expect.stringContaining('/0 must be string')])
  expect(listViolations({ pattern: '^(a+)+$' }, `${'a'.repeat(100)}b`)).toEqual([
    expect.stringContaining('takes more than'),
  ])
})
