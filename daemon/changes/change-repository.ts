import type { StoredText, Store } from '../database/store.ts'
import type { TreePair } from '../git-helper/trees.ts'
import { isIsolated } from '../utils/paths.ts'
import type { TaskLocation } from './types.ts'

/**
 * `applied`: in the origin's working tree, which is the initial state for a task that is not isolated.
 * `unapplied`: only in the clone. `branched`: in the clone and on a branch.
 */
export type ChangeState = 'applied' | 'unapplied' | 'branched' | 'reverted' | 'discarded'

export interface Change {
  taskId: string
  workdir: string
  /** The reason why there is no diff, or null if there is one. */
  problem: string | null
  state: ChangeState
  /** The tree before the task. Null for a patch of schema 4, and after a failed measurement outside a clone. */
  before: string | null
  /** Also null after a failed measurement in a clone. */
  after: string | null
  /** The later task whose change includes this one. */
  mergedInto: string | null
  /** Set on a clone's copy of the change of a dependency. `taskId` then only identifies the copy. */
  sourceId: string | null
}

/** A dependency's change, as it was replayed in a clone. It has no trees if the task's own change includes it. */
export interface InheritedChange extends Partial<TreePair> {
  sourceId: string
}

export interface CommitDetails {
  message: string
  time: number
}

export const isPending = ({ state }: Change) => state === 'unapplied' || state === 'branched'
/** Whether an apply of the clone's unapplied work merges this change itself. */
export const isPendingStep = (change: Change) => isPending(change) && change.mergedInto === null
/** Returns the id of the task that made the change. */
export const getSourceId = ({ sourceId, taskId }: Change) => sourceId ?? taskId
export const getTaskIds = (changes: Change[]) => changes.map(({ taskId }) => taskId)

const COLUMNS = `job_id AS taskId, workdir, problem, state, before_tree AS before, after_tree AS after,
  merged_into AS mergedInto, source_id AS sourceId`

/** One row for each task that changed files or could not be measured. Call writes inside `Store.write`. */
export class ChangeRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  find(taskId: string): Change | undefined {
    return this.#store.get(`SELECT ${COLUMNS} FROM changes WHERE job_id = :taskId`, { taskId })
  }

  /** Inherited changes, then the others, oldest first. With `lastTaskId`, excludes tasks that were submitted after that one. */
  listInClone(workdir: string, lastTaskId: string | null = null): Change[] {
    return this.#store.all(
      `SELECT ${COLUMNS} FROM changes
        WHERE workdir = :workdir
          AND ((SELECT seq FROM jobs WHERE id = job_id) > (SELECT seq FROM jobs WHERE id = :lastTaskId)) IS NOT TRUE
        ORDER BY source_id IS NULL OR merged_into IS NOT NULL, seq`,
      { workdir, lastTaskId },
    )
  }

  /** Lists the rows of deleted tasks. Those of an existing clone are omitted: a later branch needs them. */
  listExpired(): Change[] {
    return this.#store.all(
      `SELECT ${COLUMNS} FROM changes
        WHERE job_id NOT IN (SELECT id FROM jobs) AND workdir NOT IN (SELECT workdir FROM clones)
          AND (source_id IS NULL OR session_id NOT IN (SELECT session_id FROM jobs))`,
    )
  }

  hasUnapplied(sessionId: string): boolean {
    const sql = `SELECT 1 FROM retained_changes WHERE session_id = :sessionId LIMIT 1`
    return this.#store.get(sql, { sessionId }) !== undefined
  }

  /** Whether the task has started again in another session, so that this run must record nothing. */
  isSuperseded({ id, sessionId }: TaskLocation): boolean {
    const sql = 'SELECT 1 FROM jobs WHERE id = :id AND session_id != :sessionId'
    return this.#store.get(sql, { id, sessionId }) !== undefined
  }

  /** Stores a row that another node wrote. `bytes` is 0, because its files are a cache. */
  insertReplica(
    change: Omit<Change, 'workdir'>,
    location: Pick<TaskLocation, 'sessionId' | 'workdir'>,
  ): void {
    this.#store.run(
      `REPLACE INTO changes (job_id, session_id, workdir, problem, bytes, state, before_tree, after_tree, merged_into, source_id)
       VALUES (:taskId, :sessionId, :workdir, :problem, 0, :state, :before, :after, :mergedInto, :sourceId)`,
      { ...change, sessionId: location.sessionId, workdir: location.workdir },
    )
  }

  /** Unlike `setState`, changes only this row. */
  replaceState(taskId: string, state: ChangeState): void {
    this.#store.run('UPDATE changes SET state = :state WHERE job_id = :taskId', { taskId, state })
  }

  /** Adds or updates the task's row, and keeps its state. */
  record(task: TaskLocation, { before, after }: Partial<TreePair>, problem: string | null, bytes = 0): void {
    if (this.isSuperseded(task)) return
    this.#store.run(
      `INSERT INTO changes (job_id, session_id, workdir, problem, bytes, state, before_tree, after_tree)
       VALUES (:id, :sessionId, :workdir, :problem, :bytes, :state, :before, :after)
       ON CONFLICT DO UPDATE SET problem = :problem, bytes = :bytes, before_tree = :before, after_tree = :after`,
      {
        id: task.id,
        sessionId: task.sessionId,
        workdir: task.workdir,
        problem,
        bytes,
        state: isIsolated(task) ? 'unapplied' : 'applied',
        before: before ?? null,
        after: after ?? null,
      },
    )
  }

  /** Lists a change, its original and copies, and likewise every change that one of these includes. */
  listEquivalent(taskId: string): Change[] {
    return this.#store.all(
      `WITH RECURSIVE found (id, source) AS (
         SELECT job_id, coalesce(source_id, job_id) FROM changes WHERE job_id = :taskId
         UNION
         SELECT job_id, coalesce(source_id, job_id) FROM found, changes
          WHERE job_id = source OR source_id = source OR merged_into = id)
       SELECT ${COLUMNS} FROM changes WHERE job_id IN (SELECT id FROM found)`,
      { taskId },
    )
  }

  /** Replaces the copies in the task's clone, except those that an earlier change of the clone includes. */
  replaceInherited(task: TaskLocation, inheritedChanges: InheritedChange[]): void {
    const { id, sessionId, workdir } = task
    const sql =
      'DELETE FROM changes WHERE workdir = :workdir AND source_id IS NOT NULL AND merged_into IS NULL'
    this.#store.run(sql, { workdir })
    for (const { sourceId, before = null, after = null } of inheritedChanges)
      this.#store.run(
        `REPLACE INTO changes (job_id, source_id, session_id, workdir, bytes, state, before_tree, after_tree, merged_into)
         VALUES (:sessionId || '/' || :sourceId, :sourceId, :sessionId, :workdir, 0, 'unapplied', :before, :after, :mergedInto)`,
        { sourceId, sessionId, workdir, before, after, mergedInto: after === null ? id : null },
      )
  }

  setTrees(taskId: string, { before, after }: TreePair): void {
    const sql = 'UPDATE changes SET before_tree = :before, after_tree = :after WHERE job_id = :taskId'
    this.#store.run(sql, { taskId, before, after })
  }

  /** Records that the change of `targetId` includes those of `taskIds`, and those that they include. */
  markMerged(taskIds: string[], targetId: string): void {
    const sql = 'UPDATE changes SET merged_into = :targetId WHERE job_id = :taskId OR merged_into = :taskId'
    for (const taskId of taskIds) if (taskId !== targetId) this.#store.run(sql, { taskId, targetId })
  }

  hasMergedChanges(taskId: string): boolean {
    return (
      this.#store.get('SELECT 1 FROM changes WHERE merged_into = :taskId LIMIT 1', { taskId }) !== undefined
    )
  }

  /**
   * Also sets the state of the changes that were merged into those of `taskIds`. Work that reaches the origin
   * does so for its copies in other clones too, so that it is applied once.
   */
  setState(taskIds: string[], state: ChangeState): void {
    const sql = `UPDATE changes SET state = :state, applied_trees = NULL, applied_paths = iif(:state IN ('branched', 'discarded'), applied_paths, '[]')
      WHERE job_id = :taskId OR merged_into = :taskId`
    const reachesOrigin = state === 'applied' || state === 'branched'
    const equivalents = reachesOrigin ? taskIds.flatMap((taskId) => this.listEquivalent(taskId)) : []
    for (const taskId of new Set([
      ...taskIds,
      ...getTaskIds(
        equivalents.filter((change) => (state === 'applied' ? change.state !== state : isPending(change))),
      ),
    ]))
      this.#store.run(sql, { taskId, state })
  }

  /** The globs by which parts of a pending change were applied. */
  readAppliedPaths(taskId: string): string[] {
    const sql = 'SELECT applied_paths AS paths FROM changes WHERE job_id = :taskId'
    return JSON.parse(this.#store.get<{ paths: string }>(sql, { taskId })?.paths ?? '[]') as string[]
  }

  setAppliedPaths(taskId: string, paths: string[]): void {
    const sql = 'UPDATE changes SET applied_paths = :paths WHERE job_id = :taskId'
    this.#store.run(sql, { taskId, paths: JSON.stringify([...new Set(paths)]) })
  }

  /** What the apply changed in the origin. That is less than the task's change if the origin had a part of it. */
  readAppliedTrees(taskId: string): TreePair | undefined {
    const sql = 'SELECT applied_trees AS trees FROM changes WHERE job_id = :taskId'
    const trees = this.#store.get<{ trees: string | null }>(sql, { taskId })?.trees
    return trees ? (JSON.parse(trees) as TreePair) : undefined
  }

  setAppliedTrees(taskId: string, trees: TreePair): void {
    const sql = 'UPDATE changes SET applied_trees = :trees WHERE job_id = :taskId'
    this.#store.run(sql, { taskId, trees: JSON.stringify(trees) })
  }

  readCommitDetails(taskId: string): CommitDetails | undefined {
    const sql = 'SELECT branch_commit AS value FROM changes WHERE job_id = :taskId'
    const value = this.#store.get<{ value: StoredText | null }>(sql, { taskId })?.value
    return value ? (JSON.parse(this.#store.decrypt(value)) as CommitDetails) : undefined
  }

  setCommitDetails(taskId: string, details: CommitDetails): void {
    const sql = 'UPDATE changes SET branch_commit = :value WHERE job_id = :taskId'
    this.#store.run(sql, { taskId, value: this.#store.encrypt(JSON.stringify(details)) })
  }

  /** Evicts the oldest changes, except unapplied ones, until the rest fit in `maxBytes`. Returns them. */
  evictOldest(maxBytes: number, problem: string): Change[] {
    const fromClause = `FROM changes WHERE bytes > 0 AND state != 'unapplied'`
    const totalBytes =
      this.#store.get<{ bytes: number }>(`SELECT total(bytes) AS bytes ${fromClause}`)?.bytes ?? 0
    const evicted: Change[] = []
    for (let excessBytes = totalBytes - maxBytes; excessBytes > 0;) {
      const oldest = this.#store.get<Change & { bytes: number }>(
        `SELECT ${COLUMNS}, bytes ${fromClause} ORDER BY seq LIMIT 1`,
      )
      if (!oldest) break
      this.#store.run('UPDATE changes SET problem = :problem, bytes = 0 WHERE job_id = :taskId', {
        taskId: oldest.taskId,
        problem,
      })
      evicted.push(oldest)
      excessBytes -= oldest.bytes
    }
    return evicted
  }

  remove(taskId: string): void {
    this.#store.run('DELETE FROM changes WHERE job_id = :taskId', { taskId })
  }
}
