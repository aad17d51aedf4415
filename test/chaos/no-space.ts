import { randomBytes } from 'node:crypto'
import { expect } from 'vitest'
import { bash, hold, say } from '../../scripts/harness/model.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { waitForResult, runTask, getTaskStatus, submitTask, readText } from '../support/tasks.ts'

export interface DiskControl {
  fillDisk(): void
  freeDisk(): void
  /** Expected resume count of a turn that continues while the disk is full. */
  expectedResumeCount: number
}

/** Fills the disk while two tasks are running, and checks the behavior before and after space is freed. */
export async function expectRecoveryFromFullDisk(stack: Stack, disk: DiskControl): Promise<void> {
  const { model, call, callError } = stack
  const barrier = hold()
  // Exceeds the last block of a session log, even when compressed.
  const text = randomBytes(10_000).toString('hex')
  const cwd = stack.createDirectory()
  const task = model.task(
    bash('echo ran >> a'),
    barrier,
    { ...bash('true'), text },
    bash('echo ran >> b'),
    say('Done.'),
  )
  const workingTaskId = await submitTask(stack, { cwd, task })
  const endingTaskId = await submitTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(barrier, say(text)),
  })
  await expect.poll(() => barrier.requestCount).toBe(2)

  disk.fillDisk()
  const rejectedArgs = {
    cwd: stack.createDirectory(),
    task: model.task(say('Accepted now.')),
    idempotencyKey: 'rejected',
  }
  const expectedError = /^Nothing was saved.*Free some disk space/
  expect((await callError('task_inbox', rejectedArgs)).error).toMatch(expectedError)
  expect((await callError('task_cancel', { taskId: workingTaskId })).error).toMatch(expectedError)
  barrier.release()
  for (const taskId of [workingTaskId, endingTaskId]) {
    await expect.poll(() => stack.daemon.log).toMatch(new RegExp(`${taskId}.*will be retried`))
    expect(await getTaskStatus(stack, taskId)).toMatchObject({ status: 'running' })
  }
  expect((await call('task_list')).tasks).toHaveLength(2)
  expect(model.requestsFor(rejectedArgs.task)).toEqual([])

  disk.freeDisk()
  expect(await waitForResult(stack, workingTaskId)).toMatchObject({
    status: 'done',
    resumed: disk.expectedResumeCount,
    evidence: { files: [{ path: 'a' }, { path: 'b' }] },
  })
  expect([readText(cwd, 'a'), readText(cwd, 'b')]).toEqual(['ran\n', 'ran\n'])
  expect(await waitForResult(stack, endingTaskId)).toMatchObject({ status: 'done', resumed: 0 })
  expect(await runTask(stack, rejectedArgs)).toMatchObject({ status: 'done', assistantTail: 'Accepted now.' })
}
