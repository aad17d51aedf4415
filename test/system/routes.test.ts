import { join } from 'node:path'
import { afterAll, describe, expect, test, type TestContext } from 'vitest'
import type { Json } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { bash, hold, summary } from '../../scripts/harness/model.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { removeDirectory, createScratchDirectory, waitUntil } from '../../scripts/harness/system.ts'
import { startProxy, type ProxyOptions } from './proxies.ts'
import { createCertificate, connectClient, createTlsFetch, PUBLIC_HOSTNAME } from './tls.ts'

/** The default timeout of proxies and clients. */
const MINUTE_MS = 60_000
const PROXIES = ['nginx', 'caddy'] as const
const PROXY_CONFIG = { publicUrl: `https://${PUBLIC_HOSTNAME}/dsh`, trustProxy: ['127.0.0.1'] }

const scratchDirectory = createScratchDirectory()
const tls = createCertificate(scratchDirectory, PUBLIC_HOSTNAME)
afterAll(() => removeDirectory(scratchDirectory))

const proxiedStack = useStack()
const directStack = useStack()

async function startTestProxy({ onTestFinished }: TestContext, kind, options: Partial<ProxyOptions> = {}) {
  const proxy = await startProxy(kind, { upstream: new URL(proxiedStack.endpoint).host, tls, ...options })
  onTestFinished(proxy.close)
  return proxy
}

async function connectTestClient({ onTestFinished }: TestContext, { fetch, baseUrl }, stack = proxiedStack) {
  const client = await connectClient(fetch, `${baseUrl}/mcp`, stack.token)
  onTestFinished(() => client.close())
  const callTool = async (name: string, args: Json, options = {}) =>
    (await client.callTool({ name, arguments: args }, undefined, options)).structuredContent as Json
  return callTool
}

const buildLongTask = (stack: Stack) => ({
  task: stack.model.task(bash('sleep 63; echo done > out.txt', { timeoutMs: 2 * MINUTE_MS }), summary()),
  cwd: stack.createRepository(),
  timeoutMs: 3 * MINUTE_MS,
})

test('a forwarded public name gets 403 naming the setting, and 200 once it is listed', async (context) => {
  await proxiedStack.daemon.reload({ publicUrl: 'https://other.test/dsh' })
  const proxies = await Promise.all(PROXIES.map((kind) => startTestProxy(context, kind)))
  for (const { fetch, baseUrl } of proxies) {
    const response = await fetch(`${baseUrl}/healthz`)
    expect([response.status, await response.text()]).toEqual([403, expect.stringContaining('allowedHosts')])
  }
  await proxiedStack.daemon.reload({ allowedHosts: [PUBLIC_HOSTNAME] })
  for (const { fetch, baseUrl } of proxies) expect((await fetch(`${baseUrl}/healthz`)).status).toBe(200)
  await proxiedStack.daemon.reload({ ...PROXY_CONFIG, allowedHosts: [] })
})

test("with nginx's default buffering, the first event still arrives within 1 s", async (context) => {
  const editConfig = (config: string) => config.replace('proxy_buffering off;', '')
  const callTool = await connectTestClient(context, await startTestProxy(context, 'nginx', { editConfig }))
  const barrier = hold()
  const { taskId } = await callTool('task_inbox', { task: proxiedStack.model.task(barrier, summary()) })
  await barrier.reached
  const pendingWaits: Promise<Json>[] = []
  const measureFirstEventMs = async () => {
    const [firstEvent, requestedAt] = [Promise.withResolvers(), performance.now()]
    pendingWaits.push(callTool('task_wait', { taskId }, { onprogress: firstEvent.resolve }))
    await firstEvent.promise
    return performance.now() - requestedAt
  }
  // CPU load delays some calls; buffering would delay all of them.
  await expect.poll(measureFirstEventMs).toBeLessThan(1000)
  barrier.release()
  expect((await Promise.all(pendingWaits)).at(-1)).toMatchObject({ results: [{ status: 'done' }] })
})

describe.concurrent('a task of over a minute', () => {
  async function expectLongTaskSuccess(callTool, stack: Stack, onRunning = async () => {}) {
    const startedAt = performance.now()
    const progressTimes: number[] = []
    const onprogress = () => progressTimes.push(performance.now() - startedAt)
    const pendingResult = callTool('agent_run', buildLongTask(stack), { onprogress, timeout: 3 * MINUTE_MS })
    await waitUntil(() => progressTimes.length > 1)
    await onRunning()
    expect(await pendingResult).toMatchObject({ status: 'done', evidence: { files: [{ path: 'out.txt' }] } })
    expect(performance.now() - startedAt).toBeGreaterThan(MINUTE_MS)
    // Progress arrives every 5 s, and is not buffered until the end.
    expect(new Set(progressTimes.map((ms) => Math.floor(ms / 5000))).size).toBeGreaterThan(10)
  }

  test.for(PROXIES)('streams through %s with TLS', async (kind, context) => {
    await expectLongTaskSuccess(
      await connectTestClient(context, await startTestProxy(context, kind)),
      proxiedStack,
    )
  })

  test('streams through direct TLS with a client certificate, and across its renewal', async (context) => {
    const clientCertificate = createCertificate(scratchDirectory, 'client')
    await directStack.daemon.reload({
      tlsCert: tls.cert,
      tlsKey: tls.key,
      tlsClientCa: clientCertificate.cert,
      allowedHosts: [PUBLIC_HOSTNAME, 'renewed.test'],
    })
    const { port } = new URL(directStack.endpoint)
    const baseUrl = `https://${PUBLIC_HOSTNAME}:${port}`
    for (const identity of [{}, createCertificate(scratchDirectory, 'untrusted')])
      await expect(createTlsFetch({ ca: tls.cert, ...identity })(`${baseUrl}/healthz`)).rejects.toThrow(
        'fetch failed',
      )

    const fetch = createTlsFetch({ ca: tls.cert, ...clientCertificate })
    await expectLongTaskSuccess(
      await connectTestClient(context, { fetch, baseUrl }, directStack),
      directStack,
      async () => {
        const renewed = createCertificate(scratchDirectory, 'renewed.test')
        await directStack.daemon.reload({ tlsCert: renewed.cert })
        expect(directStack.daemon.log).toMatch(/Not reloaded.*does not match tlsCert/)
        expect(
          (await createTlsFetch({ ca: tls.cert, ...clientCertificate })(`${baseUrl}/healthz`)).status,
        ).toBe(200)
        await directStack.daemon.reload({ tlsKey: renewed.key })
        expect(
          (
            await createTlsFetch({ ca: renewed.cert, ...clientCertificate })(
              `https://renewed.test:${port}/healthz`,
            )
          ).status,
        ).toBe(200)
      },
    )
  })

  test('continues when its call times out at 60 s, and its result can be read repeatedly', async (context) => {
    const callTool = await connectTestClient(context, await startTestProxy(context, 'nginx'))
    const taskArgs = { ...buildLongTask(proxiedStack), idempotencyKey: 'timed-out' }
    await expect(callTool('agent_run', taskArgs, { timeout: MINUTE_MS })).rejects.toThrow('timed out')
    const { taskId, status } = await callTool('agent_run', taskArgs)
    expect(status).toBe('done')
    const { results } = await callTool('task_wait', { taskId })
    expect(results).toMatchObject([{ status: 'done', evidence: { files: [{ path: 'out.txt' }] } }])
    expect((await callTool('task_wait', { taskId })).results).toEqual(results)
  })
})

test.for(PROXIES)('%s passes requests of 2 MB to a Unix socket', async (kind, context) => {
  const listenSocket = join(scratchDirectory, 'mcp.sock')
  await proxiedStack.daemon.reload({ listenSocket })
  const { fetch, baseUrl } = await startTestProxy(context, kind, { upstream: listenSocket })
  const fetchWithPadding = (url, init) =>
    fetch(url, { ...init, body: init.body && init.body + ' '.repeat(2 << 20) })
  const callTool = await connectTestClient(context, { fetch: fetchWithPadding, baseUrl })
  expect(await callTool('agent_run', { task: proxiedStack.model.task(summary()) })).toMatchObject({
    status: 'done',
  })
})
