import { mkdirSync, renameSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { getResultText } from '../../scripts/harness/client.ts'
import { QUICK_RETRIES } from '../../scripts/harness/dsh.ts'
import { useStack } from '../support/fixtures.ts'
import {
  bash,
  edit,
  createEmptyReply,
  hold,
  createHttpError,
  read,
  say,
  subagent,
  summary,
  combineToolCalls,
} from '../../scripts/harness/model.ts'
import { waitForResult, runTask, getTaskStatus, submitTask, readText } from '../support/tasks.ts'

const stack = useStack({ dsh: { patch: [QUICK_RETRIES] } })
const { model, call, callError } = stack

describe('a task', () => {
  test('edits a file and runs a test, and a follow-up sees that conversation', async () => {
    const cwd = stack.createRepository({
      'sum.sh': 'echo $((2 - 2))\n',
      'test.sh': '[ "$(sh sum.sh)" = 4 ]\n',
    })
    const task = model.task(
      'Fix sum.sh',
      bash('sh test.sh'),
      read('sum.sh'),
      edit('sum.sh', '2 - 2', '2 + 2'),
      bash('sh test.sh'),
      summary({ changes: 'sum.sh', verification: 'sh test.sh' }),
    )
    const rawResult = await stack.client.callRaw('agent_run', { task, cwd, context: 'The sign is wrong.' })
    const result = rawResult.structuredContent

    expect(JSON.parse(getResultText(rawResult))).toEqual(result)
    expect(readText(cwd, 'sum.sh')).toBe('echo $((2 + 2))\n')
    expect(result).toMatchObject({
      status: 'done',
      detail: 'summary',
      changes: 'sum.sh',
      leftovers: '',
      toolCallCount: 4,
      toolCallNames: ['bash', 'read', 'edit'],
      model: { provider: 'deepseek-official', model: model.requestsFor(task)[0].model },
      resource: `dsh://sessions/${result.sessionId}/history`,
      evidence: {
        files: [{ path: 'sum.sh', status: 'modified', added: 1, removed: 1 }],
        commands: [
          { command: 'sh test.sh', exitCode: 1 },
          { command: 'sh test.sh', exitCode: 0 },
        ],
        warnings: [],
      },
    })

    const followUp = model.task('And now?', say('All done.'))
    expect(await call('agent_run', { task: followUp, sessionId: result.sessionId })).toMatchObject({
      sessionId: result.sessionId,
      assistantTail: 'All done.',
      toolCallCount: 0,
    })
    expect(model.requestsFor(followUp)[0].text).toMatch(/The sign is wrong[^]*Fix sum\.sh[^]*And now/)
  })

  test('returns its own result when 50 run in 50 directories', async () => {
    const numbers = Array.from({ length: 50 }, (_, index) => String(index))
    const allTaskIds = await Promise.all(
      numbers.map((index) =>
        submitTask(stack, { cwd: stack.createDirectory(), task: model.task(summary({ leftovers: index })) }),
      ),
    )
    const results = []
    for (
      let taskIds = allTaskIds;
      taskIds.length > 0;
      taskIds = allTaskIds.filter((id) => !results.some(({ taskId }) => taskId === id))
    ) {
      results.push(...(await call('task_wait', { taskIds })).results)
    }
    expect(allTaskIds.map((id) => results.find(({ taskId }) => taskId === id).leftovers)).toEqual(numbers)
    await expect.poll(async () => (await call('harness_status')).agentPool.size).toBeLessThanOrEqual(8)
  })

  test.each([
    ['an invalid request', createHttpError(400), /INVALID_REQUEST/, /sessionId/],
    ['an invalid parameter', createHttpError(422), /HTTP_422/, /sessionId/],
    ['an empty answer', createEmptyReply(), /empty/i, /sessionId/],
    ['a blank answer', say(' \n'), /empty/i, /sessionId/],
    ['a truncated answer', { text: 'Half', finish: 'length' }, /max-tokens/, /sessionId/],
  ])(
    'with %s fails, and task_result returns the failure as a normal result',
    async (_case, step, error, next) => {
      const failedResult = await callError('agent_run', {
        task: model.task(step),
        cwd: stack.createDirectory(),
      })
      expect(failedResult).toMatchObject({
        status: 'error',
        error: expect.stringMatching(error),
        next: expect.stringMatching(next),
      })
      for (let pollIndex = 0; pollIndex < 5; pollIndex++)
        expect(await call('task_result', { taskId: failedResult.taskId })).toMatchObject({
          status: 'error',
          error: failedResult.error,
        })
      expect(
        await call('agent_run', { task: model.task(say('Fine.')), sessionId: failedResult.sessionId }),
      ).toMatchObject({ status: 'done' })
    },
  )

  test("is not done until its subagent is, and includes the subagent's usage and evidence", async () => {
    const barrier = hold()
    const cwd = stack.createRepository({ a: '' })
    const usage = { input: 100, output: 10, cached: 5 }
    const child = model.task(
      barrier,
      { ...bash('echo hi > child.txt; exit 3'), usage },
      { ...say('Child done.'), usage },
    )
    const taskId = await submitTask(stack, {
      cwd,
      task: model.task(
        { ...subagent(child), usage },
        { ...summary({}, 'Started it.'), usage },
        { ...summary({ changes: 'child.txt' }), usage },
      ),
    })
    await barrier.reached
    expect(await call('task_wait', { taskId, timeoutMs: 300 })).toMatchObject({
      status: 'running',
      timeout: true,
    })
    barrier.release()
    expect(await waitForResult(stack, taskId)).toMatchObject({
      status: 'done',
      changes: 'child.txt',
      usage: { inputTokens: 500, outputTokens: 50, totalTokens: 575 },
      evidence: { files: [{ path: 'child.txt' }], commands: [{ exitCode: 3 }] },
    })
  })

  test('terminates a background command that is still running after the summary, with a warning', async () => {
    const task = model.task(
      bash('sleep 600', { run_in_background: true }),
      summary({ leftovers: 'a server' }),
    )
    const { status, evidence } = await runTask(stack, { task, cwd: stack.createDirectory() })
    expect(status).toBe('done')
    expect(evidence.warnings).toEqual([expect.stringMatching(/Still running.*sleep 600/)])
  })

  test('with a very large turn respects each size budget, keeps the tail, and paginates the full answer', async () => {
    const repeatLetter = (letter) => letter.repeat(3000)
    const calls = combineToolCalls(
      ...Array.from({ length: 60 }, (_, index) =>
        bash(`echo ${repeatLetter('o')} | tee file-${index}-${'n'.repeat(80)}`),
      ),
    )
    const answer = `${'start 😀 '.repeat(250_000)}the end\n${JSON.stringify({ changes: repeatLetter('c'), verification: repeatLetter('v'), leftovers: repeatLetter('l') })}`
    const { taskId } = await runTask(stack, {
      task: model.task(calls, say(answer)),
      cwd: stack.createDirectory(),
    })
    for (const [detail, budget] of [
      ['summary', 3300],
      ['normal', 9000],
      ['full', 150_000],
    ]) {
      const result = await call('task_result', { taskId, detail })
      expect(JSON.stringify(result).length).toBeLessThanOrEqual(budget)
      expect(result.assistantTail ?? result.assistantText).toMatch(/^….*lll"}$/s)
      expect(result.answerCut).toContain(String(answer.length))
      expect(result.evidence.files.length + (result.evidence.moreFiles ?? 0)).toBe(60)
    }
    let pagedText = ''
    for (let offset = 0; offset !== undefined;) {
      const page = await call('task_result', { taskId, offset })
      pagedText += page.text
      offset = page.nextOffset
    }
    expect(pagedText === answer).toBe(true)
  })
})

describe('waiting', () => {
  test('a wait that times out returns a handle and the next step, and sends progress notifications', async () => {
    const barrier = hold()
    const progress = []
    const args = { task: model.task(barrier, say('Late.')), cwd: stack.createDirectory(), timeoutMs: '200' }
    const handle = await call('agent_run', args, {
      onprogress: (notification) => progress.push(notification),
    })
    expect(handle).toMatchObject({
      // The 200 ms timeout can expire before the task's start is committed.
      status: expect.stringMatching(/^(queued|running)$/),
      sessionId: expect.any(String),
      next: expect.stringContaining('task_wait'),
    })
    expect(progress[0]).toMatchObject({ progress: 1, message: expect.any(String) })
    await barrier.reached
    expect((await getTaskStatus(stack, handle.taskId)).status).toBe('running')
    barrier.release()
    expect((await call('task_wait', { taskId: handle.taskId })).results).toMatchObject([
      { status: 'done', assistantTail: 'Late.' },
    ])
  })

  test('a wait on several tasks returns when the first finishes, and a queued task reports waitingFor', async () => {
    const [slowBarrier, fastBarrier] = [hold(), hold()]
    const cwd = stack.createDirectory({ 'inner/a': '' })
    const first = await submitTask(stack, { cwd, task: model.task(slowBarrier, say('1')) })
    const nestedId = await submitTask(stack, { cwd: join(cwd, 'inner'), task: model.task(say('2')) })
    const independentId = await submitTask(stack, {
      cwd: stack.createDirectory(),
      task: model.task(fastBarrier, say('3')),
    })
    const pendingWait = call('task_wait', { taskIds: JSON.stringify([first, nestedId, independentId]) })
    fastBarrier.release()
    expect(await pendingWait).toMatchObject({
      results: [{ taskId: independentId }],
      unfinished: [
        { taskId: first, status: 'running' },
        {
          status: 'queued',
          waitingFor: `task ${first}, which is writing a directory above or below this one`,
        },
      ],
    })
    slowBarrier.release()
    expect((await waitForResult(stack, nestedId)).status).toBe('done')
  })

  test('a task blocked by an earlier queued task reports its id', async () => {
    const barrier = hold()
    const parent = stack.createDirectory({ 'a/x': '', 'b/x': '' })
    await submitTask(stack, { cwd: join(parent, 'a'), task: model.task(barrier, say('1')) })
    const parentTaskId = await submitTask(stack, { cwd: parent, task: 'Hello' })
    const { taskId, waitingFor } = await call('task_inbox', { cwd: join(parent, 'b'), task: 'Hello' })
    expect(waitingFor).toContain(`task ${parentTaskId}, which is queued ahead`)
    barrier.release()
    expect((await waitForResult(stack, taskId)).status).toBe('done')
  })

  test('a client disconnect ends the wait but not the task, which its idempotency key identifies', async () => {
    const barrier = hold()
    const client = await stack.connect()
    client
      .call('agent_run', {
        task: model.task(barrier, say('Alone.')),
        cwd: stack.createDirectory(),
        idempotencyKey: 'left',
      })
      .catch(() => {})
    await barrier.reached
    await client.close()
    barrier.release()
    const [{ taskId }] = (await call('task_list', { idempotencyKey: 'left' })).tasks
    expect((await waitForResult(stack, taskId)).status).toBe('done')
  })
})

describe('sessions', () => {
  const getSessionId = async (args, tool = 'agent_run') =>
    (await call(tool, { [tool === 'agent_run' ? 'task' : 'message']: 'Hello', ...args })).sessionId

  test('are pooled by directory, model and mode', async () => {
    const cwd = stack.createDirectory()
    const [first, second] = await Promise.all([getSessionId({ cwd }), getSessionId({ cwd: `${cwd}/` })])
    expect(second).toBe(first)
    const otherSessionIds = [
      await getSessionId({ cwd, model: 'deepseek-v4-pro' }),
      await getSessionId({ cwd, sandbox: 'read-only' }),
      await getSessionId({ cwd, newSession: true }),
    ]
    expect(new Set([first, ...otherSessionIds]).size).toBe(4)
    expect(await getSessionId({ cwd })).toBe(otherSessionIds[2])
    expect(await getSessionId({ cwd }, 'session_send')).toBe(otherSessionIds[2])
    expect(await getSessionId({ cwd, mode: 'workspace-write' }, 'session_send')).not.toBe(otherSessionIds[2])
  })

  test('get the model and effort of the call, and are titled from the task', async () => {
    const task = model.task('Why\tdoes a.ts fail? Look closely.', say('Because.'))
    const { sessionId } = await call('agent_run', {
      task,
      cwd: stack.createDirectory(),
      model: 'DeepSeek-V4-Pro',
      reasoningEffort: 'MAX',
    })
    expect(model.requestsFor(task)[0].body).toMatchObject({
      model: 'deepseek-v4-pro',
      reasoning_effort: 'max',
    })
    expect((await call('task_list', { sessionId })).tasks).toMatchObject([{ title: 'Why does a.ts fail' }])

    const followUp = model.task(say('Again.'))
    await call('agent_run', { task: followUp, sessionId, model: 'deepseek-v4-flash' })
    expect(model.requestsFor(followUp)[0].model).toBe('deepseek-v4-flash')
  })

  test('of session_send run concurrently in one directory, with a warning in their evidence', async () => {
    const barrier = hold()
    const cwd = stack.createDirectory()
    const sendMessage = (name) =>
      call('session_send', {
        cwd,
        newSession: true,
        message: model.task(bash(`touch ${name}`), barrier, say('Done.')),
      })
    const results = await Promise.all([sendMessage('a'), sendMessage('b')])
    expect(results[0]).toMatchObject({ status: 'accepted', cwd, inboxDepth: 1, openTurn: null })
    await expect.poll(() => barrier.requestCount).toBe(2)
    barrier.release()
    for (const { taskId } of results)
      expect((await waitForResult(stack, taskId)).evidence.warnings).toEqual([
        expect.stringContaining('at the same time'),
      ])
  })
})

describe('invalid input', () => {
  test.each([
    ['agent_run', { task: ' ' }, 'task must not be empty'],
    ['agent_run', { task: 'x'.repeat(1_000_001) }, 'task must be at most 1000000 characters'],
    ['agent_run', { task: 'x', cwd: 'missing' }, 'does not exist'],
    ['agent_run', { task: 'x', cwd: '..' }, 'cwd not allowed (outside workspaceRoots)'],
    [
      'agent_run',
      { task: 'x', model: 'gpt' },
      'unknown model "gpt". Valid values: deepseek-flash, deepseek-v4-pro, deepseek-v4-flash',
    ],
    ['agent_run', { task: 'x', provider: 'none' }, 'unknown provider'],
    ['agent_run', { task: 'x', reasoningEffort: 'vast' }, 'Valid values: off, low, high, max'],
    ['agent_run', { task: 'x', preset: 'fancy' }, 'unknown preset "fancy". Valid values: standard'],
    ['agent_run', { task: 'x', mode: 'fancy' }, 'unknown mode'],
    ['agent_run', { task: 'x', sessionId: '../../etc' }, 'session not found'],
    ['agent_run', { task: 'x', verify: true }, 'verify must be a string'],
    ['agent_run', { task: 'x', setup: 'npm ci' }, 'needs isolate: true'],
    ['agent_run', { task: 'x', timeoutMs: 'soon' }, 'timeoutMs must be a number'],
    ['session_send', { message: 'x' }, 'sessionId or cwd is required'],
    ['task_result', { taskId: 'nope' }, 'task not found'],
    ['task_cancel', { taskId: 'nope' }, 'task not found'],
    ['task_wait', {}, 'taskId or taskIds is required'],
  ])('%s rejects case %$, and creates no task', async (tool, args, expectedError) => {
    const initialTaskIds = (await call('task_list', { limit: 1 })).tasks.map(({ taskId }) => taskId)
    expect((await callError(tool, args)).error).toContain(expectedError)
    expect((await call('task_list', { limit: 1 })).tasks.map(({ taskId }) => taskId)).toEqual(initialTaskIds)
  })

  test("a session's directory and mode cannot be changed by a follow-up", async () => {
    const { sessionId } = await call('agent_run', { task: 'Hello', cwd: stack.createDirectory() })
    expect(
      (await callError('agent_run', { task: 'x', sessionId, cwd: stack.createDirectory() })).error,
    ).toContain('cwd does not match')
    expect((await callError('agent_run', { task: 'x', sessionId, newSession: true })).error).toContain(
      'contradicts',
    )
    expect((await callError('session_send', { message: 'x', sessionId, mode: 'read-only' })).error).toContain(
      'only on a new session',
    )
  })

  test('a directory replaced by a symlink while its task is queued is rejected at dispatch', async () => {
    const barrier = hold()
    const parent = stack.createDirectory({ 'inner/a': '' })
    await submitTask(stack, { cwd: parent, task: model.task(barrier, say('First.')) })
    const task = model.task(bash('touch escaped'))
    const taskId = await submitTask(stack, { cwd: join(parent, 'inner'), task })
    mkdirSync(join(stack.base, 'outside'))
    renameSync(join(parent, 'inner'), join(parent, 'moved'))
    symlinkSync(join(stack.base, 'outside'), join(parent, 'inner'))
    expect((await getTaskStatus(stack, taskId)).status).toBe('queued')
    barrier.release()
    expect(await waitForResult(stack, taskId)).toMatchObject({
      status: 'error',
      error: expect.stringContaining('outside workspaceRoots'),
    })
    expect(model.requestsFor(task)).toEqual([])
  })
})

test('task_list pages back through every task once', async () => {
  const { done, error, cancelled, active } = (await call('dsh_status')).stats.queue
  const allTaskIds = []
  for (let page = {}; page.truncated || allTaskIds.length === 0;) {
    page = await call('task_list', { limit: 7, before: page.nextBefore })
    allTaskIds.push(...page.tasks.map(({ taskId }) => taskId))
  }
  expect(new Set(allTaskIds).size).toBe(done + error + cancelled + active)
  expect(allTaskIds).toHaveLength(new Set(allTaskIds).size)
})
