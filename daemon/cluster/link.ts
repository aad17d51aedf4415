import { randomUUID } from 'node:crypto'
import { EventEmitter } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import { getErrorMessage, hasErrorCode } from '../../shared/errors.ts'
import type { Config } from '../config/schema.ts'
import type { Store } from '../database/store.ts'
import { createErrorWithFix } from '../utils/errors.ts'
import type { Logger } from '../utils/log.ts'
import { readMembership, registerNode, writeMembership, type Membership } from './membership.ts'
import { describeConnectionFix } from './postgres/connection-url.ts'
import { DatabaseUnavailableError, type ClusterDatabase, type Connection } from './postgres/database.ts'

const HEARTBEAT_INTERVAL_MS = 2000
const RECONNECT_DELAY_MS = 500

interface Dependencies {
  config: () => Config
  log: Logger
  store: Store
  database: ClusterDatabase
}

export interface LinkHooks {
  /** Runs after each connection, before the link is available. */
  catchUp(): Promise<void>
  /** `connection` is the one that receives notifications. */
  sendHeartbeat(connection: Connection): Promise<void>
}

/** Keeps a node connected to the cluster's database, and sends its heartbeats. */
export class ClusterLink extends EventEmitter<{ available: []; unavailable: []; topic: [string] }> {
  readonly bootId = randomUUID()
  /** The reason why the database cannot be used. */
  problem: string | undefined = 'not connected yet'
  readonly #dependencies: Dependencies
  readonly #closeController = new AbortController()
  #membership: Membership
  #isRegistered = false
  #listener: Connection | undefined
  /** The first and the last of the heartbeats that have succeeded without a gap. */
  #heartbeats = { firstAt: Infinity, lastAt: 0 }

  constructor(dependencies: Dependencies) {
    super()
    this.setMaxListeners(0)
    this.#dependencies = dependencies
    this.#membership = readMembership(dependencies.store) ?? { nodeId: randomUUID(), name: '' }
  }

  get nodeName(): string {
    return this.#membership.name
  }

  get nodeId(): string {
    return this.#membership.nodeId
  }

  get isAvailable(): boolean {
    return this.problem === undefined
  }

  get isClosed(): boolean {
    return this.#closeController.signal.aborted
  }

  /** A node whose last heartbeat is older than this gets no calls. */
  get responseTimeoutMs(): number {
    return this.#dependencies.config().clusterNodeTimeoutMs / 2
  }

  /**
   * Whether a missing heartbeat shows that its node is lost. After an outage of the database or a pause of this
   * process every heartbeat is old, so the other nodes first get a whole timeout to send one.
   */
  get canDetectLoss(): boolean {
    const { firstAt, lastAt } = this.#heartbeats
    const isCurrent = Date.now() - lastAt < this.responseTimeoutMs
    return (
      this.isAvailable && isCurrent && lastAt - firstAt >= this.#dependencies.config().clusterNodeTimeoutMs
    )
  }

  requireAvailable(): void {
    if (this.problem !== undefined) throw new DatabaseUnavailableError(this.problem)
  }

  /** Resolves after the first attempt to connect. A node that has joined before also starts without the database. */
  async start(hooks: LinkHooks): Promise<void> {
    await writeMembership(this.#dependencies.store, this.#membership)
    await this.#connect(hooks).catch((error: unknown) => {
      if (!(error instanceof DatabaseUnavailableError)) throw error
      if (this.#membership.clusterId !== undefined) return this.#reportFailure(error)
      throw createErrorWithFix(
        `Cannot join the cluster (${error.reason}).`,
        describeConnectionFix(error.reason),
        'unavailable',
      )
    })
    void this.#keepConnected(hooks)
  }

  close(): void {
    this.#closeController.abort()
    this.problem = 'the daemon is stopping'
  }

  async #keepConnected(hooks: LinkHooks): Promise<void> {
    const { signal } = this.#closeController
    while (
      await sleep(this.isAvailable ? HEARTBEAT_INTERVAL_MS : RECONNECT_DELAY_MS, true, { signal }).catch(
        () => false,
      )
    )
      await (this.isAvailable ? this.#sendHeartbeat(hooks) : this.#connect(hooks)).catch((error: unknown) =>
        this.#reportFailure(error),
      )
  }

  async #connect(hooks: LinkHooks): Promise<void> {
    const { database, config, store, log } = this.#dependencies
    // Only once, so that the later of two processes with the same home stays the node.
    if (!this.#isRegistered) {
      this.#membership = await registerNode(database, config(), this.#membership, this.bootId)
      await writeMembership(store, this.#membership)
      this.#isRegistered = true
      if ((config().clusterNodeName ?? this.nodeName) !== this.nodeName)
        log.warn({ node: this.nodeName }, 'clusterNodeName is ignored, because a node keeps its first name')
    }
    this.#listener = await database.listen(
      (topic) => this.emit('topic', topic),
      (error) => this.#reportFailure(error),
    )
    await hooks.catchUp()
    await this.#sendHeartbeat(hooks)
    if (this.isClosed) return
    this.problem = undefined
    log.info({ node: this.nodeName }, 'connected to the cluster')
    this.emit('available')
  }

  async #sendHeartbeat(hooks: LinkHooks): Promise<void> {
    const sentAt = Date.now()
    await hooks.sendHeartbeat(this.#listener as Connection)
    const { firstAt, lastAt } = this.#heartbeats
    const isContinuous = this.isAvailable && Date.now() - lastAt < this.responseTimeoutMs
    this.#heartbeats = { firstAt: isContinuous ? firstAt : Date.now(), lastAt: sentAt }
  }

  #reportFailure(error: unknown): void {
    const problem = error instanceof DatabaseUnavailableError ? error.reason : getErrorMessage(error)
    if (this.isClosed || problem === this.problem) return
    const err = hasErrorCode(error, 'unavailable', 'conflict') ? undefined : error
    this.#dependencies.log.warn({ err, problem }, "the cluster's database is unavailable")
    this.problem = problem
    this.emit('unavailable')
  }
}
