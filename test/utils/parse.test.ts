import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { normaliseValue } from '../../daemon/utils/normalise.ts'
import { parseInput } from '../../daemon/utils/parse.ts'
import { tools } from '../../daemon/tools/index.ts'

const Input = z.strictObject({
  taskId: z.string(),
  limit: z.int().min(1).max(50).default(10),
  isolate: z.boolean().optional(),
  sandbox: z.enum(['read-only', 'workspace-write']).optional(),
  ids: z.array(z.string()).optional(),
  answers: z.array(z.strictObject({ id: z.string() })).optional(),
})
const parseTestInput = (input) => parseInput(Input, input, 'Bad')

test.each([
  [{ limit: ' 5 ' }, { limit: 5 }],
  [{ limit: null, isolate: null, sandbox: '', other: null }, { limit: 10 }],
  [{ isolate: 'False' }, { isolate: false }],
  [{ sandbox: 'READ_ONLY' }, { sandbox: 'read-only' }],
  [{ ids: '["a","b"]' }, { ids: ['a', 'b'] }],
  [{ ids: 'a' }, { ids: ['a'] }],
  [{ answers: '{"ID": 1}' }, { answers: [{ id: '1' }] }],
  [{ Limit: 3 }, { limit: 3 }],
])('coerces %j', (input, expected) => {
  expect(parseTestInput({ task_id: 't', ...input })).toEqual({ taskId: 't', limit: 10, ...expected })
})

test.each([
  [{ taskId: null }, 'taskId is required'],
  [{ limit: 'many' }, 'limit must be a number'],
  [{ limit: 1.5 }, 'limit must be an integer'],
  [{ limit: 51 }, 'limit must be at most 50'],
  [{ isolate: 'maybe' }, 'isolate must be true or false'],
  [{ sandbox: 'none' }, 'sandbox must be one of read-only, workspace-write'],
  [{ isolated: true }, 'unknown key "isolated" (did you mean isolate?)'],
  [{ task_id: 'other' }, 'taskId is given twice, once as "task_id"'],
  [{ answers: [{}] }, 'answers.0.id is required'],
])('rejects %j', (input, expectedError) => {
  expect(() => parseTestInput({ taskId: 't', ...input })).toThrow(`Bad: ${expectedError}.`)
})

test('any input to any tool is either parsed idempotently or rejected with a short message', async () => {
  const value = fc.oneof(
    fc.jsonValue({ maxDepth: 3 }),
    fc.json({ maxDepth: 2 }),
    fc.constantFrom('1', 'TRUE', '', 'Full'),
  )
  for (const { input } of tools) {
    const key = fc.constantFrom(...Object.keys(input.shape), '__proto__', 'constructor', 'x')
    await fc.assert(
      fc.property(fc.dictionary(key, value, { maxKeys: 3 }), (args) => {
        let parsed
        try {
          parsed = parseInput(input, args, 'Bad')
        } catch (error) {
          return error instanceof AppError && error.message.length < 3000
        }
        expect(parseInput(input, parsed, 'Bad')).toEqual(parsed)
        return true
      }),
      { seed: 1, numRuns: 100 },
    )
  }
})

test('recurses no deeper than the schema, and reads each value once', () => {
  let readCount = 0
  const createCountingProxy = (fields) =>
    new Proxy(fields, { get: (target, key) => (readCount++, target[key]) })
  let nestedValue = createCountingProxy({})
  for (let level = 0; level < 100_000; level++) nestedValue = createCountingProxy({ id: nestedValue })
  normaliseValue(Input, { answers: Array.from({ length: 1000 }, () => nestedValue) })
  expect(readCount).toBe(1000)
})
