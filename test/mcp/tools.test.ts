import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { describe, expect, test } from 'vitest'
import { tools } from '../../daemon/tools/index.ts'
import { reloadConfig, openSession } from '../http/daemon.ts'
import { buildRequest, buildToolCall } from '../http/raw-client.ts'
import { getResultText, type Json } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { connectV2, PROTOCOL_VERSIONS } from './clients.ts'

// With dsh down, a task stays queued for as long as a test needs.
const stack = useStack({ dsh: false, config: { progressIntervalMs: 250 } })
const getToolNames = (list: { tools: { name: string }[] }) => list.tools.map(({ name }) => name)
const getTaskStatus = async (idempotencyKey: string) =>
  (await stack.call('task_list', { idempotencyKey })).tasks[0]?.status

describe.each(PROTOCOL_VERSIONS)('a client of %s', (protocolVersion) => {
  test('negotiates its protocol version, and gets instructions and every tool', async () => {
    const client = await connectV2(stack, protocolVersion)
    expect(client.getNegotiatedProtocolVersion()).toBe(
      protocolVersion === '2026' ? '2026-07-28' : '2025-11-25',
    )
    expect(client.getServerVersion()?.name).toBe('dsh-sidecar')
    expect(client.getInstructions()).toContain('agent_run')
    expect(getToolNames(await client.listTools())).toEqual(getToolNames({ tools }))
  })

  test('gets the same JSON as text and as structured content, and isError only for an error', async () => {
    const client = await connectV2(stack, protocolVersion)
    const echoResult: Json = await client.callTool({ name: 'echo', arguments: { text: '你好\n"' } })
    expect(echoResult.structuredContent.text).toBe('你好\n"')
    expect(echoResult.isError).toBeFalsy()
    const errorResult: Json = await client.callTool({ name: 'task_result', arguments: { taskId: 'none' } })
    expect(errorResult).toMatchObject({
      isError: true,
      structuredContent: { error: expect.stringContaining('task not found') },
    })
    for (const result of [echoResult, errorResult])
      expect(JSON.parse(result.content[0].text)).toEqual(result.structuredContent)
  })

  test('gets the closest tool name for an unknown tool', async () => {
    const client = await connectV2(stack, protocolVersion)
    await expect(client.callTool({ name: 'agent_rnu' })).rejects.toMatchObject({
      code: -32602,
      message: expect.stringContaining('agent_run'),
    })
  })

  test('gets progress counted from 1, and does not cancel the task by disconnecting', async () => {
    const client = await connectV2(stack, protocolVersion)
    const progressEvents: Json[] = []
    const call = client.callTool(
      { name: 'agent_run', arguments: { task: 'x', idempotencyKey: protocolVersion } },
      { onprogress: (progress) => progressEvents.push(progress) },
    )
    await expect.poll(() => progressEvents.length).toBeGreaterThanOrEqual(2)
    expect(progressEvents.slice(0, 2)).toEqual(
      [1, 2].map((progress) => ({ progress, message: expect.stringContaining('queued') })),
    )
    await Promise.all([expect(call).rejects.toThrow(), client.close()])
    expect(await getTaskStatus(protocolVersion)).toBe('queued')
  })

  test('lists only the core tools at ?toolset=core, and can still call the others', async () => {
    const client = await connectV2(stack, protocolVersion, { query: '?toolset=Core' })
    expect(getToolNames(await client.listTools())).toEqual(
      getToolNames({ tools: tools.filter(({ core }) => core) }),
    )
    expect((await client.callTool({ name: 'echo', arguments: { text: 'a' } })).isError).toBeFalsy()
  })

  test('gets prompts whose arguments agent_run accepts', async () => {
    const client = await connectV2(stack, protocolVersion)
    const sampleArguments: Json = { task: 'Say "hi"\nthen stop', question: 'Why?', verify: 'npm test' }
    const { prompts } = await client.listPrompts()
    expect(prompts.map(({ name }) => name)).toEqual([
      'delegate',
      'fix_tests',
      'try_isolated',
      'investigate',
      'review_task',
    ])
    for (const { name, arguments: parameters = [] } of prompts.slice(0, -1)) {
      const args = Object.fromEntries(
        parameters
          .filter(({ required }) => required)
          .map((parameter) => [parameter.name, sampleArguments[parameter.name]]),
      )
      const { messages }: Json = await client.getPrompt({ name, arguments: args })
      const call = JSON.parse(/^\{$.*^\}$/ms.exec(messages[0].content.text)?.[0] ?? '')
      expect(tools[0]?.input.parse(call).task).toContain(Object.values(args)[0])
    }
    await expect(client.getPrompt({ name: 'delegate' })).rejects.toMatchObject({
      code: -32602,
      message: expect.stringContaining('task is required'),
    })
    await expect(client.getPrompt({ name: 'other' })).rejects.toThrow('Valid values: delegate')
  })
})

test("schemas are flat with no redundant keywords, and annotations match each tool's effect", async () => {
  const { tools: listed } = await stack.client.mcp.listTools()
  expect(JSON.stringify(listed)).not.toMatch(/\$schema|\$ref|maxLength|9007199254740991/)
  for (const tool of listed)
    expect(tool).toMatchObject({ title: expect.any(String), inputSchema: { type: 'object', properties: {} } })
  const findTool = (name: string) => listed.find((tool) => tool.name === name)
  expect(findTool('task_wait').annotations).toEqual({ readOnlyHint: true })
  expect(findTool('task_cancel').annotations).toEqual({
    destructiveHint: true,
    idempotentHint: true,
  })
  expect(findTool('agent_run').inputSchema.required).toEqual(['task'])
})

test('the core toolset lists the arguments of plans and remote work, and accepts the advanced ones', async () => {
  const client = await stack.connect(stack.token, { query: '?toolset=core' })
  const { tools: listed } = await client.mcp.listTools()
  const listArguments = (name: string) =>
    Object.keys(listed.find((tool) => tool.name === name)?.inputSchema.properties ?? {})
  expect(listArguments('agent_run')).toEqual(
    expect.arrayContaining([
      'dependsOn',
      'candidates',
      'outputSchema',
      'files',
      'repository',
      'ref',
      'questions',
    ]),
  )
  expect(listArguments('task_apply')).toContain('push')
  expect(listArguments('task_list')).toEqual(expect.arrayContaining(['cwd', 'text', 'since', 'changesState']))
  expect(getToolNames({ tools: listed })).toEqual(expect.arrayContaining(['task_retry', 'task_file']))
  for (const { name, input, advancedArguments = [] } of tools) {
    for (const argument of advancedArguments) {
      expect(input.shape[argument].safeParse(undefined).success).toBe(true)
      expect(listArguments(name)).not.toContain(argument)
    }
  }
  expect(await client.call('agent_run', { task: 'x', context: 'y', timeoutMs: 0 })).toMatchObject({
    status: 'queued',
  })

  // Half of the bytes that the benchmark allows for one task.
  const modelTools = listed.map((tool) => ({ ...tool, outputSchema: undefined }))
  expect(JSON.stringify(modelTools).length).toBeLessThan(6050)
})

test('null arguments are treated as empty, and an unknown toolset is rejected', async () => {
  const client = await openSession(stack)
  expect((await client.post(buildToolCall('dsh_status', null))).json.result.structuredContent.name).toBe(
    'dsh-sidecar',
  )
  client.url += '?toolset=few'
  expect(await client.post(buildRequest('tools/list'))).toMatchObject({
    status: 400,
    body: expect.stringContaining('toolset must be one of all, core'),
  })
})

test('event ids are unique in a session, and resuming from one ends its call', async () => {
  const client = await openSession(stack)
  const { taskId } = await client.call('task_inbox', { task: 'x' })
  // Both calls have the same request id.
  const streams = [await client.startPendingCall(taskId), await client.startPendingCall(taskId)]
  await client.call('task_cancel', { taskId })
  await Promise.all(streams.map(({ ended }) => ended))
  const eventIds = streams.flatMap(({ text }) => text.match(/(?<=^id: ).+/gm))
  expect(eventIds.length).toBeGreaterThanOrEqual(4)
  expect(new Set(eventIds).size).toBe(eventIds.length)

  const resumed = await client.openStream({ headers: { 'last-event-id': eventIds[0] } })
  await resumed.ended
  expect(resumed.getMessages()).toMatchObject([{ id: 'pending', result: { isError: true } }])
})

test('an unknown resource gets -32002 in a session, and an invalid URI variable -32602', async () => {
  const client = await openSession(stack)
  const readError = async (uri: string) =>
    (await client.post(buildRequest('resources/read', { uri }))).json.error
  expect(await readError('dsh://queue/none')).toMatchObject({
    code: -32002,
    data: { errorCode: 'not_found' },
  })
  expect(await readError('dsh://queue/before/x')).toMatchObject({ code: -32602 })
})

test("resources/list returns 7,000 sessions within the SDK client's page limit", async () => {
  using index = new DatabaseSync(join(stack.home, 'index.db'), { timeout: 5000 })
  index
    .prepare(
      `WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 7000)
       INSERT INTO sessions (id, cwd, workdir, subagent, created_at) SELECT 'seeded-' || n, :root, :root, 0, n FROM numbers`,
    )
    .run({ root: stack.root })
  const { resources } = await (await connectV2(stack, '2026')).listResources()
  expect(new Set(resources.map(({ uri }) => uri).filter((uri) => uri.includes('seeded-'))).size).toBe(7000)
})

describe('notifications/cancelled', () => {
  const buildCancellation = (requestId: unknown) => ({
    jsonrpc: '2.0',
    method: 'notifications/cancelled',
    params: { requestId },
  })
  const buildRunRequest = (idempotencyKey: string) =>
    buildRequest(
      'tools/call',
      { name: 'agent_run', arguments: { task: 'x', idempotencyKey }, _meta: { progressToken: 'p' } },
      7,
    )

  test('cancels a pending agent_run and ends its stream, but only from its own session', async () => {
    const [client, otherClient] = await Promise.all([openSession(stack), openSession(stack)])
    const [stream, otherStream] = await Promise.all([
      client.openStream({ body: buildRunRequest('cancelled') }),
      otherClient.openStream({ body: buildRunRequest('unaffected') }),
    ])
    expect((await client.post(buildCancellation(7))).status).toBe(202)
    expect(await stream.ended).toBe(true)
    expect(stream.getMessages().filter((message) => 'id' in message)).toEqual([])
    await expect.poll(() => getTaskStatus('cancelled')).toBe('cancelled')
    expect([await getTaskStatus('unaffected'), otherStream.response.complete]).toEqual(['queued', false])
  })

  test('has no effect on a completed call', async () => {
    const client = await openSession(stack)
    await client.post(buildToolCall('agent_run', { task: 'x', idempotencyKey: 'answered', timeoutMs: 0 }, 7))
    await client.post(buildCancellation(7))
    expect(await getTaskStatus('answered')).toBe('queued')
  })
})

test('resourceFirst removes exactly nine tools, and refers to resources', async () => {
  await reloadConfig(stack, { resourceFirst: true })
  const client = await stack.connect()
  const listed = getToolNames(await client.mcp.listTools())
  expect(
    getToolNames({ tools })
      .filter((name) => !listed.includes(name))
      .sort(),
  ).toEqual([
    'dsh_get_started',
    'dsh_list_tools',
    'dsh_status',
    'model_list',
    'session_history',
    'session_list',
    'task_list',
    'task_result',
    'workspace_list',
  ])
  expect(client.mcp.getInstructions()).toContain('dsh://queue/{taskId}')
  await expect(client.callRaw('dsh_status')).rejects.toThrow('resourceFirst')
  const core = await stack.connect(stack.token, { query: '?toolset=core' })
  expect(getResultText(await core.callRaw('task_list'))).toContain('"tasks"')
})
