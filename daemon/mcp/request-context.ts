import type { IncomingHttpHeaders, ServerResponse } from 'node:http'
import type { Caller } from '../auth/caller.ts'
import type { FailureMode, Toolset } from '../config/schema.ts'

/** Well below the 60 s header and idle timeouts of clients and proxies. */
const KEEPALIVE_MS = 15_000
/** A stream with more buffered bytes than this is destroyed. */
const MAX_STREAM_BACKLOG_BYTES = 1024 * 1024

const STREAM_HEADERS = {
  'content-type': 'text/event-stream',
  'cache-control': 'no-cache, no-transform',
  // Disables nginx's buffering for this response.
  'x-accel-buffering': 'no',
}

/** An authenticated request to `/mcp`. */
export interface IncomingRequest {
  method: string
  headers: IncomingHttpHeaders
  body: unknown
  response: ServerResponse
  caller: Caller
  toolset: Toolset
  failures: FailureMode
  /** Aborts when the address that received the request closes. */
  closing: AbortSignal
}

/**
 * One request and its response. A single, fast result is sent as plain JSON; the response becomes an event
 * stream only if data must precede the result. No header is sent before that, so a client detects a daemon
 * crash immediately.
 */
export class RequestContext {
  readonly request: IncomingRequest
  /** Returns the `id` of the next event, which a client sends back to resume an interrupted stream. */
  createEventId: (() => string) | undefined
  readonly #controller = new AbortController()
  readonly #onUnread: (context: RequestContext) => void

  /** `onUnread` is called if the response ends with buffered bytes that the client has not read. */
  constructor(request: IncomingRequest, onUnread: (context: RequestContext) => void) {
    this.request = request
    this.#onUnread = onUnread
    const keepaliveTimer = setInterval(() => this.#sendKeepalive(), KEEPALIVE_MS)
    request.response.once('close', () => {
      clearInterval(keepaliveTimer)
      if (!request.response.writableEnded) this.release()
    })
  }

  /** Aborts when the client disconnects or `release` is called. */
  get signal(): AbortSignal {
    return this.#controller.signal
  }

  get isOpen(): boolean {
    const { writableEnded, destroyed } = this.request.response
    return !writableEnded && !destroyed
  }

  get canStream(): boolean {
    return /text\/event-stream|\*\/\*/i.test(this.request.headers.accept ?? '*/*')
  }

  /** Ends the request's waits and streams. A response can still be sent afterwards. */
  release(): void {
    this.#controller.abort()
  }

  onRelease(callback: () => void): void {
    if (this.signal.aborted) callback()
    else this.signal.addEventListener('abort', callback)
  }

  /** Sends a message before the result, if the client accepts an event stream. */
  send(message: object): void {
    if (this.canStream) this.write(this.#formatEvent(JSON.stringify(message)))
  }

  /** Writes complete or partial events. */
  write(events: string | Uint8Array): void {
    const { response } = this.request
    if (!this.isOpen) return
    if (response.writableLength > MAX_STREAM_BACKLOG_BYTES) return void response.destroy()
    if (!response.headersSent) response.writeHead(200, STREAM_HEADERS)
    response.write(events)
  }

  /** Sends the stream's headers with a comment, because some proxies buffer headers until body data follows. */
  openStream(): void {
    this.write(': open\n\n')
  }

  /** Ends the response with a serialized JSON-RPC message. */
  respond(json: string, status = 200): void {
    const { response } = this.request
    if (!this.isOpen) return
    if (response.headersSent) return this.#end(this.#formatEvent(json))
    response.writeHead(status, {
      'content-type': 'application/json',
      'content-length': Buffer.byteLength(json),
    })
    this.#end(json)
  }

  end(status = 200): void {
    if (!this.isOpen) return
    this.request.response.statusCode = status
    this.#end()
  }

  #end(lastChunk?: string): void {
    const { response } = this.request
    response.end(lastChunk)
    if (response.writableLength > 0) this.#onUnread(this)
  }

  #sendKeepalive(): void {
    if (!this.canStream) return
    // Clients before protocol version 2025-11 cannot parse an event with empty data.
    const canPrime =
      this.createEventId && String(this.request.headers['mcp-protocol-version']).startsWith('2025-11')
    this.write(canPrime && !this.request.response.headersSent ? this.#formatEvent('') : ': keepalive\n\n')
  }

  #formatEvent(data: string): string {
    return `${this.createEventId ? `id: ${this.createEventId()}\n` : ''}event: message\ndata: ${data}\n\n`
  }
}
