import { existsSync, mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { beforeAll, describe, expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import {
  ask,
  bash,
  hold,
  createHttpError,
  say,
  stream,
  subagent,
  summary,
  write,
} from '../../scripts/harness/model.ts'
import { waitUntil } from '../../scripts/harness/system.ts'
import {
  getColumn,
  FLASH_MODEL,
  listSessionIds,
  PRO_MODEL,
  runScript,
  sendScript,
  waitForTurnStart,
} from './support.ts'

const stack = useStack({ config: { maxAgents: 100 } })

describe('reading', () => {
  let sessionId: string
  let cwd: string
  beforeAll(async () => {
    cwd = stack.createDirectory()
    const steps = [write('a.txt', 'a'), bash('echo marker-one'), summary({ changes: 'wrote a.txt' })]
    ;({ sessionId } = await runScript(
      stack,
      { cwd, title: 'Fix the OAuth flow' },
      '修复数据库连接',
      ...steps,
    ))
  })

  test('session_status shows a finished task immediately, with its evidence', async () => {
    const status = await stack.call('session_status', { sessionId })
    expect(status).toMatchObject({
      live: true,
      source: 'live',
      cwd,
      title: 'Fix the OAuth flow',
      agentStatus: 'idle',
      phase: 'idle',
      openTurn: null,
      lastTurn: { turn: 1, reason: { kind: 'completed' } },
      prompts: [],
      changes: 'wrote a.txt',
      verification: '',
      evidence: { files: [{ path: 'a.txt' }], commands: [{ command: 'echo marker-one', exitCode: 0 }] },
    })
    expect(status.lastText).toContain('Done.')
    const { tokens, window, ratio } = status.context
    expect(tokens).toBeGreaterThan(0)
    expect(ratio).toBeCloseTo((100 * tokens) / window, 0)
  })

  test('session_history has user rows, skips empty ones, filters and pages', async () => {
    const { turns, totalEvents } = await stack.call('session_history', { sessionId, limit: 50 })
    const conversationRows = turns.filter(({ source }: { source?: string }) => !source)
    expect(getColumn(conversationRows, 'role').join()).toBe(
      'user,tool_call,tool_result,tool_call,tool_result,assistant,turn_end',
    )
    expect(conversationRows[0].text).toContain('修复数据库连接')
    expect(conversationRows.at(-1).kind).toBe('completed')
    expect(totalEvents).toBeGreaterThan(conversationRows.at(-1).index)

    const calls = await stack.call('session_history', { sessionId, roles: 'Tool_Call', limit: '1' })
    expect(calls.turns).toMatchObject([{ name: 'bash', args: expect.stringContaining('marker-one') }])

    const pagedTurns = []
    let beforeIndex
    do {
      const page = await stack.call('session_history', { sessionId, limit: 2, beforeIndex })
      pagedTurns.unshift(...page.turns)
      beforeIndex = page.nextBeforeIndex
    } while (beforeIndex !== undefined)
    expect(pagedTurns).toEqual(turns)
  })

  test('session_tail filters, and counts the matches that it skips', async () => {
    const fullTail = await stack.call('session_tail', { sessionId, n: 200 })
    expect([fullTail.events[0].text, fullTail.events.at(-1).text]).toEqual([
      'turn 1 start',
      'turn 1 end (completed)',
    ])
    const tools = await stack.call('session_tail', { sessionId, filter: 'tools', n: 2 })
    expect(tools).toMatchObject({ surfaceEvents: 4, returned: 2, skipped: 2 })
    expect(getColumn(tools.events, 'text')).toEqual([expect.stringMatching(/^bash\(.*\)$/), 'marker-one\n'])
    const surfaceTail = await stack.call('session_tail', { sessionId, filter: 'surface', n: 200 })
    expect(new Set(getColumn(surfaceTail.events, 'type'))).toEqual(
      new Set(['turn/start', 'user/message', 'assistant/message', 'turn/end']),
    )

    const sinceSeq = fullTail.events[0].seq
    const newestPage = await stack.call('session_tail', { sessionId, sinceSeq, n: 3 })
    const skippedPage = await stack.call('session_tail', {
      sessionId,
      sinceSeq,
      n: 200,
      beforeSeq: newestPage.events[0].seq,
    })
    expect(skippedPage.returned).toBe(newestPage.skipped)
    expect([...skippedPage.events, ...newestPage.events]).toEqual(fullTail.events.slice(1))
  })

  test('session_read keeps empty messages, and has no turn boundaries', async () => {
    const { events, total, returned } = await stack.call('session_read', { sessionId })
    expect(returned).toBe(total)
    expect(getColumn(events, 'text')).toContain('(no text blocks)')
    expect(getColumn(events, 'type').filter((type) => type.startsWith('turn/'))).toEqual([])
  })

  test('a very long answer is truncated to its tail, and limits do not count chunks', async () => {
    const longSession = await runScript(stack, {}, summary({ changes: 'the end' }, 'x'.repeat(200_000)))
    const status = await stack.call('session_status', { sessionId: longSession.sessionId })
    expect(status.changes).toBe('the end')
    expect(status.lastText).toHaveLength(4000)

    await runScript(stack, { sessionId: longSession.sessionId }, stream(500))
    const tail = await stack.call('session_tail', { sessionId: longSession.sessionId, n: 2 })
    expect(getColumn(tail.events, 'type')).toEqual(['assistant/message', 'turn/end'])
    expect(tail.logEvents).toBeGreaterThan(500)
    expect((await stack.call('session_status', { sessionId: longSession.sessionId })).changes).toBeNull()
  })

  test.each(['oauth', 'AUTH fix', '数据库', '连接', '库', 'ＯＡｕｔｈ'])(
    'session_list finds "%s"',
    async (query) => {
      expect(await listSessionIds(stack, { query })).toEqual([sessionId])
    },
  )

  test.each(['oauth zebra', '接连', '"* OR %_', 'marker-one'])(
    'session_list does not find "%s"',
    async (query) => {
      expect(await stack.call('session_list', { query })).toEqual({ total: 0, sessions: [] })
    },
  )

  test('session_list has the fields of both plugins, newest first, by subtree and in pages', async () => {
    const [innerDirectory, siblingDirectory] = [join(cwd, 'inner'), `${cwd}x`]
    for (const directory of [innerDirectory, siblingDirectory]) mkdirSync(directory)
    const innerSession = await runScript(stack, { cwd: innerDirectory }, 'Tidy up! And more')
    await runScript(stack, { cwd: siblingDirectory })

    const firstPage = await stack.call('session_list', { cwd: `${cwd}/`, limit: 1 })
    expect(firstPage).toMatchObject({ total: 2, truncated: true })
    expect(firstPage.sessions).toMatchObject([
      {
        sessionId: innerSession.sessionId,
        title: expect.stringMatching(/^Tidy up!?$/),
        cwd: innerDirectory,
        source: 'pool',
        agentPreset: 'standard',
        model: FLASH_MODEL,
        mode: { sandbox: 'workspace-write', approval: 'ask', permissionPreset: 'workspace-write' },
        context: { tokens: expect.any(Number) },
      },
    ])
    const secondPage = await stack.call('session_list', { cwd, limit: 1, cursor: firstPage.nextCursor })
    expect(getColumn(secondPage.sessions, 'sessionId')).toEqual([sessionId])
    expect(secondPage.nextCursor).toBeUndefined()
    expect((await stack.callError('session_list', { cwd: stack.base })).error).toContain(
      'outside workspaceRoots',
    )
    expect((await stack.callError('session_list', { query: 'e' })).error).toContain('more than one letter')
    expect((await stack.callError('session_list', { cursor: 'x' })).error).toContain('nextCursor')
  })

  test('workspace_list groups a session on first use, and attach_session checks its path', async () => {
    const { workspaces } = await stack.call('workspace_list')
    const workspace = workspaces.find(({ path }: { path: string }) => path === cwd)
    expect(workspace).toMatchObject({ sessionIds: [sessionId], sessionCount: 1 })
    expect(await stack.call('attach_session', { sessionId })).toMatchObject({
      workspaceId: workspace.id,
      workspacePath: cwd,
      attached: false,
    })
    expect(
      (await stack.callError('attach_session', { sessionId, path: stack.createDirectory() })).error,
    ).toContain('attach failed')
  })
})

describe('waiting', () => {
  test('after session_send, the session is listed as running, and a wait after completion returns immediately', async () => {
    const barrier = hold()
    const { sessionId, taskId } = await sendScript(stack, {}, barrier, summary({ changes: 'first' }))
    expect((await stack.call('session_status', { sessionId })).phase).toBe('running')
    expect(await listSessionIds(stack)).toContain(sessionId)
    await waitForTurnStart(stack, sessionId)
    expect(await stack.call('session_wait', { sessionId, timeoutMs: 30 })).toMatchObject({
      timeout: true,
      next: expect.stringContaining('session_wait'),
      status: { phase: 'running', agentStatus: 'running', openTurn: { turn: 1 } },
    })
    barrier.release()
    await stack.call('task_wait', { taskId })
    expect(await stack.call('session_wait', { sessionId })).toMatchObject({
      timeout: false,
      waitedMs: 0,
      status: { phase: 'idle', changes: 'first' },
    })

    const pendingWait = stack.call('session_wait', { sessionId, sinceTurn: 2 })
    await sendScript(stack, { sessionId }, summary({ changes: 'second' }))
    expect((await pendingWait).status).toMatchObject({
      phase: 'idle',
      lastTurn: { turn: 2 },
      changes: 'second',
    })
  })

  test.each([{}, { sinceTurn: 1 }, { until: 'idle' }])(
    'a wait for %j blocks until verification has finished',
    async (args) => {
      const { sessionId } = await sendScript(
        stack,
        { verify: 'test -f ok' },
        say('Claimed.'),
        bash('touch ok'),
        say('Fixed.'),
      )
      expect((await stack.call('session_wait', { sessionId, ...args })).status).toMatchObject({
        lastText: 'Fixed.',
        task: { status: 'done' },
        evidence: { verify: { passed: true, attempts: 2 } },
      })
    },
  )

  test('a prompt ends every wait', async () => {
    const { sessionId } = await sendScript(stack, {}, ask('Which?', 'a', 'b'))
    for (const kind of ['turn-end', 'idle', 'input']) {
      expect(await stack.call('session_wait', { sessionId, until: kind })).toMatchObject({
        timeout: false,
        next: expect.stringContaining('prompt_respond'),
        status: { phase: 'waiting_input', prompts: [{ type: 'question' }] },
      })
    }
    await stack.call('session_cancel', { sessionId })
  })

  test('a token that cannot respond to prompts is not referred to prompt_respond', async () => {
    const restrictedClient = await stack.connect(
      await stack.createToken('no-respond', '--scope', 'read', '--scope', 'run'),
    )
    const { taskId, next } = await restrictedClient.call('agent_run', {
      cwd: stack.createDirectory(),
      task: stack.model.task(ask('Well?')),
    })
    expect(next).toContain('Ask a person')
    expect(next).not.toContain('prompt_respond')
    await restrictedClient.call('task_cancel', { taskId })
  })

  test('a long answer can be paginated with only the core tools', async () => {
    const answer = `${'word '.repeat(5000)}end`
    const { taskId } = await runScript(stack, {}, say(answer))
    expect((await stack.call('task_wait', { taskId })).results[0].answerCut).toContain(
      'task_wait with offset 0',
    )
    let pagedText = ''
    for (let offset = 0; offset !== undefined;) {
      const page = await stack.call('task_wait', { taskId, offset })
      pagedText += page.text
      offset = page.nextOffset
    }
    expect(pagedText).toBe(answer)
  })

  test('a failed turn is a normal result that includes its cause', async () => {
    const { sessionId } = await sendScript(stack, {}, createHttpError(400, 'No such luck'))
    const { status, next } = await stack.call('session_wait', { sessionId })
    expect(status.lastTurn.reason).toMatchObject({ kind: 'error', error: { code: 'INVALID_REQUEST' } })
    expect(next).toBeTruthy()
  })
})

describe('control', () => {
  test('agent_steer delivers to a task that was just submitted, and starts no turn afterwards', async () => {
    const barrier = hold()
    const { sessionId, taskId, getRequests } = await sendScript(stack, {}, barrier, bash('true'))
    expect(await stack.call('agent_steer', { taskId, message: 'Use tabs.' })).toMatchObject({
      ok: true,
      sessionId,
      mode: 'steer',
      agentStatus: 'running',
    })
    await stack.call('agent_steer', { sessionId, mode: 'inject', message: 'The CI is red.' })
    barrier.release()
    await stack.call('session_wait', { sessionId })
    expect(getRequests().at(-1)?.text).toMatch(/Use tabs\.[^]*The CI is red\./)

    const getSteerError = async (args: object) =>
      (await stack.callError('agent_steer', { message: 'Late', ...args })).error
    expect(await getSteerError({ sessionId })).toContain('is idle')
    expect(await getSteerError({ taskId })).toContain('not running')
    expect(await getSteerError({ taskId: 'nope' })).toContain('task not found')
    expect(await getSteerError({ sessionId, taskId })).toContain('exactly one')
    expect(await getSteerError({})).toContain('exactly one')
    expect((await stack.call('session_status', { sessionId })).lastTurn.turn).toBe(1)
  })

  test.each(['next-turn', 'next-step'])(
    'session_inject at %s starts no turn, and the model receives the message',
    async (target) => {
      const { sessionId } = await runScript(stack, {})
      await stack.call('session_inject', { sessionId, target, message: 'The port is 4711.' })
      expect(await stack.call('session_status', { sessionId })).toMatchObject({
        phase: 'idle',
        lastTurn: { turn: 1 },
      })
      const { request } = await runScript(stack, { sessionId }, say('Noted.'))
      expect(request?.text).toContain('The port is 4711.')
    },
  )

  test.each([false, true])('session_cancel stops the running task, with keepInbox %s', async (keepInbox) => {
    const cwd = stack.createDirectory()
    const runningTask = await sendScript(stack, { cwd }, bash('touch started; sleep 60'))
    const { sessionId } = runningTask
    const queuedTask = await sendScript(stack, { sessionId }, say('Second.'))
    await waitUntil(() => existsSync(join(cwd, 'started')))
    await waitForTurnStart(stack, sessionId)
    expect(await stack.call('session_cancel', { sessionId, keepInbox })).toMatchObject({
      live: true,
      cancelled: true,
      keepInbox,
      openTurn: { turn: 1 },
    })
    const { status } = await stack.call('session_wait', { sessionId, until: 'idle' })
    expect(status.lastTurn.reason.kind).toBe(keepInbox ? 'completed' : 'aborted')
    const { tasks } = await stack.call('task_list', { sessionId })
    expect(getColumn(tasks, 'status')).toEqual(['cancelled', keepInbox ? 'done' : 'cancelled'])
    expect(queuedTask.getRequests()).toHaveLength(Number(keepInbox))
  })

  test('a model switch applies from the next step, keeps history, and moves the session in the pool', async () => {
    const [barrier, cwd] = [hold(), stack.createDirectory()]
    const { sessionId, getRequests } = await sendScript(
      stack,
      { cwd },
      'Remember me',
      barrier,
      bash('true'),
      say('Done.'),
    )
    await barrier.reached
    expect(
      await stack.call('select_model', { sessionId, ...PRO_MODEL, reasoningEffort: 'MAX' }),
    ).toMatchObject({
      ok: true,
      selected: { ...PRO_MODEL, reasoningEffort: 'max' },
    })
    barrier.release()
    await stack.call('session_wait', { sessionId })
    expect(getColumn(getRequests(), 'model')).toEqual([FLASH_MODEL.model, PRO_MODEL.model])
    expect(getRequests()[1]?.body.reasoning_effort).toBe('max')
    expect((await runScript(stack, { cwd, ...PRO_MODEL, reasoningEffort: 'max' })).sessionId).toBe(sessionId)

    expect(
      (await stack.callError('select_model', { sessionId, ...PRO_MODEL, model: 'gpt' })).error,
    ).toContain('select_model failed: unknown model')
    expect((await stack.callError('session_set_model', { sessionId, model: 'gpt' })).error).toContain(
      PRO_MODEL.model,
    )
    expect(await stack.call('session_set_model', { sessionId, model: FLASH_MODEL.model })).toMatchObject({
      oldModel: PRO_MODEL.model,
      newModel: FLASH_MODEL.model,
      newProvider: FLASH_MODEL.provider,
    })
    const { request } = await runScript(stack, { sessionId })
    expect(request).toMatchObject({ model: FLASH_MODEL.model, text: expect.stringContaining('Remember me') })
  })

  test('session_send reports the preset that a session keeps', async () => {
    const { sessionId } = await runScript(stack, {})
    expect(
      await stack.call('session_send', { sessionId, message: 'Hello', preset: 'minimal' }),
    ).toMatchObject({ preset: 'standard' })
  })

  test('rename_session updates the title in session_list and its search index', async () => {
    const { sessionId } = await runScript(stack, { title: 'Aardvark' })
    expect(await stack.call('rename_session', { sessionId, title: '新名字' })).toEqual({
      ok: true,
      sessionId,
      title: '新名字',
    })
    expect(await listSessionIds(stack, { query: '名字' })).toEqual([sessionId])
    expect(await listSessionIds(stack, { query: 'Aardvark' })).toEqual([])
  })

  test('session_fork branches at a finished turn, and leaves the source unchanged', async () => {
    const { sessionId } = await runScript(stack, { ...PRO_MODEL }, 'Plant apples')
    await runScript(stack, { sessionId }, 'Plant beans')
    const fork = await stack.call('session_fork', { sessionId, turn: 1, title: 'Orchard' })
    expect(fork).toMatchObject({ parentSessionId: sessionId, turn: 1 })
    expect((await stack.call('session_list', { query: 'orchard' })).sessions).toMatchObject([
      { sessionId: fork.sessionId, parentSessionId: sessionId },
    ])

    const { request } = await runScript(stack, { sessionId: fork.sessionId }, 'Plant cherries')
    expect(request).toMatchObject({ model: PRO_MODEL.model, text: expect.stringContaining('Plant apples') })
    expect(request?.text).not.toContain('Plant beans')
    expect((await runScript(stack, { sessionId })).request?.text).not.toContain('Plant cherries')
    expect((await stack.call('session_fork', { sessionId })).turn).toBe(3)
    expect((await stack.callError('session_fork', { sessionId, turn: 9 })).error).toContain(
      'no finished turn 9',
    )
  })
})

describe('access', () => {
  const CONTROL_CALLS = {
    agent_steer: { message: 'x', mode: 'inject' },
    session_inject: { message: 'x' },
    select_model: PRO_MODEL,
    session_set_model: { model: PRO_MODEL.model },
    session_fork: {},
  }
  const WRITE_CALLS = { ...CONTROL_CALLS, rename_session: { title: 'x' }, attach_session: {} }
  const READ_CALLS = {
    session_status: {},
    session_wait: {},
    session_history: {},
    session_tail: {},
    session_read: {},
  }

  test("another token's session and its subagent's get the same error as a nonexistent id", async () => {
    const childTask = stack.model.task('Count the quokkas', say('Seven.'))
    const { sessionId } = await runScript(stack, {}, subagent(childTask, { run_in_background: false }))
    const childId = stack.model.requestsFor(childTask)[0]?.sessionId ?? ''
    const otherClient = await stack.connect(await stack.createToken())
    for (const id of [childId, sessionId, '../../state.db']) {
      for (const [tool, args] of Object.entries({ ...WRITE_CALLS, ...READ_CALLS })) {
        const { error } = await otherClient.callError(tool, { sessionId: id, ...args })
        expect(error.replace(id, 'ID'), tool).toMatch(
          /session not found for resume or reading: "ID"\. It is unknown,/,
        )
      }
      expect(await otherClient.call('session_cancel', { sessionId: id })).toMatchObject({
        live: false,
        cancelled: false,
      })
    }
    expect(await otherClient.call('session_list')).toEqual({ total: 0, sessions: [] })
    expect(getColumn((await otherClient.call('workspace_list')).workspaces, 'sessionIds').flat()).toEqual([])

    expect((await stack.call('session_status', { sessionId: childId })).lastText).toBe('Seven.')
    for (const [tool, args] of Object.entries({ ...WRITE_CALLS, session_cancel: {} }))
      expect((await stack.callError(tool, { sessionId: childId, ...args })).error, tool).toContain(sessionId)
  })

  test('an isolated session is listed under its origin, and cannot be forked', async () => {
    const cwd = stack.createRepository({ 'a.txt': 'a' })
    const { sessionId } = await runScript(stack, { cwd, isolate: true }, say('In the clone.'))
    expect((await stack.call('session_list', { cwd })).sessions).toMatchObject([
      { sessionId, cwd, isolated: true },
    ])
    expect((await stack.call('session_status', { sessionId })).lastText).toBe('In the clone.')
    expect((await stack.callError('session_fork', { sessionId })).error).toContain('isolated')
  })
})
