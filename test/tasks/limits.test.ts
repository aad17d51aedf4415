import { expect, test } from 'vitest'
import { bash, hold, say } from '../../scripts/harness/model.ts'
import { findProcesses } from '../../scripts/harness/system.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { runTask, submitTask, waitForFile, waitForResult } from '../support/tasks.ts'

const stack = useStack({ config: { maxClones: 2 } })
const { model } = stack

test('a budget of 0 is unlimited', async () => {
  const task = model.task(bash('true'), say('Done.'))
  expect(await runTask(stack, { task, maxTokens: 0, maxDurationMs: '0' })).toMatchObject({ status: 'done' })
})

test('a token without clones can add one after another token has reached maxClones', async () => {
  const task = model.task(bash('touch a'), say('Done.'))
  const args = { task, cwd: stack.createRepository(), isolate: true }
  await Promise.all([runTask(stack, args), runTask(stack, args)])
  const otherClient = await stack.connect(await stack.createToken())
  expect(await runTask(otherClient, args)).toMatchObject({ status: 'done' })
  for (const client of [stack, otherClient])
    expect((await client.callError('task_inbox', args)).errorCode).toBe('limit_exceeded')
})

test('session_cancel of a queue of several batches starts none of its tasks', async () => {
  const barrier = hold()
  const { sessionId } = await stack.call('task_inbox', { task: model.task(barrier), newSession: true })
  await barrier.reached
  const task = model.task(say('Never.'))
  const taskIds = await Promise.all(Array.from({ length: 250 }, () => submitTask(stack, { task, sessionId })))
  const taskWait = stack.call('task_wait', { taskIds })
  const sessionWait = stack.call('session_wait', { sessionId, until: 'idle' })

  expect((await stack.call('session_cancel', { sessionId })).taskIds).toHaveLength(251)
  expect(await taskWait).toMatchObject({ timeout: false })
  expect(await sessionWait).toMatchObject({ timeout: false })
  const { tasks } = await stack.call('task_list', { sessionId, status: 'cancelled', limit: 1000 })
  expect(tasks).toHaveLength(251)
  expect(tasks.filter(({ startedAt }) => startedAt)).toHaveLength(1)
})

test('a reload that removes a root stops its tasks, and their owner is told why', async () => {
  const cwd = createTestDirectory()
  await stack.daemon.reload({ workspaceRoots: [stack.root, cwd] })
  const command = `sleep 600.${process.pid}`
  const taskId = await submitTask(stack, { task: model.task(bash(`touch started; ${command}`)), cwd })
  const queuedTask = model.task(say('Never.'))
  const queuedId = await submitTask(stack, { task: queuedTask, cwd })
  const barrier = hold()
  const allowedId = await submitTask(stack, { task: model.task(barrier, say('Done.')) })
  await Promise.all([waitForFile(cwd, 'started'), barrier.reached])

  await stack.daemon.reload({ workspaceRoots: [stack.root] })
  for (const id of [taskId, queuedId]) {
    await expect
      .poll(async () => (await stack.callError('task_wait', { taskId: id })).error)
      .toMatch(/no longer in this token's roots \(workspaceRoots\).*Its status is error/)
  }
  expect(findProcesses(command)).toEqual([])
  expect(model.requestsFor(queuedTask)).toEqual([])
  const otherClient = await stack.connect(await stack.createToken())
  expect((await otherClient.callError('task_result', { taskId })).errorCode).toBe('not_found')
  barrier.release()
  expect((await waitForResult(stack, allowedId)).status).toBe('done')

  await stack.daemon.reload({ workspaceRoots: [stack.root, cwd] })
  expect(await waitForResult(stack, taskId)).toMatchObject({
    errorCode: 'forbidden',
    evidence: { files: [{ path: 'started' }] },
  })
})

test("a reload stops a repository's task only if allowedRepositories no longer matches", async () => {
  const repository = `file://${stack.createRepository()}`
  await stack.daemon.reload({ workspaceRoots: [stack.root], allowedRepositories: [repository], maxClones: 9 })
  const barrier = hold()
  const taskId = await submitTask(stack, { task: model.task(barrier), repository })
  await barrier.reached
  await stack.daemon.reload()
  expect(await stack.call('task_wait', { taskId, timeoutMs: 0 })).toMatchObject({ status: 'running' })
  await stack.daemon.reload({ allowedRepositories: [] })
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'error', errorCode: 'forbidden' })
})

test('a restart with a lower maxSandbox stops the tasks that are above it', async () => {
  const barrier = hold()
  const taskId = await submitTask(stack, { task: model.task(barrier) })
  await barrier.reached
  stack.daemon.configure({ maxSandbox: 'read-only' })
  await stack.restartDaemon()
  expect(await waitForResult(stack, taskId)).toMatchObject({
    status: 'error',
    errorCode: 'forbidden',
    error: expect.stringContaining('maxSandbox'),
  })
})
