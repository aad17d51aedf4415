import { Server, type AddressInfo, type Socket } from 'node:net'
import { setTimeout as delay } from 'node:timers/promises'
import { createServer as createTlsServer, type TlsOptions } from 'node:tls'
import { isDeepStrictEqual } from 'node:util'
import type { FastifyInstance } from 'fastify'

/** How long a closing address still serves keep-alive connections, with `Connection: close`. */
const LINGER_MS = 250
/** After this timeout, a closing address destroys its remaining connections. */
const DRAIN_TIMEOUT_MS = 3000

type ConnectionHandler = (socket: Socket) => void

/**
 * A listening Fastify app and its connections. TLS is terminated here because Fastify's `https` option is
 * fixed at construction, and a reload must enable or disable TLS without closing the socket or a stream.
 */
export class BoundServer {
  /** Undefined for a Unix socket. */
  address: AddressInfo | undefined
  readonly #app: FastifyInstance
  readonly #handleHttp: ConnectionHandler
  readonly #sockets = new Set<Socket>()
  /** The current TLS options, and the connections accepted with them. Undefined while not serving. */
  #current: { tls?: TlsOptions; accept: ConnectionHandler; sockets: WeakSet<Socket> } | undefined
  #closing = new AbortController()

  constructor(app: FastifyInstance) {
    const { server } = app
    this.#app = app
    this.#handleHttp = (server.listeners('connection')[0] as ConnectionHandler).bind(server)
    server.removeAllListeners('connection').on('connection', (socket: Socket) => {
      if (!this.#current) return void socket.destroy()
      this.#sockets.add(socket)
      socket.once('close', () => this.#sockets.delete(socket))
      this.#current.accept(socket)
    })
    server.once('listening', () => {
      const address = server.address()
      this.address = typeof address === 'string' ? undefined : (address ?? undefined)
      server.on('error', (err) => app.log.error({ err }, 'could not accept a connection'))
    })
    app.decorateRequest('closing')
    app.addHook('onRequest', (request, { raw: response }, done) => {
      if (!this.#current?.sockets.has(request.socket)) response.shouldKeepAlive = false
      request.closing = this.#closing.signal
      // A pipelined response has no socket yet, so it would not emit `close` on a disconnect.
      if (response.socket) done()
      else response.once('socket', () => done())
    })
  }

  get isServing(): boolean {
    return this.#current !== undefined
  }

  /** Applies `tls` to new connections. An older connection keeps its stream, and closes after its next request. */
  serve(tls: TlsOptions | undefined): void {
    if (this.#current && isDeepStrictEqual(this.#current.tls, tls)) return
    const sockets = new WeakSet<Socket>()
    const acceptHttp = (socket: Socket) => {
      sockets.add(socket)
      this.#handleHttp(socket)
    }
    this.#current = { tls, sockets, accept: tls ? createTlsHandler(tls, acceptHttp) : acceptHttp }
    this.#closing = this.#closing.signal.aborted ? new AbortController() : this.#closing
    this.#app.server.keepAliveTimeout = this.#app.initialConfig.keepAliveTimeout ?? 0
  }

  /** Releases the address. Unlike `http.Server.close`, this leaves idle connections open. */
  stopAccepting(): void {
    Server.prototype.close.call(this.#app.server)
  }

  /**
   * Ends waits and streams, lets their responses finish, and closes every connection. Closing an idle
   * connection resets a request in transit, so set `linger` if the client can reconnect.
   */
  async drain({ linger }: { linger: boolean }): Promise<void> {
    const { server } = this.#app
    const sockets = [...this.#sockets]
    this.#current = undefined
    this.#closing.abort()

    const closed = Promise.all(
      sockets.map((socket) => new Promise((resolve) => socket.once('close', resolve))),
    )
    const waitForClose = (timeoutMs: number) =>
      Promise.race([closed, delay(timeoutMs, undefined, { ref: false })])
    // From now on, a connection closes shortly after its response ends.
    Object.assign(server, { keepAliveTimeout: linger ? LINGER_MS : 1, keepAliveTimeoutBuffer: 0 })
    if (linger) await waitForClose(LINGER_MS)
    server.closeIdleConnections()
    await waitForClose(DRAIN_TIMEOUT_MS)
    for (const socket of sockets) socket.destroy()
    if (!server.listening) server.close()
  }
}

function createTlsHandler(tls: TlsOptions, onSecureConnection: ConnectionHandler): ConnectionHandler {
  const server = createTlsServer({ ...tls, ALPNProtocols: ['http/1.1'] }, onSecureConnection)
  server.on('tlsClientError', (_error, socket) => socket.destroy())
  return (socket) => server.emit('connection', socket)
}

declare module 'fastify' {
  interface FastifyRequest {
    /** Aborts when the address that received this request closes. */
    closing: AbortSignal
  }
}
