import { EventEmitter, once } from 'node:events'
import { existsSync } from 'node:fs'
import { connect } from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'
import { Agent, fetch, type RequestInit as UndiciInit } from 'undici'
import { getControlSocketPath, getSidecarHome } from '../../../shared/home.ts'
import { appendFix, AppError, getErrno } from '../../../shared/errors.ts'
import { createErrorWithFix } from '../../utils/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { MAX_WAIT_MS } from '../../tools/fields.ts'
import { withTokens } from '../store-access.ts'

export type Identity = 'cli' | 'stdio'

const RETRY_DELAY_MS = 100
/** Timeout of the first connection. Nonzero, because a command may start during a daemon restart. */
const CONNECT_TIMEOUT_MS = 1000
/** The daemon sends a keep-alive every 15 s, including during a wait. */
const IDLE_TIMEOUT_MS = 30_000

const DEFAULTS = {
  /** Reconnect timeout. Below the 60 s request timeout of many clients. */
  reconnectTimeoutMs: 45_000,
  renewMs: 5 * 60_000,
  /** Token lifetime after renewal. Exceeds `MAX_WAIT_MS`, because expiry aborts open requests. */
  graceMs: MAX_WAIT_MS + 60_000,
}
export type ConnectionOptions = Partial<typeof DEFAULTS>

const isNotListening = (error: unknown) => getErrno(error) === 'ENOENT' || getErrno(error) === 'ECONNREFUSED'

export class DaemonNotRunningError extends AppError {
  constructor(home: string) {
    super(
      'unavailable',
      appendFix(
        `The daemon is not running in ${home}.`,
        `Start it with \`${formatCliCommand('up')}\`, or set DSH_SIDECAR_HOME to the home of one that is.`,
      ),
    )
  }
}

/**
 * HTTP client for the control socket. Holds its token only in memory, and retries during a restart.
 * `open` and `failure` report the state of the notification stream.
 */
export class DaemonConnection extends EventEmitter<{ disconnect: []; open: []; failure: [AppError] }> {
  readonly #home = getSidecarHome()
  readonly #identity: Identity
  readonly #options: typeof DEFAULTS
  readonly #agent = new Agent({
    connect: { socketPath: getControlSocketPath(this.#home) },
    headersTimeout: IDLE_TIMEOUT_MS,
    bodyTimeout: IDLE_TIMEOUT_MS,
  })
  #token: { secret: Promise<string>; renewAt: number } | undefined
  #isDisconnected = false

  constructor(identity: Identity, options: ConnectionOptions = {}) {
    super()
    this.#identity = identity
    this.#options = { ...DEFAULTS, ...options }
  }

  /** Checks that the socket accepts connections. Creates no token, so a mistyped home is not modified. */
  async open(): Promise<this> {
    const path = getControlSocketPath(this.#home)
    for (const deadline = Date.now() + CONNECT_TIMEOUT_MS; ; await sleep(RETRY_DELAY_MS)) {
      const socket = connect(path)
      try {
        await once(socket, 'connect')
        return this
      } catch (error) {
        if (!isNotListening(error)) {
          throw createErrorWithFix(
            `Cannot connect to the daemon at ${path} (${getErrno(error)}).`,
            "Run this as the daemon's user, with its DSH_SIDECAR_HOME.",
            'unavailable',
          )
        }
        if (Date.now() > deadline || !existsSync(this.#home)) throw new DaemonNotRunningError(this.#home)
      } finally {
        socket.destroy()
      }
    }
  }

  /**
   * Rejects with an `AppError` if the failure is permanent, or another error if the request was interrupted.
   */
  readonly fetch = async (url: string | URL, init: RequestInit = {}): Promise<Response> => {
    try {
      const response = await this.#sendWithRetry(url, init)
      if (!response.ok) throw await this.#parseErrorResponse(response)
      this.#isDisconnected = false
      if (init.method === 'GET') this.emit('open')
      return response
    } catch (error) {
      if (init.method === 'GET' && error instanceof AppError) this.emit('failure', error)
      throw error
    }
  }

  close(): Promise<void> {
    return this.#agent.destroy()
  }

  async #sendWithRetry(url: string | URL, init: RequestInit): Promise<Response> {
    const { signal, method } = init
    // DELETE only terminates the session, so it is not retried.
    const deadline = Date.now() + (method === 'DELETE' ? 0 : this.#options.reconnectTimeoutMs)
    for (; ; await sleep(RETRY_DELAY_MS, undefined, { signal: signal ?? undefined })) {
      const headers = new Headers(init.headers)
      headers.set('authorization', `Bearer ${await this.#getSecret()}`)
      headers.set('user-agent', `dsh-sidecar ${this.#identity}`)
      try {
        return (await fetch(url, {
          ...(init as UndiciInit),
          headers: [...headers],
          dispatcher: this.#agent,
        })) as Response
      } catch (error) {
        const { cause } = error as Error
        if (getErrno(cause) === 'UND_ERR_HEADERS_TIMEOUT') {
          throw createErrorWithFix(
            `The daemon in ${this.#home} is running but does not respond.`,
            'Restart it; no task is lost.',
            'unavailable',
          )
        }
        if (!isNotListening(cause)) throw error
        if (Date.now() >= deadline) throw new DaemonNotRunningError(this.#home)
        if (!this.#isDisconnected) this.emit('disconnect')
        this.#isDisconnected = true
      }
    }
  }

  #getSecret(): Promise<string> {
    if (!this.#token || Date.now() >= this.#token.renewAt) {
      const { renewMs, graceMs } = this.#options
      const secret = withTokens((tokens) => tokens.createLocalToken(this.#identity, renewMs + graceMs))
      secret.catch(() => (this.#token = undefined))
      this.#token = { secret, renewAt: Date.now() + renewMs }
    }
    return this.#token.secret
  }

  async #parseErrorResponse(response: Response): Promise<AppError> {
    const { error } = (await response.json()) as { error: { message: string } }
    if (response.status !== 401)
      return new AppError(response.status === 404 ? 'not_found' : 'operation_failed', error.message)
    this.#token = undefined
    return createErrorWithFix(
      `The daemon in ${this.#home} uses a different store from this command.`,
      'Set the same queuePersistPath for both, preferably in config.yml.',
      'forbidden',
    )
  }
}
