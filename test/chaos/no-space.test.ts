import { execFileSync } from 'node:child_process'
import { test } from 'vitest'
import { createTestStack } from '../support/fixtures.ts'
import { expectRecoveryFromFullDisk } from './no-space.ts'

// Filling a real file system requires root, so that test is in `test/system`.
test('a daemon that cannot write rejects tasks, reports no uncommitted state, and recovers', async () => {
  const stack = await createTestStack()
  const limitFileSize = (bytes) => () =>
    execFileSync('prlimit', [`--pid=${stack.daemon.pid}`, `--fsize=${bytes}:`])
  await expectRecoveryFromFullDisk(stack, {
    fillDisk: limitFileSize(0),
    freeDisk: limitFileSize('unlimited'),
    expectedResumeCount: 0,
  })
})
