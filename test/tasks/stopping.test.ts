import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { Config } from '../../daemon/config/schema.ts'
import { overrideConfig } from '../http/daemon.ts'
import { useStack } from '../support/fixtures.ts'
import { bash, escalate, hold, say, subagent, summary } from '../../scripts/harness/model.ts'
import {
  buildBlockingCommand,
  waitForFile,
  waitForResult,
  runTask,
  getTaskStatus,
  submitTask,
  readText,
} from '../support/tasks.ts'

describe('cancelling', () => {
  const stack = useStack({ config: { maxQueue: 4, allowModelOverride: false, allowPresetOverride: false } })
  const { model, call, callError } = stack

  test('ends a queued task immediately and a running task after it has stopped, and later tasks still run', async () => {
    const cwd = stack.createDirectory()
    const runningId = await submitTask(stack, {
      cwd,
      task: model.task(bash(`${buildBlockingCommand('work')}; touch finished`)),
    })
    const unsentTask = model.task(say('Never.'))
    const queuedId = await submitTask(stack, { cwd, task: unsentTask })
    const laterId = await submitTask(stack, {
      cwd,
      task: model.task(
        bash('touch work.go; sleep 0.1'),
        subagent(model.task(say('Child.')), { run_in_background: false }),
        ({ toolResults }) => say(toolResults[0]),
      ),
    })
    await waitForFile(cwd, 'work.started')

    expect(await call('task_cancel', { taskId: queuedId })).toEqual({
      taskId: queuedId,
      status: 'cancelled',
      cancelled: true,
    })
    expect(await call('task_cancel', { taskId: runningId })).toMatchObject({
      status: 'running',
      cancelling: true,
    })
    expect(await waitForResult(stack, runningId)).toMatchObject({
      status: 'cancelled',
      evidence: { files: [{ path: 'work.started' }] },
    })
    expect(await waitForResult(stack, laterId)).toMatchObject({
      status: 'done',
      assistantTail: expect.stringContaining('Child.'),
    })
    expect(readText(cwd, 'finished')).toBeUndefined()
    expect(model.requestsFor(unsentTask)).toEqual([])
    expect(await call('task_cancel', { taskId: laterId })).toMatchObject({ status: 'done', cancelled: false })
  })

  test('during session creation never delivers the task', async () => {
    const task = model.task(say('Never.'))
    const cwd = stack.createDirectory()
    process.kill(stack.dsh.pid, 'SIGSTOP')
    let taskId
    try {
      taskId = await submitTask(stack, { cwd, task })
      await expect.poll(async () => (await getTaskStatus(stack, taskId)).status).toBe('running')
      await call('task_cancel', { taskId })
      expect(await getTaskStatus(stack, taskId)).toMatchObject({ status: 'running', cancelRequested: true })
    } finally {
      process.kill(stack.dsh.pid, 'SIGCONT')
    }
    expect((await waitForResult(stack, taskId)).status).toBe('cancelled')
    await runTask(stack, { cwd, task: 'Next' })
    expect(model.requests.filter(({ text }) => text.includes(task))).toEqual([])
  })

  test('while only a subagent is running, or during verification, gives the status cancelled', async () => {
    const barrier = hold()
    const cwd = stack.createDirectory()
    const delegatingId = await submitTask(stack, {
      cwd: stack.createDirectory(),
      task: model.task(subagent(model.task(barrier, say('Never.'))), summary({ changes: 'soon' })),
    })
    const verifyingId = await submitTask(stack, {
      cwd,
      task: 'Hello',
      verify: buildBlockingCommand('verify'),
    })
    await Promise.all([barrier.reached, waitForFile(cwd, 'verify.started')])
    for (const taskId of [delegatingId, verifyingId]) {
      await call('task_cancel', { taskId })
      expect((await waitForResult(stack, taskId)).status).toBe('cancelled')
    }
  })

  test.each([
    ['cancels its task', undefined, 'cancelled'],
    ['with a long timeoutMs does not cancel its task', 240_000, 'done'],
  ])('an agent_run %s', async (_case, timeoutMs, status) => {
    const barrier = hold()
    const abortController = new AbortController()
    const idempotencyKey = status
    const pendingCall = call(
      'agent_run',
      { cwd: stack.createDirectory(), task: model.task(barrier, say('Done.')), timeoutMs, idempotencyKey },
      { signal: abortController.signal },
    )
    await barrier.reached
    abortController.abort()
    await expect(pendingCall).rejects.toThrow()
    const [{ taskId }] = (await call('task_list', { idempotencyKey })).tasks
    if (status === 'done') barrier.release()
    expect((await waitForResult(stack, taskId)).status).toBe(status)
  })

  test('a full queue rejects new tasks, even concurrent ones, and still deduplicates a known idempotency key', async () => {
    const barrier = hold()
    const args = { cwd: stack.createDirectory(), task: model.task(barrier, say('Done.')) }
    const firstTaskId = await submitTask(stack, { ...args, idempotencyKey: 'known' })
    const results = await Promise.all(
      Array.from({ length: 8 }, () => stack.client.callRaw('task_inbox', args)),
    )
    expect(results.filter(({ isError }) => !isError)).toHaveLength(3)
    expect((await callError('task_inbox', args)).error).toContain('task queue full (4/4)')
    expect(await submitTask(stack, { ...args, idempotencyKey: 'known' })).toBe(firstTaskId)
    barrier.release()
    await expect.poll(async () => (await call('dsh_status')).stats.queue.active).toBe(0)
  })

  test('the error for a disabled override names its config key', async () => {
    expect((await callError('agent_run', { task: 'x', model: 'deepseek-v4-pro' })).error).toContain(
      'allowModelOverride',
    )
    expect((await callError('agent_run', { task: 'x', mode: 'minimal' })).error).toContain(
      'allowPresetOverride',
    )
  })
})

describe('deadlines and budgets', () => {
  const stack = useStack({ config: { taskTtlMs: 0 } })
  const { model, call } = stack
  const createEscalationTask = () =>
    model.task(escalate('touch out'), ({ toolResults }) => say(toolResults[0]))

  test('an unresponsive model stalls its task, but a long command and a pending prompt do not', async () => {
    const cwd = stack.createDirectory()
    const busyId = await submitTask(stack, {
      cwd,
      task: model.task(bash(buildBlockingCommand('long')), say('Built.')),
    })
    const askingId = await submitTask(stack, { cwd: stack.createDirectory(), task: createEscalationTask() })
    await Promise.all([call('task_wait', { taskId: askingId }), waitForFile(cwd, 'long.started')])

    // Set stallTimeoutMs only while both tasks are blocked: before and after, a slow dsh would stall them.
    stack.daemon.configure({ stallTimeoutMs: 500 })
    await stack.restartDaemon()
    const [prompt] = (await call('task_wait', { taskId: askingId })).prompts
    expect(prompt.deadline).toBe(prompt.askedAt + Config.parse({}).promptTimeoutMs)
    expect(
      await runTask(stack, { cwd: stack.createDirectory(), task: model.task(hold(), say('Never.')) }),
    ).toMatchObject({ status: 'error', error: expect.stringContaining('stalled') })
    await stack.daemon.reload({ stallTimeoutMs: undefined })

    writeFileSync(join(cwd, 'long.go'), '')
    await call('prompt_respond', { promptId: prompt.id, decision: 'deny' })
    for (const taskId of [busyId, askingId]) expect((await waitForResult(stack, taskId)).status).toBe('done')
  })

  test('an unanswered prompt is denied after promptTimeoutMs, and the model is notified', async () => {
    await overrideConfig(stack, { promptTimeoutMs: 300 })
    const task = createEscalationTask()
    expect(await runTask(stack, { cwd: stack.createDirectory(), task })).toMatchObject({
      status: 'done',
      evidence: { warnings: ['Rejected: 1 approval.'] },
    })
    expect(model.requestsFor(task).at(-1).text).toContain('No one answered within 300ms')
  })

  test('a task over its time or token budget stops', async () => {
    const createCostlyStep = (name) => ({ ...bash(`touch ${name}`), usage: { input: 600, output: 0 } })
    const [timedOutResult, overBudgetResult] = await Promise.all([
      runTask(stack, {
        cwd: stack.createDirectory(),
        maxDurationMs: 300,
        task: model.task(hold(), say('Never.')),
      }),
      runTask(stack, {
        cwd: stack.createDirectory(),
        maxTokens: 1000,
        task: model.task(createCostlyStep('a'), createCostlyStep('b'), hold(), say('Never.')),
      }),
    ])
    expect(timedOutResult).toMatchObject({ status: 'error', error: 'timed out after 300ms (maxDurationMs)' })
    expect(overBudgetResult).toMatchObject({
      status: 'error',
      error: expect.stringContaining('1000 tokens'),
      usage: { totalTokens: 1200 },
    })
    expect(overBudgetResult.evidence.files).toContainEqual(expect.objectContaining({ path: 'a' }))
  })

  test('a verify command that hangs fails after verifyTimeoutMs', async () => {
    await overrideConfig(stack, { verifyTimeoutMs: 1500 })
    expect(
      await runTask(stack, {
        cwd: stack.createDirectory(),
        task: 'Hello',
        verify: 'echo waiting; sleep 600',
        verifyRetries: 0,
      }),
    ).toMatchObject({
      status: 'error',
      evidence: {
        verify: {
          passed: false,
          exitCode: null,
          attempts: 1,
          outputTail: 'waiting\n[timed out after 1500ms (verifyTimeoutMs)]',
        },
      },
    })
  })

  test('a task that times out reports its changes', async () => {
    const cwd = stack.createDirectory()
    const taskId = await submitTask(stack, { cwd, task: model.task(bash(buildBlockingCommand('slow'))) })
    await waitForFile(cwd, 'slow.started')
    // Set taskTimeoutMs only now, so that it cannot expire before the command starts.
    stack.daemon.configure({ taskTimeoutMs: 300 })
    await stack.restartDaemon()
    expect(await waitForResult(stack, taskId)).toMatchObject({
      status: 'error',
      error: 'timed out after 300ms (taskTimeoutMs)',
      evidence: { files: [{ path: 'slow.started' }] },
    })
  })

  test('taskTtlMs 0 keeps results, and a short one expires them with their keys', async () => {
    const args = { cwd: stack.createDirectory(), task: 'Hello', idempotencyKey: 'reused' }
    const { taskId } = await runTask(stack, args)
    expect((await call('task_list')).tasks.length).toBeGreaterThan(1)
    stack.daemon.configure({ taskTtlMs: 1 })
    await stack.restartDaemon()
    await expect.poll(async () => (await call('task_list')).tasks).toEqual([])
    expect(await submitTask(stack, args)).not.toBe(taskId)
  })
})
