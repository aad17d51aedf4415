import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { existsSync, rmSync, statSync } from 'node:fs'
import { connect } from 'node:net'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { WebSocket } from 'ws'
import { hashSecret, getSecretHashPath, getBridgeSocketPath } from '../../../shared/home.ts'
import { Dsh } from '../../../scripts/harness/dsh.ts'
import { ask, bash, hold, say, stream } from '../../../scripts/harness/model.ts'
import { waitUntil, writeFiles } from '../../../scripts/harness/system.ts'
import { useBridge } from '../bridge.ts'

/** A plugin that reloads the sidecar plugin on SIGUSR2, as a config change does. */
const RELOAD_PLUGIN = `
  export const apply = (ctx) => void process.on('SIGUSR2', () =>
    [...ctx.get('loader').entries()].find(({ options }) => options.id === 'sidecar').fiber.restart())`

const bridge = useBridge({}, (baseDirectory) => [
  { id: 'sidecar', config: { port: 1 } },
  {
    insert: [
      {
        id: 'reloader',
        name: join(writeFiles(baseDirectory, { 'reloader.mjs': RELOAD_PLUGIN }), 'reloader.mjs'),
      },
    ],
  },
])
const { model } = bridge
const NOT_FOUND_ERROR = { code: 'not_found' }

describe('the socket', () => {
  function openWebSocket(authorization?: string) {
    const socket = new WebSocket('ws://bridge/', {
      createConnection: () => connect(getBridgeSocketPath(bridge.home)),
      headers: authorization ? { authorization } : {},
    })
    return once(socket, 'open')
  }

  test('rejects an invalid secret without closing the active connection', async () => {
    writeFiles(bridge.home, { 'bridge.proof': hashSecret('secret') })
    for (const header of [undefined, 'Bearer wrong', `Bearer ${hashSecret('secret')}`, 'secret']) {
      await expect(openWebSocket(header)).rejects.toThrow('401')
    }
    rmSync(getSecretHashPath(bridge.home))
    await expect(openWebSocket('Bearer secret')).rejects.toThrow('401')
    expect(await bridge.call('session.live', {})).toEqual({ sessions: [] })
    expect(statSync(getBridgeSocketPath(bridge.home)).mode & 0o777).toBe(0o600)
  })

  test('replaces the active connection with a new one', async () => {
    const { connection: oldConnection, host } = bridge
    await bridge.connect()
    await oldConnection.closed
    expect(bridge.host.bootId).toBe(host.bootId)
  })

  test('reports invalid parameters and unknown config keys', async () => {
    await expect(bridge.call('log.read', { sessionId: 'a', fromSeq: -1 })).rejects.toThrow('fromSeq')
    expect(bridge.host.strayKeys).toEqual(['port'])
    expect(bridge.dsh.log).toContain("Ignoring port on the plugin's row")
  })

  test('is not taken over by a second dsh, which keeps running', async () => {
    const second = new Dsh({
      home: bridge.createDirectory(),
      model,
      patch: [{ id: 'sidecar', config: { home: bridge.home } }],
    })
    onTestFinished(() => second.stop())
    await second.launch()
    await second.waitUntil(
      () => second.log.includes('Another process holds'),
      'it logged the socket conflict',
    )
    await bridge.connect()
    expect([bridge.host.pid, second.isRunning]).toEqual([bridge.dsh.pid, true])
  })

  test('reopens after a plugin reload, preserving the turn and its prompt', async () => {
    const { sessionId } = await bridge.createSession()
    const turn = await bridge.sendMessage(sessionId, model.task(ask('Still there?'), say('Yes.')))
    const prompt = await bridge.waitForPrompt(turn)
    const { bootId } = bridge.host
    bridge.dsh.sendSignal('SIGUSR2')
    await bridge.connection.closed
    await waitUntil(() =>
      bridge.connect().then(
        () => true,
        () => false,
      ),
    )
    expect(bridge.host.bootId).toBe(bootId)
    expect((await bridge.startTurn(turn)).prompts).toEqual([prompt])
    await bridge.call('prompt.reply', { promptId: prompt.id, reply: { kind: 'reject', reason: '' } })
    expect((await bridge.finishTurn(turn)).text).toBe('Yes.')
  })
})

describe('a session', () => {
  test('is created once by concurrent calls, with its mode, title and workspace', async () => {
    const mode = { preset: 'standard', sandbox: 'read-only', approval: 'never' } as const
    const spec = {
      sessionId: randomUUID(),
      create: { ...mode, cwd: bridge.createDirectory(), title: 'A title' },
    }
    const { sessionId, create } = spec
    const [first, second] = await Promise.all([
      bridge.call('session.open', spec),
      bridge.call('session.open', spec),
    ])
    expect(first).toMatchObject({ cwd: create.cwd, mode, live: { held: true, running: false } })
    expect(second).toEqual(first)
    await bridge.runTurn(sessionId, model.task(bash('touch file')))
    expect(existsSync(join(create.cwd, 'file'))).toBe(false)
    expect((await bridge.call('log.read', { sessionId, fromSeq: 0 })).settings).toMatchObject({
      ...mode,
      title: 'A title',
    })
    await expect
      .poll(async () => (await bridge.call('workspace.list', {})).workspaces)
      .toContainEqual(expect.objectContaining({ path: create.cwd, sessionIds: [sessionId] }))
    expect(await bridge.call('workspace.attach', { sessionId, path: create.cwd })).toMatchObject({
      attached: false,
    })
  })

  test('is resumed, not recreated, if dsh has stored it', async () => {
    const mode = { preset: 'standard', sandbox: 'read-only', approval: 'never' } as const
    const spec = { sessionId: randomUUID(), create: { ...mode, cwd: bridge.createDirectory() } }
    await bridge.call('session.open', spec)
    await bridge.runTurn(spec.sessionId, model.task(say('One.')))
    expect(await bridge.call('session.release', { sessionId: spec.sessionId })).toEqual({ released: true })
    await bridge.call('session.open', spec)
    await bridge.runTurn(spec.sessionId, model.task(say('Two.')))
    expect(await bridge.readEntries(spec.sessionId, 'assistant/message')).toMatchObject([
      { text: 'One.' },
      { text: 'Two.' },
    ])
  })

  test('is read up to its request while the model streams', async () => {
    // A generated title would be logged between the chunks.
    const { sessionId } = await bridge.createSession({ title: 'Streaming' })
    const turn = await bridge.sendMessage(sessionId, model.task(stream(100_000, 1000)))
    await bridge.waitForStatus(turn, ({ tail }) => tail !== '')
    const { lines } = await bridge.call('log.raw', { sessionId, fromSeq: 0, limit: 500 })
    expect(JSON.parse(lines.at(-1) ?? '').type).toBe('request/context')
    await bridge.call('turn.stop', turn)
    expect(await bridge.readEntries(sessionId, 'turn/end')).toHaveLength(1)
  })

  test('fails to open if its id, preset or provider is unknown', async () => {
    await expect(bridge.call('session.open', { sessionId: 'unknown' })).rejects.toMatchObject(NOT_FOUND_ERROR)
    await expect(bridge.call('log.read', { sessionId: '../unknown', fromSeq: 0 })).rejects.toMatchObject(
      NOT_FOUND_ERROR,
    )
    await expect(bridge.createSession({ preset: 'no-such-preset' })).rejects.toThrow('no-such-preset')
    await expect(bridge.createSession({}, { provider: 'nobody', model: 'x' })).rejects.toMatchObject(
      NOT_FOUND_ERROR,
    )
  })

  test('is released only when idle, is read without being resumed, and keeps its mode', async () => {
    const { sessionId } = await bridge.createSession({ preset: 'minimal', sandbox: 'read-only' })
    const barrier = hold()
    const turn = await bridge.sendMessage(sessionId, model.task('Hello.', barrier, say('Hi.')))
    expect(await bridge.call('session.release', { sessionId })).toEqual({ released: false })
    barrier.release()
    await bridge.finishTurn(turn)
    expect(await bridge.call('session.release', { sessionId })).toEqual({ released: true })
    await expect
      .poll(() => bridge.sessionChanges.findLast(({ header }) => header.sessionId === sessionId)?.live)
      .toBeNull()

    const getRevision = async () =>
      (await bridge.call('log.list', {})).sessions.find(({ header }) => header.sessionId === sessionId)
        ?.revision
    const entries = await bridge.readEntries(sessionId)
    const initialRevision = await getRevision()
    expect(entries).toEqual(
      expect.arrayContaining([
        expect.objectContaining({ type: 'user/message', source: 'user', text: turn.text, turn: 1 }),
        expect.objectContaining({ type: 'assistant/message', text: 'Hi.' }),
        expect.objectContaining({ type: 'turn/end', ending: { kind: 'completed' } }),
      ]),
    )
    const message = (await bridge.readEvents(sessionId)).find(({ data }) => data.id === turn.messageId)
    expect(message.data.source).toEqual({ kind: 'user' })
    expect([await bridge.getLiveSession(sessionId), await getRevision()]).toEqual([
      undefined,
      initialRevision,
    ])
    expect(await bridge.call('session.context', { sessionId })).toEqual({ context: null })

    expect(await bridge.call('session.rename', { sessionId, title: ' New  name ' })).toEqual({
      title: 'New name',
    })
    expect(await getRevision()).not.toBe(initialRevision)
    expect((await bridge.call('session.open', { sessionId })).mode).toMatchObject({
      preset: 'minimal',
      sandbox: 'read-only',
    })
    await bridge.call('session.release', { sessionId })
    expect((await bridge.call('log.read', { sessionId, fromSeq: 0 })).settings.title).toBe('New name')
  })

  test('is aborted with or without its inbox', async () => {
    for (const [keepInbox, kind] of [
      [true, 'completed'],
      [false, 'discarded'],
    ] as const) {
      const { sessionId } = await bridge.createSession()
      const barrier = hold()
      const runningTurn = await bridge.sendMessage(sessionId, model.task(barrier, say('Never.')))
      const queuedTurn = await bridge.sendMessage(sessionId, model.task(say('Next.')))
      await barrier.reached
      await bridge.call('session.abort', { sessionId, keepInbox })
      expect((await bridge.finishTurn(runningTurn)).ending.kind).toBe('aborted')
      expect((await bridge.finishTurn(queuedTurn)).ending.kind).toBe(kind)
    }
  })

  test('is forked at a finished turn, with its mode and without its inbox', async () => {
    const { sessionId } = await bridge.createSession({ sandbox: 'read-only', approval: 'never' })
    await bridge.runTurn(sessionId, model.task(say('First answer.')))
    await bridge.runTurn(sessionId, model.task(say('Second answer.')))
    await bridge.call('session.post', { sessionId, messageId: 'a', text: 'Queued.', target: 'next-turn' })
    const forkId = randomUUID()
    await expect(bridge.call('session.fork', { sessionId, forkId, turn: 3 })).rejects.toMatchObject(
      NOT_FOUND_ERROR,
    )
    expect(await bridge.call('session.fork', { sessionId, forkId, turn: 1 })).toEqual({ turn: 1 })
    expect(await bridge.call('session.fork', { sessionId, forkId: randomUUID() })).toEqual({ turn: 2 })
    const otherSession = await bridge.createSession()
    await expect(bridge.call('session.fork', { sessionId, forkId: otherSession.sessionId })).rejects.toThrow(
      'not a fork',
    )

    const { mode } = await bridge.call('session.open', { sessionId: forkId })
    expect(mode).toEqual({ preset: 'standard', sandbox: 'read-only', approval: 'never' })
    const task = model.task(say('Forked.'))
    expect((await bridge.runTurn(forkId, task)).text).toBe('Forked.')
    const { text } = model.requestsFor(task)[0]
    expect(['First answer.', 'Second answer.', 'Queued.'].map((part) => text.includes(part))).toEqual([
      true,
      false,
      false,
    ])
  })
})
