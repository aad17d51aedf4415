import { once } from 'node:events'
import { connect } from 'node:net'
import { Pool } from 'undici'
import type { Json } from '../../harness/client.ts'
import { retryAction } from './measure.ts'

const PROTOCOL_VERSION = '2025-06-18'

/** A minimal MCP client. The SDK's client would use more CPU than the measured calls. */
export class Probe {
  responseBytes = 0
  readonly #url: URL
  readonly #pool: Pool
  readonly #headers: Record<string, string>
  #lastId = 0

  constructor(endpoint: string, token: string) {
    this.#url = new URL(endpoint)
    // A saturated baseline can take longer than undici's default of 10 s to accept a connection.
    this.#pool = new Pool(this.#url.origin, { connectTimeout: 300_000 })
    this.#headers = {
      authorization: `Bearer ${token}`,
      accept: 'application/json, text/event-stream',
      'content-type': 'application/json',
      'mcp-protocol-version': PROTOCOL_VERSION,
    }
  }

  /** Opens an MCP session, replacing the previous one. */
  async connect(): Promise<this> {
    const clientInfo = { name: 'bench', version: '0' }
    await this.request('initialize', { protocolVersion: PROTOCOL_VERSION, capabilities: {}, clientInfo })
    return this
  }

  /** Polls with TCP connections, since failed HTTP requests would take CPU from the starting server. */
  async connectWhenListening(): Promise<this> {
    const { hostname, port } = this.#url
    await retryAction(async () => {
      const socket = connect(Number(port), hostname)
      await once(socket, 'connect')
      socket.destroy()
    }, 2)
    return this.connect()
  }

  async request(method: string, params: object = {}): Promise<Json> {
    const { statusCode, headers, body } = await this.#pool.request({
      method: 'POST',
      path: this.#url.pathname + this.#url.search,
      headers: this.#headers,
      body: JSON.stringify({ jsonrpc: '2.0', id: ++this.#lastId, method, params }),
    })
    const text = await body.text()
    if (statusCode !== 200) throw new Error(`${method} returned HTTP ${statusCode}: ${text}`)
    if (method === 'initialize') this.#headers['mcp-session-id'] = String(headers['mcp-session-id'])
    this.responseBytes += Buffer.byteLength(text)
    const { result, error } = JSON.parse(
      text.startsWith('{') ? text : text.slice(text.lastIndexOf('\ndata: ') + '\ndata: '.length),
    )
    if (error) throw new Error(`${method} failed: ${error.message}`)
    return result
  }

  /** Throws on a tool error, so that failures are never measured as responses. */
  async callTool(name: string, args: object = {}): Promise<Json> {
    const { isError, content, structuredContent } = await this.request('tools/call', {
      name,
      arguments: args,
    })
    if (isError) throw new Error(`${name} failed: ${content[0].text}`)
    return structuredContent ?? JSON.parse(content[0].text)
  }

  /** Calls `agent_run`, and throws unless the status is `done`. */
  async runTask(args: object): Promise<Json> {
    const result = await this.callTool('agent_run', { timeoutMs: 240_000, ...args })
    if (result.status !== 'done') throw new Error(`Task status is not done: ${JSON.stringify(result)}`)
    return result
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#pool.destroy()
  }
}
