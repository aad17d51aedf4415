import { randomBytes } from 'node:crypto'
import { EventEmitter } from 'node:events'
import { renameSync, writeFileSync } from 'node:fs'
import { setTimeout as delay } from 'node:timers/promises'
import {
  notifications,
  PROTOCOL_VERSION,
  type HostInfo,
  type Method,
  type Notification,
  type Params,
  type Payload,
  type Result,
} from '../../shared/bridge.ts'
import { hashSecret, getSecretHashPath, getBridgeSocketPath } from '../../shared/home.ts'
import { getErrno, getErrorMessage, type ErrorCode } from '../../shared/errors.ts'
import type { Logger } from '../utils/log.ts'
import { Connection, type ConnectionOptions } from './connection.ts'
import { HostUnavailableError } from './errors.ts'

const RECONNECT_DELAY_MS = 100
const NOT_LISTENING = 'it is not running, or its dsh-sidecar plugin is not loaded'

type HostEvents = { up: [HostInfo]; down: [] } & { [N in Notification]: [Payload<N>] }

interface HostOptions {
  home: string
  heartbeatMs: () => number
  log: Logger
}

/** The client for dsh's plugin. Reconnects until `stop`, and emits `up` and `down`. */
export class Host extends EventEmitter<HostEvents> {
  /** The result of the last handshake. It is kept while dsh is disconnected. */
  info: HostInfo | undefined
  /** Undefined while dsh is available. */
  downReason: string | undefined = NOT_LISTENING
  /** The code for `downReason`. */
  downErrorCode: ErrorCode | undefined = 'dsh_unavailable'
  readonly #options: HostOptions
  readonly #socketPath: string
  readonly #secret = randomBytes(32).toString('base64url')
  readonly #handlers: ConnectionOptions['handlers'] = {}
  #connection: Connection | undefined
  #connectionLoop: Promise<void> | undefined
  #isStopped = false

  constructor(options: HostOptions) {
    super()
    this.setMaxListeners(0)
    this.#options = options
    this.#socketPath = getBridgeSocketPath(options.home)
    for (const [name, schema] of Object.entries(notifications)) {
      // Drops notifications before `up`: the handshake can still fail, and listeners query the state at `up`.
      this.registerHandler(name, (params) => {
        if (this.isUp) (this as EventEmitter).emit(name, schema.parse(params))
      })
    }
  }

  get isUp(): boolean {
    return this.downReason === undefined
  }

  /** Registers the handler of a method that the plugin calls. Call before `start`. */
  registerHandler(method: string, handler: (params: unknown) => unknown): void {
    this.#handlers[method] = handler
  }

  start(): void {
    const secretHashPath = getSecretHashPath(this.#options.home)
    writeFileSync(`${secretHashPath}.new`, hashSecret(this.#secret), { mode: 0o600 })
    renameSync(`${secretHashPath}.new`, secretHashPath)
    this.#connectionLoop = this.#runConnectionLoop()
  }

  /** Rejects with `HostUnavailableError` if dsh is disconnected, and with `HostError` if it returns an error. */
  call<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
    if (this.downReason === undefined && this.#connection) return this.#connection.call(method, params)
    return Promise.reject(new HostUnavailableError(this.downReason ?? NOT_LISTENING))
  }

  async stop(): Promise<void> {
    this.#isStopped = true
    this.#connection?.close('the sidecar is stopping')
    await this.#connectionLoop
  }

  async #runConnectionLoop(): Promise<void> {
    const { heartbeatMs, log } = this.#options
    while (!this.#isStopped) {
      const connection = new Connection({
        path: this.#socketPath,
        secret: this.#secret,
        heartbeatMs: heartbeatMs(),
        handlers: this.#handlers,
        onError: (err) => log.error({ err }, 'invalid message from the plugin'),
      })
      this.#connection = connection
      try {
        await connection.opened
        this.#onConnected(await connection.call('hello', { protocol: PROTOCOL_VERSION }))
        this.#markUnavailable(await connection.closed)
      } catch (error) {
        connection.close(NOT_LISTENING)
        this.#markUnavailable(
          error instanceof HostUnavailableError || getErrno(error)
            ? NOT_LISTENING
            : `its plugin rejected the handshake: ${getErrorMessage(error)}`,
        )
      }
      if (!this.#isStopped) await delay(RECONNECT_DELAY_MS)
    }
  }

  /** An incompatible dsh stays connected but unavailable, so tasks stay queued for a compatible one. */
  #onConnected(info: HostInfo): void {
    const { log } = this.#options
    this.info = info
    const incompatibility = describeIncompatibility(info)
    const errorCode = info.protocol === PROTOCOL_VERSION ? 'dsh_unsupported' : 'dsh_unavailable'
    if (incompatibility) return this.#markUnavailable(incompatibility, errorCode)
    this.downReason = undefined
    this.downErrorCode = undefined
    log.info({ version: info.version, pid: info.pid }, 'dsh attached')
    if (info.strayKeys.length > 0) {
      log.error(
        `The plugin's row in dsh has unsupported keys: ${info.strayKeys.join(', ')}. Move them to config.yml.`,
      )
    }
    this.emit('up', info)
  }

  #markUnavailable(reason: string, errorCode: ErrorCode = 'dsh_unavailable'): void {
    const wasUp = this.isUp
    if (reason !== this.downReason && !this.#isStopped) this.#options.log.warn(`dsh is down: ${reason}`)
    this.downReason = reason
    this.downErrorCode = errorCode
    if (wasUp) this.emit('down')
  }
}

function describeIncompatibility({ protocol, version, missing }: HostInfo): string | undefined {
  if (protocol !== PROTOCOL_VERSION) {
    return `its plugin uses bridge protocol ${protocol} and the daemon ${PROTOCOL_VERSION}; install the same dsh-sidecar version in both`
  }
  const missingApis = missing.filter((api) => api.required).map((api) => api.name)
  return missingApis.length > 0 ? `dsh ${version} lacks ${missingApis.join(', ')}` : undefined
}
