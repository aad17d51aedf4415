import type { TlsOptions } from 'node:tls'
import { isDeepStrictEqual } from 'node:util'
import pLimit from 'p-limit'
import { hasErrorCode } from '../../shared/errors.ts'
import type { Config } from '../config/schema.ts'
import { listenOnAddress, listenOnInheritedSocket, type Address } from './listen.ts'
import { buildApp } from './app.ts'
import { BoundServer } from './bound-server.ts'
import { prepareListenerConfig, resolveSecureAddress, requireSecureTransport } from './checks.ts'
import { getDirectEndpoint, OriginPolicy } from './origin-policy.ts'
import { parseCertificate } from './tls.ts'
import type { AppDeps } from './routes.ts'

/** Runs a Fastify app with the address and the certificates of the current config. */
export class Listener {
  readonly #deps: AppDeps
  /** A listening socket to use instead of the configured address. */
  readonly #inheritedFd: number | undefined
  #applied: { config: Config; originPolicy: OriginPolicy; tls?: TlsOptions } | undefined
  #server: BoundServer | undefined
  /** Undefined for a socket inherited from systemd, which the config cannot change. */
  #requestedAddress: Address | undefined
  readonly #changeQueue = pLimit(1)
  #draining: Promise<unknown> = Promise.resolve()

  constructor(deps: AppDeps, inheritedFd?: number) {
    this.#deps = deps
    this.#inheritedFd = inheritedFd
  }

  get listening(): boolean {
    return this.#server?.isServing ?? false
  }

  /** The public URL of `/mcp`. */
  get endpoint(): string {
    if (this.#originPolicy.publicEndpoint) return this.#originPolicy.publicEndpoint
    const config = this.#applied?.config ?? this.#deps.config()
    const boundAddress = this.#server?.address
    const isOnUnixSocket = this.#server ? !boundAddress : config.listenSocket !== undefined
    if (isOnUnixSocket) return `${config.tlsCert ? 'https' : 'http'}://localhost/mcp`
    // The address of an inherited socket can differ from `host`.
    const address = this.#requestedAddress ? config.host : boundAddress?.address
    return getDirectEndpoint(config, parseCertificate(this.#applied?.tls), address, boundAddress?.port)
  }

  /**
   * Applies `config`. A new address is bound before the old one closes, and a certificate change closes no
   * stream. On failure it throws an `AppError`, and the previous listener keeps serving.
   */
  apply(config: Config): Promise<void> {
    return this.#changeQueue(async () => {
      const { originPolicy, tls } = prepareListenerConfig(config)
      if (this.#inheritedFd !== undefined && !this.#server) {
        const app = await buildApp(this.#deps, () => this.#originPolicy)
        const server = new BoundServer(app)
        await listenOnInheritedSocket(app, this.#inheritedFd)
        this.#server = server
      }
      if (config.http) await this.#openAddress(config, tls)
      // An inherited socket cannot be reopened, so it stays open and rejects connections.
      else if (this.#inheritedFd !== undefined) this.#drainServer({ linger: false })
      else this.#closeServer({ linger: false })
      this.#applied = { config, originPolicy, tls }
    })
  }

  /** Ends pending waits first, so that they respond before their connections close. */
  close(): Promise<void> {
    return this.#changeQueue(async () => {
      this.#closeServer({ linger: !this.#requestedAddress })
      await this.#draining
    })
  }

  get #originPolicy(): OriginPolicy {
    return this.#applied?.originPolicy ?? new OriginPolicy(this.#deps.config())
  }

  async #openAddress(config: Config, tls: TlsOptions | undefined): Promise<void> {
    const previous = this.#server
    if (previous && !this.#requestedAddress) {
      requireSecureTransport(previous.address?.address, config, tls)
      return previous.serve(tls)
    }
    const requested = await resolveSecureAddress(config, tls)
    const addressInfo = previous?.address
    const bound = addressInfo && { host: addressInfo.address, port: addressInfo.port }
    const isSameAddress = [this.#requestedAddress, bound].some((address) =>
      isDeepStrictEqual(address, requested),
    )
    if (previous && isSameAddress) return previous.serve(tls)

    const bindAddress = async (address: Address, tlsOptions: TlsOptions | undefined) => {
      const app = await buildApp(this.#deps, () => this.#originPolicy)
      const server = new BoundServer(app)
      server.serve(tlsOptions)
      await listenOnAddress(app, address)
      this.#closeServer({ linger: true })
      this.#server = server
      this.#requestedAddress = address
    }
    try {
      await bindAddress(requested, tls)
    } catch (error) {
      const isSamePort = bound && 'port' in requested && requested.port === bound.port
      if (!isSamePort || !hasErrorCode(error, 'conflict')) throw error
      // A wildcard address and a specific address cannot share a port, so the old one is released first.
      previous?.stopAccepting()
      await bindAddress(requested, tls).catch(async (retryError: unknown) => {
        await bindAddress(bound, this.#applied?.tls)
        throw retryError
      })
    }
  }

  #closeServer(options: { linger: boolean }): void {
    this.#server?.stopAccepting()
    this.#drainServer(options)
    this.#server = undefined
  }

  #drainServer(options: { linger: boolean }): void {
    this.#draining = Promise.all([this.#draining, this.#server?.drain(options)])
  }
}
