import { randomUUID } from 'node:crypto'
import { StreamableHTTPClientTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js'
import type { Transport } from '@modelcontextprotocol/sdk/shared/transport.js'
import {
  ErrorCode,
  isJSONRPCRequest,
  type JSONRPCMessage,
  type JSONRPCRequest,
  type JSONRPCResponse,
  type Tool,
} from '@modelcontextprotocol/sdk/types.js'
import { AppError, getErrorFields } from '../../../shared/errors.ts'
import type { DaemonConnection } from './connection.ts'
import { formatEndpointUrl, type EndpointOptions } from './endpoint-options.ts'
import { isRepeatable, addIdempotencyKey } from './idempotency.ts'

/** Limits retries, because the request itself may be crashing the daemon. */
const MAX_RETRIES = 5

type McpSession = Pick<StreamableHTTPClientTransport, 'sessionId' | 'protocolVersion'>

/**
 * MCP transport that produces a response for every request, and retries idempotent requests that a restart
 * interrupted. Each request has its own SDK transport, because the SDK does not report which stream failed.
 */
export class DaemonTransport implements Transport {
  onmessage?: (message: JSONRPCMessage) => void
  onclose?: () => void
  readonly #connection: DaemonConnection
  readonly #options: EndpointOptions
  readonly #pendingRequests = new Map<unknown, AbortController>()
  /** Transports notifications in both directions after `initialize`. */
  #stream: StreamableHTTPClientTransport | undefined
  #initialized: Promise<unknown> = Promise.resolve()

  constructor(connection: DaemonConnection, options: EndpointOptions = {}) {
    this.#connection = connection
    this.#options = options
  }

  async start(): Promise<void> {}

  /** For a request, resolves after the response is delivered. */
  async send(message: JSONRPCMessage): Promise<void> {
    if (isJSONRPCRequest(message)) {
      const completion = this.#handleRequest(addIdempotencyKey(message), this.#initialized)
      if (message.method === 'initialize') this.#initialized = completion
      return completion
    }
    await this.#initialized
    // A lost notification refers to a request that ended with the daemon process, so errors are ignored.
    await this.#stream?.send(message).catch(() => {})
    if ('method' in message && message.method === 'notifications/cancelled')
      this.#pendingRequests.get(message.params?.requestId)?.abort()
  }

  /** Aborts pending requests. Tasks keep running. */
  async close(): Promise<void> {
    for (const request of this.#pendingRequests.values()) request.abort()
    await this.#stream?.terminateSession().catch(() => {})
    await this.#stream?.close()
    await this.#connection.close()
    this.onclose?.()
  }

  async #handleRequest(request: JSONRPCRequest, initialized: Promise<unknown>): Promise<void> {
    const { id } = request
    const controller = new AbortController()
    this.#pendingRequests.set(id, controller)
    try {
      await initialized
      this.onmessage?.(await this.#sendWithRetry(request, controller.signal))
    } catch (error) {
      if (controller.signal.aborted) return
      const data = getErrorFields(
        error instanceof AppError
          ? error
          : new AppError(
              'unavailable',
              'The daemon stopped before it responded, so this call may or may not have taken effect. Check before retrying.',
            ),
      )
      this.onmessage?.({
        jsonrpc: '2.0',
        id,
        error: { code: ErrorCode.ConnectionClosed, message: data.error, data },
      })
    } finally {
      this.#pendingRequests.delete(id)
    }
  }

  async #sendWithRetry(
    request: JSONRPCRequest,
    signal: AbortSignal,
    options = this.#options,
  ): Promise<JSONRPCResponse> {
    const listTools = async () => {
      const list = await this.#sendWithRetry(
        { jsonrpc: '2.0', id: randomUUID(), method: 'tools/list' },
        signal,
        { toolset: 'all' },
      )
      return 'result' in list ? (list.result.tools as Tool[]) : []
    }
    for (let attempt = 0; ; attempt++) {
      signal.throwIfAborted()
      try {
        return await this.#sendOnce(request, signal, options)
      } catch (error) {
        if (error instanceof AppError || attempt === MAX_RETRIES || !(await isRepeatable(request, listTools)))
          throw error
      }
    }
  }

  async #sendOnce(
    request: JSONRPCRequest,
    signal: AbortSignal,
    options: EndpointOptions,
  ): Promise<JSONRPCResponse> {
    const { promise, resolve, reject } = Promise.withResolvers<JSONRPCResponse>()
    const transport = this.#createTransport(options, 0, this.#stream)
    transport.onmessage = (message) => ('method' in message ? this.onmessage?.(message) : resolve(message))
    transport.onerror = reject
    signal.addEventListener('abort', reject)
    transport
      .start()
      .then(() => transport.send(request))
      .catch(reject)
    try {
      const response = await promise
      if (request.method === 'initialize' && 'result' in response) {
        const protocolVersion = String(response.result.protocolVersion)
        await this.#stream?.close()
        this.#stream = this.#createTransport(options, Infinity, {
          sessionId: transport.sessionId,
          protocolVersion,
        })
        this.#stream.onmessage = (message) => this.onmessage?.(message)
        await this.#stream.start()
      }
      return response
    } finally {
      signal.removeEventListener('abort', reject)
      await transport.close()
    }
  }

  #createTransport(options: EndpointOptions, maxRetries: number, session?: McpSession) {
    const url = new URL(formatEndpointUrl('http://localhost/mcp', options))
    const reconnectionOptions = {
      maxRetries,
      initialReconnectionDelay: 100,
      maxReconnectionDelay: 1000,
      reconnectionDelayGrowFactor: 2,
    }
    const transport = new StreamableHTTPClientTransport(url, {
      fetch: this.#connection.fetch,
      sessionId: session?.sessionId,
      reconnectionOptions,
    })
    // The SDK retries a reconnection that `close` aborted, and its timer would keep the process alive.
    transport.onclose = () => (reconnectionOptions.maxRetries = 0)
    if (session?.protocolVersion) transport.setProtocolVersion(session.protocolVersion)
    return transport
  }
}
