import type { Store } from '../database/store.ts'

/** Records the MCP tasks that completed before their task finished, because `completed` is a terminal status. */
export class CompletionRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  has(taskId: string, identity: string): boolean {
    const sql = 'SELECT 1 FROM mcp_task_completions WHERE job_id = :taskId AND identity = :identity'
    return this.#store.get(sql, { taskId, identity }) !== undefined
  }

  async add(taskId: string, identity: string): Promise<void> {
    const sql = 'INSERT OR IGNORE INTO mcp_task_completions (job_id, identity) VALUES (:taskId, :identity)'
    await this.#store.write(() => this.#store.run(sql, { taskId, identity }))
  }
}
