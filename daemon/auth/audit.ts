import type { Store } from '../database/store.ts'

export interface AuditEntry {
  at: number
  /** A token's name, or `operator` for a command that opens the database directly. */
  actor: string
  action: string
  /** Ids, paths and options. Never a task's text or a secret. */
  subject: Record<string, unknown>
}

const MAX_ENTRIES = 1_000_000

/** Records task, approval, apply and configuration actions. Keeps the newest `MAX_ENTRIES` entries. */
export class AuditLog {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  /** Call inside `store.write`, so that the entry is committed with the change that it records. */
  add(actor: string, action: string, subject: AuditEntry['subject']): void {
    this.#store.run(
      'INSERT INTO audit (at, actor, action, subject) VALUES (:at, :actor, :action, :subject)',
      { at: Date.now(), actor, action, subject: JSON.stringify(subject) },
    )
    this.#store.run(`DELETE FROM audit WHERE id <= last_insert_rowid() - ${MAX_ENTRIES}`)
  }

  record(actor: string, action: string, subject: AuditEntry['subject']): Promise<void> {
    return this.#store.write(() => this.add(actor, action, subject))
  }

  /** The newest `limit` entries, oldest first. */
  listRecent(limit: number): AuditEntry[] {
    return this.#store
      .all<Omit<AuditEntry, 'subject'> & { subject: string }>(
        'SELECT at, actor, action, subject FROM audit ORDER BY id DESC LIMIT :limit',
        { limit },
      )
      .map((row) => ({ ...row, subject: JSON.parse(row.subject) as AuditEntry['subject'] }))
      .reverse()
  }
}
