import { expect, test } from 'vitest'
import { bash, hold, say } from '../../scripts/harness/steps.ts'
import { git } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { submitTask, waitForResult } from '../support/tasks.ts'
import { runCommands } from './support.ts'

const stack = useStack({ config: { maxPatchBytes: 1 } })
const { call, callError } = stack

test("a session's work can be applied and reverted after maxPatchBytes has evicted an applied task", async () => {
  const cwd = stack.createRepository()
  const first = await runCommands(stack, { cwd, isolate: true }, 'echo 1 > first')
  await call('task_apply', { taskId: first.taskId })
  const { taskId } = await runCommands(stack, { sessionId: first.sessionId }, 'echo 2 > second')
  expect((await callError('task_diff', { taskId: first.taskId })).error).toContain('maxPatchBytes')
  await call('task_apply', { taskId, branch: 'work' })
  expect(git(cwd, 'diff', '--name-only', 'main', 'work')).toBe('first\nsecond')
  expect((await call('task_apply', { taskId })).files).toMatchObject([{ path: 'second' }])
  expect((await call('task_revert', { taskId: first.taskId })).files).toMatchObject([{ path: 'first' }])
})

test('a branch keeps the commit of a task that has expired', async () => {
  const cwd = stack.createRepository()
  const first = await runCommands(stack, { cwd, isolate: true }, 'echo 1 > first')
  const { commit } = await call('task_apply', { taskId: first.taskId, branch: 'work' })
  // An unfinished follow-up keeps the clone, while the first task expires.
  const barrier = hold()
  const taskId = await submitTask(stack, {
    sessionId: first.sessionId,
    task: stack.model.task(bash('touch second'), barrier, say('Done.')),
  })
  await barrier.reached
  await stack.daemon.kill()
  stack.daemon.configure({ taskTtlMs: 1 })
  await stack.restartDaemon()
  await expect
    .poll(async () => (await call('task_list', { sessionId: first.sessionId })).tasks)
    .toHaveLength(1)
  barrier.release()
  await waitForResult(stack, taskId)
  await stack.daemon.reload({ taskTtlMs: 3_600_000 })
  await call('task_apply', { taskId, branch: 'work' })
  expect([git(cwd, 'rev-parse', 'work~'), git(cwd, 'diff', '--name-only', 'main', 'work')]).toEqual([
    commit,
    'first\nsecond',
  ])
})
