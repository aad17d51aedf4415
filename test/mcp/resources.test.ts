import { beforeAll, describe, expect, test, vi } from 'vitest'
import { isTemplate, resources } from '../../daemon/resources/index.ts'
import { FIRST_PAGE_SIZE } from '../../daemon/resources/list.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { ask, bash, hold, say, stream, summary } from '../../scripts/harness/steps.ts'
import { waitUntil } from '../../scripts/harness/system.ts'
import { connectV2, PROTOCOL_VERSIONS, subscribeToUpdates, readJson } from './clients.ts'

const stack = useStack({ dsh: { web: true }, config: { progressIntervalMs: 250 } })
const readResource = (path: string) => readJson(stack, `dsh://${path}`)
let finishedTask: Json
let cwd: string
let otherToken: string
let variables: Json

beforeAll(async () => {
  cwd = stack.createDirectory()
  const steps = [
    ...Array.from({ length: 6 }, (_, index) => bash(`echo step ${index}`)),
    summary({ changes: 'none' }),
  ]
  ;[finishedTask, otherToken] = await Promise.all([
    stack.call('agent_run', { task: stack.model.task(...steps), cwd, title: 'First' }),
    stack.createToken(),
  ])
  await waitUntil(async () => (await readResource('workspaces')).total)
  const { taskId, sessionId } = finishedTask
  const { id } = (await readResource('workspaces')).workspaces[0]
  variables = {
    taskId,
    sessionId,
    id,
    provider: finishedTask.model.provider,
    section: 'errors',
    before: 5,
    after: 5,
    offset: 0,
    cursor: '1:a',
  }
})

const expandTemplate = (uri: string) =>
  uri.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(variables[name]))

describe.each(PROTOCOL_VERSIONS)('in %s', (protocolVersion) => {
  test('every resource is listed, and reads as one item of its type', async () => {
    const client = await connectV2(stack, protocolVersion)
    const listedResources = (await client.listResources()).resources
    const { resourceTemplates } = await client.listResourceTemplates()
    expect(resourceTemplates.map(({ uriTemplate }) => uriTemplate)).toEqual(
      resources.filter(isTemplate).map(({ uri }) => uri),
    )
    const instances = [
      'models/{provider}',
      'workspaces/{id}',
      'queue/{taskId}',
      ...['', '/history', '/events', '/activity'].map((part) => `sessions/{sessionId}${part}`),
    ]
    expect(listedResources.map(({ uri }) => uri)).toEqual(
      expect.arrayContaining([
        ...resources.filter((resource) => !isTemplate(resource)).map(({ uri }) => uri),
        ...instances.map((path) => expandTemplate(`dsh://${path}`)),
      ]),
    )
    for (const { uri, mimeType } of [
      ...listedResources,
      ...resourceTemplates.map((resource) => ({ ...resource, uri: expandTemplate(resource.uriTemplate) })),
    ]) {
      const text = expect.stringMatching(uri.includes('guide') ? /^#/ : /^\{.*\}$/s)
      expect((await client.readResource({ uri })).contents).toEqual([{ uri, mimeType, text }])
      expect(mimeType).toBe(uri.includes('guide') ? 'text/markdown' : 'application/json')
    }
  })

  test('a URI that is unknown, malformed or owned by another token gets the not-found code', async () => {
    const client = await connectV2(stack, protocolVersion, { token: otherToken })
    const ownedUris = resources
      .filter(({ uri }) => /\{(taskId|sessionId)\}/.test(uri))
      .map(({ uri }) => expandTemplate(uri))
    const unknownUris = ['nothing', 'models/none', 'workspaces/none', 'queue/%E0%A4', 'sessions/..%2F..'].map(
      (path) => `dsh://${path}`,
    )
    for (const uri of [...ownedUris, ...unknownUris, 'file:///etc/hostname']) {
      await expect(client.readResource({ uri }), uri).rejects.toMatchObject({
        code: protocolVersion === '2025' ? -32002 : -32602,
        data: { errorCode: 'not_found' },
      })
    }
    for (const uri of ['dsh://guide/none', 'dsh://queue/before/x'])
      await expect(client.readResource({ uri }), uri).rejects.toMatchObject({ code: -32602 })
    const responses = [
      await client.listResources(),
      ...(await Promise.all(
        resources.filter((resource) => !isTemplate(resource)).map(({ uri }) => client.readResource({ uri })),
      )),
    ]
    expect(JSON.stringify(responses)).not.toMatch(
      new RegExp(`${finishedTask.taskId}|${finishedTask.sessionId}`),
    )
  })

  test('ids are completed by prefix, only for their owner', async () => {
    const [ownerClient, otherClient] = [
      await connectV2(stack, protocolVersion),
      await connectV2(stack, protocolVersion, { token: otherToken }),
    ]
    for (const name of ['taskId', 'sessionId', 'provider', 'id', 'section']) {
      const ref = {
        type: 'ref/resource' as const,
        uri: resources.find(({ uri }) => uri.includes(`{${name}}`))?.uri,
      }
      const params = { ref, argument: { name, value: variables[name].slice(0, -1) } }
      expect((await ownerClient.complete(params)).completion.values).toEqual([variables[name]])
      if (name.endsWith('Id')) expect((await otherClient.complete(params)).completion.values).toEqual([])
    }
  })

  test("subscribers are notified of a task's prompt and completion, and another token is not", async () => {
    const barrier = hold()
    const otherSubscriber = await subscribeToUpdates(
      stack,
      protocolVersion,
      ['dsh://queue', 'dsh://sessions', 'dsh://agents'],
      otherToken,
    )
    const { taskId, sessionId } = await stack.call('task_inbox', {
      task: stack.model.task(barrier, ask('Go on?'), say('Done')),
      cwd: stack.createDirectory(),
    })
    const uris = [
      `queue/${taskId}`,
      'queue',
      'status/stats',
      `sessions/${sessionId}/history`,
      `sessions/${sessionId}/activity`,
    ].map((path) => `dsh://${path}`)
    const { notifications } = await subscribeToUpdates(stack, protocolVersion, [...uris, 'dsh://guide'])
    await barrier.reached
    notifications.length = 0
    barrier.release()
    await expect
      .poll(
        async () => notifications.includes(String(uris[0])) && (await readResource(`queue/${taskId}`)).phase,
      )
      .toBe('waiting_input')

    const { prompts } = await readResource(`queue/${taskId}`)
    notifications.length = 0
    await stack.call('prompt_respond', { promptId: prompts[0].id, answer: 'yes' })
    await expect.poll(() => notifications).toEqual(expect.arrayContaining(uris))
    await stack.call('rename_session', { sessionId, title: 'Renamed' })
    await expect.poll(() => notifications).toContain('list')
    expect(notifications).not.toContain('dsh://guide')
    expect(otherSubscriber.notifications).toEqual([])
  })
})

test('status, catalog and list resources equal the results of their tools', async () => {
  const status = await stack.call('dsh_status')
  expect(Object.keys(await readResource('status'))).toEqual(Object.keys(status))
  expect(await readResource('status/config')).toEqual({
    name: status.name,
    version: status.version,
    config: status.config,
  })
  expect(Object.keys(await readResource('status/stats'))).toEqual([
    'listening',
    'endpoint',
    'startedAt',
    'uptimeMs',
    'stats',
  ])
  expect((await readResource('status/connections')).connections[0]).toMatchObject({
    sessionId: stack.client.transport.sessionId,
    userAgent: 'node',
  })
  await stack.call('task_wait', { taskId: (await readResource('queue')).tasks.at(-1).taskId })
  for (const [path, tool] of Object.entries({
    tools: 'dsh_list_tools',
    models: 'model_list',
    workspaces: 'workspace_list',
    queue: 'task_list',
    sessions: 'session_list',
  })) {
    // A session's last events, such as its title, may arrive between the two reads.
    await vi.waitFor(async () => expect(await readResource(path)).toEqual(await stack.call(tool)), 30_000)
  }
  expect((await readResource('models')).providers).toContainEqual(
    await readResource(`models/${variables.provider}`),
  )
  expect(await readResource(`workspaces/${variables.id}`)).toMatchObject({
    path: cwd,
    sessionIds: [finishedTask.sessionId],
  })
  const { total, presets } = await readResource('presets')
  expect([total, presets]).toEqual([
    presets.length,
    expect.arrayContaining([expect.objectContaining({ id: 'standard' })]),
  ])
  const { contents } = await stack.client.mcp.readResource({ uri: 'dsh://guide/Errors/' })
  expect(contents[0]).toMatchObject({
    text: (await stack.call('dsh_get_started', { section: 'errors' })).guide,
  })
})

test('the task, session and agent resources have the documented fields', async () => {
  const { taskId, sessionId } = finishedTask
  expect(await readResource(`queue/${taskId}`)).toMatchObject({
    taskId,
    status: 'done',
    sessionId,
    cwd,
    createdAt: expect.any(Number),
    finishedAt: expect.any(Number),
    result: await stack.call('task_result', { taskId, detail: 'full' }),
  })
  expect((await readResource(`queue/${taskId}/answer/0`)).text).toContain('"changes"')
  expect(await readResource(`sessions/${sessionId}`)).toMatchObject({
    sessionId,
    cwd,
    title: 'First',
    historyReadable: true,
  })
  expect(await readResource(`sessions/${sessionId}/activity`)).toMatchObject({
    sessionId,
    active: false,
    turns: 1,
    lastTool: 'bash',
    assistantTail: expect.stringContaining('"changes"'),
  })
  expect((await readResource('agents')).agents).toContainEqual(
    expect.objectContaining({ sessionId, cwd, preset: 'standard', activeTurn: false }),
  )

  const { turns } = await readResource(`sessions/${sessionId}/history`)
  const previousPage = await readResource(`sessions/${sessionId}/history/${turns[0].index}`)
  expect(turns).toHaveLength(10)
  expect([...previousPage.turns, ...turns]).toEqual(
    (await stack.call('session_history', { sessionId, limit: 20 })).turns,
  )
})

test('paging the raw events yields each once', async () => {
  const { sessionId } = await stack.call('agent_run', {
    task: stack.model.task(stream(600)),
    cwd: stack.createDirectory(),
  })
  const pages = [await readResource(`sessions/${sessionId}/events`)]
  while (pages.at(-1)?.truncated)
    pages.push(await readResource(`sessions/${sessionId}/events/${pages.at(-1)?.next}`))
  expect(pages.length).toBeGreaterThan(1)
  expect(pages.flatMap(({ lines }) => lines.map((line: string) => JSON.parse(line).i))).toEqual([
    ...Array(pages.at(-1)?.total).keys(),
  ])
})

test('a subscription is rejected only for an unreadable dsh:// URI', async () => {
  await expect(stack.client.mcp.subscribeResource({ uri: 'dsh://queue/none' })).rejects.toMatchObject({
    code: -32002,
  })
  await stack.client.mcp.subscribeResource({ uri: 'test://foreign' })
  const client = await connectV2(stack, '2026', { token: otherToken })
  const subscription = await client.listen({
    resourceSubscriptions: ['dsh://queue', `dsh://queue/${finishedTask.taskId}`],
  })
  expect(subscription.honoredFilter).toEqual({ resourceSubscriptions: ['dsh://queue'] })
})

test("a user's turn in the web UI also notifies subscribers", async () => {
  const uri = `dsh://sessions/${finishedTask.sessionId}/history`
  const { notifications } = await subscribeToUpdates(stack, '2025', [uri])
  await stack.dsh.webUser.prompt(finishedTask.sessionId, stack.model.task(say('For the person')))
  await expect.poll(() => notifications).toContain(uri)
  await expect.poll(async () => JSON.stringify(await readJson(stack, uri))).toContain('For the person')
})

test('subscribers are notified when dsh disconnects, and long lists paginate completely', async () => {
  const { notifications } = await subscribeToUpdates(stack, '2025', ['dsh://status'])
  await stack.dsh.kill()
  await expect.poll(() => notifications).toContain('dsh://status')

  const client = await stack.connect(otherToken)
  const tasks = await Promise.all(
    Array.from({ length: 3 * FIRST_PAGE_SIZE + 1 }, () =>
      client.call('task_inbox', { task: 'x', cwd, newSession: true }),
    ),
  )
  const pages = [await client.mcp.listResources()]
  while (pages.at(-1)?.nextCursor)
    pages.push(await client.mcp.listResources({ cursor: pages.at(-1)?.nextCursor }))
  const listedUris = pages
    .flatMap((page) => page.resources.map(({ uri }) => uri))
    .filter((uri) => /\/(queue|sessions)\//.test(uri))
  expect(pages).toHaveLength(3)
  expect(listedUris.sort()).toEqual(
    tasks.flatMap(({ resource, sessionId }) => [resource, `dsh://sessions/${sessionId}`]).sort(),
  )
  await expect(client.mcp.listResources({ cursor: 'junk' })).rejects.toMatchObject({ code: -32602 })

  for (const list of ['queue', 'sessions']) {
    let count = 0
    for (let uri: string | undefined = `dsh://${list}`; uri;) {
      const page = await readJson(stack, uri, client)
      count += (page.tasks ?? page.sessions).length
      uri = /dsh:\S+(?=\.$)/.exec(page.next ?? '')?.[0]
    }
    expect(count).toBe(tasks.length)
  }
})
