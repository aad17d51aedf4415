// Cases are derived from the tool, resource and route tables, so new entries are covered automatically.
import { mkdirSync, symlinkSync } from 'node:fs'
import { request } from 'node:http'
import { join } from 'node:path'
import { beforeAll, describe, expect, test } from 'vitest'
import { Scope } from '../../daemon/auth/caller.ts'
import { routes } from '../../daemon/http/routes.ts'
import { tools } from '../../daemon/tools/index.ts'
import { resources } from '../../daemon/resources/index.ts'
import { getResultText } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { ask, bash, say } from '../../scripts/harness/model.ts'

const stack = useStack({ config: { maxFailedLogins: 10_000 } })
const SECRET = 'confidential'
const ID_FIELDS = ['taskId', 'taskIds', 'sessionId', 'promptId']
const PATH_FIELDS = ['cwd', 'path']

/** Maps each scope to a client whose token has all other non-admin scopes. */
const clientsWithoutScope = {}
let otherClient, otherSessionId, waitingIds, finishedIds, outsidePaths

beforeAll(async () => {
  const { model, call } = stack
  const nonAdminScopes = Scope.options.filter((scope) => scope !== 'admin')
  const createClient = async (...flags) => stack.connect(await stack.createToken(undefined, ...flags))
  for (const scope of nonAdminScopes)
    clientsWithoutScope[scope] = await createClient(
      '--scope',
      nonAdminScopes.filter((other) => other !== scope).join(),
    )
  otherClient = await createClient()
  otherSessionId = (await otherClient.call('agent_run', { task: 'Hello', cwd: stack.createDirectory() }))
    .sessionId

  const extractIds = ({ taskId, sessionId, prompts }) => ({
    taskId,
    taskIds: [taskId],
    sessionId,
    promptId: prompts?.[0].id ?? 'none',
  })
  finishedIds = extractIds(
    await call('agent_run', {
      cwd: stack.createRepository({ a: '' }),
      isolate: true,
      task: model.task(SECRET, bash(`echo ${SECRET} > a`), say(SECRET)),
    }),
  )
  waitingIds = extractIds(
    await call('agent_run', { cwd: stack.createDirectory(), task: model.task(SECRET, ask(SECRET)) }),
  )

  const outsideDirectory = `${stack.root}-sibling`
  mkdirSync(outsideDirectory)
  symlinkSync(outsideDirectory, join(stack.root, 'link'))
  outsidePaths = [
    outsideDirectory,
    `${stack.root}/../work-sibling`,
    '../work-sibling',
    join(stack.root, 'link'),
    join(stack.root, 'link/missing'),
  ]
})

const filterInputFields = (entry, names) => names.filter((name) => name in entry.input.shape)

/** Builds schema-valid arguments, so that only authorization can reject the call. */
function buildArguments({ input }, ids, overrides = {}) {
  const validValues = { ...ids, provider: 'deepseek-official', model: 'deepseek-v4-pro' }
  const requiredFields = Object.keys(input.shape).filter(
    (name) => !input.shape[name].safeParse(undefined).success,
  )
  const args = {
    ...Object.fromEntries(requiredFields.map((name) => [name, validValues[name] ?? 'x'])),
    ...overrides,
  }
  if ('timeoutMs' in input.shape) args.timeoutMs = 0
  if ('decision' in input.shape) args.decision = 'deny'
  return input.parse(args)
}

const expandUri = ({ uri }, ids) =>
  uri.replace(
    /\{(\w+)\}/g,
    (_, name) => ({ ...ids, section: 'limits', provider: 'deepseek-official', before: 1000 })[name] ?? '0',
  )

/** Uses node:http, because fetch overrides the Host header. */
function getHttpStatus(method, path, headers, message) {
  const allHeaders = {
    'content-type': 'application/json',
    accept: 'application/json, text/event-stream',
    ...headers,
  }
  return new Promise((resolve, reject) => {
    request(new URL(path, stack.endpoint), { method, headers: allHeaders }, (response) =>
      resolve(response.resume().statusCode),
    )
      .on('error', reject)
      .end(message && JSON.stringify({ jsonrpc: '2.0', id: 1, ...message }))
  })
}

async function expectAccessControl(method, path, message, { isPublic = false } = {}) {
  const sessionHeaders = { 'mcp-session-id': stack.client.transport.sessionId }
  const validHeaders = { ...sessionHeaders, authorization: `Bearer ${stack.token}` }
  expect(await getHttpStatus(method, path, sessionHeaders, message)).toBe(isPublic ? 200 : 401)
  expect(
    await getHttpStatus(method, path, { ...sessionHeaders, authorization: 'Bearer wrong' }, message),
  ).toBe(isPublic ? 200 : 401)
  expect(await getHttpStatus(method, path, { ...validHeaders, host: 'rebound.example' }, message)).toBe(403)
  expect(
    await getHttpStatus(method, path, { ...validHeaders, origin: 'https://page.example' }, message),
  ).toBe(403)
  expect(await getHttpStatus(method, path, { ...validHeaders, origin: 'null' }, message)).toBe(403)
  if (path === '/mcp')
    expect(
      await getHttpStatus(
        method,
        path,
        { ...sessionHeaders, authorization: `Bearer ${otherClient.token}` },
        message,
      ),
    ).toBe(404)
}

/** `responseText` may contain the other token's ids only if `requestText` contains them too. */
function expectNothingLeaked(responseText, requestText = '') {
  const secrets = [
    SECRET,
    ...[waitingIds, finishedIds].flatMap(({ taskId, sessionId, promptId }) => [taskId, sessionId, promptId]),
  ]
  expect(
    secrets.filter(
      (secret) => secret !== 'none' && responseText.includes(secret) && !requestText.includes(secret),
    ),
  ).toEqual([])
}

describe.each(tools)('the tool $name', (tool) => {
  test('requires a token, its scope, and an allowed Host and Origin', async () => {
    expect(Scope.options).toContain(tool.scope)
    if (tool.effect !== 'reads') expect(tool.scope).not.toBe('read')
    const args = buildArguments(tool, waitingIds)
    await expectAccessControl('POST', '/mcp', {
      method: 'tools/call',
      params: { name: tool.name, arguments: args },
    })
    expect((await clientsWithoutScope[tool.scope].callError(tool.name, args)).error).toContain(
      `needs the scope "${tool.scope}"`,
    )
  })

  test('exposes no data of another token, even given its ids', async () => {
    const fields = filterInputFields(tool, ID_FIELDS)
    const emptyOverrides = tool.effect === 'reads' || fields.length === 0 ? [{}] : []
    for (const ids of [waitingIds, finishedIds]) {
      for (const overrides of [...emptyOverrides, ...fields.map((field) => ({ [field]: ids[field] }))]) {
        const args = buildArguments(tool, ids, overrides)
        expectNothingLeaked(getResultText(await otherClient.callRaw(tool.name, args)), JSON.stringify(args))
      }
    }
  })

  // The path of these tools is relative to a task or filters visible tasks, and has its own tests.
  for (const field of ['task_diff', 'task_file', 'task_list'].includes(tool.name)
    ? []
    : filterInputFields(tool, PATH_FIELDS)) {
    test(`rejects a ${field} outside the roots`, async () => {
      for (const path of outsidePaths) {
        const args = buildArguments(tool, { sessionId: otherSessionId }, { [field]: path })
        expect((await otherClient.callError(tool.name, args)).error).toContain('outside workspaceRoots')
      }
    })
  }
})

describe.each(resources)('the resource $uri', (resource) => {
  test('requires a token, its scope, and an allowed Host and Origin', async () => {
    expect(Scope.options).toContain(resource.scope)
    const uri = expandUri(resource, finishedIds)
    await expectAccessControl('POST', '/mcp', { method: 'resources/read', params: { uri } })
    await expect(clientsWithoutScope[resource.scope].mcp.readResource({ uri })).rejects.toThrow(
      'needs the scope',
    )
  })

  test('exposes no data of another token', async () => {
    const uri = expandUri(resource, finishedIds)
    const responseText = await otherClient.mcp.readResource({ uri }).then(JSON.stringify, String)
    expectNothingLeaked(responseText, uri)
    if (filterInputFields(resource, ID_FIELDS).length === 0) return
    expect(responseText).toContain('not found')
    await expect(otherClient.mcp.subscribeResource({ uri })).rejects.toThrow('not found')
    expect((await stack.client.mcp.readResource({ uri })).contents).toHaveLength(1)
  })
})

test.each(routes.flatMap(({ methods, ...route }) => methods.map((method) => ({ ...route, method }))))(
  'the route $method $path enforces its declared scope',
  async ({ method, path, scope }) => {
    expect([...Scope.options, 'token', 'public']).toContain(scope)
    await expectAccessControl(method, path, method === 'POST' ? { method: 'ping' } : undefined, {
      isPublic: scope === 'public',
    })
    if (clientsWithoutScope[scope])
      expect(
        await getHttpStatus(method, path, { authorization: `Bearer ${clientsWithoutScope[scope].token}` }),
      ).toBe(403)
  },
)

test('resource lists and completions contain no data of another token', async () => {
  expectNothingLeaked(JSON.stringify(await otherClient.mcp.listResources()))
  for (const { uri } of resources) {
    for (const name of ['taskId', 'sessionId'].filter((field) => uri.includes(`{${field}}`))) {
      expectNothingLeaked(
        JSON.stringify(
          await otherClient.mcp.complete({
            ref: { type: 'ref/resource', uri },
            argument: { name, value: '' },
          }),
        ),
      )
    }
  }
})

test("the preceding calls did not modify the owner's tasks and sessions", async () => {
  const { call, model } = stack
  expect((await call('task_list')).tasks).toMatchObject([{ status: 'done' }, { status: 'running' }])
  expect((await otherClient.call('task_list')).tasks).toHaveLength(1)
  expect((await call('session_list')).sessions.map(({ title }) => title)).toEqual([
    expect.stringContaining(SECRET),
    expect.stringContaining(SECRET),
  ])
  expect((await call('task_diff', { taskId: finishedIds.taskId })).diff).toContain(`+${SECRET}`)
  expect(await call('task_apply', { taskId: finishedIds.taskId })).toMatchObject({ changed: true })

  await call('prompt_respond', { promptId: waitingIds.promptId, answer: 'Go on' })
  expect((await call('task_wait', { taskId: waitingIds.taskId })).status).toBe('done')
  const { model: usedModel, messages } = model.requests.findLast(({ kind }) => kind === 'turn')
  expect(usedModel).toBe('deepseek-flash')
  expect(messages.map(({ content }) => content)).not.toContain('x')
})
