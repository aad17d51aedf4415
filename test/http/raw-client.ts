// MCP over raw HTTP, for requests that an SDK client cannot send and responses that it does not expose.
import { once } from 'node:events'
import { request as httpRequest, type IncomingMessage } from 'node:http'
import { request as httpsRequest, type RequestOptions } from 'node:https'
import { text } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'
import type { Json } from '../../scripts/harness/client.ts'
import { waitUntil } from '../../scripts/harness/system.ts'

export type RawRequestOptions = Omit<RequestOptions, 'headers'> & { headers?: Json; body?: unknown }

/** Resolves when the response headers arrive. Opens a new connection unless `agent` is set. */
export async function openRequest(
  url: string | URL,
  { body, ...options }: RawRequestOptions = {},
): Promise<IncomingMessage> {
  const request = (String(url).startsWith('https') ? httpsRequest : httpRequest)(url, {
    agent: false,
    ...options,
  })
  request.end(body === undefined || typeof body === 'string' ? body : JSON.stringify(body))
  request.on('error', () => {})
  const [response] = await once(request, 'response')
  return response
}

export async function sendRequest(url: string | URL, options?: RawRequestOptions) {
  const response = await openRequest(url, options)
  const body = await text(response)
  const isJson = body !== '' && response.headers['content-type']?.includes('json')
  return {
    status: response.statusCode,
    headers: response.headers,
    body,
    json: (isJson ? JSON.parse(body) : {}) as Json,
  }
}

export const buildRequest = (method: string, params?: object, id: number | string = 1) => ({
  jsonrpc: '2.0',
  id,
  method,
  params,
})
export const buildToolCall = (name: string, args: unknown, id?: number | string) =>
  buildRequest('tools/call', { name, arguments: args }, id)
export const INITIALIZE = buildRequest('initialize', {
  protocolVersion: '2025-06-18',
  capabilities: {},
  clientInfo: { name: 'raw-client', version: '0' },
})

/** A client for the 2025 protocol versions. */
export class RawMcpClient {
  url: string
  sessionId: string | undefined
  readonly token: string
  readonly defaults: RawRequestOptions

  constructor(url: string, token: string, defaults: RawRequestOptions = {}) {
    this.url = url
    this.token = token
    this.defaults = defaults
  }

  buildOptions({ headers, ...options }: RawRequestOptions): RawRequestOptions {
    return {
      method: 'POST',
      ...this.defaults,
      ...options,
      headers: {
        authorization: `Bearer ${this.token}`,
        accept: 'application/json, text/event-stream',
        'content-type': 'application/json',
        ...(this.sessionId && { 'mcp-session-id': this.sessionId }),
        ...this.defaults.headers,
        ...headers,
      },
    }
  }

  post(body: unknown, options: RawRequestOptions = {}) {
    return sendRequest(this.url, this.buildOptions({ body, ...options }))
  }

  async initialize(): Promise<this> {
    const { status, headers, body } = await this.post(INITIALIZE)
    if (status !== 200) throw new Error(`initialize failed with status ${status}: ${body}`)
    this.sessionId = String(headers['mcp-session-id'])
    return this
  }

  async call(name: string, args: object = {}): Promise<Json> {
    return (await this.post(buildToolCall(name, args))).json.result.structuredContent
  }

  /** Opens the session's GET stream, or a POST response stream if `options.body` is set. */
  async openStream(options: RawRequestOptions = {}) {
    const response = await openRequest(
      this.url,
      this.buildOptions({ method: options.body ? 'POST' : 'GET', ...options }),
    )
    onTestFinished(() => void response.destroy())
    const stream = {
      response,
      text: '',
      /** Resolves to true if the server ended the stream, and to false if it was aborted. */
      ended: new Promise<boolean>((resolve) => response.on('close', () => resolve(response.complete))),
      getMessages: (): Json[] =>
        [...stream.text.matchAll(/^data: (.+)\n\n/gm)].map(([, data]) => JSON.parse(String(data))),
      waitForMessage: (predicate: (message: Json) => unknown) =>
        waitUntil(() => stream.getMessages().find(predicate)),
    }
    response
      .setEncoding('utf8')
      .on('data', (chunk) => (stream.text += chunk))
      .on('error', () => {})
    return stream
  }

  /** Calls task_wait, and resolves at its first progress notification, when the wait is registered. */
  startPendingCall(taskId: string) {
    const params = { name: 'task_wait', arguments: { taskId }, _meta: { progressToken: 1 } }
    return this.openStream({ body: buildRequest('tools/call', params, 'pending') })
  }
}
