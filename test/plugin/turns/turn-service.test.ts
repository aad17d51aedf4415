import { randomUUID } from 'node:crypto'
import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import {
  bash,
  hold,
  createHttpError,
  say,
  stream,
  subagent,
  combineToolCalls,
  tool,
  write,
} from '../../../scripts/harness/model.ts'
import { waitUntil, writeFiles } from '../../../scripts/harness/system.ts'
import { isAlive, isSettled, waitForPid, createSleepCommand, useBridge } from '../bridge.ts'

const bridge = useBridge()
const { model } = bridge
const createCommand = (cwd: string, script: string, overrides = {}) => ({
  id: randomUUID(),
  script,
  workdir: cwd,
  writableRoot: cwd,
  sandbox: 'workspace-write' as const,
  timeoutMs: 30_000,
  ...overrides,
})
/** Returns a command that waits until `file` is non-empty; it is created before it is written. */
const createWaitCommand = (file: string) => `until [ -s ${file} ]; do sleep 0.02; done`

describe('a turn', () => {
  test('reports its text, tools, commands, denials and usage', async () => {
    const { sessionId, cwd } = await bridge.createSession()
    const usage = { input: 100, output: 10, cached: 5 }
    const report = await bridge.runTurn(
      sessionId,
      model.task(
        { ...combineToolCalls(bash('echo one > file'), bash('seq 100000; exit 3')), text: 'Working.', usage },
        {
          ...combineToolCalls(
            bash(`touch ${bridge.baseDirectory}/outside`),
            write(`${bridge.baseDirectory}/outside`, ''),
          ),
          usage,
        },
        { ...bash('sleep 5', { timeoutMs: 50 }), usage },
        { ...say('Finished.'), usage },
      ),
    )
    expect(readFileSync(join(cwd, 'file'), 'utf8')).toBe('one\n')
    expect(report).toMatchObject({
      ending: { kind: 'completed' },
      text: 'Working.\nFinished.',
      toolCallCount: 5,
      toolResultCount: 5,
      toolNames: ['bash', 'write'],
      commandCount: 4,
      sandboxDenials: 2,
      usage: { inputTokens: 400, outputTokens: 40, cacheReadTokens: 20 },
      stopped: [],
    })
    expect(report.commands.map(({ exitCode }) => exitCode)).toEqual([0, 3, 1, null])
  })

  test('runs once despite repeated start and stop calls, and survives a reconnect', async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    const turn = bridge.createTurn(sessionId, model.task(barrier, say('Once.')))
    await Promise.all([bridge.startTurn(turn), bridge.startTurn(turn)])
    await barrier.reached
    await bridge.connect()
    expect(await bridge.startTurn(turn)).toMatchObject({ state: 'running', turn: 1 })
    barrier.release()
    const report = await bridge.finishTurn(turn)
    expect(await bridge.startTurn(turn)).toMatchObject({ state: 'ended', tail: 'Once.' })
    expect(await bridge.stopTurn(turn)).toEqual(report)
    expect(model.requestsFor(turn.text)).toHaveLength(1)
  })

  test('is not delivered if stop precedes start', async () => {
    const { sessionId } = await bridge.createSession()
    const turn = bridge.createTurn(sessionId, 'Too late.')
    expect((await bridge.stopTurn(turn)).ending).toEqual({ kind: 'discarded' })
    expect(await bridge.startTurn(turn)).toMatchObject({ state: 'ended', ending: { kind: 'discarded' } })
    expect(await bridge.readEntries(sessionId)).toEqual([])
    expect((await bridge.stopTurn(bridge.createTurn('unknown', ''))).ending).toEqual({ kind: 'discarded' })
  })

  test('reports a model error as its ending', async () => {
    const { sessionId } = await bridge.createSession()
    const { ending } = await bridge.runTurn(sessionId, model.task(createHttpError(400, 'Bad request')))
    expect(ending).toEqual({
      kind: 'error',
      code: 'INVALID_REQUEST',
      message: expect.stringContaining('Bad request'),
    })
  })

  test('streams a bounded tail, in far fewer notifications than chunks', async () => {
    const { sessionId } = await bridge.createSession()
    const tailReceived = Promise.withResolvers<void>()
    const turn = await bridge.sendMessage(
      sessionId,
      model.task({ ...stream(1000, 2500), openUntil: tailReceived.promise }),
    )
    await bridge.waitForStatus(turn, ({ tail }) => tail.includes('t999 '))
    tailReceived.resolve()
    const { text } = await bridge.finishTurn(turn)
    const statuses = bridge.statuses.get(turn.messageId) ?? []
    expect(
      Math.max(...statuses.filter(({ state }) => state === 'running').map(({ tail }) => tail.length)),
    ).toBe(400)
    expect(statuses.at(-1)?.tail).toBe(text)
    expect(statuses.at(-1)?.activity).toBeGreaterThan(1000)
    expect(statuses.length).toBeLessThan(100)
  })

  test('accepts steering only while it runs', async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    const turn = await bridge.sendMessage(sessionId, model.task(barrier, say('First.'), say('Steered.')))
    await barrier.reached
    const steering = { sessionId, messageId: 'steer-1', text: 'Go left.', target: 'steer' } as const
    await bridge.call('session.post', steering)
    await bridge.call('session.post', steering)
    barrier.release()
    await bridge.waitForStatus(turn, isSettled)
    await expect(bridge.call('session.post', { ...steering, messageId: 'steer-2' })).rejects.toMatchObject({
      code: 'session_idle',
    })
    expect((await bridge.stopTurn(turn)).text).toBe('First.\nSteered.')
    expect(model.requestsFor(turn.text)[1]?.text.match(/Go left/g)).toHaveLength(1)
  })

  test('includes a queued injected message, which prevents release of the agent', async () => {
    const { sessionId } = await bridge.createSession()
    await bridge.call('session.post', {
      sessionId,
      messageId: 'a',
      text: 'Queued note.',
      target: 'next-turn',
    })
    expect(await bridge.getLiveSession(sessionId)).toMatchObject({ running: false, inboxDepth: 1 })
    expect(await bridge.call('session.release', { sessionId })).toEqual({ released: false })
    const task = model.task(say('The answer.'))
    expect((await bridge.runTurn(sessionId, task)).text).toBe('The answer.')
    expect(model.requestsFor(task)[0]?.text).toContain('Queued note.')
  })

  test('runs its prelude once before the first tool call, and not without a tool call', async () => {
    const { sessionId, cwd } = await bridge.createSession()
    const prelude = createCommand(cwd, 'sleep 0.1; echo prelude >> order')
    await bridge.runTurn(sessionId, model.task(say('No tools.')), { prelude })
    expect(existsSync(join(cwd, 'order'))).toBe(false)
    const createToolScript = () =>
      model.task(combineToolCalls(bash('echo tool >> order'), bash('echo tool >> order')))
    await bridge.runTurn(sessionId, createToolScript(), { prelude })
    await bridge.runTurn(sessionId, createToolScript(), { prelude })
    expect(readFileSync(join(cwd, 'order'), 'utf8')).toBe(`prelude\n${'tool\n'.repeat(4)}`)
  })

  test('continues if the prelude cannot start, and kills a running prelude on stop', async () => {
    const { sessionId, cwd } = await bridge.createSession()
    const report = await bridge.runTurn(sessionId, model.task(bash('true')), {
      prelude: createCommand('/missing', 'true'),
    })
    expect(report.commands).toEqual([{ command: 'true', exitCode: 0 }])

    const turn = await bridge.sendMessage(sessionId, model.task(bash('touch ran')), {
      prelude: createCommand(cwd, createSleepCommand('prelude')),
    })
    const pid = await waitForPid(cwd, 'prelude')
    await bridge.stopTurn(turn)
    expect([isAlive(pid), existsSync(join(cwd, 'ran'))]).toEqual([false, false])
  })

  test('denies tools to the agent, its subagents and a turn that injected text starts', async () => {
    const { sessionId, cwd } = await bridge.createSession()
    const barrier = hold()
    const [child, injected] = [model.task(write('child', '')), model.task(write('injected', ''))]
    const task = model.task(
      write('parent', ''),
      subagent(child, { run_in_background: false }),
      barrier,
      say('Mine.'),
    )
    const turn = await bridge.sendMessage(sessionId, task, {
      toolRules: [{ pattern: 'write', denial: 'Not for you.' }],
    })
    await barrier.reached
    await bridge.call('session.post', { sessionId, messageId: 'a', text: injected, target: 'next-turn' })
    barrier.release()
    expect((await bridge.finishTurn(turn)).text).toBe('Mine.')
    for (const script of [task, child, injected]) {
      expect((await waitUntil(() => model.requestsFor(script)[1])).toolResults).toEqual([
        'Error: Tool "write" is denied. Not for you.',
      ])
    }
    expect(['parent', 'child', 'injected'].filter((name) => existsSync(join(cwd, name)))).toEqual([])
  })
})

describe('background work', () => {
  test('a subagent is unfinished until the turn that its notice starts', async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    const usage = { input: 10, output: 1 }
    const child = model.task(barrier, { ...bash('exit 7'), usage }, { ...say('Child done.'), usage })
    const turn = await bridge.sendMessage(
      sessionId,
      model.task(
        { ...subagent(child), usage },
        { ...say('Waiting.'), usage },
        { ...say('All done.'), usage },
      ),
    )
    await bridge.waitForStatus(
      turn,
      ({ state, unfinished }) => state === 'ended' && unfinished.subagents === 1,
    )
    barrier.release()
    expect(await bridge.finishTurn(turn)).toMatchObject({
      text: 'Waiting.\nAll done.',
      commands: [{ command: 'exit 7', exitCode: 7 }],
      usage: { inputTokens: 50, outputTokens: 5 },
    })
    expect(bridge.statuses.get(turn.messageId)?.find(isSettled)?.tail).toContain('All done.')
  })

  test('a background command is unfinished until the turn that its notice starts', async () => {
    const { sessionId, cwd } = await bridge.createSession()
    const turn = await bridge.sendMessage(
      sessionId,
      model.task(
        bash(createWaitCommand('go'), { run_in_background: true }),
        say('Waiting.'),
        say('It ended.'),
      ),
    )
    await bridge.waitForStatus(
      turn,
      ({ state, unfinished }) => state === 'ended' && unfinished.commands === 1,
    )
    writeFiles(cwd, { go: 'now' })
    expect((await bridge.finishTurn(turn)).text).toBe('Waiting.\nIt ended.')
  })

  test('a goal is unfinished until its last round', async () => {
    const { sessionId } = await bridge.createSession()
    const goal = tool('create_goal', { objective: 'Count', max_goal_rounds: 2 })
    const turn = await bridge.sendMessage(sessionId, model.task(goal, say('Set.'), say('One.'), say('Two.')))
    expect((await bridge.finishTurn(turn)).text).toBe('Set.\nOne.\nTwo.')
    expect(bridge.statuses.get(turn.messageId)?.find(isSettled)?.tail).toContain('Two.')
  })

  test('stop clears a goal, and the session accepts a new one', async () => {
    const { sessionId } = await bridge.createSession()
    const barrier = hold()
    const turn = await bridge.sendMessage(
      sessionId,
      model.task(tool('create_goal', { objective: 'A' }), say('Set.'), barrier, say('')),
    )
    await barrier.reached
    expect(await bridge.stopTurn(turn)).toMatchObject({
      ending: { kind: 'aborted', code: 'user' },
      stopped: ['goal'],
    })
    const nextReport = await bridge.runTurn(
      sessionId,
      model.task(tool('create_goal', { objective: 'B', max_goal_rounds: 1 })),
    )
    expect(nextReport.toolResults[0]).toContain('"objective":"B"')
  })

  test.each([
    ['after its turn', say('Leaving.'), 'completed'],
    ['in its turn', bash('sleep 300'), 'aborted'],
  ])(
    'stop %s kills all background work, starts no turn, and allows new subagents',
    async (_when, lastStep, kind) => {
      const { sessionId, cwd } = await bridge.createSession()
      const grandchild = model.task(bash(createSleepCommand('grandchild')))
      const child = model.task(subagent(grandchild), bash(createSleepCommand('child')))
      const backgroundSuffix = '> /dev/null 2>&1 &'
      const orphanScript = `nohup ${createSleepCommand('nohup')} ${backgroundSuffix} setsid ${createSleepCommand('setsid')} ${backgroundSuffix} sleep 300 ${backgroundSuffix} env -i ${createSleepCommand('bare')} ${backgroundSuffix}`
      const turn = await bridge.sendMessage(
        sessionId,
        model.task(
          combineToolCalls(
            subagent(child),
            bash(createSleepCommand('job'), { run_in_background: true }),
            bash(orphanScript),
          ),
          lastStep,
        ),
      )
      const otherSession = await bridge.createSession()
      const otherTurn = await bridge.sendMessage(
        otherSession.sessionId,
        model.task(bash(createSleepCommand('other'))),
      )
      const otherPid = await waitForPid(otherSession.cwd, 'other')
      const pids = await Promise.all(
        ['child', 'grandchild', 'job', 'nohup', 'setsid', 'bare'].map((name) => waitForPid(cwd, name)),
      )
      await bridge.waitForStatus(turn, (status) =>
        kind === 'completed' ? status.state === 'ended' : status.toolCallCount === 4,
      )
      expect(pids.filter(isAlive)).toEqual(pids)

      const report = await bridge.stopTurn(turn)
      expect(pids.filter(isAlive)).toEqual([])
      expect(isAlive(otherPid)).toBe(true)
      expect(report.ending.kind).toBe(kind)
      expect(new Set(report.stopped.map((description) => description.split(':')[0]))).toEqual(
        new Set(['subagent', 'command', 'process']),
      )
      await bridge.stopTurn(otherTurn)
      expect(await bridge.getLiveSession(sessionId)).toMatchObject({ running: false, inboxDepth: 0 })
      expect(await bridge.readEntries(sessionId, 'turn/start')).toHaveLength(1)

      await bridge.runTurn(sessionId, model.task(subagent(model.task(write('again', '')))))
      expect(existsSync(join(cwd, 'again'))).toBe(true)
    },
  )
})

describe('a command', () => {
  test('is sandboxed, and runs once per id', async () => {
    const cwd = bridge.createDirectory()
    const script = `echo run >> runs; printf 输入; echo $WORD >&2; touch ${bridge.baseDirectory}/escaped 2> /dev/null`
    const request = createCommand(cwd, script, { env: { WORD: 'word' } })
    const results = await Promise.all([
      bridge.call('command.run', request),
      bridge.call('command.run', request),
    ])
    results.push(await bridge.call('command.run', request))
    const result = { exitCode: 1, timedOut: false, stdout: '输入', stderr: 'word\n' }
    expect(results).toEqual([result, result, result])
    expect(readFileSync(join(cwd, 'runs'), 'utf8')).toBe('run\n')
  })

  test('has its orphan processes killed', async () => {
    const cwd = bridge.createDirectory()
    await bridge.call(
      'command.run',
      createCommand(
        cwd,
        `setsid ${createSleepCommand('orphan')} > /dev/null 2>&1 & ${createWaitCommand('orphan.pid')}; sleep 0.02`,
      ),
    )
    expect(isAlive(await waitForPid(cwd, 'orphan'))).toBe(false)
  })

  test('has no exit code when it is timed out or cancelled, even before it starts', async () => {
    const cwd = bridge.createDirectory()
    const slowCommand = createCommand(cwd, 'sleep 300', { timeoutMs: 50 })
    expect(await bridge.call('command.run', slowCommand)).toMatchObject({ exitCode: null, timedOut: true })

    const [running, precancelledCommand] = [
      createCommand(cwd, createSleepCommand('running')),
      createCommand(cwd, 'touch early'),
    ]
    const result = bridge.call('command.run', running)
    const pid = await waitForPid(cwd, 'running')
    await bridge.call('command.cancel', running)
    expect(isAlive(pid)).toBe(false)
    expect(await result).toMatchObject({ exitCode: null, timedOut: false })
    await bridge.call('command.cancel', precancelledCommand)
    expect(await bridge.call('command.run', precancelledCommand)).toMatchObject({ exitCode: null })
    expect(existsSync(join(cwd, 'early'))).toBe(false)
  })
})
