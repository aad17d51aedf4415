import { once } from 'node:events'
import { createServer, request } from 'node:http'
import type { AddressInfo } from 'node:net'
import { afterAll, beforeAll, expect, test } from 'vitest'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { useStack } from '../support/fixtures.ts'

/** The official scenarios that require no suite-specific tools or resources. */
const SCENARIOS = [
  'server-initialize',
  'ping',
  'logging-set-level',
  'completion-complete',
  'tools-list',
  'resources-list',
  'resources-subscribe',
  'resources-unsubscribe',
  'prompts-list',
  'server-sse-multiple-streams',
  'dns-rebinding-protection',
]

const stack = useStack({ dsh: false })
let report = ''

// The suite cannot send a token. This proxy adds one, and forwards Host and Origin unchanged.
const proxy = createServer((incoming, response) => {
  const headers = { ...incoming.headers, authorization: `Bearer ${stack.token}` }
  const upstreamRequest = request(
    stack.endpoint,
    { method: incoming.method, headers },
    (upstreamResponse) => {
      upstreamResponse
        .on('error', () => response.destroy())
        .pipe(response.writeHead(upstreamResponse.statusCode ?? 502, upstreamResponse.headers))
    },
  )
  incoming.pipe(upstreamRequest).on('error', () => response.destroy())
  response.on('close', () => upstreamRequest.destroy())
})

beforeAll(async () => {
  await once(proxy.listen(0, '127.0.0.1'), 'listening')
  const url = `http://127.0.0.1:${(proxy.address() as AddressInfo).port}/mcp`
  const args = [getPackagePath('node_modules/.bin/conformance'), 'server', '--url', url]
  report = (await runProcess({ command: process.execPath, args, cwd: stack.base, env: process.env })).stdout
})
afterAll(() => proxy.close().closeAllConnections())

test.each(SCENARIOS)('conformance: %s', (scenario) => {
  expect(report).toMatch(new RegExp(` ${scenario}: [1-9]\\d* passed, 0 failed`))
})
