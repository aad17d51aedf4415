import { EventEmitter } from 'node:events'
import { setImmediate } from 'node:timers/promises'
import type { Payload } from '../../shared/bridge.ts'
import { HostError } from '../host/errors.ts'
import type { SessionIndexer, LogHint } from './session-indexer.ts'
import type { Ownership } from './session-index.ts'
import type { IndexContext } from './index-context.ts'
import { resolveOwnership } from './ownership.ts'

/** Sessions compared per event loop iteration. */
const BATCH_SIZE = 100
/** `log.list` is expensive for dsh, so a failed backfill is not retried on every call. */
const RETRY_DELAY_MS = 1000

type Dependencies = IndexContext & { indexer: SessionIndexer }

/** Synchronizes the index with dsh: scans all logs when dsh attaches, then handles its notifications. */
export class SessionEventListener extends EventEmitter<{ scanned: [ownerships: Ownership[]] }> {
  /** Time at which a scan was last found necessary, in epoch ms. */
  scanRequestedAt = 0
  #isScanned = false
  #roots = new Set<string>()
  /** Incremented for each scan, so that a superseded scan stops. */
  #generation = 0
  #backfill: Promise<void> | undefined
  /** Logs to index in the background, newest first. */
  readonly #backlog = new Map<string, LogHint>()
  /** Time of a turn start or end that is not yet indexed, by session id. */
  readonly #dirtySince = new Map<string, number>()
  #retryAt = 0
  #isStopped = false
  readonly #deps: Dependencies

  constructor(deps: Dependencies) {
    super()
    this.#deps = deps
    deps.host.on('up', () => this.scanSessions())
    deps.host.on('session.changed', (change) => void this.#handleChange(change.header.sessionId, change))
    // `session.changed` is throttled, and a task's turn must be indexed when its result is published.
    deps.host.on('turn.changed', ({ sessionId, status }) => {
      if (status.state === 'ended') void this.#handleChange(sessionId)
    })
    if (deps.host.isUp) this.scanSessions()
  }

  /** Whether any session may be missing from the index or stale. */
  get isBackfilling(): boolean {
    return !this.#isScanned || this.#backlog.size > 0
  }

  listDirtyIds(): string[] {
    return [...this.#dirtySince.keys()]
  }

  /** An index entry whose `readAt` is at or before the returned time is stale. */
  getStaleUntil(sessionId: string): number {
    const isUnverified = !this.#isScanned || this.#backlog.has(sessionId)
    return Math.max(this.#dirtySince.get(sessionId) ?? 0, isUnverified ? this.scanRequestedAt : 0)
  }

  rescanIfRootsChanged(): void {
    const roots = new Set(this.#deps.roots())
    if (roots.symmetricDifference(this.#roots).size > 0) this.scanSessions()
  }

  scanSessions(): void {
    this.#roots = new Set(this.#deps.roots())
    this.#generation++
    this.scanRequestedAt = Date.now()
    this.#isScanned = false
    this.#retryAt = 0
    void this.backfillIndex()
  }

  /** Starts or resumes the backfill, for example after a full disk. Resolves when it completes or fails. */
  backfillIndex(): Promise<void> {
    if (this.#backfill || !this.#canBackfill()) return this.#backfill ?? Promise.resolve()
    const generation = this.#generation
    this.#backfill = this.#runBackfill()
      .catch((error: unknown) => {
        if (generation === this.#generation) this.#retryAt = Date.now() + RETRY_DELAY_MS
        this.#deps.onError(error)
      })
      .then(() => {
        this.#backfill = undefined
        return generation === this.#generation ? undefined : this.backfillIndex()
      })
    return this.#backfill
  }

  stop(): void {
    this.#isStopped = true
    this.#generation++
  }

  #canBackfill(): boolean {
    return this.isBackfilling && this.#deps.host.isUp && !this.#isStopped && Date.now() >= this.#retryAt
  }

  async #handleChange(sessionId: string, change?: Payload<'session.changed'>): Promise<void> {
    if (this.#isStopped) return
    const { host, index } = this.#deps
    const { header, live, lastSeq = Infinity } = change ?? {}
    const now = Date.now()
    try {
      const indexed = index.get(sessionId)
      // Skip a redundant read: without a live agent, dsh would search the logs of every directory.
      if (indexed && indexed.bootId === host.info?.bootId && indexed.nextSeq > lastSeq)
        return await index.markCurrent(sessionId, now)
      const isTurnBoundary =
        !live?.openTurn || live.openTurn.turn !== index.getDigest(sessionId).started?.turn
      if (isTurnBoundary) this.#dirtySince.set(sessionId, now)
      await this.#deps.indexer.indexSession(sessionId, now, { header })
      void this.backfillIndex()
    } catch (error) {
      this.#backlog.set(sessionId, { header })
      this.scanRequestedAt = now
      this.#deps.onError(error)
    } finally {
      if (this.#dirtySince.get(sessionId) === now) this.#dirtySince.delete(sessionId)
    }
  }

  async #runBackfill(): Promise<void> {
    const generation = this.#generation
    if (!this.#isScanned) await this.#scanLogs(generation)
    for (const [sessionId, hint] of this.#backlog) {
      if (generation !== this.#generation) return
      await this.#deps.indexer.indexSession(sessionId, Date.now(), hint).catch((error: unknown) => {
        // An unreadable log must not block the others.
        if (error instanceof HostError) this.#deps.onError(error)
        else throw error
      })
      if (this.#backlog.get(sessionId) === hint) this.#backlog.delete(sessionId)
    }
  }

  async #scanLogs(generation: number): Promise<void> {
    const { host, live, index, indexer } = this.#deps
    const unlistedIds = new Set(index.listIds())
    const { sessions } = await host.call('log.list', {})
    sessions.sort((a, b) => b.header.createdAt - a.header.createdAt)
    const headers = new Map(sessions.map(({ header }) => [header.sessionId, header]))
    const roots = [...this.#roots]
    const scanContext = { ...this.#deps, roots: () => roots }
    const ownerships: Ownership[] = []
    this.#backlog.clear()

    const compareSession = async ({ header, revision }: (typeof sessions)[number]) => {
      const { sessionId, format } = header
      unlistedIds.delete(sessionId)
      const ownership = await resolveOwnership(scanContext, header, headers)
      if (!ownership) return indexer.removeSession(sessionId)
      ownerships.push(ownership)
      const indexed = index.get(sessionId)
      // A live session may have unflushed events.
      if (!indexed || indexed.revision !== revision || indexed.format !== format || live.get(sessionId))
        this.#backlog.set(sessionId, { header, revision })
      return indexer.upsertSession(ownership)
    }
    for (let start = 0; start < sessions.length && generation === this.#generation; start += BATCH_SIZE) {
      await Promise.all(sessions.slice(start, start + BATCH_SIZE).map(compareSession))
      await setImmediate()
    }
    if (generation !== this.#generation) return
    // A read distinguishes a deleted session from one created after `log.list`.
    for (const sessionId of unlistedIds) this.#backlog.set(sessionId, {})
    this.#isScanned = true
    this.emit('scanned', ownerships)
  }
}
