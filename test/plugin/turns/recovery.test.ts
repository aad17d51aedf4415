import { spawn } from 'node:child_process'
import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { beforeAll, describe, expect, test } from 'vitest'
import { MARKER_VARIABLE, ProcessTracker } from '../../../plugin/process-tracker.ts'
import { bash, hold, say, subagent, combineToolCalls } from '../../../scripts/harness/model.ts'
import { writeFiles } from '../../../scripts/harness/system.ts'
import { isAlive, waitForPid, createSleepCommand, useBridge, type TurnParams } from '../bridge.ts'

/** A plugin that blocks a turn between its claim and its first step until dsh exits. */
const BLOCKING_PLUGIN = `
  import { existsSync } from 'node:fs'
  export const apply = (ctx) => void ctx.on('agent/pre-step', ({ agent }, next) =>
    existsSync(agent.session.header.cwd + '/stall') && process.env.STALL ? new Promise(() => {}) : next())`

const bridge = useBridge({ env: { STALL: '1' } }, (baseDirectory) => [
  {
    insert: [
      {
        id: 'blocker',
        name: join(writeFiles(baseDirectory, { 'blocker.mjs': BLOCKING_PLUGIN }), 'blocker.mjs'),
      },
    ],
  },
])
const { model } = bridge
const createCountingScript = () => model.task(bash('echo run >> runs'), say('Counted.'))
const readRunLog = (cwd: string) => readFileSync(join(cwd, 'runs'), 'utf8')

async function reopenAndStart(turn: TurnParams) {
  await bridge.call('session.open', { sessionId: turn.sessionId })
  return bridge.startTurn(turn)
}

describe('after kill -9', () => {
  const cases: Record<string, { turn: TurnParams; cwd: string }> = {}
  const usage = { input: 10, output: 1 }
  const orphanPids: number[] = []
  let firstBootId: string
  let alivePids: number[]
  let unrelatedProcess: ReturnType<typeof spawn>

  async function startCase(
    name: string,
    text: string,
    files = {},
    choice?: Parameters<typeof bridge.createSession>[1],
  ) {
    const { sessionId, cwd } = await bridge.createSession({}, choice)
    writeFiles(cwd, files)
    return (cases[name] = { turn: await bridge.sendMessage(sessionId, text), cwd })
  }

  // All delivery states share one crash.
  beforeAll(async () => {
    await startCase('claimed', createCountingScript(), { stall: '' })
    await bridge.finishTurn((await startCase('completed', createCountingScript())).turn)

    const orphanScript = `setsid ${createSleepCommand('orphan')} > /dev/null 2>&1 & echo run >> runs; ${createSleepCommand('tool')}`
    const proModel = { provider: 'deepseek-official', model: 'deepseek-v4-pro', reasoningEffort: 'low' }
    const interrupted = await startCase('interrupted', model.task(bash(orphanScript)), {}, proModel)
    orphanPids.push(await waitForPid(interrupted.cwd, 'orphan'))

    const barrier = hold()
    const blocked = await startCase('blocker', model.task(barrier, say('Never.')))
    await barrier.reached
    cases.pending = {
      ...blocked,
      turn: await bridge.sendMessage(blocked.turn.sessionId, createCountingScript()),
    }

    const aborted = await startCase('aborted', model.task(hold(), say('Never.')))
    const { sessionId } = aborted.turn
    cases.cancelled = { ...aborted, turn: await bridge.sendMessage(sessionId, 'Cancelled.') }
    await bridge.call('session.abort', { sessionId, keepInbox: false })
    await bridge.finishTurn(aborted.turn)

    const foregroundTask = model.task({ ...bash('exit 4'), usage }, { ...say('Done.'), usage })
    // Blocks the subagent, so that its command runs after its parent's.
    const childBarrier = hold()
    const backgroundTask = model.task(childBarrier, { ...bash(createSleepCommand('child')), usage })
    const delegating = await startCase(
      'delegating',
      model.task(
        { ...subagent(foregroundTask, { run_in_background: false }), usage },
        {
          ...combineToolCalls(subagent(backgroundTask), bash('sleep 300', { run_in_background: true })),
          usage,
        },
        { ...say('Waiting.'), usage },
      ),
    )
    await bridge.waitForStatus(delegating.turn, ({ state }) => state === 'ended')
    childBarrier.release()
    await waitForPid(delegating.cwd, 'child')
    // Reading a live log flushes it.
    await bridge.readEntries(delegating.turn.sessionId)

    const env = {
      PATH: process.env.PATH,
      ...new ProcessTracker('/another/home').getMarkerEnvironment('job/1'),
    }
    unrelatedProcess = spawn('sleep', ['300'], { env, detached: true, stdio: 'ignore' })
    firstBootId = bridge.host.bootId
    bridge.dsh.options.env = {}
    await bridge.dsh.restart()
    alivePids = orphanPids.filter(isAlive)
    await bridge.connect()
    return () => unrelatedProcess.kill()
  })

  test("hello kills the previous dsh's processes, but not those of another home", () => {
    expect(bridge.host.bootId).not.toBe(firstBootId)
    expect(alivePids).toEqual(orphanPids)
    expect(orphanPids.filter(isAlive)).toEqual([])
    expect(readFileSync(`/proc/${unrelatedProcess.pid}/environ`, 'utf8')).toContain(MARKER_VARIABLE)
  })

  test('a claimed message that did not reach the model is redelivered', async () => {
    const { turn, cwd } = cases.claimed
    expect(model.requestsFor(turn.text)).toEqual([])
    expect(await reopenAndStart(turn)).toMatchObject({ turn: 2 })
    expect((await bridge.finishTurn(turn)).ending.kind).toBe('completed')
    expect(readRunLog(cwd)).toBe('run\n')
  })

  test('a pending message runs, once', async () => {
    const { turn, cwd } = cases.pending
    await reopenAndStart(turn)
    expect((await bridge.finishTurn(turn)).text).toBe('Counted.')
    expect(readRunLog(cwd)).toBe('run\n')
  })

  test('a cancelled message stays discarded', async () => {
    expect(await reopenAndStart(cases.cancelled.turn)).toMatchObject({
      state: 'ended',
      ending: { kind: 'discarded' },
    })
  })

  test('a finished message is reported from the log', async () => {
    const { turn, cwd } = cases.completed
    expect(await reopenAndStart(turn)).toMatchObject({ state: 'ended', lost: false, tail: 'Counted.' })
    expect(await bridge.stopTurn(turn)).toMatchObject({
      ending: { kind: 'completed' },
      commands: [{ exitCode: 0 }],
    })
    expect(readRunLog(cwd)).toBe('run\n')
  })

  test('a running turn is interrupted, and a new message continues it with the same model and tools', async () => {
    const { turn, cwd } = cases.interrupted
    expect(await reopenAndStart(turn)).toMatchObject({ ending: { kind: 'interrupted' }, toolRunning: false })
    expect(await bridge.stopTurn(turn)).toMatchObject({
      commands: [{ exitCode: null }],
      stopped: expect.arrayContaining(['process: sleep 300']),
    })
    expect(readRunLog(cwd)).toBe('run\n')
    const text = model.task(say('Continued.'))
    expect((await bridge.runTurn(turn.sessionId, text, { taskId: turn.taskId })).text).toBe('Continued.')
    expect(model.requestsFor(text)[0]).toMatchObject({
      model: 'deepseek-v4-pro',
      body: { reasoning_effort: 'low' },
      tools: model.requestsFor(turn.text)[0].tools,
    })
  })

  test("unfinished work is lost, and the report includes the subagents' stored logs", async () => {
    const { turn } = cases.delegating
    expect(await reopenAndStart(turn)).toMatchObject({
      state: 'ended',
      lost: true,
      unfinished: { subagents: 1, commands: 1, goal: false },
      toolRunning: false,
    })
    const { commands, usage } = await bridge.stopTurn(turn)
    expect(commands).toEqual([
      { command: 'exit 4', exitCode: 4 },
      { command: 'sleep 300', exitCode: null },
      { command: createSleepCommand('child'), exitCode: null },
    ])
    expect(usage).toMatchObject({ inputTokens: 60, outputTokens: 6 })
  })
})

test('after SIGTERM, a running turn is interrupted and a pending message still runs', async () => {
  const [toolSession, requestSession] = [await bridge.createSession(), await bridge.createSession()]
  const barrier = hold()
  const interrupted = [
    await bridge.sendMessage(toolSession.sessionId, model.task(bash(createSleepCommand('tool')))),
    await bridge.sendMessage(requestSession.sessionId, model.task(barrier, say('Never.'))),
  ]
  const pending = await bridge.sendMessage(toolSession.sessionId, createCountingScript())
  await Promise.all([waitForPid(toolSession.cwd, 'tool'), barrier.reached])
  await bridge.restart('SIGTERM')
  expect(bridge.statuses.get(pending.messageId)?.at(-1)?.state).toBe('pending')
  for (const turn of interrupted) {
    expect(bridge.statuses.get(turn.messageId)?.at(-1)?.state).toBe('running')
    expect((await reopenAndStart(turn)).ending?.kind).toBe('interrupted')
    await bridge.stopTurn(turn)
  }
  expect(existsSync(join(toolSession.cwd, 'runs'))).toBe(false)
  await reopenAndStart(pending)
  expect((await bridge.finishTurn(pending)).text).toBe('Counted.')
})
