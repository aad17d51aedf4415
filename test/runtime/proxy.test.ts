import { execFile } from 'node:child_process'
import { once } from 'node:events'
import { createServer } from 'node:http'
import { createServer as createTcpServer, type AddressInfo, type Server } from 'node:net'
import { promisify } from 'node:util'
import { afterAll, beforeAll, expect, test } from 'vitest'
import { readProxySettings } from '../../daemon/runtime/proxy-settings.ts'
import { getPackagePath } from '../../daemon/utils/package.ts'

const PROXY_RESPONSE = 'HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 7\r\n\r\nproxied'

const target = createServer((_request, response) => response.end('direct'))
/** The head of each request to `httpProxy`, which answers in place of the target. */
let proxyRequests: string[] = []
const httpProxy = createTcpServer((socket) =>
  socket
    .on('error', () => {})
    .on('data', (data) => {
      proxyRequests.push(String(data))
      if (String(data).startsWith('CONNECT')) socket.write('HTTP/1.1 200 OK\r\n\r\n')
      else socket.end(PROXY_RESPONSE)
    }),
)
const socksProxy = createTcpServer((socket) => {
  // The replies to the greeting, to the CONNECT command and to the tunnelled request.
  const replies = [Buffer.from('0500', 'hex'), Buffer.from('05000001000000000000', 'hex'), PROXY_RESPONSE]
  socket.on('error', () => {}).on('data', () => socket.write(replies.shift() ?? ''))
})
const servers = [target, httpProxy, socksProxy]
const getPort = (server: Server) => (server.address() as AddressInfo).port

beforeAll(() => Promise.all(servers.map((server) => once(server.listen(0, '127.0.0.1'), 'listening'))))
afterAll(() => servers.forEach((server) => server.close()))

/** Returns the body that Node's own `fetch` gets from `target` at each origin. 0.0.0.0 stands for a remote host. */
async function fetchWithPreload(origins: string[], env: NodeJS.ProcessEnv): Promise<string[]> {
  proxyRequests = []
  const script = `Promise.all(process.argv.slice(1).map((url) => fetch(url).then((r) => r.text(), () => 'failed')))
    .then((bodies) => process.stdout.write(bodies.join(), () => process.exit()))`
  const urls = origins.map((origin) => `${origin}:${getPort(target)}`)
  const args = ['--require', getPackagePath('dist/proxy-preload.cjs'), '-e', script, ...urls]
  return (await promisify(execFile)(process.execPath, args, { env })).stdout.split(',')
}

test('proxies every host but loopback', async () => {
  const origins = ['http://0.0.0.0', 'http://127.0.0.1', 'http://localhost']
  const env = { http_proxy: '', HTTP_PROXY: `127.0.0.1:${getPort(httpProxy)}` }
  expect(await fetchWithPreload(origins, env)).toEqual(['proxied', 'direct', 'direct'])
})

test.each([
  ['0.0.0.0', 'direct'],
  ['internal, 0.0.0.0/8', 'direct'],
  ['*', 'direct'],
  ['internal,10.0.0.0/8,0.0.0.0/99', 'proxied'],
])('with NO_PROXY=%s, a request is %s', async (noProxy, expectedBody) => {
  const env = { HTTP_PROXY: `http://127.0.0.1:${getPort(httpProxy)}`, NO_PROXY: noProxy }
  expect(await fetchWithPreload(['http://0.0.0.0'], env)).toEqual([expectedBody])
})

test('HTTPS_PROXY tunnels only https, with its credentials', async () => {
  const env = { HTTPS_PROXY: `http://user:p%40ss@127.0.0.1:${getPort(httpProxy)}` }
  expect((await fetchWithPreload(['http://0.0.0.0', 'https://0.0.0.0'], env))[0]).toBe('direct')
  expect(proxyRequests[0]).toContain(`CONNECT 0.0.0.0:${getPort(target)}`)
  expect(proxyRequests[0]).toContain(`Basic ${btoa('user:p@ss')}`)
})

test('ALL_PROXY can be a SOCKS proxy', async () => {
  const env = { ALL_PROXY: `socks5h://127.0.0.1:${getPort(socksProxy)}` }
  expect(await fetchWithPreload(['http://0.0.0.0'], env)).toEqual(['proxied'])
})

test('an invalid address is rejected without its password', () => {
  expect(readProxySettings({ HTTPS_PROXY: ' ', NO_PROXY: 'internal' })).toBeUndefined()
  expect(() => readProxySettings({ https_proxy: 'ftp://user:secret@proxy' })).toThrow(
    /^https_proxy is not an http, https or socks5 URL(?!.*secret)/,
  )
})
