import { setTimeout as sleep } from 'node:timers/promises'
import { expect, test } from 'vitest'
import { createTestStack } from '../support/fixtures.ts'
import { stream } from '../../scripts/harness/model.ts'
import { waitForResult, runTask, submitTask } from '../support/tasks.ts'

const STALL_TIMEOUT_MS = 1500

test('suspending the daemon for longer than stallTimeoutMs does not mark an active task as stalled', async () => {
  const stack = await createTestStack()
  // dsh loads modules during its first task and emits no events meanwhile.
  await runTask(stack, { cwd: stack.createDirectory(), task: 'Hello' })
  await stack.daemon.reload({ stallTimeoutMs: STALL_TIMEOUT_MS })
  const task = stack.model.task(stream(150, 50))
  const taskId = await submitTask(stack, { cwd: stack.createDirectory(), task })
  await expect.poll(() => stack.model.requestsFor(task)).toHaveLength(1)
  await sleep(STALL_TIMEOUT_MS / 5)
  stack.daemon.sendSignal('SIGSTOP')
  await sleep(STALL_TIMEOUT_MS * 1.2)
  stack.daemon.sendSignal('SIGCONT')
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'done' })
})
