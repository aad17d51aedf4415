// An HTTP server that mocks the registries of all package managers.
import { once } from 'node:events'
import { readFileSync, statSync } from 'node:fs'
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import { join } from 'node:path'
import type { Files } from '../../scripts/harness/system.ts'

/** Debian's builds of the Maven plugins and JUnit. */
const DEBIAN_MAVEN_REPOSITORY = '/usr/share/maven-repo'

/** Paths under `/private/` need this bearer token. */
export const REGISTRY_TOKEN = 'private-registry-token'

export class MockRegistry {
  readonly url: string
  readonly requests: { path: string; query: string; authorization: string | undefined }[] = []
  readonly #port: number
  readonly #files: Files = {}
  readonly #server = createServer((request, response) => this.#handleRequest(request, response))

  constructor(port: number) {
    this.#port = port
    this.url = `http://127.0.0.1:${port}`
  }

  async start(): Promise<void> {
    await once(this.#server.listen(this.#port, '127.0.0.1'), 'listening')
  }

  async close(): Promise<void> {
    const closed = once(this.#server.close(), 'close')
    this.#server.closeAllConnections()
    await closed
  }

  /** The keys of `files` are URL paths. One that ends in a slash is served as HTML. */
  addFiles(files: Files): void {
    Object.assign(this.#files, files)
  }

  #handleRequest({ url = '', headers: { authorization } }: IncomingMessage, response: ServerResponse): void {
    const { pathname: path, search: query } = new URL(url.replace(/%2f/gi, '/'), this.url)
    this.requests.push({ path, query, authorization })
    const content = this.#files[path] ?? readMavenArtifact(path)
    if (path.startsWith('/private/') && authorization !== `Bearer ${REGISTRY_TOKEN}`)
      response.writeHead(401).end()
    else if (content === undefined) response.writeHead(404).end()
    else {
      const textType = path.endsWith('/') ? 'text/html' : 'application/json'
      response.setHeader('content-type', typeof content === 'string' ? textType : 'application/octet-stream')
      response.setHeader('cache-control', 'max-age=3600').end(content)
    }
  }
}

function readMavenArtifact(urlPath: string): Buffer | undefined {
  if (!urlPath.startsWith('/maven/')) return undefined
  const path = join(DEBIAN_MAVEN_REPOSITORY, urlPath.slice('/maven/'.length))
  return statSync(path, { throwIfNoEntry: false })?.isFile() ? readFileSync(path) : undefined
}
