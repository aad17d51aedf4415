import { randomInt } from 'node:crypto'
import type { ModelChoice } from '../../shared/sessions.ts'
import type { Bindings, StoredText, Store } from '../database/store.ts'
import type { Task, TaskStatus, Phase, StopReason } from './task.ts'
import type { TaskDocuments, TaskOutcome } from './documents.ts'

export type NewTask = Pick<
  Task,
  | 'id'
  | 'kind'
  | 'owner'
  | 'caller'
  | 'sessionId'
  | 'cwd'
  | 'workdir'
  | 'candidateOf'
  | 'locking'
  | 'node'
  | 'isShared'
  | 'title'
  | 'provider'
  | 'model'
> &
  DeduplicationKeys

export interface DeduplicationKeys {
  keyHash: string | null
  fingerprint: string | null
  retryOf: string | null
}

export interface TaskQuery {
  owner: string | null
  status?: TaskStatus
  sessionId?: string
  /** A real path. Also matches the directories below it. */
  cwd?: string
  /** Bounds of `createdAt`. `until` is exclusive. */
  since?: number
  until?: number
  changesState?: string
  /** Omits candidates, and tasks that were retried. */
  needsAction?: 1
}

const QUERY_CONDITIONS: Record<keyof TaskQuery, string> = {
  owner: 'owner = :owner',
  status: 'status = :status',
  sessionId: 'session_id = :sessionId',
  cwd: "instr(cwd || '/', rtrim(:cwd, '/') || '/') = 1",
  since: 'created_at >= :since',
  until: 'created_at < :until',
  needsAction:
    'candidate_of IS NULL AND NOT EXISTS (SELECT 1 FROM jobs AS retry WHERE retry.retry_of = jobs.id)',
  changesState: `:changesState = (SELECT CASE state WHEN 'unapplied' THEN 'pending' WHEN 'branched' THEN 'applied' ELSE state END
                                    FROM changes WHERE job_id = jobs.id)`,
}

export const USAGE_GROUPS = {
  day: "date(created_at / 1000, 'unixepoch', 'localtime')",
  token: 'caller',
  model: 'model',
}
export type UsageGroup = keyof typeof USAGE_GROUPS

function buildConditions(query: Partial<TaskQuery>): { where: string; bindings: Bindings } {
  const entries = (Object.keys(QUERY_CONDITIONS) as (keyof TaskQuery)[]).flatMap((key) =>
    query[key] == null ? [] : [[key, query[key]] as const],
  )
  return {
    where: entries.map(([key]) => QUERY_CONDITIONS[key]).join(' AND ') || 'TRUE',
    bindings: Object.fromEntries(entries),
  }
}

type Row = Omit<Task, 'title' | 'error' | 'overlapped' | 'isShared'> & {
  title: StoredText
  error: StoredText | null
  overlapped: number
  isShared: number
}

const COLUMNS = `seq, id, kind, owner, caller, session_id AS sessionId, cwd, workdir, locking, node, shared AS isShared, status, phase, attempt,
  provider, model, candidate_of AS candidateOf, held_since AS heldSince, resumed, stop, overlapped, tokens, title, error, error_code AS errorCode,
  created_at AS createdAt, started_at AS startedAt, seen_at AS seenAt, finished_at AS finishedAt`

const MUTABLE_COLUMNS = `session_id, workdir, node, status, phase, attempt, provider, model, held_since, resumed, stop,
  overlapped, tokens, error, error_code, started_at, seen_at, finished_at`
const MUTABLE_VALUES = `:sessionId, :workdir, :node, :status, :phase, :attempt, :provider, :model, :heldSince, :resumed, :stop,
  :overlapped, :tokens, :error, :errorCode, :startedAt, :seenAt, :finishedAt`

/** Optimistic lock: matches only if `sessionId`, `phase`, `attempt` and `stop` are unchanged since the caller's read. */
const UNCHANGED_GUARD =
  "status = 'running' AND node IS NULL AND session_id = :fromSessionId AND phase = :fromPhase AND attempt = :fromAttempt AND stop IS :fromStop"

/**
 * Queries on the `jobs`, `job_texts` and `search_texts` tables, which store tasks. Each transition is one guarded statement,
 * called inside `store.write`. It returns the updated row, or undefined if the guard did not match.
 */
export class TaskRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  insert(task: NewTask): Task {
    const row = this.#store.get<Row>(
      `INSERT INTO jobs (seq, id, kind, owner, caller, idempotency_key, fingerprint, session_id, cwd, workdir, locking,
                         node, shared, provider, model, candidate_of, retry_of, status, title, created_at)
       VALUES (max(:time, (SELECT coalesce(max(seq), 0) + 1 FROM jobs)), :id, :kind, :owner, :caller, :keyHash, :fingerprint,
               :sessionId, :cwd, :workdir, :locking, :node, :isShared, :provider, :model, :candidateOf, :retryOf, 'queued', :title, :now)
       RETURNING ${COLUMNS}`,
      {
        ...task,
        isShared: Number(task.isShared),
        title: this.#store.encrypt(task.title),
        now: Date.now(),
        time: Date.now() * 1000 + randomInt(1000),
      },
    )
    return this.#toTask(row as Row)
  }

  /** Stores a row that another node wrote, without a guard. If another task has its `seq` or key, that one keeps it. */
  upsert(task: Task, keys: DeduplicationKeys): Task {
    let { seq } = task
    while (this.#store.get('SELECT 1 FROM jobs WHERE seq = :seq AND id != :id', { seq, id: task.id })) seq++
    // The other node has expired this key already.
    this.#store.run(
      'UPDATE jobs SET idempotency_key = NULL WHERE owner = :owner AND idempotency_key = :keyHash AND seq < :seq AND id != :id',
      { id: task.id, owner: task.owner, keyHash: keys.keyHash, seq },
    )
    const row = this.#store.get<Row>(
      `INSERT INTO jobs (seq, id, kind, owner, caller, idempotency_key, fingerprint, retry_of, candidate_of, cwd, locking,
                         shared, title, created_at, ${MUTABLE_COLUMNS})
       VALUES (:seq, :id, :kind, :owner, :caller,
               (SELECT :keyHash WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE owner = :owner AND idempotency_key = :keyHash)),
               :fingerprint, :retryOf, :candidateOf, :cwd, :locking, :isShared, :title, :createdAt, ${MUTABLE_VALUES})
       ON CONFLICT (id) DO UPDATE SET (${MUTABLE_COLUMNS}) = (${MUTABLE_VALUES})
       RETURNING ${COLUMNS}`,
      {
        ...task,
        ...keys,
        seq,
        isShared: Number(task.isShared),
        overlapped: Number(task.overlapped),
        title: this.#store.encrypt(task.title),
        error: task.error === null ? null : this.#store.encrypt(task.error),
      },
    )
    return this.#toTask(row as Row)
  }

  start(id: string, phase: Phase): Task | undefined {
    return this.#update(
      "status = 'running', phase = :phase, started_at = :now, seen_at = :now",
      "status = 'queued' AND node IS NULL",
      { id, phase },
    )
  }

  advance(
    task: Task,
    update: Pick<Task, 'phase'> & Partial<Pick<Task, 'attempt' | 'resumed' | 'tokens'>>,
  ): Task | undefined {
    const { phase, attempt, resumed, tokens } = { ...task, ...update }
    return this.#update(
      'phase = :phase, attempt = :attempt, resumed = :resumed, tokens = :tokens, seen_at = :now',
      UNCHANGED_GUARD,
      { ...getGuardBindings(task), phase, attempt, resumed, tokens },
    )
  }

  finish(
    task: Task,
    { status, error, errorCode }: TaskOutcome,
    tokens: number,
    model?: ModelChoice,
  ): Task | undefined {
    return this.#update(
      `status = :status, phase = NULL, held_since = NULL, error = :error, error_code = :errorCode, tokens = :tokens,
       provider = :provider, model = :model, finished_at = :now`,
      UNCHANGED_GUARD,
      {
        ...getGuardBindings(task),
        status,
        error: error === undefined ? null : this.#store.encrypt(error),
        errorCode: errorCode ?? null,
        provider: model?.provider ?? task.provider,
        model: model?.model ?? task.model,
        tokens,
      },
    )
  }

  cancelQueued(id: string): Task | undefined {
    return this.#update("status = 'cancelled', stop = 'cancel', finished_at = :now", "status = 'queued'", {
      id,
    })
  }

  failQueued(id: string, { error = '', errorCode }: TaskOutcome): Task | undefined {
    return this.#update(
      "status = 'error', error = :error, error_code = :errorCode, finished_at = :now",
      "status = 'queued'",
      { id, error: this.#store.encrypt(error), errorCode: errorCode ?? null },
    )
  }

  moveToSession(id: string, { sessionId, workdir }: Task): Task | undefined {
    return this.#update('session_id = :sessionId, workdir = :workdir', "status = 'queued'", {
      id,
      sessionId,
      workdir,
    })
  }

  /** Frees the idempotency keys of the tasks that finished before `time`. */
  expireKeys(time: number): void {
    const sql =
      'UPDATE jobs SET idempotency_key = NULL WHERE idempotency_key IS NOT NULL AND finished_at < :time'
    this.#store.run(sql, { time })
  }

  /** Keeps the first `reason`, except that `cancel` overrides any other. */
  requestStop(id: string, reason: StopReason): Task | undefined {
    return this.#update(
      'stop = :reason',
      "status = 'running' AND (stop IS NULL OR (:reason = 'cancel' AND stop != 'cancel'))",
      { id, reason },
    )
  }

  markWriter(id: string): Task | undefined {
    return this.#update("locking = 'shared'", "status = 'running' AND locking = 'none'", { id })
  }

  markOverlapped(id: string): Task | undefined {
    return this.#update('overlapped = 1', "status = 'running' AND NOT overlapped", { id })
  }

  setHeldSince(id: string, heldSince: number | null): Task | undefined {
    return this.#update('held_since = :heldSince', "status = 'running'", { id, heldSince })
  }

  markSeen(id: string): Task | undefined {
    return this.#update('seen_at = :now', "status = 'running'", { id })
  }

  countExpiredQuestion(id: string): Task | undefined {
    this.writeTexts(id, { expiredQuestionCount: (this.readText(id, 'expiredQuestionCount') ?? 0) + 1 })
    return this.#select("id = :id AND status = 'running'", { id })[0]
  }

  remove(id: string): void {
    this.#store.run('DELETE FROM jobs WHERE id = :id AND finished_at IS NOT NULL', { id })
  }

  writeTexts(id: string, texts: Partial<TaskDocuments>): void {
    for (const [name, value] of Object.entries(texts)) {
      if (value === undefined) continue
      this.#store.run('REPLACE INTO job_texts (job_id, name, value) VALUES (:id, :name, :value)', {
        id,
        name,
        value: this.#store.encrypt(JSON.stringify(value)),
      })
    }
  }

  readText<Name extends keyof TaskDocuments>(id: string, name: Name): TaskDocuments[Name] | undefined {
    const row = this.#store.get<{ value: StoredText }>(
      'SELECT value FROM job_texts WHERE job_id = :id AND name = :name',
      { id, name },
    )
    return row && (JSON.parse(this.#store.decrypt(row.value)) as TaskDocuments[Name])
  }

  readTexts(id: string): Partial<TaskDocuments> {
    const sql = 'SELECT name, value FROM job_texts WHERE job_id = :id'
    const rows = this.#store.all<{ name: string; value: StoredText }>(sql, { id })
    return Object.fromEntries(rows.map(({ name, value }) => [name, JSON.parse(this.#store.decrypt(value))]))
  }

  replaceTexts(id: string, texts: Partial<TaskDocuments>): void {
    this.#store.run('DELETE FROM job_texts WHERE job_id = :id', { id })
    this.#store.run('DELETE FROM search_texts WHERE seq = (SELECT seq FROM jobs WHERE id = :id)', { id })
    this.writeTexts(id, texts)
  }

  readKeys(id: string): DeduplicationKeys | undefined {
    const sql = 'SELECT idempotency_key AS keyHash, fingerprint, retry_of AS retryOf FROM jobs WHERE id = :id'
    return this.#store.get(sql, { id })
  }

  get(id: string): Task | undefined {
    return this.#select('id = :id', { id })[0]
  }

  findByKey(owner: string, keyHash: string): { task: Task; fingerprint: string } | undefined {
    const row = this.#store.get<Row & { fingerprint: string }>(
      `SELECT ${COLUMNS}, fingerprint FROM jobs WHERE owner = :owner AND idempotency_key = :keyHash`,
      { owner, keyHash },
    )
    return row && { task: this.#toTask(row), fingerprint: row.fingerprint }
  }

  findRetry(id: string): Task | undefined {
    return this.#select('retry_of = :id', { id })[0]
  }

  listCandidates(id: string): Task[] {
    return this.#select('candidate_of = :id ORDER BY seq', { id })
  }

  listByIdPrefix(prefix: string): Task[] {
    return this.#select('id >= :prefix AND id < :prefix || char(0x10ffff)', { prefix })
  }

  listUnfinished(): Task[] {
    return this.#select("status IN ('queued', 'running') ORDER BY seq", {})
  }

  findLatestInSession(sessionId: string): Task | undefined {
    return this.#select("session_id = :sessionId AND kind = 'task' ORDER BY seq DESC LIMIT 1", {
      sessionId,
    })[0]
  }

  /** Returns the session's last task before `beforeSeq` that has started. */
  findLatestStarted(sessionId: string, beforeSeq = Number.MAX_SAFE_INTEGER): Task | undefined {
    return this.#select(
      "session_id = :sessionId AND seq < :beforeSeq AND kind = 'task' AND started_at IS NOT NULL ORDER BY seq DESC LIMIT 1",
      { sessionId, beforeSeq },
    )[0]
  }

  /** Oldest first. */
  listUnfinishedInSession(sessionId: string, limit = -1): Task[] {
    return this.#select(
      "session_id = :sessionId AND +finished_at IS NULL AND kind = 'task' ORDER BY seq LIMIT :limit",
      { sessionId, limit },
    )
  }

  hasTaskInDirectory(workdir: string): boolean {
    return this.#store.get('SELECT 1 FROM jobs WHERE workdir = :workdir LIMIT 1', { workdir }) !== undefined
  }

  /** Newest first. */
  listPage(query: TaskQuery, beforeSeq: number, limit: number): Task[] {
    const { where, bindings } = buildConditions(query)
    return this.#select(`${where} AND seq < :beforeSeq ORDER BY seq DESC LIMIT :limit`, {
      ...bindings,
      beforeSeq,
      limit,
    })
  }

  /** As `listPage`, with only what a search needs. `text` is null if it is not stored. */
  listSearchPage(query: TaskQuery, beforeSeq: number, limit: number): { seq: number; text: string | null }[] {
    const { where, bindings } = buildConditions(query)
    return this.#store
      .all<{ seq: number; value: StoredText | null }>(
        `SELECT seq, value FROM jobs LEFT JOIN search_texts USING (seq) WHERE ${where} AND seq < :beforeSeq ORDER BY seq DESC LIMIT :limit`,
        { ...bindings, beforeSeq, limit },
      )
      .map(({ seq, value }) => ({ seq, text: value === null ? null : this.#store.decrypt(value) }))
  }

  findBySeq(seq: number): Task | undefined {
    return this.#select('seq = :seq', { seq })[0]
  }

  /** Does nothing unless the task has finished. */
  writeSearchText(seq: number, text: string): void {
    const sql =
      'REPLACE INTO search_texts SELECT seq, :value FROM jobs WHERE seq = :seq AND finished_at IS NOT NULL'
    this.#store.run(sql, { seq, value: this.#store.encrypt(text) })
  }

  sumUsage(groups: UsageGroup[], query: Partial<TaskQuery>) {
    const { where, bindings } = buildConditions(query)
    return this.#store.all<Partial<Record<UsageGroup, string | null>> & { tasks: number; tokens: number }>(
      `SELECT ${groups.map((group) => `${USAGE_GROUPS[group]} AS ${group}`).join()}, count(*) AS tasks, sum(tokens) AS tokens
         FROM jobs WHERE ${where} GROUP BY ${groups.join()} ORDER BY ${groups.join()}`,
      bindings,
    )
  }

  /** Oldest first. `previous` is the pagination cursor. */
  listFinishedBefore(time: number, previous: Task | undefined, limit: number): Task[] {
    return this.#select(
      'finished_at < :time AND (finished_at, seq) > (:afterTime, :afterSeq) ORDER BY finished_at, seq LIMIT :limit',
      { time, afterTime: previous?.finishedAt ?? 0, afterSeq: previous?.seq ?? 0, limit },
    )
  }

  countByStatus(owner: string | null = null): Record<TaskStatus, number> {
    const rows = this.#store.all<{ status: TaskStatus; count: number }>(
      'SELECT status, sum(count) AS count FROM job_counts WHERE :owner IS NULL OR owner = :owner GROUP BY status',
      { owner },
    )
    const counts = { queued: 0, running: 0, done: 0, error: 0, cancelled: 0 }
    for (const { status, count } of rows) counts[status] = count
    return counts
  }

  #update(assignments: string, guard: string, bindings: Bindings): Task | undefined {
    const row = this.#store.get<Row>(
      `UPDATE jobs SET ${assignments} WHERE id = :id AND ${guard} RETURNING ${COLUMNS}`,
      { ...bindings, now: Date.now() },
    )
    return row && this.#toTask(row)
  }

  #select(where: string, bindings: Bindings): Task[] {
    return this.#store
      .all<Row>(`SELECT ${COLUMNS} FROM jobs WHERE ${where}`, bindings)
      .map((row) => this.#toTask(row))
  }

  #toTask(row: Row): Task {
    return {
      ...row,
      title: this.#store.decrypt(row.title),
      error: row.error === null ? null : this.#store.decrypt(row.error),
      overlapped: Boolean(row.overlapped),
      isShared: Boolean(row.isShared),
    }
  }
}

function getGuardBindings({ id, sessionId, phase, attempt, stop }: Task) {
  return { id, fromSessionId: sessionId, fromPhase: phase, fromAttempt: attempt, fromStop: stop }
}
