import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { existsSync, mkdirSync, readFileSync, rmdirSync, statSync } from 'node:fs'
import { createServer, type AddressInfo } from 'node:net'
import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { toHashedForm } from '../../daemon/auth/authenticator.ts'
import { getPanelConfigPath } from '../../daemon/config/layers.ts'
import { PANEL_CHANNEL, PANEL_METHOD, type TokenCalls } from '../../shared/panel.ts'
import { sendRequest } from '../http/raw-client.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { ask, write } from '../../scripts/harness/model.ts'
import { findFreePort } from '../../scripts/harness/system.ts'

const stack = useStack({ dsh: { web: true } })
const panelConfigPath = getPanelConfigPath(stack.home)
let adminToken: string
beforeAll(async () => void (adminToken = await stack.createToken('panel', '--scope', 'admin')))

/** Posts `payload` to the panel's RPC channel, which any local process can reach. */
async function postPayload(payload: unknown): Promise<Json> {
  const response = await fetch(`${stack.dsh.webUrl}${PANEL_CHANNEL}/${PANEL_METHOD}`, {
    method: 'POST',
    headers: { 'content-type': 'application/json' },
    body: JSON.stringify({ type: 'client-request', rpcId: randomUUID(), method: PANEL_METHOD, payload }),
  })
  return ((await response.json()) as Json).result.value
}
const callAsAdmin = (name: string, args = {}) => postPayload({ name, args, token: adminToken })
const getSettings = async () => (await callAsAdmin('settings')).value
const saveSettings = async (values: object, reset: string[] = [], revision?: string) =>
  callAsAdmin('save', {
    revision: revision ?? (await getSettings()).revision,
    set: Object.entries(values).map(([field, value]) => ({ field, value })),
    reset,
  })
const readPanelConfig = () =>
  existsSync(panelConfigPath) ? JSON.parse(readFileSync(panelConfigPath, 'utf8')) : {}
/** Uses a new connection, because a keep-alive connection briefly outlives its listener and is then reset. */
const getMetricsStatus = (port: number | string, token = stack.token) =>
  sendRequest(`http://127.0.0.1:${port}/metrics`, { headers: { authorization: `Bearer ${token}` } }).then(
    ({ status }) => status,
    () => 'closed',
  )
const getInitialPort = () => new URL(stack.endpoint).port

describe('without an admin token', () => {
  test('no call reads a task or changes state, and the counters contain no identifiers', async () => {
    const cwd = stack.createDirectory()
    const finishedTask = await stack.call('agent_run', { cwd, task: stack.model.task(write('a.txt', 'a')) })
    const { taskId, prompts } = await stack.call('agent_run', { cwd, task: stack.model.task(ask('Which?')) })
    const before = await getSettings()
    const calls: { [Name in keyof TokenCalls]?: TokenCalls[Name]['args'] } = {
      status: {},
      tasks: { limit: 10 },
      task: { taskId: finishedTask.taskId },
      texts: { taskId: finishedTask.taskId },
      diff: { taskId: finishedTask.taskId, offset: 0 },
      prompts: {},
      settings: {},
      respond: { promptId: prompts[0].id, decision: 'deny' },
      cancel: { taskId },
      save: { revision: before.revision, set: [{ field: 'host', value: 'localhost' }], reset: [] },
      listen: { on: true },
    }

    const replies = await Promise.all(
      [undefined, 'dshs_wrong', stack.token].flatMap((token) =>
        Object.entries(calls).map(([name, args]) => postPayload({ name, args, token })),
      ),
    )
    // A valid non-admin token gets the same response as an invalid token.
    expect(new Set(replies.map((reply) => JSON.stringify(reply))).size).toBe(1)
    expect(replies[0]).toEqual({
      problem: { code: 'token', message: expect.stringContaining('--scope admin') },
    })
    expect(await getSettings()).toEqual(before)
    expect(existsSync(panelConfigPath)).toBe(false)
    expect(await stack.call('task_result', { taskId })).toMatchObject({ phase: 'waiting_input' })
    expect((await postPayload({ name: 'counters' })).value).toEqual({
      stamp: expect.stringMatching(/^[\d.]+$/),
      version: expect.any(String),
      uptimeMs: expect.any(Number),
      listening: true,
      queue: { queued: 0, running: 1, done: 1, error: 0, cancelled: 0 },
      command: 'dsh-sidecar',
    })

    for (const [name, args] of Object.entries(calls))
      expect(await callAsAdmin(name, args), name).toHaveProperty('value')
    await saveSettings({}, ['host'])
    await stack.call('task_wait', { taskId })
  })

  test.each([null, 'text', { name: 'constructor' }, { name: 'agent_run' }, { name: 'tasks', token: {} }])(
    'the call %j is rejected',
    async (payload) => expect((await postPayload(payload)).problem).toMatchObject({ code: 'rejected' }),
  )

  test('the size of a call is bounded', async () => {
    expect(
      (await postPayload({ name: 'counters', args: { after: 'x'.repeat(70_000) } })).problem.message,
    ).toMatch('up to')
  })
})

test('a read of the counters waits for the next change', async () => {
  const { stamp } = (await postPayload({ name: 'counters' })).value
  const pendingRead = postPayload({ name: 'counters', args: { after: stamp } })
  await callAsAdmin('status')
  await stack.call('agent_run', { task: stack.model.task(), cwd: stack.createDirectory() })
  expect((await pendingRead).value.stamp).not.toBe(stamp)
})

test('unauthenticated callers cannot lock a user out of the panel', async () => {
  const { stamp } = (await postPayload({ name: 'counters' })).value
  const pendingReads = Array.from({ length: 48 }, () =>
    postPayload({ name: 'counters', args: { after: stamp } }),
  )
  const invalidTokenCalls = Array.from({ length: 48 }, (_, index) =>
    postPayload({ name: 'tasks', token: `${index}` }),
  )

  // A long poll over the waiter limit returns immediately.
  expect(await Promise.race(pendingReads)).toHaveProperty('value')
  expect(await postPayload({ name: 'counters' })).toHaveProperty('value')
  expect(await callAsAdmin('status')).toHaveProperty('value')
  expect(new Set((await Promise.all(invalidTokenCalls)).map(({ problem }) => problem.code))).toEqual(
    new Set(['token']),
  )

  await stack.call('agent_run', { task: stack.model.task(), cwd: stack.createDirectory() })
  await Promise.all(pendingReads)
})

test('a flood of maximum-size unauthenticated calls does not block admin calls', async () => {
  const floodWorkers = Array.from({ length: 48 }, async () => {
    const codes: string[] = []
    while (codes.length < 10)
      codes.push((await postPayload({ name: 'tasks', token: '界'.repeat(65_000) })).problem.code)
    return codes
  })
  const adminCalls = Array.from({ length: 10 }, () => callAsAdmin('status'))
  expect(new Set((await Promise.all(floodWorkers)).flat())).toEqual(new Set(['token']))
  for (const reply of await Promise.all(adminCalls)) expect(reply).toHaveProperty('value')
})

describe('settings', () => {
  test('invalid input gets an error that names its field, and changes nothing', async () => {
    const portBlocker = createServer().listen(0, '127.0.0.1')
    onTestFinished(() => void portBlocker.close())
    await once(portBlocker, 'listening')
    const occupiedPort = (portBlocker.address() as AddressInfo).port
    const before = [await getSettings(), readPanelConfig()]
    for (const [values, field, expectedMessage] of [
      [{ host: 'localhost', port: occupiedPort, authToken: 'a-token-never-saved' }, 'port', 'already in use'],
      [{ host: '0.0.0.0', port: await findFreePort() }, 'host', 'unencrypted'],
      [{ host: ' ' }, 'host', 'must not be empty'],
      [{ port: '' }, 'port', 'number'],
      [{ port: 65_536 }, 'port', 'at most 65535'],
      [{ authToken: 'two\nlines' }, 'authToken', 'one line'],
      [{ authToken: 'fifteen-letters' }, 'authToken', 'at least 16'],
      [{ authToken: adminToken }, 'authToken', 'the token "panel"'],
    ] as const) {
      expect((await saveSettings(values)).problem).toEqual({
        code: 'rejected',
        field,
        message: expect.stringContaining(expectedMessage),
      })
    }
    expect([await getSettings(), readPanelConfig()]).toEqual(before)
    expect(await getMetricsStatus(getInitialPort())).toBe(200)
    expect(await getMetricsStatus(getInitialPort(), 'unsaved')).toBe(401)
  })

  test('a save that cannot be written leaves the listener unchanged', async () => {
    mkdirSync(`${panelConfigPath}.new`)
    onTestFinished(() => rmdirSync(`${panelConfigPath}.new`))
    const port = await findFreePort()
    expect((await saveSettings({ port })).problem.message).toMatch('Cannot write')
    expect([await getMetricsStatus(getInitialPort()), await getMetricsStatus(port)]).toEqual([200, 'closed'])
  })

  test('of two saves on one revision, the second is stale', async () => {
    const { revision } = await getSettings()
    const replies = await Promise.all(
      ['the-first-of-two-tokens', 'the-second-of-two-tokens'].map((authToken) =>
        saveSettings({ authToken }, [], revision),
      ),
    )
    expect(replies.flatMap(({ problem }) => problem ?? [])).toMatchObject([
      { code: 'stale', field: 'authToken' },
    ])
  })

  test('the token is write-only, applies immediately, survives a save of another field, and is audited', async () => {
    const [port, secret] = [await findFreePort(), 'a-token-of-my-own']
    const replies = [
      await saveSettings({ authToken: ` ${secret}\r\n` }),
      await saveSettings({ port: ` ${port} ` }),
    ]
    expect(readPanelConfig()).toEqual({ authToken: toHashedForm(secret), port })
    expect(statSync(panelConfigPath).mode & 0o777).toBe(0o600)
    expect(await getMetricsStatus(port, secret)).toBe(200)
    await expect.poll(() => getMetricsStatus(getInitialPort())).toBe('closed')
    expect(JSON.stringify(replies)).not.toMatch(/my-own|sha256/)

    await saveSettings({}, ['authToken', 'port'])
    expect(await getMetricsStatus(getInitialPort(), secret)).toBe(401)
    using db = new DatabaseSync(join(stack.home, 'state.db'), { readOnly: true })
    expect(db.prepare('SELECT actor, action, subject FROM audit ORDER BY id').all().slice(-3)).toEqual(
      [{ authToken: 'set' }, { port }, { port: 'reset', authToken: 'reset' }].map((subject) => ({
        actor: 'panel',
        action: 'settings_save',
        subject: JSON.stringify(subject),
      })),
    )
  })

  test('saved settings and a stopped listener persist across a restart, and environment settings are locked', async () => {
    const port = await findFreePort()
    await saveSettings({ port })
    await callAsAdmin('listen', { on: false })
    expect(await getMetricsStatus(port)).toBe('closed')

    await stack.daemon.stop()
    await expect
      .poll(() => postPayload({ name: 'counters' }))
      .toMatchObject({ problem: { code: 'detached' } })
    stack.daemon.options.env = { DSH_SIDECAR_HOST: 'localhost' }
    await stack.daemon.start()
    await expect.poll(() => postPayload({ name: 'counters' })).toMatchObject({ value: { listening: false } })

    expect((await callAsAdmin('listen', { on: true })).value.fields).toMatchObject({
      host: { value: 'localhost', source: 'environment', locked: true },
      port: { value: String(port), source: 'panel', locked: false },
    })
    expect(await getMetricsStatus(port)).toBe(200)
    expect((await saveSettings({ host: '127.0.0.1' })).problem).toMatchObject({
      field: 'host',
      message: expect.stringContaining('environment'),
    })
    expect(Object.keys(readPanelConfig())).toEqual(['port'])
  })
})
