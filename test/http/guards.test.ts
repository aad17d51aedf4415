import { once } from 'node:events'
import { request } from 'node:http'
import { connect } from 'node:net'
import { text } from 'node:stream/consumers'
import * as fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { findExceededLimit, MAX_JSON_DEPTH, MAX_JSON_VALUE_COUNT } from '../../daemon/utils/json-limits.ts'
import { routes } from '../../daemon/http/routes.ts'
import { MAX_UNREAD_BYTES } from '../../daemon/mcp/request-tracker.ts'
import { connectV2 } from '../mcp/clients.ts'
import { useStack } from '../support/fixtures.ts'
import { openSession, overrideConfig } from './daemon.ts'
import {
  INITIALIZE,
  openRequest,
  buildRequest,
  sendRequest,
  buildToolCall,
  RawMcpClient,
  type RawRequestOptions,
} from './raw-client.ts'

const stack = useStack({ dsh: false })
const requestPath = (path: string, options?: RawRequestOptions) =>
  sendRequest(new URL(path, stack.endpoint), options)
const postInitialize = (headers: object) =>
  new RawMcpClient(stack.endpoint, stack.token).post(INITIALIZE, { headers })

describe.each(routes.flatMap(({ methods, ...route }) => methods.map((method) => ({ ...route, method }))))(
  '$method $path',
  ({ path, method, scope }) => {
    test('rejects an untrusted Host or Origin, and requires a token unless the route is public', async () => {
      const authorization = `Bearer ${stack.token}`
      for (const untrustedHeaders of [
        { host: 'evil.example' },
        { host: 'localhost.evil.example' },
        { origin: 'https://evil.example' },
        { origin: 'null' },
      ]) {
        expect(
          (await requestPath(path, { method, headers: { authorization, ...untrustedHeaders } })).status,
        ).toBe(403)
      }
      for (const headers of [
        {},
        { authorization: 'Bearer wrong' },
        { authorization: `Basic ${stack.token}` },
      ]) {
        const response = await requestPath(path, { method, headers })
        if (scope === 'public') expect(response.status).not.toBe(401)
        else
          expect(response).toMatchObject({
            status: 401,
            headers: { 'www-authenticate': expect.stringMatching(/^Bearer/) },
            json: { error: { code: -32001 } },
          })
      }
    })
  },
)

test('with dsh down, /healthz is 200 and /readyz is 503; responses have security headers', async () => {
  expect(await requestPath('/healthz')).toMatchObject({
    status: 200,
    headers: { 'x-content-type-options': 'nosniff' },
  })
  expect((await requestPath('/readyz')).status).toBe(503)
  expect((await postInitialize({})).headers['content-security-policy']).toContain("default-src 'none'")
})

test('pipelined requests get their responses in order', async () => {
  const socket = connect(Number(new URL(stack.endpoint).port), '127.0.0.1')
  const formatGetRequest = (path: string, connection: string) =>
    `GET ${path} HTTP/1.1\r\nhost: localhost\r\nconnection: ${connection}\r\n\r\n`
  socket.write(
    formatGetRequest('/healthz', 'keep-alive') +
      formatGetRequest('/mcp', 'keep-alive') +
      formatGetRequest('/readyz', 'close'),
  )
  expect((await text(socket)).match(/(?<=HTTP\/1.1 )\d+/g)).toEqual(['200', '401', '503'])
})

test('HEAD on /mcp is 405, and another path is 404', async () => {
  expect(await requestPath('/mcp', { method: 'HEAD' })).toMatchObject({
    status: 405,
    headers: { allow: 'POST, GET, DELETE' },
  })
  expect(await requestPath('/sse')).toMatchObject({ status: 404, body: expect.stringContaining('/mcp') })
})

test('accepts a trailing slash, a BOM, and variations in header case and spacing', async () => {
  const client = new RawMcpClient(`${stack.endpoint}/`, stack.token)
  const headers = {
    authorization: `bearer  ${stack.token}`,
    host: 'LocalHost:1',
    origin: 'http://[::1]:3000',
    'content-type': 'Application/JSON; charset=utf-8',
    accept: '*/*',
  }
  expect((await client.post(`\uFEFF${JSON.stringify(INITIALIZE)}\r\n`, { headers })).status).toBe(200)
})

test('rejects a public hostname until it is in allowedHosts', async () => {
  const headers = { host: 'sidecar.example', origin: 'https://sidecar.example' }
  expect(await postInitialize(headers)).toMatchObject({
    status: 403,
    body: expect.stringContaining('allowedHosts'),
  })
  await overrideConfig(stack, { allowedHosts: ['https://Sidecar.example:8443/'] })
  expect((await postInitialize(headers)).status).toBe(200)
})

test.each(['https://example.test/tools/dsh/', 'https://example.test/tools/dsh/mcp'])(
  'publicUrl %s works with its prefix kept or stripped',
  async (publicUrl) => {
    await overrideConfig(stack, { publicUrl })
    for (const path of ['/tools/dsh/mcp', '/mcp']) {
      const client = await new RawMcpClient(new URL(path, stack.endpoint).href, stack.token, {
        headers: { host: 'example.test' },
      }).initialize()
      expect((await client.call('dsh_status')).endpoint).toBe('https://example.test/tools/dsh/mcp')
    }
  },
)

describe('request body', () => {
  test.each([
    ['{"jsonrpc":', 'application/json', 400, -32700],
    ['{}', 'text/plain', 415, -32000],
    ['['.repeat(MAX_JSON_DEPTH + 1), 'application/json', 400, -32600],
    [`[${'0,'.repeat(MAX_JSON_VALUE_COUNT)}`, 'application/json', 400, -32600],
  ])('%.12s as %s gets %i', async (body, type, status, code) => {
    const client = new RawMcpClient(stack.endpoint, stack.token)
    expect(await client.post(body, { headers: { 'content-type': type } })).toMatchObject({
      status,
      json: { error: { code } },
    })
  })

  test('has the depth of its parsed value, regardless of brackets in strings', async () => {
    const getDepth = (value: unknown): number =>
      typeof value === 'object' && value ? 1 + Math.max(0, ...Object.values(value).map(getDepth)) : 0
    const json = fc.jsonValue({ stringUnit: fc.constantFrom('[', '{', '}', '"', '\\') })
    const property = fc.property(
      json,
      fc.nat(4),
      (value, limit) => Boolean(findExceededLimit(JSON.stringify(value), limit)) === getDepth(value) > limit,
    )
    await fc.assert(property, { seed: 1, numRuns: 500 })
  })

  test.each([{ 'content-length': 5000 }, { 'transfer-encoding': 'chunked' }])(
    'over maxBodyBytes gets 413 before the upload ends, with %o',
    async (headers) => {
      await overrideConfig(stack, { maxBodyBytes: 1024 })
      const upload = request(
        stack.endpoint,
        new RawMcpClient(stack.endpoint, stack.token).buildOptions({ headers }),
      )
      upload.write(' '.repeat(1025))
      const [response] = await once(upload, 'response')
      expect([response.statusCode, await text(response)]).toEqual([
        413,
        expect.stringContaining('maxBodyBytes'),
      ])
      upload.on('error', () => {}).destroy()
    },
  )
})

describe('limits', () => {
  const buildLimitResponse = (setting: string) => ({ status: 429, body: expect.stringContaining(setting) })

  test('requests and sessions are counted by token', async () => {
    const token = await stack.createToken()
    await overrideConfig(stack, { maxMcpSessions: 1 })
    const client = await openSession(stack, token)
    expect(await client.post(INITIALIZE)).toMatchObject(buildLimitResponse('maxMcpSessions'))
    await client.post(undefined, { method: 'DELETE' })
    await client.initialize()

    await overrideConfig(stack, { maxRequestsPerMinute: 5 })
    expect((await client.post(buildRequest('ping'))).status).toBe(200)
    expect(await client.post(buildRequest('ping'))).toMatchObject({
      ...buildLimitResponse('maxRequestsPerMinute'),
      headers: { 'retry-after': expect.stringMatching(/^\d+$/) },
    })
  })

  test('failed logins are counted by the address from a trusted proxy, and valid tokens are accepted', async () => {
    const attemptLogin = (address: string, token = 'wrong') =>
      postInitialize({ authorization: `Bearer ${token}`, 'x-forwarded-for': address })
    await requestPath('/metrics')
    await overrideConfig(stack, { maxFailedLogins: 1 })
    expect(await attemptLogin('192.0.2.1')).toMatchObject(buildLimitResponse('maxFailedLogins'))
    await overrideConfig(stack, { trustProxy: ['127.0.0.0/8'] })
    const responses = [
      await attemptLogin('192.0.2.1'),
      await attemptLogin('192.0.2.1'),
      await attemptLogin('192.0.2.2'),
      await attemptLogin('192.0.2.1', stack.token),
    ]
    expect(responses.map(({ status }) => status)).toEqual([401, 429, 401, 200])
    expect(stack.daemon.log).not.toContain(stack.token)
  })

  test('subscriptions are counted across both protocol versions, and released when closed', async () => {
    await overrideConfig(stack, { maxSubscriptions: 2 })
    const [client2025, client2026] = [await connectV2(stack, '2025'), await connectV2(stack, '2026')]
    await client2025.subscribeResource({ uri: 'dsh://queue' })
    await expect(
      client2026.listen({ resourceSubscriptions: ['dsh://queue', 'dsh://status'] }),
    ).rejects.toThrow('maxSubscriptions')
    const subscription = await client2026.listen({ resourceSubscriptions: ['dsh://queue'] })
    await expect(client2025.subscribeResource({ uri: 'dsh://status' })).rejects.toThrow('maxSubscriptions')
    await subscription.close()
    await expect.poll(() => client2025.subscribeResource({ uri: 'dsh://status' })).toEqual({})
  })

  test('unread responses are dropped, oldest first', async () => {
    const client = await openSession(stack)
    // With text and structured content, each response exceeds 12 MB, which overflows the socket buffers.
    const body = JSON.stringify(buildToolCall('echo', { text: '\u0001'.repeat(1_000_000) }))
    const unreadResponses = []
    while (unreadResponses.length * 12e6 <= MAX_UNREAD_BYTES)
      unreadResponses.push(await openRequest(client.url, client.buildOptions({ body })))
    const outcomes = await Promise.allSettled(unreadResponses.map((response) => text(response)))
    expect(outcomes.map(({ status }) => status)).toEqual(['rejected', 'fulfilled', 'fulfilled'])
  })

  test('an unread stream is aborted', async () => {
    await overrideConfig(stack, { progressIntervalMs: 250 })
    const client = await openSession(stack)
    const { taskId } = await client.call('task_inbox', { task: 'x' })
    const buildWaitRequest = (progressToken: string) =>
      buildRequest('tools/call', { name: 'task_wait', arguments: { taskId }, _meta: { progressToken } })
    const stalledResponse = await openRequest(
      client.url,
      client.buildOptions({ body: buildWaitRequest('p'.repeat(8_000_000)) }),
    )
    // A second stream, opened later and consumed, signals that the next progress notification was due.
    await (
      await client.openStream({ body: buildWaitRequest('p') })
    ).waitForMessage(({ params }) => params.progress === 3)
    await expect(text(stalledResponse)).rejects.toThrow('aborted')
  })
})
