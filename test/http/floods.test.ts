// Exceeds each limit (at its default, except the rate limit) with a capped daemon heap. The test timeout bounds the duration.
import { afterEach, expect, onTestFinished, test } from 'vitest'
import { Config } from '../../daemon/config/schema.ts'
import { useStack } from '../support/fixtures.ts'
import { openSession } from './daemon.ts'
import { INITIALIZE, openRequest, buildRequest, buildToolCall, RawMcpClient } from './raw-client.ts'

const stack = useStack({ dsh: false, env: { NODE_OPTIONS: '--max-old-space-size=160' } })
const limits = Config.parse({})
const openSessionWithNewToken = async () => openSession(stack, await stack.createToken())

/** Sends `count` requests with a concurrency of 16, and counts the responses that contain `errorText`. */
async function countRejections(count, errorText, sendRequest) {
  let sentCount = 0
  let rejectedCount = 0
  const runWorker = async () => {
    while (sentCount < count) if ((await sendRequest(sentCount++)).body.includes(errorText)) rejectedCount++
  }
  await Promise.all(Array.from({ length: 16 }, runWorker))
  return rejectedCount
}

afterEach(async () => {
  expect(await stack.call('echo', { text: 'alive' })).toMatchObject({ text: 'alive' })
})

test('rejects bodies larger than maxBodyBytes', async () => {
  const client = await openSessionWithNewToken()
  const headers = { 'content-length': 100 * limits.maxBodyBytes }
  expect(await countRejections(100, 'maxBodyBytes', () => client.post(' ', { headers }))).toBe(100)
})

test('rejects deep nesting and long text at the maximum body size', async () => {
  const client = await openSessionWithNewToken()
  const size = limits.maxBodyBytes - 1000
  const [nestedBody, longBody] = [
    '['.repeat(size),
    JSON.stringify(buildToolCall('task_inbox', { task: 'x'.repeat(size) })),
  ]
  expect(await countRejections(20, 'nested more than', () => client.post(nestedBody))).toBe(20)
  expect(await countRejections(20, 'task must be at most', () => client.post(longBody))).toBe(20)
})

test('enforces maxFailedLogins', async () => {
  const postWithInvalidToken = (index) => new RawMcpClient(stack.endpoint, `guess-${index}`).post(INITIALIZE)
  expect(await countRejections(1000, 'maxFailedLogins', postWithInvalidToken)).toBe(
    1000 - limits.maxFailedLogins,
  )
})

test('enforces maxMcpSessions', async () => {
  const client = new RawMcpClient(stack.endpoint, await stack.createToken())
  expect(
    await countRejections(limits.maxMcpSessions + 200, 'maxMcpSessions', () => client.post(INITIALIZE)),
  ).toBe(200)
})

test('enforces maxSubscriptions', async () => {
  const client = await openSessionWithNewToken()
  const subscribeToPage = (index) =>
    client.post(buildRequest('resources/subscribe', { uri: `dsh://queue/before/${index + 1}` }))
  expect(await countRejections(limits.maxSubscriptions + 200, 'maxSubscriptions', subscribeToPage)).toBe(200)
})

test('enforces maxWaiters, and serves calls that do not wait', async () => {
  const client = await openSessionWithNewToken()
  const { taskId } = await client.call('task_inbox', { task: 'Stays queued' })
  const buildWaitRequest = () =>
    buildRequest('tools/call', { name: 'task_wait', arguments: { taskId }, _meta: { progressToken: 1 } })
  const pendingResponses = []
  onTestFinished(() => pendingResponses.forEach((response) => response.destroy()))
  // The response headers arrive once the wait is registered.
  while (pendingResponses.length < limits.maxWaiters) {
    pendingResponses.push(
      ...(await Promise.all(
        Array.from({ length: 100 }, () =>
          openRequest(client.url, client.buildOptions({ body: buildWaitRequest() })),
        ),
      )),
    )
  }
  expect(
    await countRejections(200, 'maxWaiters', () => client.post(buildToolCall('task_wait', { taskId }))),
  ).toBe(200)
  expect(await client.call('task_wait', { taskId, timeoutMs: 0 })).toMatchObject({ status: 'queued' })
  expect(await client.call('task_cancel', { taskId })).toMatchObject({ status: 'cancelled' })
})

test('enforces maxRequestsPerMinute', async () => {
  stack.daemon.configure({ maxRequestsPerMinute: 1000 })
  await stack.restartDaemon()
  const client = await openSessionWithNewToken()
  expect(
    await countRejections(3000, 'maxRequestsPerMinute', () => client.post(buildRequest('ping'))),
  ).toBeGreaterThanOrEqual(2000)
})
