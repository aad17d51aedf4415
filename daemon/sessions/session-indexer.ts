import { EventEmitter } from 'node:events'
import { isDeepStrictEqual } from 'node:util'
import { hasErrorCode } from '../../shared/errors.ts'
import type { ContextUsage, LogEntry, LogPage, ModelChoice, SessionHeader } from '../../shared/sessions.ts'
import type { IndexContext } from './index-context.ts'
import { fetchHeader, getOwnership, resolveOwnership } from './ownership.ts'
import type { IndexedSession, Ownership } from './session-index.ts'

/** SQLite writes block the event loop, so a log page is stored in slices of about this many characters. */
const SLICE_CHARS = 24_000
const ENTRY_OVERHEAD_CHARS = 200

/** Log metadata that the caller already has. */
export interface LogHint {
  header?: SessionHeader
  revision?: string
}

interface IndexRun {
  /** Infinity while queued behind the previous run. */
  startedAt: number
  done: Promise<void>
}

interface Events {
  changed: [sessionId: string]
  listChanged: [Ownership]
  /** The log contains a request to a different model than before. */
  modelLogged: [sessionId: string, model: ModelChoice]
}

/** Copies logs from dsh into the index. Reads of the same session are serialized. */
export class SessionIndexer extends EventEmitter<Events> {
  readonly #deps: IndexContext
  /** The latest run, by session id. */
  readonly #runs = new Map<string, IndexRun>()
  readonly #contextUsage = new Map<string, ContextUsage | null>()

  constructor(deps: IndexContext) {
    super()
    this.#deps = deps
    deps.live.on('changed', (sessionId) => {
      if (!deps.live.get(sessionId)) this.#contextUsage.delete(sessionId)
    })
  }

  /** Returns the usage at the last indexing run; undefined if the session is not live or not yet measured. */
  getContextUsage(sessionId: string): ContextUsage | null | undefined {
    return this.#contextUsage.get(sessionId)
  }

  isIndexing(sessionId: string): boolean {
    return this.#runs.has(sessionId)
  }

  /** Resolves once the index contains every event that the log contained at time `since`. */
  indexSession(sessionId: string, since = Date.now(), hint: LogHint = {}): Promise<void> {
    const previousRun = this.#runs.get(sessionId)
    if (previousRun && previousRun.startedAt > since) return previousRun.done
    const startRun = () => this.#runIndexing(sessionId, (run.startedAt = Date.now()), hint)
    const run: IndexRun = {
      startedAt: Infinity,
      done: Promise.allSettled([previousRun?.done])
        .then(startRun)
        .finally(() => {
          if (this.#runs.get(sessionId) === run) this.#runs.delete(sessionId)
        }),
    }
    this.#runs.set(sessionId, run)
    return run.done
  }

  /** Inserts a session into the index, or updates its ownership. */
  async upsertSession(ownership: Ownership): Promise<void> {
    const { index } = this.#deps
    const row = index.get(ownership.sessionId)
    const isUnchanged = (['owner', 'cwd', 'workdir'] as const).every((key) => row?.[key] === ownership[key])
    if (isUnchanged && (ownership.parentSessionId ?? row?.parentSessionId) === row?.parentSessionId) return
    await index.setOwnership(ownership)
    this.emit('listChanged', ownership)
  }

  async removeSession(sessionId: string): Promise<void> {
    const row = this.#deps.index.get(sessionId)
    if (!row) return
    await this.#deps.index.remove(sessionId)
    this.emit('changed', sessionId)
    this.emit('listChanged', row)
  }

  async #runIndexing(sessionId: string, startedAt: number, hint: LogHint): Promise<void> {
    const previousRow = await this.#ensureSession(sessionId, hint.header)
    if (!previousRow) return
    const usageRequest = this.#fetchContextUsage(sessionId)
    try {
      await this.#copyLog(sessionId, startedAt, hint.revision)
    } catch (error) {
      if (!hasErrorCode(error, 'not_found')) throw error
      await this.#handleMissingLog(sessionId, startedAt)
    }
    await usageRequest
    const updatedRow = this.#deps.index.get(sessionId)
    if (!updatedRow) return
    if (updatedRow.nextSeq !== previousRow.nextSeq || updatedRow.bootId !== previousRow.bootId)
      this.emit('changed', sessionId)
    if (updatedRow.settings.title !== previousRow.settings.title) this.emit('listChanged', updatedRow)
    const { model } = updatedRow.settings
    if (model && !isDeepStrictEqual(model, previousRow.settings.model))
      this.emit('modelLogged', sessionId, model)
  }

  /** Returns the session's row, inserting it first if the session is eligible for the index. */
  async #ensureSession(sessionId: string, knownHeader?: SessionHeader): Promise<IndexedSession | undefined> {
    const { index, registry } = this.#deps
    const session = index.get(sessionId)
    if (session) return session
    const record = registry.get(sessionId)
    const header = knownHeader ?? (record ? undefined : await fetchHeader(this.#deps, sessionId))
    const ownership = header ? await resolveOwnership(this.#deps, header) : record && getOwnership(record)
    if (ownership) await this.upsertSession(ownership)
    return index.get(sessionId)
  }

  async #copyLog(sessionId: string, startedAt: number, revision: string | undefined): Promise<void> {
    const { host, index } = this.#deps
    let isRestart = false
    for (let session; (session = await this.#ensureSession(sessionId));) {
      const bootId = host.info?.bootId ?? null
      // After a restart, dsh reuses the seq numbers of unflushed events.
      const fromSeq: number = isRestart || session.bootId !== bootId ? 0 : session.nextSeq
      const page = await host.call('log.read', { sessionId, fromSeq })
      isRestart = fromSeq > 0 && (page.header.format !== session.format || page.eventCount < fromSeq)
      if (isRestart) continue
      // A row created from the registry alone lacks `parentSessionId`.
      if (page.header.parentSessionId && !session.parentSessionId) {
        const ownership = await resolveOwnership(this.#deps, page.header)
        if (ownership) await this.upsertSession(ownership)
      }
      const isLastPage = page.nextSeq >= page.eventCount
      const isUnchanged = fromSeq === page.nextSeq && fromSeq > 0
      const finalCursor = { readAt: startedAt, revision: revision ?? (isUnchanged ? session.revision : null) }
      const partialCursor = { readAt: fromSeq === 0 ? 0 : session.readAt, revision: null }
      let isStored = true
      for (const slice of splitPage(page, fromSeq)) {
        const cursor = isLastPage && slice.nextSeq === page.nextSeq ? finalCursor : partialCursor
        const segment = { ...slice, ...cursor, bootId, format: page.header.format }
        isStored &&= await index.append(sessionId, segment)
      }
      if (isStored && isLastPage) return
    }
  }

  /** Handles `not_found`: the session is either not yet created in dsh or deleted there. */
  async #handleMissingLog(sessionId: string, readAt: number): Promise<void> {
    const { registry, index } = this.#deps
    if (registry.get(sessionId)?.stored ?? true) return this.removeSession(sessionId)
    const emptySegment = { fromSeq: 0, nextSeq: 0, entries: [], settings: {} }
    await index.append(sessionId, { ...emptySegment, bootId: null, format: null, revision: null, readAt })
  }

  async #fetchContextUsage(sessionId: string): Promise<void> {
    const { host, live } = this.#deps
    if (!live.get(sessionId)) return
    const { context } = await host.call('session.context', { sessionId }).catch(() => ({ context: null }))
    if (live.get(sessionId)) this.#contextUsage.set(sessionId, context)
  }
}

/** The first slice contains the settings, so that indexing can resume after any slice. */
function* splitPage(page: LogPage, startSeq: number) {
  let slice = { fromSeq: startSeq, settings: page.settings, entries: [] as LogEntry[] }
  let charCount = 0
  for (const entry of page.entries) {
    if (charCount > SLICE_CHARS) {
      yield { ...slice, nextSeq: entry.seq }
      slice = { fromSeq: entry.seq, settings: {}, entries: [] }
      charCount = 0
    }
    slice.entries.push(entry)
    charCount += entry.text.length + ENTRY_OVERHEAD_CHARS
  }
  yield { ...slice, nextSeq: page.nextSeq }
}
