import type { Store } from '../../database/store.ts'
import type { RecordKind } from './record.ts'

export interface OutboxEntry {
  seq: number
  kind: string
  id: string
  deferred: number
}

const TRIGGER_PREFIX = 'cluster_outbox_'
const TOKEN_TRIGGER_PREFIX = `${TRIGGER_PREFIX}token_`
const IS_IMPORTING = "EXISTS (SELECT 1 FROM meta WHERE key = 'isImporting')"

/**
 * The `cluster_outbox` table. Triggers fill it, in the transaction of each change, so it also has the changes of
 * commands that write the store while the daemon is down. Call writes inside `Store.write`.
 */
export class ClusterOutbox {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  /** Replaces the triggers. At a join, also adds the existing rows. */
  enable(kinds: RecordKind[]): void {
    const wasEnabled = this.#listTriggers().some((name) => !name.startsWith(TOKEN_TRIGGER_PREFIX))
    this.#dropTriggers(this.#listTriggers())
    for (const { name, triggers, selectInitialIds } of kinds) {
      for (const [index, { event, id, condition = 'TRUE', isDeferred = false }] of triggers.entries())
        // In a trigger, the conflict clause of the outer statement would override REPLACE.
        this.#store.run(
          `CREATE TRIGGER ${TRIGGER_PREFIX}${name}_${index} AFTER ${event} WHEN (${condition}) AND NOT ${IS_IMPORTING} BEGIN
             DELETE FROM cluster_outbox WHERE kind = '${name}' AND id = ${id};
             INSERT INTO cluster_outbox (kind, id, deferred) VALUES ('${name}', ${id}, ${Number(isDeferred)});
           END`,
        )
      if (!wasEnabled && selectInitialIds)
        this.#store.run(
          `INSERT OR IGNORE INTO cluster_outbox (kind, id, deferred) SELECT '${name}', id, 1 FROM (${selectInitialIds})`,
        )
    }
  }

  /** Changes to tokens are still recorded, so that a later join does not undo a rotation or a revocation. */
  disable(): void {
    this.#dropTriggers(this.#listTriggers().filter((name) => !name.startsWith(TOKEN_TRIGGER_PREFIX)))
    this.#store.run("DELETE FROM cluster_outbox WHERE kind != 'token'")
  }

  /** Runs `change` without the triggers. */
  importRecords<Result>(change: () => Result): Result {
    this.#store.setMeta('isImporting', true)
    const result = change()
    this.#store.run("DELETE FROM meta WHERE key = 'isImporting'")
    return result
  }

  add(kind: string, id: string): void {
    this.#store.run('REPLACE INTO cluster_outbox (kind, id) VALUES (:kind, :id)', { kind, id })
  }

  find(kind: string, id: string): OutboxEntry | undefined {
    return this.#store.get('SELECT * FROM cluster_outbox WHERE kind = :kind AND id = :id', { kind, id })
  }

  listOldest(limit: number, { isDeferred = false } = {}): OutboxEntry[] {
    const sql = 'SELECT * FROM cluster_outbox WHERE deferred = :deferred ORDER BY seq LIMIT :limit'
    return this.#store.all(sql, { limit, deferred: Number(isDeferred) })
  }

  count(): number {
    return this.#store.get<{ count: number }>('SELECT count(*) AS count FROM cluster_outbox')?.count ?? 0
  }

  /** A record that has changed again has another `seq`, and stays. */
  remove({ seq }: OutboxEntry): void {
    this.#store.run('DELETE FROM cluster_outbox WHERE seq = :seq', { seq })
  }

  #listTriggers(): string[] {
    const sql = `SELECT name FROM sqlite_schema WHERE type = 'trigger' AND name GLOB '${TRIGGER_PREFIX}*'`
    return this.#store.all<{ name: string }>(sql).map(({ name }) => name)
  }

  #dropTriggers(names: string[]): void {
    for (const name of names) this.#store.run(`DROP TRIGGER ${name}`)
  }
}
