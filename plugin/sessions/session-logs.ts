import { LRUCache } from 'lru-cache'
import { getLiveAgent, listLiveAgents, requireService, subscribeToEvent } from '../dsh/access.ts'
import type { Context, Session, StoredSession } from '../dsh/api.ts'
import type { Event, Log, Message } from '../dsh/events.ts'
import { getSessionEvents, listStoredSessions, readStoredLog } from '../dsh/versions.ts'
import { SessionState } from './session-state.ts'
import { installLogDirectoryCache } from './log-directory-cache.ts'

const CACHE_OPTIONS = { max: 3, ttl: 5000, ttlAutopurge: true }
const PRE_REQUEST_EVENT_PATTERN = /^(step\/start|user\/message|request\/(header|context))$/

export const getLiveLog = (session: Session): Log => ({
  header: session.header,
  events: getSessionEvents(session),
})

/** If `events` ends with stream chunks, returns the preceding events, which dsh flushed before the request. */
function getEventsBeforeStream(events: readonly Event[]): readonly Event[] | undefined {
  const endIndex = events.findLastIndex(({ type }) => type !== 'assistant/chunk') + 1
  return endIndex < events.length && PRE_REQUEST_EVENT_PATTERN.test(events[endIndex - 1]?.type ?? '')
    ? events.slice(0, endIndex)
    : undefined
}

/** Reads the logs of live and stored sessions without resuming them. */
export class SessionLogs {
  readonly recordCwd: ReturnType<typeof installLogDirectoryCache>
  readonly #ctx: Context
  readonly #states = new WeakMap<Session, SessionState>()
  /** Cache for pagination: dsh can only read a stored log in full. */
  readonly #storedLogs = new LRUCache<string, Promise<Log>>(CACHE_OPTIONS)

  constructor(ctx: Context) {
    this.#ctx = ctx
    this.recordCwd = installLogDirectoryCache(ctx)
    subscribeToEvent(ctx, 'agent/created', ({ agent }) => this.#storedLogs.delete(agent.id))
  }

  /** Replays the log on first use. `applyEvent` updates the state afterwards. */
  getState(session: Session): SessionState {
    const state = this.#states.get(session) ?? SessionState.fromLog(getLiveLog(session))
    this.#states.set(session, state)
    return state
  }

  applyEvent(session: Session, event: Event): Message[] {
    return this.#states.get(session)?.apply(event) ?? []
  }

  /** Returns only flushed events: after a crash, dsh reuses the sequence numbers of unflushed ones. */
  async read(sessionId: string): Promise<Log> {
    const session = getLiveAgent(this.#ctx, sessionId)?.session
    if (!session) return this.#readStoredLog(sessionId)
    const log = getLiveLog(session)
    // A flush during streaming writes each chunk separately, and resolves only when the stream ends.
    const flushedEvents = getEventsBeforeStream(log.events)
    if (flushedEvents) return { ...log, events: flushedEvents }
    await requireService(this.#ctx, 'sessions').flush(session)
    return log
  }

  async list(): Promise<StoredSession[]> {
    const storedSessions = await listStoredSessions(this.#ctx)
    for (const { header } of storedSessions) this.recordCwd(header.id, header.cwd)
    const storedIds = new Set(storedSessions.map(({ header }) => header.id))
    const unstoredAgents = listLiveAgents(this.#ctx).filter((agent) => !storedIds.has(agent.id))
    return [...storedSessions, ...unstoredAgents.map(({ session }) => ({ header: session.header }))]
  }

  #readStoredLog(sessionId: string): Promise<Log> {
    const log = this.#storedLogs.get(sessionId) ?? readStoredLog(this.#ctx, sessionId)
    // On a cache hit, `set` restarts the TTL.
    this.#storedLogs.set(sessionId, log)
    log.catch(() => this.#storedLogs.delete(sessionId))
    return log
  }
}
