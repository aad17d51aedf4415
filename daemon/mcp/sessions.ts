import { randomUUID } from 'node:crypto'
import { z } from 'zod'
import { scheduleAt } from '../utils/timers.ts'
import type { RequestContext } from './request-context.ts'
import type { Subscriber } from './subscriber.ts'
import { HttpError } from './wire.ts'
import type { DaemonDependencies } from '../dependencies.ts'

/** Minimum interval between writes of `seenAt`, so that most requests need no commit. */
const SAVE_INTERVAL_MS = 10 * 60_000
/**
 * At maxMcpSessions, a session idle for this long can be evicted: many clients never delete their sessions.
 * Hermes pings every 3 minutes.
 */
const EVICTION_IDLE_MS = 10 * 60_000
/** Minimum time for clients to reconnect after startup, before their sessions expire. */
const GRACE_PERIOD_MS = 60 * 60_000

const isUuid = (text: string) => z.uuid().safeParse(text).success

interface SessionRow {
  id: string
  owner: string
  userAgent: string
  canElicit: number
  connectedAt: number
  seenAt: number
}

/** A session of the 2025 protocol versions. Its owner is an identity, so it survives token rotation. */
export interface McpSession extends SessionRow {
  readonly subscriber: Subscriber
  /** The notification stream, while the client has one open. */
  stream?: RequestContext
  readonly openRequests: Set<RequestContext>
  /** Requests since the daemon started. */
  requestCount: number
  savedAt: number
  cancelExpiry?: () => void
}

interface McpSessionsDeps extends Pick<
  DaemonDependencies,
  'config' | 'log' | 'store' | 'startedAt' | 'cluster'
> {
  createSubscriber: (owner: string) => Subscriber
  onChange: () => void
}

/** Keeps the MCP sessions in memory and in the store. */
export class McpSessions {
  readonly #deps: McpSessionsDeps
  readonly #sessionsByOwner = new Map<string, Map<string, McpSession>>()

  constructor(deps: McpSessionsDeps) {
    this.#deps = deps
    this.#loadSessions()
    deps.cluster?.on('mcpSessionChanged', (id) => this.#reloadSession(id))
    deps.cluster?.on('subscriptionChanged', (id, uri) => this.#reloadSubscription(id, uri))
  }

  /** Resolves once the session is stored. */
  async create(client: Pick<SessionRow, 'owner' | 'userAgent' | 'canElicit'>): Promise<McpSession> {
    this.#enforceLimit(client.owner)
    const row = { ...client, id: randomUUID(), connectedAt: Date.now(), seenAt: Date.now() }
    const session = this.#addSession(row)
    await this.#runSql(
      `INSERT INTO mcp_sessions (id, owner, user_agent, can_elicit, connected_at, seen_at)
       VALUES (:id, :owner, :userAgent, :canElicit, :connectedAt, :seenAt)`,
      row,
    )
    return session
  }

  find(owner: string, id: string): McpSession | undefined {
    const session = this.#sessionsByOwner.get(owner)?.get(id)
    if (session || this.#deps.cluster?.isAvailable !== false || !isUuid(id)) return session
    // Another node may have created it, and cannot publish it. Its id grants nothing: the token does.
    this.#enforceLimit(owner)
    return this.#addSession({
      id,
      owner,
      userAgent: '',
      canElicit: 0,
      connectedAt: Date.now(),
      seenAt: Date.now(),
    })
  }

  /** Counts a request. The session does not expire while the request is open. */
  trackRequest(session: McpSession, context: RequestContext): void {
    if (++session.requestCount === 1) this.#deps.onChange()
    if (context.isOpen) session.openRequests.add(context)
    this.#updateSeenAt(session)
    context.request.response.once('close', () => {
      session.openRequests.delete(context)
      session.seenAt = Date.now()
    })
  }

  saveSubscription({ id, subscriber }: McpSession, uri: string): Promise<void> {
    this.#deps.onChange()
    return this.#runSql(
      subscriber.has(uri)
        ? 'INSERT OR IGNORE INTO mcp_subscriptions (session_id, uri) SELECT id, :uri FROM mcp_sessions WHERE id = :id'
        : 'DELETE FROM mcp_subscriptions WHERE session_id = :id AND uri = :uri',
      { id, uri },
    )
  }

  delete(session: McpSession): Promise<void> {
    this.#closeSession(session)
    return this.#runSql('DELETE FROM mcp_sessions WHERE id = :id', { id: session.id })
  }

  /** Lists the sessions that have received a request since the daemon started. `sessionId` is the MCP session id. */
  listConnections() {
    return this.#listSessions()
      .filter(({ requestCount }) => requestCount > 0)
      .map(({ id, owner, connectedAt, seenAt, userAgent, requestCount, subscriber }) => ({
        sessionId: id,
        owner,
        connectedAt,
        lastActivity: seenAt,
        userAgent,
        requests: requestCount,
        subscriptions: subscriber.size,
      }))
  }

  async close(): Promise<void> {
    const sessions = this.#listSessions()
    for (const session of sessions) session.cancelExpiry?.()
    await Promise.all(
      sessions.filter(({ seenAt, savedAt }) => seenAt > savedAt).map((session) => this.#saveSeenAt(session)),
    )
  }

  #loadSessions(id?: string): void {
    const rows = this.#deps.store.all<SessionRow & { uris: string }>(
      `SELECT id, owner, user_agent AS userAgent, can_elicit AS canElicit, connected_at AS connectedAt, seen_at AS seenAt,
              (SELECT json_group_array(uri) FROM mcp_subscriptions WHERE session_id = id) AS uris
         FROM mcp_sessions ${id === undefined ? '' : 'WHERE id = :id'}`,
      { id: id ?? null },
    )
    for (const { uris, ...row } of rows) {
      const session = this.#findById(row.id)
      if (session) session.seenAt = Math.max(session.seenAt, row.seenAt)
      else this.#addSession(row).subscriber.restore(JSON.parse(uris) as string[])
    }
  }

  /** Call after another node has created, used or deleted the session. */
  #reloadSession(id: string): void {
    const session = this.#findById(id)
    if (this.#deps.store.get('SELECT 1 FROM mcp_sessions WHERE id = :id', { id })) this.#loadSessions(id)
    else if (session) this.#closeSession(session)
  }

  #reloadSubscription(id: string, uri: string): void {
    const subscriber = this.#findById(id)?.subscriber
    const sql = 'SELECT 1 FROM mcp_subscriptions WHERE session_id = :id AND uri = :uri'
    if (!this.#deps.store.get(sql, { id, uri })) subscriber?.remove(uri)
    else if (!subscriber?.has(uri)) subscriber?.restore([uri])
  }

  #findById(id: string): McpSession | undefined {
    return this.#sessionsByOwner
      .values()
      .find((sessions) => sessions.has(id))
      ?.get(id)
  }

  #closeSession(session: McpSession): void {
    this.#sessionsByOwner.get(session.owner)?.delete(session.id)
    session.cancelExpiry?.()
    session.subscriber.close()
    this.#deps.onChange()
    for (const context of session.openRequests) context.release()
  }

  #listSessions(): McpSession[] {
    return [...this.#sessionsByOwner.values()].flatMap((sessions) => [...sessions.values()])
  }

  #addSession(row: SessionRow): McpSession {
    const subscriber = this.#deps.createSubscriber(row.owner)
    const session: McpSession = {
      ...row,
      subscriber,
      openRequests: new Set(),
      requestCount: 0,
      savedAt: row.seenAt,
    }
    const sessions = this.#sessionsByOwner.get(row.owner) ?? new Map<string, McpSession>()
    this.#sessionsByOwner.set(row.owner, sessions.set(row.id, session))
    this.#scheduleExpiry(session)
    return session
  }

  #enforceLimit(owner: string): void {
    const { maxMcpSessions } = this.#deps.config()
    const sessions = this.#sessionsByOwner.get(owner)
    if (!sessions || sessions.size < maxMcpSessions) return
    const [oldestIdle] = [...sessions.values()]
      .filter(({ openRequests }) => openRequests.size === 0)
      .sort((a, b) => a.seenAt - b.seenAt)
    if (oldestIdle && Date.now() - oldestIdle.seenAt > EVICTION_IDLE_MS) return void this.delete(oldestIdle)
    throw new HttpError(
      429,
      `This token has ${maxMcpSessions} MCP sessions (maxMcpSessions). Reuse one, or end some with DELETE.`,
    )
  }

  #scheduleExpiry(session: McpSession): void {
    const { config, startedAt } = this.#deps
    const { sessionTtlMs } = config()
    if (sessionTtlMs === 0) return
    if (session.openRequests.size > 0) this.#updateSeenAt(session)
    const deadline = Math.max(
      session.seenAt + sessionTtlMs,
      startedAt + Math.min(sessionTtlMs, GRACE_PERIOD_MS),
    )
    if (deadline <= Date.now()) void this.delete(session)
    // An open stream is recorded before the deadline, at which the other nodes of a cluster expire the session.
    else
      session.cancelExpiry = scheduleAt(Math.min(deadline, Date.now() + sessionTtlMs / 2), () =>
        this.#scheduleExpiry(session),
      )
  }

  #updateSeenAt(session: McpSession): void {
    session.seenAt = Date.now()
    const saveIntervalMs = Math.min(SAVE_INTERVAL_MS, this.#deps.config().sessionTtlMs / 4 || Infinity)
    if (session.seenAt - session.savedAt > saveIntervalMs) void this.#saveSeenAt(session)
  }

  #saveSeenAt(session: McpSession): Promise<void> {
    const { id, seenAt } = session
    session.savedAt = seenAt
    return this.#runSql('UPDATE mcp_sessions SET seen_at = :seenAt WHERE id = :id', { id, seenAt })
  }

  /** Only logs a write error, so that clients can connect on a full disk. Such a session is lost at restart. */
  async #runSql(sql: string, bindings: Record<string, string | number>): Promise<void> {
    const { store, log, cluster } = this.#deps
    await store
      .write(() => store.run(sql, bindings))
      .catch((err: unknown) => log.warn({ err }, 'could not store an MCP session'))
    await cluster?.publishPending()
  }
}
