import type { ModelChoice, SessionMode } from '../../shared/sessions.ts'
import type { StoredText, Store } from '../database/store.ts'

/** The daemon's record of a session that it created or that a caller has used. */
export interface SessionRecord {
  sessionId: string
  /** Null for a session that a user created in dsh. */
  owner: string | null
  /** Real path of the directory used for authorization. */
  cwd: string
  /** The agent's working directory: `cwd`, or a clone of it. */
  workdir: string
  /** If `owner` is null, only a switch that is not yet logged. Partial until dsh's catalog is known. */
  model: Partial<ModelChoice>
  /** The mode at creation. A user can change it in dsh, so the result of `AgentPool.open` is authoritative. */
  mode: SessionMode
  /** The title to set at creation. */
  title?: string
  /** Whether a call with a `cwd` and no `sessionId` may continue the session. */
  pooled: boolean
  /** False until dsh has persisted the session. */
  stored: boolean
  createdAt: number
}

type ModelColumns = ReturnType<typeof toModelColumns>

interface Row extends Pick<SessionRecord, 'owner' | 'cwd' | 'workdir'>, SessionMode, ModelColumns {
  id: string
  title: StoredText | null
  pooled: number
  stored: number
  created_at: number
}

const NEXT_USE_ORDER = '(SELECT coalesce(max(use_order), 0) + 1 FROM sessions)'

/** The `sessions` table of `state.db`. Call mutating methods inside `store.write`. */
export class SessionRegistry {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  get(id: string): SessionRecord | undefined {
    return this.#selectRecords('id = :id', { id })[0]
  }

  /** Returns the owner's most recently used pooled session in `cwd`, with the model and mode of `filter` if given. */
  findLatestPooled(
    owner: string,
    cwd: string,
    filter?: Pick<SessionRecord, 'model' | 'mode'>,
  ): SessionRecord | undefined {
    const filterSql = filter
      ? `AND provider IS :provider AND model IS :model AND effort IS :effort
         AND preset = :preset AND sandbox = :sandbox AND approval = :approval`
      : ''
    const where = `pooled AND owner = :owner AND cwd = :cwd ${filterSql} ORDER BY use_order DESC LIMIT 1`
    const filterBindings = filter && { ...toModelColumns(filter.model), ...filter.mode }
    return this.#selectRecords(where, { owner, cwd, ...filterBindings })[0]
  }

  /**
   * Lists the sessions used after `useOrder`, least recently used first. `isNew` is 1 for a session that
   * dsh has not stored yet, or that was created at or after `createdSince`.
   */
  listUsedAfter(useOrder: number, createdSince: number): { id: string; isNew: number; useOrder: number }[] {
    return this.#store.all(
      `SELECT id, NOT stored OR created_at >= :createdSince AS isNew, use_order AS useOrder
       FROM sessions WHERE use_order > :useOrder ORDER BY use_order`,
      { useOrder, createdSince },
    )
  }

  /** Inserts the session if it is new, and marks it most recently used. */
  upsert(record: SessionRecord): void {
    this.#insertRecord(record, NEXT_USE_ORDER, 'use_order = excluded.use_order')
  }

  /** Stores the record of another node's session. `listUsedAfter` omits it until this node uses it. */
  upsertReplica(record: SessionRecord): void {
    const update = '(provider, model, effort) = (:provider, :model, :effort) WHERE use_order = 0'
    this.#insertRecord(record, '0', update)
  }

  /** Also changes which `findLatestPooled` filters match the session. */
  setModel(id: string, model: Partial<ModelChoice>): void {
    this.#store.run(
      'UPDATE sessions SET provider = :provider, model = :model, effort = :effort WHERE id = :id',
      { id, ...toModelColumns(model) },
    )
  }

  /** Clears an unowned session's model once it is logged, since a user can select another in dsh at any time. */
  releaseModel(id: string, loggedModel: ModelChoice): void {
    this.#store.run(
      `UPDATE sessions SET provider = NULL, model = NULL, effort = NULL
       WHERE id = :id AND owner IS NULL AND provider = :provider AND model = :model AND effort IS :effort`,
      { id, ...toModelColumns(loggedModel) },
    )
  }

  markStored(id: string): void {
    this.#store.run('UPDATE sessions SET stored = 1 WHERE id = :id AND NOT stored', { id })
  }

  /** Call for a session that cannot be opened, so that the next task in its directory creates a new one. */
  removeFromPool(id: string): void {
    this.#store.run('UPDATE sessions SET pooled = 0 WHERE id = :id', { id })
  }

  #insertRecord(
    { mode, model, title, pooled, stored, ...columns }: SessionRecord,
    useOrderSql: string,
    updateSql: string,
  ): void {
    this.#store.run(
      `INSERT INTO sessions (id, owner, cwd, workdir, provider, model, effort, preset, sandbox,
                             approval, title, pooled, stored, created_at, use_order)
       VALUES (:sessionId, :owner, :cwd, :workdir, :provider, :model, :effort, :preset, :sandbox,
               :approval, :title, :pooled, :stored, :createdAt, ${useOrderSql})
       ON CONFLICT DO UPDATE SET ${updateSql}`,
      {
        ...columns,
        ...mode,
        ...toModelColumns(model),
        title: title === undefined ? null : this.#store.encrypt(title),
        pooled: Number(pooled),
        stored: Number(stored),
      },
    )
  }

  #selectRecords(where: string, bindings: Record<string, string | null>): SessionRecord[] {
    return this.#store.all<Row>(`SELECT * FROM sessions WHERE ${where}`, bindings).map((row) => ({
      sessionId: row.id,
      owner: row.owner,
      cwd: row.cwd,
      workdir: row.workdir,
      model: {
        provider: row.provider ?? undefined,
        model: row.model ?? undefined,
        reasoningEffort: row.effort ?? undefined,
      },
      mode: { preset: row.preset, sandbox: row.sandbox, approval: row.approval },
      title: row.title === null ? undefined : this.#store.decrypt(row.title),
      pooled: Boolean(row.pooled),
      stored: Boolean(row.stored),
      createdAt: row.created_at,
    }))
  }
}

function toModelColumns({ provider, model, reasoningEffort }: Partial<ModelChoice>) {
  return { provider: provider ?? null, model: model ?? null, effort: reasoningEffort ?? null }
}
