import * as fc from 'fast-check'
import { expect, test, vi } from 'vitest'
import { parseSummary } from '../../daemon/utils/summary.ts'

const formatSummary = (changes) => JSON.stringify({ changes, verification: 'v', leftovers: '' })

test.each([
  ['braces in strings', `Done.\n${formatSummary('added f() { return "}" }')}`, 'added f() { return "}" }'],
  ['a fence', '```json\n{\n  "changes": "fenced"\n}\n```', 'fenced'],
  ['an array', '{"changes":["a.ts","b.ts"]}', 'a.ts; b.ts'],
  ['an object', '{"changes":{"a.ts":1}}', '{"a.ts":1}'],
  ['Chinese keys', '完成 {"改动":"修复","验证":"测试"}', '修复'],
  ['the last of two', `${formatSummary('first')} then ${formatSummary('second')}`, 'second'],
  ['a later non-summary object', `${formatSummary('kept')} {"port": 1} {"changes": ""}`, 'kept'],
  [
    'unbalanced braces and quotes around it',
    `use { or " freely ${formatSummary('kept')} and {"open": `,
    'kept',
  ],
])('reads a summary with %s', (_case, text, changes) => {
  expect(parseSummary(text)?.changes).toBe(changes)
})

test.each(['', '{', 'no report', '{"changes":"","leftovers":null}', '{"changes": oops}'])(
  'finds no summary in %j',
  (text) => {
    expect(parseSummary(text)).toBeUndefined()
  },
)

test('finds the summary after any malformed prefix, and never throws', async () => {
  const malformedText = fc
    .array(fc.constantFrom('{', '}', '"', '\\', ':', '{"a":', '[', '\n', 'x', '改动'))
    .map((parts) => parts.join(''))
  await fc.assert(
    fc.property(malformedText, fc.string({ unit: 'grapheme' }), (prefix, changes) => {
      parseSummary(prefix)
      expect(parseSummary(`${prefix}\n${formatSummary(changes)}`)).toEqual({
        changes: changes.trim(),
        verification: 'v',
        leftovers: '',
      })
    }),
    { seed: 1, numRuns: 2000 },
  )
})

test.each([
  ['unclosed', (n) => '{"a":'.repeat(n)],
  ['nested', (n) => `${'{"a":'.repeat(n)}1${'}'.repeat(n)}`],
  ['in strings', (n) => '{"a":"{\\"'.repeat(n)],
])('reads each character a bounded number of times: %s objects', (_case, createText) => {
  const text = createText(2000)
  const charAtSpy = vi.spyOn(String.prototype, 'charAt')
  parseSummary(text)
  const readCount = charAtSpy.mock.calls.length
  charAtSpy.mockRestore()
  expect(readCount).toBeGreaterThan(0)
  expect(readCount).toBeLessThan(10 * text.length)
})
