import { expect, test } from 'vitest'
import { RequestDeduplicator } from '../../plugin/request-deduplicator.ts'

test.each([
  ['count', 600, 1],
  ['size', 20, 1_000_000],
])('limits cached results by %s, and never evicts a pending request', async (_bound, count, size) => {
  const deduplicator = new RequestDeduplicator<string>()
  void deduplicator.run('running', () => new Promise(() => {}))
  for (let index = 0; index < count; index++) await deduplicator.run(`${index}`, async () => 'x'.repeat(size))
  expect(['0', `${count - 1}`, 'running'].map((id) => deduplicator.get(id) !== undefined)).toEqual([
    false,
    true,
    true,
  ])
})
