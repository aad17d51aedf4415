import { isDeepStrictEqual } from 'node:util'
import { AppError, getErrorMessage } from '../../shared/errors.ts'
import { waitWithTimeout } from '../utils/timers.ts'
import { HostUnavailableError } from '../host/errors.ts'
import { StorageError } from '../database/store.ts'
import type { SessionIndexer } from './session-indexer.ts'
import type { SessionEventListener } from './session-event-listener.ts'
import type { IndexContext } from './index-context.ts'
import { getOwnership } from './ownership.ts'

/** Time a read waits for dsh before it returns indexed data with a stale note. */
const REFRESH_TIMEOUT_MS = 2000
/** Applies to a session that has never been indexed. */
const FIRST_INDEX_TIMEOUT_MS = 30_000
const LIST_TIMEOUT_MS = 250
/** For this long after a scan starts, a list waits for the backfill, so a small index is never partial. */
const BACKFILL_GRACE_MS = 1000

type Dependencies = IndexContext & { indexer: SessionIndexer; listener: SessionEventListener }

export interface Freshness {
  /** The index must contain every event that the log contained at this time, in epoch ms. */
  since?: number
  timeoutMs?: number
}

/** Refreshes the index before a read, within a timeout. A stale note explains why a result may be outdated. */
export class IndexBackfill {
  readonly #deps: Dependencies
  readonly #startedAt = Date.now()
  /** Highest registry `useOrder` already checked for sessions that dsh has not reported. */
  #lastUseOrder = 0

  constructor(deps: Dependencies) {
    this.#deps = deps
  }

  /** Queries dsh only if the index entry is stale. Returns a stale note if the refresh did not complete. */
  async refreshSession(sessionId: string, { since = 0, timeoutMs = REFRESH_TIMEOUT_MS }: Freshness) {
    const { host, live, registry, index, indexer, listener } = this.#deps
    if (!host.isUp) return this.getHostStaleNote()
    const readAt = index.get(sessionId)?.readAt ?? 0
    const isUnmeasured = live.get(sessionId) && indexer.getContextUsage(sessionId) === undefined
    const staleUntil = Math.max(since, listener.getStaleUntil(sessionId), isUnmeasured ? readAt : 0)
    if (readAt > staleUntil) return undefined
    // A session created after the last scan has a short log, so it does not need the longer timeout.
    const createdAt = registry.get(sessionId)?.createdAt ?? 0
    const isFirstIndexing = readAt === 0 && createdAt < listener.scanRequestedAt
    try {
      const indexingPromise = (live.get(sessionId) ? Promise.resolve() : this.#fetchAgent(sessionId)).then(
        () => indexer.indexSession(sessionId, staleUntil),
      )
      const isIndexed = await waitWithTimeout(
        indexingPromise,
        isFirstIndexing ? FIRST_INDEX_TIMEOUT_MS : timeoutMs,
      )
      return isIndexed ? undefined : this.getHostStaleNote()
    } catch (error) {
      if (error instanceof HostUnavailableError) return this.getHostStaleNote()
      if (!(error instanceof AppError)) throw error
      const cause = error instanceof StorageError ? 'the disk is full or failing' : getErrorMessage(error)
      return `Its log could not be copied from dsh (${cause}), so this may be out of date.`
    }
  }

  /** Polls the agent state, since dsh reports turns started in its own UI with a delay. */
  async refreshAgent(sessionId: string): Promise<void> {
    await waitWithTimeout(this.#fetchAgent(sessionId).catch(this.#deps.onError), REFRESH_TIMEOUT_MS)
  }

  /** Call after the index is reset. */
  reset(): void {
    this.#lastUseOrder = 0
  }

  async refreshList(): Promise<void> {
    const { listener } = this.#deps
    const dirtyIds = new Set([...(await this.indexNewSessions()), ...listener.listDirtyIds()])
    const graceMs = listener.scanRequestedAt + BACKFILL_GRACE_MS - Date.now()
    const backfill = listener.backfillIndex()
    if (listener.isBackfilling && graceMs > 0) await waitWithTimeout(backfill, graceMs)
    if (dirtyIds.size === 0) return
    await waitWithTimeout(
      Promise.all([...dirtyIds].map((id) => this.refreshSession(id, {}))),
      LIST_TIMEOUT_MS,
    )
  }

  /** Indexes new registry sessions, so they are listed as soon as accepted. Returns the ids of the live ones. */
  async indexNewSessions(): Promise<string[]> {
    const { registry, live, indexer } = this.#deps
    const rows = registry.listUsedAfter(this.#lastUseOrder, this.#startedAt)
    const records = rows.flatMap(({ id, isNew }) => (isNew ? (registry.get(id) ?? []) : []))
    try {
      await Promise.all(records.map((record) => indexer.upsertSession(getOwnership(record))))
      this.#lastUseOrder = Math.max(this.#lastUseOrder, rows.at(-1)?.useOrder ?? 0)
    } catch (error) {
      this.#deps.onError(error)
    }
    return records.map(({ sessionId }) => sessionId).filter((sessionId) => live.get(sessionId))
  }

  getHostStaleNote(): string {
    const { downReason } = this.#deps.host
    return downReason === undefined
      ? 'dsh is busy, so the latest events may be missing. Ask again in a moment.'
      : `dsh is down (${downReason}), so this is the last indexed state.`
  }

  getListStaleNote(): string | undefined {
    if (!this.#deps.host.isUp) return this.getHostStaleNote()
    return this.#deps.listener.isBackfilling
      ? 'Sessions are still being copied from dsh, so some rows, titles or matches may be missing. Ask again in a moment.'
      : undefined
  }

  async #fetchAgent(sessionId: string): Promise<void> {
    const { host, live } = this.#deps
    const { sessions } = await host.call('session.live', {})
    const agent = sessions.find((session) => session.sessionId === sessionId)
    if (agent && !isDeepStrictEqual(agent, live.get(sessionId))) live.update(sessionId, agent)
  }
}
