import { expect, onTestFinished, test } from 'vitest'
import { MAX_BATCH_SIZE } from '../../daemon/mcp/stateful-handler.ts'
import { reloadConfig, openSession } from '../http/daemon.ts'
import { INITIALIZE, buildRequest, buildToolCall, RawMcpClient } from '../http/raw-client.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'

const stack = useStack({ dsh: false })
const PING = buildRequest('ping')
const submitTask = async (client: RawMcpClient) =>
  (await client.call('task_inbox', { task: 'x' })).taskId as string
const listMcpSessionIds = async () =>
  (await stack.call('dsh_status')).connections.map(({ sessionId }: Json) => sessionId)

test("a simple call gets a plain JSON response with the request's id", async () => {
  const client = await openSession(stack)
  const [first, second] = await Promise.all(
    ['a', 'b'].map((text) => client.post(buildToolCall('echo', { text }, 'same'))),
  )
  expect(first).toMatchObject({
    headers: { 'content-type': 'application/json' },
    json: { id: 'same', result: { structuredContent: { text: 'a' } } },
  })
  expect(second?.json.result.structuredContent.text).toBe('b')
})

test.each([
  ['2024-11-05', '2024-11-05'],
  ['2025-03-26', '2025-03-26'],
  ['1999-01-01', '2025-11-25'],
])('a client that requests %s negotiates %s', async (protocolVersion, expectedVersion) => {
  const { json } = await new RawMcpClient(stack.endpoint, stack.token).post(
    buildRequest('initialize', { ...INITIALIZE.params, protocolVersion }),
  )
  expect(json.result.protocolVersion).toBe(expectedVersion)
})

test('a batch gets a single response', async () => {
  const client = await openSession(stack)
  const { json } = await client.post([
    buildRequest('ping', {}, 1),
    { jsonrpc: '2.0', method: 'notifications/initialized' },
    buildRequest('nothing', {}, 2),
  ])
  expect(json).toMatchObject([
    { id: 1, result: {} },
    { id: 2, error: { code: -32601 } },
  ])
})

test.each<[string, unknown, Json, number, string]>([
  ['an unknown session', PING, { 'mcp-session-id': 'other' }, 404, 'Send initialize'],
  [
    'an unsupported protocol version',
    PING,
    { 'mcp-protocol-version': '2030-01-01' },
    400,
    'protocol version',
  ],
  ['JSON that is not a JSON-RPC message', { hello: 1 }, {}, 400, 'JSON-RPC 2.0'],
  ['no body', '', {}, 400, 'JSON-RPC 2.0'],
  ['an oversized batch', Array(MAX_BATCH_SIZE + 1).fill(PING), {}, 400, `at most ${MAX_BATCH_SIZE}`],
  ['an initialize without params', buildRequest('initialize'), {}, 400, 'protocolVersion'],
])(
  '%s is rejected with an actionable message',
  async (_description, body, headers, status, expectedMessage) => {
    const response = await (await openSession(stack)).post(body, { headers })
    expect([response.status, response.json.error.message]).toEqual([
      status,
      expect.stringContaining(expectedMessage),
    ])
  },
)

test('a call without a session gets an error that names initialize', async () => {
  expect(await new RawMcpClient(stack.endpoint, stack.token).post(PING)).toMatchObject({
    status: 400,
    body: expect.stringContaining('Send initialize first'),
  })
})

test("another token's session is unknown, and a rotated token keeps its own", async () => {
  const client = await openSession(stack, await stack.createToken('rotating'))
  const buildAuthOptions = (token: string) => ({ headers: { authorization: `Bearer ${token}` } })
  expect((await client.post(PING, buildAuthOptions(stack.token))).status).toBe(404)
  expect((await client.post(undefined, { method: 'DELETE', ...buildAuthOptions(stack.token) })).status).toBe(
    404,
  )
  const { stdout } = await stack.cli('token', 'rotate', 'rotating')
  expect((await client.post(PING, buildAuthOptions(stdout.trim()))).status).toBe(200)
})

test('DELETE, with a JSON type and no body, ends the session and its stream', async () => {
  const client = await openSession(stack)
  const stream = await client.openStream()
  expect((await client.post(undefined, { method: 'DELETE' })).status).toBe(200)
  expect(await stream.ended).toBe(true)
  expect((await client.post(PING)).status).toBe(404)
})

test('a second stream replaces the first', async () => {
  const client = await openSession(stack)
  const first = await client.openStream()
  const second = await client.openStream()
  expect(second.response.headers).toMatchObject({
    'content-type': 'text/event-stream',
    'x-accel-buffering': 'no',
  })
  expect(await first.ended).toBe(true)
  await submitTask(client)
  await second.waitForMessage(({ method }) => method === 'notifications/resources/list_changed')
})

test('revoking a token ends its open streams and pending calls immediately', async () => {
  const client = await openSession(stack, await stack.createToken('temporary'))
  const streams = [await client.openStream(), await client.startPendingCall(await submitTask(client))]
  await stack.cli('token', 'revoke', 'temporary')
  expect(await Promise.all(streams.map(({ ended }) => ended))).toEqual([true, true])
  expect(streams[1]?.getMessages().at(-1)?.result).toMatchObject({
    isError: true,
    structuredContent: { error: expect.stringContaining('revoked') },
  })
  expect((await client.post(PING)).status).toBe(401)
})

test('after SIGKILL, a session and its subscriptions are restored, and an interrupted call gets an error', async () => {
  const [client, deleted] = await Promise.all([openSession(stack), openSession(stack)])
  const taskId = await submitTask(client)
  const uri = `dsh://queue/${taskId}`
  await client.post(buildRequest('resources/subscribe', { uri }))
  await client.post(buildRequest('resources/subscribe', { uri: 'dsh://queue' }))
  await client.post(buildRequest('resources/unsubscribe', { uri: 'dsh://queue' }))
  await deleted.post(undefined, { method: 'DELETE' })
  const firstProgress = Promise.withResolvers()
  const retryingClient = await stack.connect(stack.token, {
    reconnectionOptions: {
      maxRetries: Infinity,
      initialReconnectionDelay: 100,
      maxReconnectionDelay: 100,
      reconnectionDelayGrowFactor: 1,
    },
  })
  onTestFinished(() => retryingClient.close())
  const interruptedCall = retryingClient.callError(
    'task_wait',
    { taskId },
    { onprogress: firstProgress.resolve },
  )
  await firstProgress.promise

  await stack.restartDaemon('SIGKILL')
  expect((await deleted.post(PING)).status).toBe(404)
  const stream = await client.openStream()
  const listUpdatedUris = () => stream.getMessages().flatMap(({ params }) => params?.uri ?? [])
  // The resource may have changed while the daemon was down.
  await expect.poll(listUpdatedUris).toEqual([uri])
  await client.call('task_cancel', { taskId })
  await expect.poll(listUpdatedUris).toEqual([uri, uri])
  expect((await interruptedCall).error).toContain('Work that it started continues')
})

test('shutdown completes with streams open, after responding to a pending call', async () => {
  const client = await openSession(stack)
  const [stream, pendingCall] = [
    await client.openStream(),
    await client.startPendingCall(await submitTask(client)),
  ]
  expect(await stack.daemon.kill('SIGTERM')).toBe(0)
  expect([await stream.ended, await pendingCall.ended]).toEqual([true, true])
  expect(pendingCall.getMessages().at(-1)?.result.structuredContent).toMatchObject({
    status: 'queued',
    timeout: true,
  })
  await stack.daemon.start()
})

test('an idle session expires, unless it has an open stream', async () => {
  await reloadConfig(stack, { sessionTtlMs: 1500 })
  const streamingClient = await openSession(stack)
  const stream = await streamingClient.openStream()
  const idleClient = await openSession(stack)
  await expect.poll(listMcpSessionIds).not.toContain(idleClient.sessionId)
  expect([(await idleClient.post(PING)).status, (await streamingClient.post(PING)).status]).toEqual([
    404, 200,
  ])
  stream.response.destroy()
  await expect.poll(listMcpSessionIds).not.toContain(streamingClient.sessionId)
})
