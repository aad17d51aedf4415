import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import {
  ask,
  bash,
  escalate,
  hold,
  createHttpError,
  say,
  subagent,
  combineToolCalls,
  tool,
} from '../../scripts/harness/model.ts'
import { createPlannerPatch } from '../support/planner.ts'
import { waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { useBridge, type BridgeFixture } from './bridge.ts'

const PRO_MODEL = { provider: 'deepseek-official', model: 'deepseek-v4-pro', reasoningEffort: 'low' }
const FLASH_MODEL = { provider: 'deepseek-official', model: 'deepseek-flash' }

describe.each([
  ['UI-less', false],
  ['web', true],
])('the %s profile', (_name, web) => {
  const bridge = useBridge({ web }, createPlannerPatch)
  const { model } = bridge
  const readNotices = async (sessionId: string) =>
    (await bridge.readEvents(sessionId))
      .filter(({ type, data }) => type === 'user/message' && data.source.plugin === 'dsh-sidecar')
      .map(({ data }) => data.source)

  test('hello returns host information with no missing APIs', () => {
    expect(bridge.host).toMatchObject({
      version: '0.1.0-rc.8',
      pid: bridge.dsh.pid,
      web,
      modelKey: true,
      missing: [],
      privateDirs: [bridge.dsh.dshHome, expect.stringMatching(/\/node_modules$/)],
    })
  })

  test('the catalog has models, presets, permissions and tools', async () => {
    const { providers, presets, permissions, defaults } = await bridge.call('catalog.read', {})
    expect(providers[0].models.find(({ id }) => id === PRO_MODEL.model)).toMatchObject({
      contextWindow: 1_048_576,
      reasoningEfforts: expect.arrayContaining([expect.objectContaining({ id: 'low' })]),
    })
    expect(presets.map(({ id }) => id)).toEqual(expect.arrayContaining(['standard', 'minimal']))
    expect(permissions.find(({ id }) => id === 'danger-full-access')?.approval).toBe('never')
    expect(defaults).toMatchObject({
      model: FLASH_MODEL,
      preset: 'standard',
      sandbox: 'workspace-write',
      approval: 'ask',
    })
    const { tools } = await bridge.call('catalog.tools', { preset: 'standard' })
    expect(tools.map(({ name }) => name)).toEqual(expect.arrayContaining(['bash', 'subagent']))
  })

  test('approvals include their command, survive a reconnect, and add notices after all tool results', async () => {
    const { sessionId } = await bridge.createSession()
    const outsideDirectory = bridge.createDirectory()
    const turn = await bridge.sendMessage(
      sessionId,
      model.task(
        combineToolCalls(
          escalate(`touch ${outsideDirectory}/yes`),
          bash('true'),
          escalate(`touch ${outsideDirectory}/no`),
        ),
      ),
    )
    const firstPrompt = await bridge.waitForPrompt(turn)
    expect(firstPrompt).toMatchObject({
      type: 'approval',
      toolName: 'bash',
      escalation: 'danger-full-access',
      arguments: expect.stringContaining('/yes'),
    })
    await bridge.connect()
    expect((await bridge.startTurn(turn)).prompts).toEqual([firstPrompt])
    const sendReply = (promptId: string, reply: object) =>
      bridge.call('prompt.reply', { promptId, reply } as never)
    await expect(sendReply(firstPrompt.id, { kind: 'answer', answers: [] })).rejects.toThrow(
      '"approve" or "reject"',
    )
    await sendReply(firstPrompt.id, { kind: 'approve' })
    await expect(sendReply(firstPrompt.id, { kind: 'approve' })).rejects.toMatchObject({
      code: 'not_found',
    })
    const { prompts } = await bridge.waitForStatus(
      turn,
      ({ prompts }) => prompts[0] && prompts[0].id !== firstPrompt.id,
    )
    await sendReply(prompts[0].id, { kind: 'reject', reason: 'Stay inside.' })

    expect((await bridge.finishTurn(turn)).refusedApprovals).toBe(1)
    expect(['yes', 'no'].map((name) => existsSync(join(outsideDirectory, name)))).toEqual([true, false])
    const { messages } = model.requestsFor(turn.text)[1]
    const laterMessages = messages.slice(messages.findIndex(({ role }) => role === 'assistant') + 1)
    expect(laterMessages.slice(0, 4).map(({ role }) => role)).toEqual(['tool', 'tool', 'tool', 'user'])
    expect(laterMessages.at(-1)?.content).toContain('Stay inside.')
    const sources = await readNotices(sessionId)
    expect(sources.map(({ summary }) => summary[0])).toEqual(['⏳', '✅', '⏳', '✅'])
    expect(sources[0]).toEqual({
      kind: 'plugin',
      plugin: 'dsh-sidecar',
      form: 'notice',
      summary: expect.stringContaining(firstPrompt.id),
    })
  })

  test('questions of an agent or subagent can be answered or rejected', async () => {
    const { sessionId } = await bridge.createSession()
    const child = model.task(ask('Which child?'))
    const turn = await bridge.sendMessage(
      sessionId,
      model.task(ask('Which?', 'Left', 'Right'), subagent(child, { run_in_background: false })),
    )
    const firstPrompt = await bridge.waitForPrompt(turn)
    expect(firstPrompt).toMatchObject({
      questions: [{ question: 'Which?', options: [{ label: 'Left' }, { label: 'Right' }] }],
    })
    const answers = [{ id: 'q1', selected: ['Right'] }]
    await bridge.call('prompt.reply', { promptId: firstPrompt.id, reply: { kind: 'answer', answers } })
    const { prompts } = await bridge.waitForStatus(
      turn,
      ({ prompts }) => prompts[0] && prompts[0].id !== firstPrompt.id,
    )
    await bridge.call('prompt.reply', {
      promptId: prompts[0].id,
      reply: { kind: 'reject', reason: 'Time is up.' },
    })
    await bridge.finishTurn(turn)
    expect(model.requestsFor(turn.text)[1].toolResults).toEqual([JSON.stringify({ answers })])
    expect(model.requestsFor(child)[1].toolResults[0]).toContain('Time is up.')
  })

  test('a plan review is a question prompt', async () => {
    const { sessionId } = await bridge.createSession({
      cwd: writeFiles(bridge.createDirectory(), { plan: '' }),
    })
    const turn = await bridge.sendMessage(
      sessionId,
      model.task(tool('exit_plan_mode', { plan: '# The plan' })),
    )
    const prompt = await bridge.waitForPrompt(turn)
    if (prompt.type !== 'question') throw new Error('Not a question')
    const [{ id, detail, approveLabel = '' }] = prompt.questions
    expect(detail).toBe('# The plan')
    const reply = { kind: 'answer' as const, answers: [{ id, selected: [approveLabel] }] }
    await bridge.call('prompt.reply', { promptId: prompt.id, reply })
    expect((await bridge.finishTurn(turn)).toolResults[0]).toContain('Plan approved')
  })

  test.each([ask('Anyone?'), escalate('true')])(
    'stop cancels a pending prompt, and the next turn receives a notice',
    async (step) => {
      const { sessionId } = await bridge.createSession()
      const turn = await bridge.sendMessage(sessionId, model.task(step))
      await bridge.waitForPrompt(turn)
      expect((await bridge.stopTurn(turn)).ending.kind).toBe('aborted')
      expect((await bridge.runTurn(sessionId, model.task(say('Next.')))).text).toBe('Next.')
      expect((await readNotices(sessionId)).map(({ summary }) => summary[0])).toEqual(['⏳', '❌'])
    },
  )

  test('a model change applies to requests, the system prompt and subagents, and survives agent disposal', async () => {
    const { sessionId } = await bridge.createSession()
    await bridge.runTurn(sessionId, model.task(say('One.')))
    await bridge.call('session.open', { sessionId, model: PRO_MODEL })
    expect(await bridge.call('session.release', { sessionId })).toEqual({ released: true })
    expect((await bridge.call('session.open', { sessionId })).model).toEqual(PRO_MODEL)
    const child = model.task(say('Child.'))
    const task = model.task(subagent(child, { run_in_background: false }))
    await bridge.runTurn(sessionId, task)
    const lastRequest = model.requestsFor(task)[1]
    expect(lastRequest).toMatchObject({ model: PRO_MODEL.model, body: { reasoning_effort: 'low' } })
    expect(lastRequest.messages[0].content).toContain(PRO_MODEL.model)
    expect(model.requestsFor(child)[0].model).toBe(PRO_MODEL.model)

    await bridge.call('session.open', { sessionId, model: FLASH_MODEL })
    const flashTask = model.task(say('Back.'))
    await bridge.runTurn(sessionId, flashTask)
    expect(model.requestsFor(flashTask)[0].model).toBe(FLASH_MODEL.model)
    expect(model.requestsFor(flashTask)[0].body.reasoning_effort).not.toBe('low')
  })

  test('compaction runs once per id, skips an empty session, and is rejected during a turn', async () => {
    const { sessionId } = await bridge.createSession()
    const compactSession = (id = randomUUID()) =>
      bridge.call('session.compact', { sessionId, id, timeoutMs: 30_000 })
    expect((await compactSession()).compaction).toBeNull()
    const barrier = hold()
    const turn = await bridge.sendMessage(sessionId, model.task(barrier, say('Long. '.repeat(2000))))
    await expect(compactSession()).rejects.toMatchObject({ code: 'session_busy' })
    barrier.release()
    await bridge.finishTurn(turn)
    await bridge.runTurn(sessionId, model.task(say('Short.')))
    const id = randomUUID()
    const compactResult = await compactSession(id)
    expect(compactResult.compaction?.summary).toContain('Scripted summary')
    expect(compactResult.after?.tokens).toBeLessThan(compactResult.before?.tokens ?? 0)
    expect(compactResult.after?.window).toBe(1_048_576)
    expect(await compactSession(id)).toEqual(compactResult)
  })

  if (web) describe('in a session shared with a web UI user', () => defineWebUserTests(bridge))
})

function defineWebUserTests(bridge: BridgeFixture) {
  const { model } = bridge
  const { webUser } = bridge.dsh
  const readEndings = async (sessionId: string) =>
    (await bridge.readEntries(sessionId, 'turn/end')).map(({ ending }) => ending?.kind)

  test("a task queues after the user's turn, and excludes its text and prompts", async () => {
    const sessionId = await webUser.createSession(bridge.createDirectory())
    const barrier = hold()
    await webUser.prompt(sessionId, model.task(barrier, { ...escalate('true'), text: 'Theirs.' }))
    await barrier.reached
    const turn = bridge.createTurn(sessionId, model.task(say('Mine.')))
    expect((await bridge.startTurn(turn)).state).toBe('pending')
    barrier.release()
    await waitUntil(async () =>
      (await bridge.readEvents(sessionId)).some(({ type }) => type === 'approval/asked'),
    )
    expect(await bridge.startTurn(turn)).toMatchObject({ state: 'pending', prompts: [] })
    await webUser.cancel(sessionId)
    expect(await bridge.finishTurn(turn)).toMatchObject({ text: 'Mine.', toolCallCount: 0 })
    expect(await bridge.call('session.release', { sessionId })).toEqual({ released: false })
  })

  test("a task runs after the user's turn fails", async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    await webUser.prompt(sessionId, model.task(barrier, createHttpError(400)))
    await barrier.reached
    const turn = await bridge.sendMessage(sessionId, model.task(say('Mine.')))
    barrier.release()
    expect(await bridge.finishTurn(turn)).toMatchObject({ ending: { kind: 'completed' }, text: 'Mine.' })
  })

  test("stopping a queued or finished task does not abort the user's turn", async () => {
    const { sessionId } = await bridge.createSession()
    const [taskBarrier, userBarrier] = [hold(), hold()]
    const endedTurn = await bridge.sendMessage(sessionId, model.task(taskBarrier, say('Mine.')))
    await webUser.prompt(sessionId, model.task(userBarrier, say('Theirs.')))
    taskBarrier.release()
    await userBarrier.reached
    expect(await bridge.finishTurn(endedTurn)).toMatchObject({ ending: { kind: 'completed' }, text: 'Mine.' })
    const queuedTurn = await bridge.sendMessage(sessionId, 'Never runs.')
    expect((await bridge.stopTurn(queuedTurn)).ending.kind).toBe('discarded')
    userBarrier.release()
    await expect.poll(() => readEndings(sessionId)).toEqual(['completed', 'completed'])
  })

  test("the user's queued message runs after a task's turn is stopped", async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    const turn = await bridge.sendMessage(sessionId, model.task(barrier, say('Never.')))
    await barrier.reached
    await webUser.prompt(sessionId, model.task(say('Theirs.')))
    expect(await bridge.stopTurn(turn)).toMatchObject({ ending: { kind: 'aborted' }, text: '' })
    await expect.poll(() => readEndings(sessionId)).toEqual(['aborted', 'completed'])
  })

  test('a task that the user cancels during a model request ends as aborted', async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    const turn = await bridge.sendMessage(sessionId, model.task(barrier, say('Never.')))
    await barrier.reached
    await webUser.cancel(sessionId)
    expect((await bridge.finishTurn(turn)).ending).toEqual({ kind: 'aborted', code: 'user' })
  })

  test("a task's model override applies until the user selects another model", async () => {
    const sessionId = await webUser.createSession(bridge.createDirectory())
    await bridge.call('session.open', { sessionId, model: PRO_MODEL })
    const task = model.task(bash('true'), say('Mine.'))
    await bridge.runTurn(sessionId, task)
    expect(model.requestsFor(task).map(({ model }) => model)).toEqual([PRO_MODEL.model, PRO_MODEL.model])
    expect(model.requestsFor(task)[0].messages[0].content).toContain(PRO_MODEL.model)

    await bridge.dsh.callApi('session.selectModel', { sessionId, ...FLASH_MODEL })
    const userScript = model.task(say('Theirs.'))
    await webUser.prompt(sessionId, userScript)
    expect((await waitUntil(() => model.requestsFor(userScript)[0])).model).toBe(FLASH_MODEL.model)
  })
}
