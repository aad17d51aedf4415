import type { Store } from '../../database/store.ts'
import type { Task } from '../../tasks/task.ts'

/** This node's copy of a shared task's job. It exists from the time the task can start until it finishes. */
export interface QueueEntry {
  /** The job's group in pg-boss. */
  group: string
  /** The job's retry count while a node has the task, which fences off the nodes that had it before. */
  lease: number | null
}

/** The tasks of a group have the same token, provider and preferred node, so its oldest one stands for all. */
export const formatGroup = ({ owner, provider }: Task, preferredNode: string | undefined) =>
  JSON.stringify([preferredNode ?? null, owner, provider])
export const getPreferredNode = (group: string) => (JSON.parse(group) as [string | null])[0] ?? undefined

/** The `queue_entries` and `session_redirects` tables. Call writes inside `Store.write`. */
export class QueueRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  find(taskId: string): QueueEntry | undefined {
    return this.#store.get('SELECT queue_group AS "group", lease FROM queue_entries WHERE job_id = :taskId', {
      taskId,
    })
  }

  setEntry({ id, seq }: Task, entry: QueueEntry | undefined): void {
    if (entry)
      this.#store.run('REPLACE INTO queue_entries VALUES (:id, :seq, :group, :lease)', { id, seq, ...entry })
    else this.#store.run('DELETE FROM queue_entries WHERE job_id = :id', { id })
  }

  /** Lists the oldest waiting task of each group. It reads one index entry for each. */
  listGroupHeads(): { group: string; taskId: string }[] {
    const heads: { group: string; taskId: string }[] = []
    const sql = `SELECT queue_group AS "group", job_id AS taskId FROM queue_entries
                  WHERE lease IS NULL AND queue_group > :previous ORDER BY queue_group, seq LIMIT 1`
    for (
      let head;
      (head = this.#store.get<(typeof heads)[number]>(sql, { previous: heads.at(-1)?.group ?? '' }));
    )
      heads.push(head)
    return heads
  }

  countWaiting(): number {
    return (
      this.#store.get<{ count: number }>('SELECT count(*) AS count FROM queue_entries WHERE lease IS NULL')
        ?.count ?? 0
    )
  }

  removeWaitingEntries(): void {
    this.#store.run('DELETE FROM queue_entries WHERE lease IS NULL')
  }

  /** Deletes the redirects to sessions whose tasks have expired. */
  removeStaleRedirects(): void {
    this.#store.run(
      'DELETE FROM session_redirects WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE session_id = target_id)',
    )
  }

  redirectSession(id: string, targetId: string): void {
    this.#store.run('REPLACE INTO session_redirects VALUES (:id, :targetId)', { id, targetId })
  }

  resolveSessionId(id: string): string {
    const row = this.#store.get<{ id: string }>(
      'SELECT target_id AS id FROM session_redirects WHERE id = :id',
      { id },
    )
    return row ? this.resolveSessionId(row.id) : id
  }
}
