import { expect, onTestFinished, test, vi } from 'vitest'
import { apply } from '../../plugin/index.ts'
import { MockDsh } from './mock-dsh.ts'

test.each([
  [{ home: `/var/tmp/${'x'.repeat(200)}` }, 'is too long'],
  [{ home: 5 }, 'must be the path of a directory'],
])('logs an invalid home without throwing', async (config, reason) => {
  const log = vi.spyOn(console, 'error').mockImplementation(() => {})
  onTestFinished(() => log.mockRestore())
  apply(new MockDsh().ctx, config)
  await expect.poll(() => log.mock.calls.flat().join()).toContain(reason)
})
