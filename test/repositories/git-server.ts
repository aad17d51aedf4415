import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import type { IncomingMessage, ServerResponse } from 'node:http'
import { createServer } from 'node:https'
import type { AddressInfo } from 'node:net'
import { buffer } from 'node:stream/consumers'
import { createCertificate } from '../system/tls.ts'

/** Serves the bare repositories in `directory` with `git http-backend`, over TLS with basic authentication. */
export async function startGitServer(directory: string, credentials: string) {
  const { cert, key } = createCertificate(directory, 'localhost')
  const hooks: { afterPush?: () => Promise<unknown> } = {}
  const handleRequest = async (request: IncomingMessage, response: ServerResponse) => {
    if (request.headers.authorization !== `Basic ${btoa(credentials)}`)
      return void response.writeHead(401, { 'www-authenticate': 'Basic realm="git"' }).end()
    const { pathname, search } = new URL(request.url, 'https://localhost')
    const env = {
      PATH: process.env.PATH,
      GIT_PROJECT_ROOT: directory,
      GIT_HTTP_EXPORT_ALL: '1',
      REMOTE_USER: 'test',
      REQUEST_METHOD: request.method,
      PATH_INFO: pathname,
      QUERY_STRING: search.slice(1),
      CONTENT_TYPE: request.headers['content-type'],
      HTTP_CONTENT_ENCODING: request.headers['content-encoding'],
    }
    const backend = spawn('git', ['http-backend'], { env, stdio: ['pipe', 'pipe', 'ignore'] })
    request.pipe(backend.stdin.on('error', () => {}))
    const output = await buffer(backend.stdout)
    if (pathname.endsWith('/git-receive-pack')) await hooks.afterPush?.()
    const bodyStart = output.indexOf('\r\n\r\n') + 4
    const headerLines = output.toString('utf8', 0, bodyStart).trim().split('\r\n')
    const { Status = '200', ...headers } = Object.fromEntries(headerLines.map((line) => line.split(': ')))
    response.writeHead(parseInt(Status), headers).end(output.subarray(bodyStart))
  }
  const server = createServer(
    { cert: readFileSync(cert), key: readFileSync(key) },
    (request, response) => void handleRequest(request, response),
  )
  await once(server.listen(0, '127.0.0.1'), 'listening')
  return {
    host: `localhost:${(server.address() as AddressInfo).port}`,
    cert,
    hooks,
    close: () => server.close(),
  }
}
