import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { say } from '../../scripts/harness/model.ts'

const stack = useStack({ config: { model: 'deepseek-v4-pro' } })
const { model, call, callError } = stack

test('echo returns its text', async () => {
  expect(await call('echo', { text: '你好' })).toEqual({ text: '你好', at: expect.any(Number) })
  expect((await call('echo', { text: '' })).text).toBe('')
})

test('a model without a provider in config is completed from dsh', async () => {
  const task = model.task(say('Hello.'))
  expect((await call('agent_run', { task })).model).toMatchObject({
    provider: 'deepseek-official',
    model: 'deepseek-v4-pro',
  })
  expect(model.requestsFor(task)[0].model).toBe('deepseek-v4-pro')
})

test("the tool lists are those that the preset's agent receives", async () => {
  const task = model.task(say('Hello.'))
  await call('agent_run', { task })
  const expectedTools = model.requestsFor(task)[0].tools.toSorted()
  expect((await call('harness_list_tools')).tools.toSorted()).toEqual(expectedTools)
  expect((await call('dsh_list_tools')).tools).toContainEqual({
    name: 'bash',
    description: expect.stringMatching(/\w/),
  })
  expect((await call('harness_list_tools', { preset: 'minimal' })).tools.length).toBeLessThan(
    expectedTools.length,
  )
  expect((await callError('dsh_list_tools', { preset: 'fancy' })).error).toContain('unknown preset')
})

test('model_list has the keys of both plugins', async () => {
  const list = await call('model_list', { withWindow: 'true' })
  expect(list).toMatchObject({
    source: 'llm',
    routableProviders: ['deepseek-official'],
    default: { provider: 'deepseek-official' },
    config: { provider: null, model: 'deepseek-v4-pro', allowModelOverride: true },
  })
  const [provider] = list.providers
  expect(provider).toMatchObject({
    id: 'deepseek-official',
    provider: 'deepseek-official',
    active: true,
    total: 3,
  })
  expect(provider.models[0]).toMatchObject({
    id: 'deepseek-flash',
    contextWindow: expect.any(Number),
    reasoningEfforts: expect.arrayContaining([expect.objectContaining({ id: 'max' })]),
  })
  expect(await call('model_list', { provider: 'none' })).toMatchObject({
    providers: [{ models: [], error: expect.stringContaining('unknown provider') }],
    failures: [{ id: 'none' }],
  })
})

test('preset_list gives every mode once, and marks those above the sandbox limit', async () => {
  const list = await call('preset_list')
  expect(list.deployment).toEqual({
    defaultPreset: 'standard',
    defaultSandboxMode: 'workspace-write',
    defaultApprovalPolicy: 'ask',
    defaultPermissionPreset: 'workspace-write',
  })
  expect(list.modes.map(({ id, kind }) => `${kind} ${id}`)).toEqual(
    expect.arrayContaining(['permission workspace-write', 'approval never', 'preset standard']),
  )
  expect(new Set(list.modes.map(({ id }) => id)).size).toBe(list.modes.length)
  expect(list.presets.filter(({ allowed }) => allowed).map(({ id }) => id)).toEqual(['standard'])
  expect(Object.keys(await call('preset_list', { only: 'sandbox' }))).toEqual([
    'total',
    'categories',
    'sandboxModes',
  ])
})

test('the guide has its sections, with the effective limits', async () => {
  expect((await call('dsh_get_started')).guide.match(/^## .*/gm)).toEqual([
    '## Concepts',
    '## Workflows',
    '## Errors',
    '## Results',
    '## Limits',
  ])
  expect((await call('dsh_get_started', { section: 'limits' })).guide).toContain(
    '8 concurrent, 10000 unfinished',
  )
})

test('lists and polls write nothing to the store', async () => {
  const [{ taskId }] = (await call('task_list')).tasks
  using db = new DatabaseSync(join(stack.home, 'state.db'), { readOnly: true })
  const getDataVersion = () => db.prepare('PRAGMA data_version').get().data_version
  const countWritesDuringReads = async () => {
    const before = getDataVersion()
    await Promise.all([
      call('task_list'),
      call('task_result', { taskId }),
      call('task_wait', { taskId }),
      call('dsh_status'),
    ])
    return getDataVersion() - before
  }
  // The last task's changes may still be being saved.
  await expect.poll(countWritesDuringReads).toBe(0)
})

test('status reports both processes, and the catalogs persist across a stop of dsh and a daemon restart', async () => {
  expect(await call('dsh_status')).toMatchObject({
    name: 'dsh-sidecar',
    pid: stack.daemon.pid,
    listening: true,
    endpoint: stack.endpoint,
    host: { state: 'up', pid: stack.dsh.pid },
    config: {
      workspaceRoots: [stack.root],
      authEnabled: true,
      queuePersist: true,
      queuePersistEncrypted: false,
    },
    stats: { liveAgents: 1, queue: { active: 0, done: 2, error: 0, cancelled: 0 }, connections: 1 },
    connections: [{ sessionId: stack.client.transport.sessionId }],
  })
  expect(await call('harness_status')).toMatchObject({
    agentPool: { size: 1, max: 8 },
    mcpInFlightTurns: { sessions: 0, total: 0, detail: [] },
  })

  await stack.dsh.kill()
  await stack.restartDaemon()
  expect((await call('dsh_status')).host.state).toBe('down')
  expect(await call('model_list')).toMatchObject({ stale: true, routableProviders: ['deepseek-official'] })
})
