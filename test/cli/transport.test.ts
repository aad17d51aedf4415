import { Client } from '@modelcontextprotocol/sdk/client/index.js'
import { expect, onTestFinished, test, vi } from 'vitest'
import { DaemonTransport } from '../../daemon/cli/client/transport.ts'

const IMPLEMENTATION = { name: 'test', version: '1' }

function respondToPost({ id, params }) {
  if (id === undefined) return new Response(null, { status: 202 })
  const result = { protocolVersion: params.protocolVersion, capabilities: {}, serverInfo: IMPLEMENTATION }
  return Response.json({ jsonrpc: '2.0', id, result })
}

test('closing the transport during a reconnection leaves no timer that keeps the process alive', async () => {
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] })
  onTestFinished(() => void vi.useRealTimers())
  let streamCount = 0
  // The first notification stream ends immediately, and the request for the second gets no response.
  const fetch = async (_url, { method, body, signal }) => {
    if (method === 'POST') return respondToPost(JSON.parse(body))
    if (++streamCount === 1) return new Response('')
    signal.throwIfAborted()
    return new Promise((_resolve, reject) => signal.addEventListener('abort', () => reject(signal.reason)))
  }
  const client = new Client(IMPLEMENTATION)
  await client.connect(new DaemonTransport({ fetch, close: async () => {} }))
  await vi.waitUntil(() => streamCount === 2)

  await client.close()
  await vi.advanceTimersByTimeAsync(10_000)
  expect({ streamCount, timerCount: vi.getTimerCount() }).toEqual({ streamCount: 2, timerCount: 0 })
})
