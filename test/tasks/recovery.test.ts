import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { BridgeClient } from '../plugin/bridge.ts'
import { createTestStack, useStack } from '../support/fixtures.ts'
import { ask, bash, hold, say, subagent, summary } from '../../scripts/harness/model.ts'
import {
  buildBlockingCommand,
  waitForFile,
  waitForResult,
  runTask,
  getTaskStatus,
  submitTask,
  readText,
} from '../support/tasks.ts'

const stack = useStack({ config: { maxConcurrent: 2, maxResumes: 1 } })
const { model, call, callError } = stack

const getHostState = async () => (await call('dsh_status')).host.state
const countDeliveries = (task) => model.requestsFor(task).at(-1).text.split(task).length - 1

const KILL_AND_RESTART = {
  dsh: () => stack.restartDsh('SIGKILL'),
  'the daemon': () => stack.restartDaemon('SIGKILL'),
  async both() {
    await Promise.all([stack.daemon.kill('SIGKILL'), stack.dsh.kill('SIGKILL')])
    await Promise.all([stack.daemon.start(), stack.dsh.start()])
  },
}

test.each([
  ['dsh', 1],
  ['the daemon', 0],
  ['both', 1],
])(
  'kill -9 of %s loses no task, runs none twice, and keeps the MCP session',
  async (processName, resumed) => {
    const barrier = hold()
    const mcpSessionId = stack.client.transport.sessionId
    const tasks = Array.from({ length: 4 }, () => ({
      cwd: stack.createDirectory(),
      task: model.task(bash('echo ran >> effect'), barrier, summary({ changes: 'effect' })),
    }))
    const taskIds = []
    for (const args of tasks) taskIds.push(await submitTask(stack, args))
    await expect.poll(() => barrier.requestCount).toBe(2)

    await KILL_AND_RESTART[processName]()
    barrier.release()

    for (const [index, { cwd, task }] of tasks.entries()) {
      expect(await waitForResult(stack, taskIds[index])).toMatchObject({
        status: 'done',
        resumed: index < 2 ? resumed : 0,
        evidence: { files: [{ path: 'effect', added: 1 }], commands: [{ exitCode: 0 }] },
      })
      expect(readText(cwd, 'effect')).toBe('ran\n')
      expect(countDeliveries(task)).toBe(1)
    }
    expect(stack.client.transport.sessionId).toBe(mcpSessionId)
  },
)

test('while dsh is down, a task reports the interruption and new tasks are accepted; its commands end before it resumes', async () => {
  const cwd = stack.createDirectory()
  const task = model.task(
    bash(`(${buildBlockingCommand('blocked')}; touch orphan) & wait`),
    bash('touch blocked.go; sleep 0.2'),
    say('Continued.'),
  )
  const interruptedId = await submitTask(stack, { cwd, task })
  await waitForFile(cwd, 'blocked.started')
  await stack.dsh.kill('SIGKILL')
  await expect.poll(getHostState).toBe('down')

  for (let pollIndex = 0; pollIndex < 5; pollIndex++)
    expect(await getTaskStatus(stack, interruptedId)).toMatchObject({
      status: 'running',
      phase: 'interrupted',
      waitingFor: 'dsh, which is down',
    })
  expect((await stack.fetch('/readyz')).status).toBe(503)
  expect((await callError('task_inbox', { task: 'x', model: 'gpt' })).error).toContain('unknown model')
  const queuedId = await submitTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(say('Drained.')),
  })

  await stack.startDsh()
  expect(await waitForResult(stack, interruptedId)).toMatchObject({ status: 'done', resumed: 1 })
  expect((await waitForResult(stack, queuedId)).assistantTail).toBe('Drained.')
  expect(readText(cwd, 'orphan')).toBeUndefined()
  expect(model.requestsFor(task).at(-1).text).toContain('background commands and subagents were all ended')
})

test('a task fails above maxResumes; a cancel takes precedence over a resume; a lost subagent causes a resume', async () => {
  const [barrier, childBarrier] = [hold(), hold()]
  const exhaustedId = await submitTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(barrier, say('Never.')),
  })
  const parentTask = model.task(
    subagent(model.task(childBarrier, say('Never.'))),
    say('Waiting.'),
    say('Did it myself.'),
  )
  const parentId = await submitTask(stack, { cwd: stack.createDirectory(), task: parentTask })
  await Promise.all([barrier.reached, childBarrier.reached])
  await expect
    .poll(
      async () =>
        (
          await call('session_tail', { sessionId: (await getTaskStatus(stack, parentId)).sessionId })
        ).events.at(-1).type,
    )
    .toBe('turn/end')
  await stack.restartDsh('SIGTERM')
  expect(await waitForResult(stack, parentId)).toMatchObject({
    status: 'done',
    resumed: 1,
    assistantTail: expect.stringContaining('Did it myself.'),
  })

  const cancelledId = await submitTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(barrier, say('Never.')),
  })
  await expect.poll(() => barrier.requestCount).toBe(3)
  await stack.dsh.kill('SIGKILL')
  expect(await call('task_cancel', { taskId: cancelledId })).toMatchObject({
    status: 'running',
    cancelling: true,
  })
  await stack.startDsh()

  expect(await waitForResult(stack, exhaustedId)).toMatchObject({
    status: 'error',
    resumed: 1,
    error: expect.stringContaining('interrupted by restart'),
  })
  expect(await waitForResult(stack, cancelledId)).toMatchObject({ status: 'cancelled', resumed: 0 })
  expect(barrier.requestCount).toBe(3)
})

test('an idempotency key runs one turn, concurrently and across restarts; a follow-up inherits its history and model', async () => {
  const args = {
    cwd: stack.createDirectory(),
    task: model.task('Remember the heron', say('Noted.')),
    idempotencyKey: ' once ',
    model: 'deepseek-v4-pro',
  }
  const results = await Promise.all(Array.from({ length: 10 }, () => call('task_inbox', args)))
  const [{ taskId, sessionId }] = results
  expect(results.map((result) => result.taskId)).toEqual(Array(10).fill(taskId))
  expect(results.filter((result) => !result.deduplicated)).toHaveLength(1)
  await waitForResult(stack, taskId)

  await KILL_AND_RESTART.both()
  expect(await call('agent_run', { ...args, idempotencyKey: 'once' })).toMatchObject({
    taskId,
    status: 'done',
    deduplicated: true,
  })
  expect((await callError('task_inbox', { ...args, task: 'Other text' })).error).toContain('conflict')
  expect(model.requestsFor(args.task)).toHaveLength(1)

  const task = model.task(say('A heron.'))
  await runTask(stack, { task, sessionId })
  expect(model.requestsFor(task)).toMatchObject([
    {
      model: 'deepseek-v4-pro',
      text: expect.stringContaining('Remember the heron'),
      tools: expect.arrayContaining(['bash']),
    },
  ])
})

test('a prompt survives a daemon restart, and a turn that ends while the daemon is down is marked as measured late', async () => {
  const barrier = hold()
  const cwd = stack.createDirectory()
  const askingId = await submitTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(ask('Which?'), ({ toolResults }) => say(toolResults[0])),
  })
  const endingId = await submitTask(stack, {
    cwd,
    task: model.task(bash('touch a'), barrier, say('Ended alone.')),
  })
  const [{ id: promptId }] = (await call('task_wait', { taskId: askingId })).prompts
  const { sessionId } = await barrier.reached
  await stack.daemon.kill('SIGTERM')
  barrier.release()
  const observer = new BridgeClient(stack.home)
  await observer.connect()
  await expect.poll(() => observer.readEntries(sessionId, 'turn/end')).toHaveLength(1)
  observer.connection.close('turn/end received')
  await stack.daemon.start()

  expect(await waitForResult(stack, endingId)).toMatchObject({
    status: 'done',
    resumed: 0,
    evidence: { warnings: [expect.stringContaining('Measured late')] },
  })
  expect((await call('task_wait', { taskId: askingId })).prompts).toMatchObject([{ id: promptId }])
  await call('prompt_respond', { promptId, answer: 'the blue one' })
  expect((await waitForResult(stack, askingId)).assistantTail).toContain('the blue one')
})

test.each([
  ['dsh', 'SIGKILL'],
  ['dsh', 'SIGTERM'],
  ['the daemon', 'SIGKILL'],
])(
  'verify commands give the correct result when %s receives %s during verification',
  async (processName, signal) => {
    const [fixedDirectory, unfixedDirectory] = [stack.createDirectory(), stack.createDirectory()]
    const verify = `${buildBlockingCommand('verify')}; test -e fixed`
    const taskIds = [
      await submitTask(stack, {
        cwd: fixedDirectory,
        verify,
        task: model.task(say('Fixed.'), bash('touch fixed'), say('Now fixed.')),
      }),
      await submitTask(stack, {
        cwd: unfixedDirectory,
        verify,
        task: model.task(summary({ changes: 'all of it' }), summary({ changes: 'really' })),
      }),
    ]
    for (const cwd of [fixedDirectory, unfixedDirectory]) await waitForFile(cwd, 'verify.started')
    await (processName === 'dsh' ? stack.restartDsh(signal) : stack.restartDaemon(signal))
    for (const cwd of [fixedDirectory, unfixedDirectory]) writeFileSync(join(cwd, 'verify.go'), '')

    expect(await waitForResult(stack, taskIds[0])).toMatchObject({
      status: 'done',
      evidence: {
        files: expect.arrayContaining([expect.objectContaining({ path: 'fixed' })]),
        verify: { passed: true, attempts: 2 },
      },
    })
    expect(await waitForResult(stack, taskIds[1])).toMatchObject({
      status: 'error',
      evidence: {
        files: [{ path: 'verify.go' }, { path: 'verify.started' }],
        verify: { passed: false, exitCode: 1, attempts: 2 },
      },
    })
  },
)

test('a suspended dsh is reported as down, and receives no duplicate message after SIGCONT', async () => {
  // Must be the last test on this stack: with this heartbeatMs, a slow dsh is reported as down.
  stack.daemon.configure({ heartbeatMs: 300 })
  await stack.restartDaemon()
  const barrier = hold()
  const task = model.task(barrier, say('Resumed.'))
  const taskId = await submitTask(stack, { cwd: stack.createDirectory(), task })
  await barrier.reached
  process.kill(stack.dsh.pid, 'SIGSTOP')
  try {
    await expect.poll(getHostState).toBe('down')
  } finally {
    process.kill(stack.dsh.pid, 'SIGCONT')
  }
  await stack.waitUntilReady()
  barrier.release()
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'done', resumed: 0 })
  expect(model.requestsFor(task)).toHaveLength(1)
})

test('tasks accepted before dsh first connects are validated and run later; no task resumes after resumeWindowMs', async () => {
  const newStack = await createTestStack({ dsh: false, config: { resumeWindowMs: 0 } })
  const barrier = hold()
  const validId = await submitTask(newStack, {
    cwd: newStack.createDirectory(),
    task: newStack.model.task(say('Ran.')),
  })
  const invalidModelId = await submitTask(newStack, {
    cwd: newStack.createDirectory(),
    task: 'x',
    model: 'gpt',
  })
  const interruptedId = await submitTask(newStack, {
    cwd: newStack.createDirectory(),
    task: newStack.model.task(barrier, say('Never.')),
  })
  await newStack.startDsh()
  expect(await waitForResult(newStack, validId)).toMatchObject({
    status: 'done',
    model: { provider: 'deepseek-official' },
  })
  expect(await waitForResult(newStack, invalidModelId)).toMatchObject({
    status: 'error',
    error: expect.stringContaining('unknown model'),
  })

  await barrier.reached
  await newStack.restartDsh('SIGKILL')
  expect(await waitForResult(newStack, interruptedId)).toMatchObject({
    status: 'error',
    resumed: 0,
    error: expect.stringContaining('resumeWindowMs'),
  })
})
