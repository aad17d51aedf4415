import { readFileSync } from 'node:fs'
import { beforeEach, expect, test, vi } from 'vitest'
import { createRuntime } from '../../../plugin/runtime.ts'
import { createRpcServer } from '../../../plugin/rpc/rpc-server.ts'
import { MessageTracker } from '../../../plugin/turns/message-tracker.ts'
import { getOutageKind } from '../../../shared/model-requests.ts'
import type { Method, Params, Result } from '../../../shared/bridge.ts'
import {
  createAssistantMessage,
  createTextBlocks,
  createToolCall,
  createEvent,
  createLog,
  createMessage,
  createClaimEvent,
  createCompletedTurn,
  createInsertEvent,
  createTurnEnd,
  createTurnStart,
} from '../events.ts'
import { MODEL, MockAgent, MockDsh } from '../mock-dsh.ts'

const create = { cwd: '/work', preset: 'ptc', sandbox: 'read-only', approval: 'ask' } as const
const turn = { sessionId: 'a', taskId: 'task', messageId: 'message', text: 'Work.', toolRules: [] }
const createToolRoleResult = (toolCallId: string, text: string) =>
  createEvent('tool/result', { message: { role: 'tool', toolCallId, content: createTextBlocks(text) } })

let host: MockDsh
let agent: MockAgent
let callMethod: <M extends Method>(method: M, params: Params<M>) => Promise<Result<M>>

beforeEach(async () => {
  host = new MockDsh()
  const server = createRpcServer(createRuntime(host.ctx, '/newer/home').handlers, async () => {})
  callMethod = async (method, params) => {
    const response = await server.receive({ jsonrpc: '2.0', id: 1, method, params })
    if (response?.error) throw response.error
    return response?.result
  }
  await callMethod('session.open', { sessionId: 'a', create })
  ;[agent] = host.liveAgents.values()
  await callMethod('turn.start', turn)
})

test('hello reports no missing required API, and lists missing APIs by name', async () => {
  const { missing } = await callMethod('hello', { protocol: 1 })
  expect(missing.filter(({ required }) => required)).toEqual([])
  expect(missing).toContainEqual({ name: 'tokenMeter.measure', required: false })
  Reflect.deleteProperty(host.services.shell, 'execute')
  expect((await callMethod('hello', { protocol: 1 })).missing).toContainEqual({
    name: 'shell.run|execute',
    required: true,
  })
})

test('setup gets its agent as an argument, and a live log is read through snapshotEvents', async () => {
  expect(await callMethod('session.open', { sessionId: 'a' })).toMatchObject({
    mode: { sandbox: 'read-only' },
    model: MODEL,
  })
})

test('stored logs are listed, and read through a handle that is closed', async () => {
  const checkpointMessage = createMessage('summary', 'So far.', { kind: 'compact-checkpoint' })
  const replacementEvent = {
    ...createEvent('user/message', checkpointMessage),
    surfaceOp: { op: 'replace', startSeq: 0, endSeq: 1 },
  }
  host.storedLogs.set(
    'old',
    createLog([createEvent('system/message'), createEvent('assistant/attempt'), replacementEvent], {
      id: 'old',
      version: 4,
    }),
  )
  expect((await callMethod('log.list', {})).sessions).toContainEqual({
    header: expect.objectContaining({ sessionId: 'old', format: 4 }),
    revision: 'r1',
  })
  const { entries } = await callMethod('log.read', { sessionId: 'old', fromSeq: 0 })
  expect(entries).toMatchObject([{ seq: 2, text: 'So far.', source: 'compact-checkpoint' }])
  expect(host.openHandleCount).toBe(0)
})

test('a session that another process owns fails with session_busy, not not_found', async () => {
  host.lockedSessionIds.add('locked')
  await expect(callMethod('session.open', { sessionId: 'locked', create })).rejects.toMatchObject({
    data: 'session_busy',
  })
  await expect(callMethod('session.open', { sessionId: 'unknown' })).rejects.toMatchObject({
    data: 'not_found',
  })
})

test('stream frames update the tail and the activity count', async () => {
  const { activity } = await callMethod('turn.start', turn)
  host.emit('agent/assistant-stream', { agent, frame: { type: 'start' } })
  host.emit('agent/assistant-stream', {
    agent,
    frame: { type: 'chunk', chunk: { type: 'text-delta', text: 'Hi' } },
  })
  expect(await callMethod('turn.start', turn)).toMatchObject({ tail: 'Hi', activity: activity + 2 })
})

test.each(['error', 'forked'])(
  'a turn that ends as %s before its user/message is reported, not sent again',
  async (kind) => {
    agent.endTurn(kind)
    expect(await callMethod('turn.start', turn)).toMatchObject({ state: 'ended', ending: { kind } })
  },
)

test("the catalog resolves each permission's sandbox, and hard-codes no preset or model", async () => {
  expect(await callMethod('catalog.read', {})).toMatchObject({
    presets: [{ id: 'ptc' }, { id: 'old', broken: 'A row is missing.' }],
    permissions: [{ id: 'auto', sandbox: 'danger-full-access' }],
    defaults: { preset: 'ptc', model: MODEL },
  })
})

test("a preset's tools come from a scope that is released", async () => {
  expect((await callMethod('catalog.tools', { preset: 'ptc' })).tools).toMatchObject([
    { name: 'tool of ptc' },
  ])
  expect(host.openHandleCount).toBe(0)
})

test('a fork is created from session data, and is idempotent', async () => {
  const source = createLog(createCompletedTurn(1, createMessage('first'), createAssistantMessage('One.')), {
    id: 'source',
    version: 3,
  })
  host.storedLogs.set('source', source)
  await callMethod('session.fork', { sessionId: 'source', forkId: 'fork' })
  const [, meta, history] = host.services.sessionData.create.mock.lastCall ?? []
  expect([meta, history]).toMatchObject([{ isSeeded: true }, { inheritedEventCount: source.events.length }])
  expect(meta).not.toHaveProperty('seedLength')
  const { handlers } = createRuntime(host.ctx, '/newer/home')
  expect(await handlers['session.fork']({ sessionId: 'source', forkId: 'fork' })).toEqual({ turn: 1 })
})

test('questions need no provider slot, and notices use a named source kind', async () => {
  const { userQuestions } = host.services
  const questions = [{ id: 'q', question: 'Which?' }]
  expect(await userQuestions.ask({ questions })).toEqual({ answers: ['from the waterfall'] })
  const answerPromise = userQuestions.ask({ agent, questions })
  const [{ id }] = (await callMethod('turn.start', turn)).prompts
  await callMethod('prompt.reply', { promptId: id, reply: { kind: 'answer', answers: [] } })
  expect(await answerPromise).toEqual({ answers: [] })
  expect(agent.inbox.nextStep[0].source).toEqual({
    kind: 'plugin:dsh-sidecar',
    form: 'notice',
    summary: expect.any(String),
  })
})

test('commands run through shell.execute', async () => {
  const command = {
    id: 'c',
    script: 'true',
    workdir: '/',
    writableRoot: '/',
    sandbox: 'read-only',
    timeoutMs: 1,
  } as const
  expect(await callMethod('command.run', command)).toMatchObject({ exitCode: 0, stdout: 'ran true' })
})

test('a promoted command has no exit code, is unfinished, and is killed without waking the agent', async () => {
  agent.appendEvents(
    createToolCall('1', 'bash', { command: 'false' }),
    createToolRoleResult('1', '[exit code: 1]'),
    createToolCall('2', 'bash', { command: 'slow' }),
  )
  host.jobs.push({ id: 'bash-1', kind: 'bash', label: 'slow', status: 'running', owner: agent.id })
  host.emit('tools/result', { agent }, { value: { kind: 'promoted', jobId: 'bash-1' } })
  agent.appendEvents(createToolRoleResult('2', 'output\n[still running after 60000ms]'))
  agent.endTurn()
  expect((await callMethod('turn.start', turn)).unfinished.commands).toBe(1)
  expect(await callMethod('turn.stop', turn)).toMatchObject({
    commands: [{ exitCode: 1 }, { exitCode: null }],
    stopped: ['command: slow'],
  })
  expect(host.jobs[0].status).toBe('killed')
  expect(agent.session.snapshotEvents().at(-1)?.type).toBe('turn/end')
})

test('a subagent is stopped without draining its parent', async () => {
  const meta = { origin: 'subagent', parentSession: agent.id }
  const { agent: child } = await host.services.agents.create({
    sessionId: 'child',
    meta,
    setup: async () => {},
  })
  host.emit('subagent/start', { id: child.id })
  child.cancel.mockImplementation(() => void setImmediate(() => host.emit('subagent/end', { id: child.id })))
  expect((await callMethod('turn.stop', turn)).stopped).toEqual(['subagent: child'])
  expect(host.services.subagents.drainDescendants).not.toHaveBeenCalled()
})

test("a model is chosen through agent.model, and a person's later choice is reported", async () => {
  const model = { ...MODEL, model: 'deepseek-v4-pro' }
  await callMethod('session.open', { sessionId: 'a', model })
  expect(agent.model.current()).toEqual(model)
  agent.model.select(MODEL)
  expect((await callMethod('session.open', { sessionId: 'a' })).model).toEqual(MODEL)
})

test('agent/request-finish holds a failed request, and passes on a successful one', async () => {
  const [listener] = host.listeners('agent/request-finish')
  const finishRequest = (reason: object) =>
    listener({ agent, config: MODEL, reason, signal: new AbortController().signal }, async () => 'next')
  expect(await finishRequest({ kind: 'stop' })).toBe('next')
  const actionPromise = finishRequest({
    kind: 'error',
    failure: { code: 'RATE_LIMIT', providerRetryAfterMs: 7 },
  })
  const [request] = (await callMethod('turn.start', turn)).heldRequests
  expect(request).toMatchObject({ provider: MODEL.provider, kind: 'rate_limit', retryAfterMs: 7 })
  await callMethod('model.resolve', { requestId: request.id, retry: true })
  expect(await actionPromise).toEqual({ kind: 'retry' })
})

test.each([
  ['ACCOUNT_QUOTA', '', 'quota'],
  ['ACCOUNT_TOKEN_INVALID', '', 'auth'],
  ['CONTENT_REFUSED', '', undefined],
  ['MALFORMED_RESPONSE', 'DeepSeek Messages stream: unsupported stop reason refusal', undefined],
  ['MALFORMED_RESPONSE', 'DeepSeek Messages stream: tool input is invalid JSON', undefined],
  ['MALFORMED_RESPONSE', 'DeepSeek Messages stream: event precedes message_start', 'unavailable'],
])('the outage kind of %s "%s" is %s', (code, message, expected) => {
  expect(getOutageKind({ code, message })).toBe(expected)
})

test('commands that run_code starts are reported, with their live exit code', async () => {
  host.emit('tools/result', { agent, callId: 'live' }, { value: { exitCode: 0 } })
  const content = createTextBlocks('[exit code: 5]')
  for (const subCallId of ['live', 'logged'])
    agent.appendEvents(
      createEvent('tool/ptc-dispatch', {
        subCallId,
        name: 'bash',
        arguments: { command: subCallId },
        content,
      }),
    )
  expect((await callMethod('turn.stop', turn)).commands).toEqual([
    { command: 'live', exitCode: 0 },
    { command: 'logged', exitCode: 5 },
  ])
})

test.each([
  ['Your command timed out after 300 seconds or experienced an OOM error. Below is partial output:\nx', null],
  ['x\n[Command finished with exit code 2]', 2],
])("the persistent shell's result %j has the exit code %s", async (text, exitCode) => {
  agent.appendEvents(createToolCall('1', 'bash', { command: 'x' }), createToolRoleResult('1', text))
  expect((await callMethod('turn.stop', turn)).commands).toMatchObject([{ exitCode }])
})

test("a workspace's path is the main directory of its environment", async () => {
  expect((await callMethod('workspace.list', {})).workspaces).toMatchObject([{ id: 'local', path: '/work' }])
})

test('a replayed log identifies a named subagent and a promoted command', () => {
  const log = createLog([
    createInsertEvent(createMessage('m')),
    createTurnStart(1),
    createClaimEvent(),
    createEvent('subagent/catalog', { childId: 'child-id', name: 'reviewer' }),
    createToolRoleResult('1', 'started subagent reviewer'),
    createToolRoleResult(
      '2',
      'x\n[still running after 5ms; moved to background job bash-0a]\nIt keeps running.',
    ),
  ])
  const { subagents, jobs } = MessageTracker.fromLog('m', log)
  expect([...subagents.keys(), ...jobs.keys()]).toEqual(['child-id', 'bash-0a'])
})

test.each([
  ['error', false],
  ['interrupted', true],
])(
  'a message that a turn returns to the inbox before it ends as %s needs delivery: %s',
  (kind, needsDelivery) => {
    const insertEvent = createInsertEvent(createMessage('m'))
    const log = createLog([
      insertEvent,
      createTurnStart(1),
      createClaimEvent(),
      insertEvent,
      createTurnEnd(1, kind),
    ])
    const tracker = MessageTracker.fromLog('m', log)
    expect([tracker.delivery, tracker.ending?.kind, tracker.needsDelivery]).toEqual([
      'claimed',
      kind,
      needsDelivery,
    ])
  },
)

test('the package has no peer dependency on a dsh package', () => {
  const manifest = JSON.parse(readFileSync(new URL('../../../package.json', import.meta.url), 'utf8'))
  expect(
    Object.keys(manifest.peerDependencies ?? {}).filter((name) => name.startsWith('@deepseek-ai/')),
  ).toEqual([])
})

test('session.open fails and registers no agent if the mode cannot be logged', async () => {
  vi.spyOn(MockAgent.prototype, 'appendEvents').mockImplementationOnce(() => {
    throw new Error('The event was rejected.')
  })
  await expect(callMethod('session.open', { sessionId: 'b', create })).rejects.toMatchObject({
    message: expect.stringContaining('The event was rejected.'),
  })
  expect(host.liveAgents.has('b')).toBe(false)
})

test("a failed lookup of a model's context window is retried", async () => {
  Object.assign(host.services.llm, {
    listProviders: () => [{ id: 'p', name: 'P' }],
    listModels: async () => [{ id: 'm', name: 'M' }],
    resolveModelInfo: vi
      .fn(async () => ({ context: { contextWindow: 1000 } }))
      .mockRejectedValueOnce(new Error('Not now.')),
  })
  const readContextWindow = async () =>
    (await callMethod('catalog.read', {})).providers[0].models[0].contextWindow
  expect([await readContextWindow(), await readContextWindow()]).toEqual([null, 1000])
})
