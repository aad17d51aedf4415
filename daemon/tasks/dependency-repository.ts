import type { Store } from '../database/store.ts'

/** The `dependencies` table. A task depends only on earlier tasks, or on its candidates, so there are no cycles. */
export class DependencyRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  /** Call inside `Store.write`. */
  insert(taskId: string, dependencyIds: string[]): void {
    const sql = 'INSERT OR IGNORE INTO dependencies (job_id, dependency_id) VALUES (:taskId, :dependencyId)'
    for (const dependencyId of dependencyIds) this.#store.run(sql, { taskId, dependencyId })
  }

  /** Oldest first. */
  listDependencyIds(taskId: string): string[] {
    return this.#selectIds(
      `SELECT dependency_id AS id FROM dependencies LEFT JOIN jobs ON jobs.id = dependency_id
        WHERE job_id = :taskId ORDER BY seq`,
      taskId,
    )
  }

  listDependentIds(taskId: string): string[] {
    return this.#selectIds('SELECT job_id AS id FROM dependencies WHERE dependency_id = :taskId', taskId)
  }

  hasUnfinishedDependent(taskId: string): boolean {
    const sql = `SELECT id FROM dependencies JOIN jobs ON jobs.id = job_id
                  WHERE dependency_id = :taskId AND finished_at IS NULL LIMIT 1`
    return this.#selectIds(sql, taskId).length > 0
  }

  /** Returns a dependency that has failed, other than a candidate of the task, or else one that is unfinished. */
  findBlockingId(taskId: string): string | undefined {
    const sql = `SELECT id FROM dependencies JOIN jobs ON jobs.id = dependency_id
                  WHERE job_id = :taskId AND status != 'done' AND (finished_at IS NULL OR candidate_of IS NOT :taskId)
                  ORDER BY finished_at IS NULL LIMIT 1`
    return this.#selectIds(sql, taskId)[0]
  }

  #selectIds(sql: string, taskId: string): string[] {
    return this.#store.all<{ id: string }>(sql, { taskId }).map(({ id }) => id)
  }
}
