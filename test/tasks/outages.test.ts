import { beforeAll, describe, expect, test } from 'vitest'
import {
  bash,
  createHttpError,
  hold,
  PROVIDER_FAULTS,
  say,
  subagent,
  summary,
} from '../../scripts/harness/model.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { createTestStack, useStack } from '../support/fixtures.ts'
import { getTaskStatus, readText, runTask, submitTask, waitForResult } from '../support/tasks.ts'
import { createTestReceiver } from '../webhooks/receiver.ts'

describe('with two providers', () => {
  const stack = useStack({ dsh: false, config: { maxConcurrent: 2, maxResumes: 0, stallTimeoutMs: 0 } })
  const { model, call } = stack
  const submitScript = (...script) =>
    submitTask(stack, { task: model.task(...script), cwd: stack.createDirectory() })
  const waitUntilHeld = (taskId) =>
    expect.poll(async () => (await getTaskStatus(stack, taskId)).outage).toBeDefined()
  const failProvider = (reply) => {
    const times: number[] = []
    model.fault = (request) => (request.model === 'other-model' ? undefined : times.push(Date.now()) && reply)
    return times
  }

  beforeAll(async () => {
    const other = {
      api: 'openai-completions',
      baseURL: model.url,
      apiKeyEnv: 'DEEPSEEK_API_KEY',
      models: [{ id: 'other-model' }],
    }
    stack.dsh.options.patch = [{ id: 'llm-pi-ai', disabled: false, config: { providers: { other } } }]
    await stack.startDsh()
  })

  test.each(Object.entries(PROVIDER_FAULTS))(
    'a turn continues where it was after this fault: %s',
    async (_name, reply) => {
      const barrier = hold()
      const cwd = stack.createDirectory()
      const task = model.task(barrier, bash('echo ran >> a'), say('Whole answer.'))
      const billedBefore = model.billedTokenCount
      const taskId = await submitTask(stack, { task, cwd })
      await barrier.reached
      const failureTimes = failProvider(reply)
      barrier.release()
      await expect.poll(() => failureTimes.length).toBeGreaterThanOrEqual(2)
      model.fault = undefined

      const result = await waitForResult(stack, taskId)
      expect(result).toMatchObject({ status: 'done', resumed: 0, assistantTail: 'Whole answer.' })
      expect(result.usage.totalTokens).toBe(model.billedTokenCount - billedBefore)
      expect(readText(cwd, 'a')).toBe('ran\n')
      expect((await call('dsh_status')).outages).toEqual([])
    },
  )

  test('queued tasks stay queued, one request probes after Retry-After, and another provider runs', async () => {
    const barrier = hold()
    const runningIds = await Promise.all([1, 2].map(() => submitScript(barrier, bash('true'), summary())))
    await expect.poll(() => barrier.requestCount).toBe(2)
    const queuedIds = await Promise.all([1, 2, 3].map(() => submitScript(summary())))
    const failureTimes = failProvider({ error: { status: 429, message: 'Slow down', retryAfterSeconds: 3 } })
    barrier.release()
    for (const taskId of runningIds) await waitUntilHeld(taskId)

    const otherTask = {
      task: model.task(summary()),
      cwd: stack.createDirectory(),
      provider: 'other',
      model: 'other-model',
    }
    expect(await runTask(stack, otherTask)).toMatchObject({ status: 'done' })
    await expect.poll(() => failureTimes.length).toBeGreaterThanOrEqual(4)
    expect(failureTimes[2] - failureTimes[0]).toBeGreaterThanOrEqual(3000)
    expect(failureTimes[3] - failureTimes[2]).toBeGreaterThanOrEqual(3000)
    for (const taskId of queuedIds)
      expect(await getTaskStatus(stack, taskId)).toMatchObject({
        status: 'queued',
        outage: { errorCode: 'model_unavailable', error: 'Slow down', needsOperator: false },
      })
    model.fault = undefined
    for (const taskId of [...runningIds, ...queuedIds])
      expect((await waitForResult(stack, taskId)).status).toBe('done')
  })

  test('an empty account ends a wait at once, and shows in the status, CLI, metrics and webhooks', async () => {
    const receiver = await createTestReceiver()
    await receiver.listen()
    await stack.daemon.reload({ webhooks: [{ url: receiver.url, secret: 'x'.repeat(32) }] })
    failProvider(PROVIDER_FAULTS['empty account'])
    const outage = { errorCode: 'model_quota_exceeded', error: 'Insufficient Balance', needsOperator: true }
    const held = await call('agent_run', { task: model.task(summary()), cwd: stack.createDirectory() })
    expect(held).toMatchObject({ status: 'running', outage, next: expect.stringContaining('add credit') })
    const queued = await call('task_inbox', { task: model.task(summary()), cwd: stack.createDirectory() })
    expect(await call('task_wait', { taskIds: [queued.taskId, held.taskId] })).toMatchObject({
      timeout: false,
      unfinished: [{ status: 'queued', outage }, { outage }],
      next: expect.stringContaining('add credit'),
    })
    expect(await call('session_wait', { sessionId: queued.sessionId })).toMatchObject({
      timeout: false,
      status: { task: { outage } },
    })
    expect((await call('dsh_status')).outages).toMatchObject([outage])
    const [wait, status, doctor] = await Promise.all([
      stack.cli('wait', held.taskId),
      stack.cli('status'),
      stack.cli('doctor'),
    ])
    expect(wait).toMatchObject({
      code: 4,
      stdout: expect.stringMatching(/Insufficient Balance\nFix: Add credit/),
    })
    expect(status.stdout).toMatch(/Provider .*Insufficient Balance/)
    expect(doctor.stdout).toMatch(/fail +provider .*Insufficient Balance/)
    const metrics = await stack.fetch('/metrics', { headers: { authorization: `Bearer ${stack.token}` } })
    expect(await metrics.text()).toMatch(/provider_outage\{.*model_quota_exceeded"\} 1\n[^]*jobs_held 1\n/)

    model.fault = undefined
    for (const { taskId } of [held, queued]) expect((await waitForResult(stack, taskId)).status).toBe('done')
    await expect
      .poll(() =>
        receiver.requests.map(({ event }) => event.type).filter((type) => type.startsWith('provider')),
      )
      .toEqual(['provider.unavailable', 'provider.recovered'])
    await stack.daemon.reload({ webhooks: null })
  })

  test('a subagent is held too, past stallTimeoutMs and a restart of the daemon', async () => {
    await stack.daemon.reload({ stallTimeoutMs: 3000 })
    const part = model.task(say('Part done.'))
    let failureCount = 0
    model.fault = ({ marker }) => (part.includes(marker) ? ++failureCount && createHttpError(500) : undefined)
    const billedBefore = model.billedTokenCount
    const taskId = await submitScript(subagent(part), say('Waiting.'), summary())
    await expect.poll(() => failureCount).toBeGreaterThanOrEqual(5)
    await stack.restartDaemon('SIGKILL')
    await waitUntilHeld(taskId)
    model.fault = undefined
    const result = await waitForResult(stack, taskId)
    expect(result).toMatchObject({ status: 'done', resumed: 0 })
    expect(result.usage.totalTokens).toBe(model.billedTokenCount - billedBefore)
    await stack.daemon.reload({ stallTimeoutMs: 0 })
  })

  test('an outage during the compaction after a context overflow holds the task', async () => {
    const replies = {
      turn: [createHttpError(400, "This model's maximum context length is 1000 tokens")],
      compaction: [],
    }
    const { sessionId } = await runTask(stack, {
      task: model.task(say('word '.repeat(3000))),
      newSession: true,
    })
    replies.compaction.push(PROVIDER_FAULTS['server error'])
    model.fault = ({ kind }) => replies[kind].shift()
    expect(await runTask(stack, { task: model.task(summary()), sessionId })).toMatchObject({ status: 'done' })
    expect(replies).toEqual({ turn: [], compaction: [] })
  })

  test('usage includes a compaction', async () => {
    const { sessionId } = await runTask(stack, {
      task: model.task(say('word '.repeat(3000))),
      newSession: true,
    })
    const replies = [createHttpError(400, "This model's maximum context length is 1000 tokens")]
    model.fault = () => replies.shift()
    const billedBefore = model.billedTokenCount
    const { usage } = await runTask(stack, { task: model.task(summary()), sessionId })
    expect([usage.totalTokens, model.billedTokenCount - billedBefore]).toEqual([220, 220])
  })

  test('a held task can be cancelled, and a queued one then probes', async () => {
    failProvider(PROVIDER_FAULTS['server error'])
    const heldId = await submitScript(summary())
    await waitUntilHeld(heldId)
    const queuedId = await submitScript(summary())
    await call('task_cancel', { taskId: heldId })
    expect((await waitForResult(stack, heldId)).status).toBe('cancelled')
    model.fault = undefined
    expect((await waitForResult(stack, queuedId)).status).toBe('done')
  })

  test('a task fails after providerRetryWindowMs', async () => {
    await stack.daemon.reload({ providerRetryWindowMs: 300 })
    failProvider(PROVIDER_FAULTS['server error'])
    expect(await waitForResult(stack, await submitScript(summary()))).toMatchObject({
      status: 'error',
      errorCode: 'model_unavailable',
      error: expect.stringContaining('Server overloaded'),
    })
    model.fault = undefined
  })

  test('a task for one model runs on it, although a task that is queued before it switches the session', async () => {
    const [barrier, cwd] = [hold(), stack.createDirectory()]
    const first = await call('task_inbox', { task: model.task(barrier, summary()), cwd })
    await submitTask(stack, {
      task: model.task(summary()),
      sessionId: first.sessionId,
      provider: 'other',
      model: 'other-model',
    })
    const task = model.task(summary())
    const taskId = await submitTask(stack, { task, cwd })
    const firstModel = (await barrier.reached).model
    barrier.release()
    await waitForResult(stack, taskId)
    expect(model.requestsFor(task).map((request) => request.model)).toEqual([firstModel])
  })
})

test('without a model key a task is held, and it continues after dsh restarts with one', async () => {
  const stack = await createTestStack({
    config: { maxResumes: 0 },
    dsh: { env: { DEEPSEEK_API_KEY: undefined } },
  })
  const { taskId } = await stack.call('agent_run', { task: stack.model.task(summary()) })
  const run = await stack.cli('run', stack.model.task(summary()), '-C', stack.createDirectory())
  expect(run).toMatchObject({ code: 4, stdout: expect.stringContaining('Fix: Set DEEPSEEK_API_KEY') })
  expect((await stack.call('dsh_status')).host).toMatchObject({
    state: 'up',
    modelKey: false,
    pid: stack.dsh.pid,
    version: '0.1.0-rc.8',
  })

  writeFiles(stack.dsh.dshHome, { '.env': 'DEEPSEEK_API_KEY=a-key\n' })
  await stack.restartDsh()
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'done', resumed: 1 })
})
