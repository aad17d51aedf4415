import { once } from 'node:events'
import { connect } from 'node:net'
import { JSONRPCClient, JSONRPCErrorException, JSONRPCServer, JSONRPCServerAndClient } from 'json-rpc-2.0'
import { WebSocket } from 'ws'
import { ErrorCode } from '../../shared/errors.ts'
import { methods, type Method, type Params, type Result } from '../../shared/bridge.ts'
import { HostUnavailableError, HostError } from './errors.ts'

const MAX_MISSED_PINGS = 3

export interface ConnectionOptions {
  path: string
  secret: string
  heartbeatMs: number
  /** Handlers for the plugin's requests and notifications, by method name. */
  handlers: Record<string, (params: unknown) => unknown>
  onError: (error: unknown) => void
}

/** One WebSocket connection to the plugin. */
export class Connection {
  /** Rejects if the plugin is not listening, or rejects `secret`. */
  readonly opened: Promise<unknown>
  /** Resolves to the close reason. */
  readonly closed: Promise<string>
  readonly #socket: WebSocket
  readonly #rpc: JSONRPCServerAndClient
  #closeReason = 'the connection to it closed'

  constructor({ path, secret, heartbeatMs, handlers, onError }: ConnectionOptions) {
    const socket = new WebSocket('ws://bridge/', {
      createConnection: () => connect(path),
      headers: { authorization: `Bearer ${secret}` },
      perMessageDeflate: false,
    })
    const errorListener = (message: string, cause: unknown) => onError(cause ?? message)
    this.#socket = socket
    this.#rpc = new JSONRPCServerAndClient(
      new JSONRPCServer({ errorListener }),
      new JSONRPCClient((message) => socket.send(JSON.stringify(message))),
      { errorListener },
    )
    for (const [name, handler] of Object.entries(handlers)) this.#rpc.addMethod(name, handler)

    const handleMessage = async (data: Buffer) => this.#rpc.receiveAndSend(JSON.parse(data.toString()))
    socket.on('message', (data: Buffer) => void handleMessage(data).catch(onError))
    // Every error is followed by `close`.
    socket.on('error', () => {})
    this.opened = once(socket, 'open')
    this.closed = new Promise((resolve) => {
      socket.on('close', () => {
        this.#rpc.rejectAllPendingRequests('closed')
        resolve(this.#closeReason)
      })
    })
    socket.on('open', () => this.#startHeartbeat(heartbeatMs))
  }

  async call<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
    if (this.#socket.readyState !== WebSocket.OPEN) throw new HostUnavailableError(this.#closeReason)
    let result: unknown
    try {
      result = await this.#rpc.request(method, params)
    } catch (error) {
      // json-rpc-2.0 uses code 0 for a request that received no response.
      if (error instanceof JSONRPCErrorException && error.code !== 0)
        throw new HostError(ErrorCode.catch('operation_failed').parse(error.data), error.message)
      throw new HostUnavailableError(this.#closeReason)
    }
    return methods[method].result.parse(result) as Result<M>
  }

  close(reason: string): void {
    this.#closeReason = reason
    this.#socket.terminate()
  }

  /** Counts pings instead of elapsed time, so that a suspended daemon does not disconnect a responsive dsh. */
  #startHeartbeat(heartbeatMs: number): void {
    let missedPingCount = 0
    const resetMissedPings = () => (missedPingCount = 0)
    const timer = setInterval(() => {
      if (missedPingCount++ >= MAX_MISSED_PINGS) this.close('it does not respond to pings')
      else this.#socket.ping()
    }, heartbeatMs)
    this.#socket
      .on('pong', resetMissedPings)
      .on('message', resetMissedPings)
      .on('close', () => clearInterval(timer))
  }
}
