import { EventEmitter } from 'node:events'
import type { Workspace } from '../../shared/catalog.ts'
import type { ContextUsage, LogEntry } from '../../shared/sessions.ts'
import { canSee, getVisibility, type Caller } from '../auth/caller.ts'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import type { Logger } from '../utils/log.ts'
import { quoteValue } from '../utils/parse.ts'
import type { Config } from '../config/schema.ts'
import type { CatalogCache } from '../host/catalog-cache.ts'
import { HostUnavailableError } from '../host/errors.ts'
import type { Store } from '../database/store.ts'
import { IndexBackfill, type Freshness } from './index-backfill.ts'
import { SessionIndexer } from './session-indexer.ts'
import type { Digest } from './digest.ts'
import { SessionEventListener } from './session-event-listener.ts'
import type { IndexContext } from './index-context.ts'
import { isCorruptionError } from './index-file.ts'
import { SessionIndex, type EntryFilter, type ListCursor, type SessionFilter } from './session-index.ts'
import { toSessionView, type SessionView } from './view.ts'
import { WorkspaceList } from './workspace-list.ts'

interface Dependencies extends Omit<IndexContext, 'index' | 'onError'> {
  home: string
  config: () => Config
  log: Logger
  catalogs: CatalogCache
  store: Store
}

interface Events {
  /** The session's log, settings or agent changed. */
  changed: [sessionId: string]
  /** A session was added, removed, renamed, attached or switched model. Listeners must filter with `canSee`. */
  listChanged: [session: { sessionId: string; owner: string | null; cwd: string }]
}

/** Serves session reads from the index, even while dsh is unavailable. A read never resumes a session. */
export class SessionService extends EventEmitter<Events> {
  readonly #deps: Dependencies
  readonly #index: SessionIndex
  readonly #indexer: SessionIndexer
  readonly #listener: SessionEventListener
  readonly #backfill: IndexBackfill
  readonly #workspaces: WorkspaceList
  #isClosed = false

  constructor(deps: Dependencies) {
    super()
    this.setMaxListeners(0)
    this.#deps = deps
    this.#index = new SessionIndex({ ...deps, inMemory: deps.config().queuePersistKey !== undefined })
    const context = { ...deps, index: this.#index, onError: (error: unknown) => this.#handleError(error) }
    this.#indexer = new SessionIndexer(context)
    this.#listener = new SessionEventListener({ ...context, indexer: this.#indexer })
    this.#backfill = new IndexBackfill({ ...context, indexer: this.#indexer, listener: this.#listener })
    this.#workspaces = new WorkspaceList(context)

    deps.live.on('changed', (sessionId) => this.emit('changed', sessionId))
    this.#indexer.on('changed', (sessionId) => this.emit('changed', sessionId))
    this.#indexer.on('listChanged', (session) => {
      if (deps.live.get(session.sessionId)) this.#workspaces.scheduleRefresh()
      this.emit('listChanged', session)
    })
    this.#indexer.on('modelLogged', (sessionId, model) => {
      if (deps.registry.get(sessionId)?.owner !== null) return
      deps.store
        .write(() => deps.registry.releaseModel(sessionId, model))
        .then(() => this.emit('changed', sessionId), context.onError)
    })
    this.#listener.on('scanned', (ownerships) => {
      if (!deps.config().reattachOrphans) return void this.#workspaces.getCurrent().catch(context.onError)
      this.#workspaces
        .reattachOrphans(ownerships)
        .then((count) => deps.log.info({ count }, 'reattached sessions to their workspaces'), context.onError)
    })
  }

  /** Throws `not_found` unless the caller may see the session. A registered session needs no request to dsh. */
  async require(caller: Caller, sessionId: string): Promise<SessionView> {
    const view = await this.find(caller, sessionId)
    if (view) return view
    const hostNote = this.#deps.host.isUp ? '' : ' dsh is down, so only sessions seen before can be found.'
    throw new AppError(
      'not_found',
      buildMessage`session not found for resume or reading: ${quoteValue(sessionId)}. It is unknown, another token's, or outside workspaceRoots. Take the id from ${apiName('task_list')} or ${apiName('session_list')}.${hostNote}`,
    )
  }

  find(caller: Caller, sessionId: string): Promise<SessionView | undefined> {
    return this.#retryOnCorruption(async () => {
      const indexed = this.#getView(sessionId)
      if (indexed && !canSee(caller, indexed)) return undefined
      if (!this.#deps.registry.get(sessionId))
        await this.#backfill.refreshSession(sessionId, { timeoutMs: 0 })
      const view = this.#getView(sessionId)
      return view && canSee(caller, view) ? view : undefined
    })
  }

  /** Refreshes a session from `require` if its index entry is stale. `staleNote` explains a failed refresh. */
  read(view: SessionView, freshness: Freshness = {}): Promise<{ session: SessionView; staleNote?: string }> {
    return this.#retryOnCorruption(async () => {
      const staleNote = await this.#backfill.refreshSession(view.sessionId, freshness)
      return { session: this.#getView(view.sessionId) ?? view, staleNote }
    })
  }

  /** Like `read`, plus the last `limit` matching entries and the total match count. */
  readEntries(
    view: SessionView,
    filter: EntryFilter & { limit: number },
    freshness: Freshness = {},
  ): Promise<{ session: SessionView; staleNote?: string; total: number; entries: LogEntry[] }> {
    const { sessionId } = view
    // dsh reports the events of a running turn with a delay.
    const isActive = this.#deps.live.get(sessionId)?.running === true || this.#indexer.isIndexing(sessionId)
    return this.#retryOnCorruption(async () => ({
      ...(await this.read(view, isActive ? { ...freshness, since: Date.now() } : freshness)),
      ...this.#index.listEntries(sessionId, filter, filter.limit),
    }))
  }

  /** Fetches the current agent state, for calls that depend on whether a turn started in dsh is running. */
  async refreshAgent(session: SessionView): Promise<void> {
    await this.#backfill.refreshAgent(session.sessionId)
    await this.read(session, { since: this.#deps.live.get(session.sessionId) && Date.now() })
  }

  /** Returns the indexed digest without refreshing it. */
  getDigest(sessionId: string): Digest {
    try {
      return this.#index.getDigest(sessionId)
    } catch (error) {
      this.#handleError(error)
      return {}
    }
  }

  /** Null for a session that is not live. */
  getContextUsage(sessionId: string): ContextUsage | null {
    return this.#indexer.getContextUsage(sessionId) ?? null
  }

  /** Lists the caller's sessions, newest first. */
  list(
    caller: Caller,
    { limit, after, ...filter }: Omit<SessionFilter, 'visibility'> & { limit: number; after?: ListCursor },
  ): Promise<{ total: number; sessions: SessionView[]; staleNote?: string }> {
    return this.#retryOnCorruption(async () => {
      await this.#backfill.refreshList()
      const { total, rows } = this.#index.list({ ...filter, visibility: getVisibility(caller) }, limit, after)
      const sessions = rows.flatMap((row) => this.#getView(row.sessionId, row) ?? [])
      return {
        total,
        sessions: sessions.filter((session) => canSee(caller, session)),
        staleNote: this.#backfill.getListStaleNote(),
      }
    })
  }

  /** Filters workspaces and their session ids by visibility. `workspaces` is null if dsh has no registry. */
  listWorkspaces(caller: Caller): Promise<{ workspaces: Workspace[] | null; staleNote?: string }> {
    return this.#retryOnCorruption(async () => {
      const [{ workspaces, isCurrent }] = await Promise.all([
        this.#workspaces.getCurrent(),
        this.#backfill.refreshList(),
      ])
      const visibleIds = new Set(this.#index.listIds({ visibility: getVisibility(caller) }))
      return {
        workspaces:
          workspaces
            ?.filter(({ path }) => canSee(caller, { owner: null, cwd: path }))
            .map((row) => ({ ...row, sessionIds: row.sessionIds.filter((id) => visibleIds.has(id)) })) ??
          null,
        staleNote: isCurrent ? this.#backfill.getListStaleNote() : this.#backfill.getHostStaleNote(),
      }
    })
  }

  /** Call after modifying a session: refreshes the index and notifies subscribers. */
  async notifyChanged(view: SessionView): Promise<void> {
    await this.#backfill.indexNewSessions()
    await this.read(view, { since: Date.now() })
    this.#workspaces.scheduleRefresh()
    this.emit('changed', view.sessionId)
    this.emit('listChanged', view)
  }

  /** Rescans the sessions if the set of roots differs from the last scan's. */
  rescanIfRootsChanged(): void {
    this.#listener.rescanIfRootsChanged()
  }

  /** Does not wait for pending requests to dsh. */
  close(): void {
    this.#isClosed = true
    this.#listener.stop()
    this.#workspaces.close()
    this.#index.close()
  }

  #getView(sessionId: string, indexed = this.#index.get(sessionId)): SessionView | undefined {
    return toSessionView(this.#deps.registry.get(sessionId), indexed, this.#deps.catalogs.last)
  }

  /** Runs `read`; on index corruption, resets the index and retries once. */
  async #retryOnCorruption<T>(read: () => Promise<T>): Promise<T> {
    try {
      return await read()
    } catch (error) {
      if (!isCorruptionError(error)) throw error
      this.#handleError(error)
      return read()
    }
  }

  #handleError(err: unknown): void {
    if (this.#isClosed || err instanceof HostUnavailableError) return
    if (!isCorruptionError(err)) return this.#deps.log.warn({ err }, 'could not update the session index')
    this.#deps.log.warn({ err }, 'the session index is corrupt and is being rebuilt')
    this.#index.reset()
    this.#backfill.reset()
    this.#listener.scanSessions()
  }
}
