import { randomUUID } from 'node:crypto'
import { hashSecret } from '../../shared/home.ts'
import type { StoredText, Store } from '../database/store.ts'
import type { Receiver } from './receivers.ts'

export interface OutboxMessage {
  /** Empty for an event of a model provider. */
  taskId: string
  promptId: string | null
  body: string
}

export interface Delivery {
  /** Constant across attempts and unique per receiver, so that a receiver can deduplicate. */
  id: string
  body: string
}

/** Stores undelivered webhooks. Methods that write must be called inside `Store.write`. */
export class Outbox {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  /** Deletes the receiver's oldest deliveries in excess of `limit`, and returns their count. */
  add(receiver: string, { taskId, promptId, body }: OutboxMessage, limit: number): number {
    const { seq } = this.#store.get(
      `INSERT INTO webhook_outbox (id, receiver, seq, job_id, prompt_id, body, created_at)
       SELECT :id, :receiver, coalesce(max(seq), 0) + 1, :taskId, :promptId, :body, :now
         FROM webhook_outbox WHERE receiver = :receiver
       RETURNING seq`,
      {
        id: `msg_${randomUUID()}`,
        receiver,
        taskId,
        promptId,
        body: this.#store.encrypt(body),
        now: Date.now(),
      },
    ) as { seq: number }
    return this.#store.run('DELETE FROM webhook_outbox WHERE receiver = :receiver AND seq <= :maxSeq', {
      receiver,
      maxSeq: seq - limit,
    })
  }

  /**
   * Returns undefined for a disabled receiver. Orders by attempt count, so that a delivery that always fails
   * does not block the others.
   */
  findNext(receiver: string): Delivery | undefined {
    const row = this.#store.get<{ id: string; body: StoredText }>(
      `SELECT id, body FROM webhook_outbox
        WHERE receiver = :receiver AND :receiver NOT IN (SELECT receiver FROM disabled_receivers)
        ORDER BY attempts, seq LIMIT 1`,
      { receiver },
    )
    return row && { id: row.id, body: this.#store.decrypt(row.body) }
  }

  hasUnattempted(receiver: string): boolean {
    const sql = 'SELECT 1 FROM webhook_outbox WHERE receiver = :receiver AND attempts = 0 LIMIT 1'
    return this.#store.get(sql, { receiver }) !== undefined
  }

  markFailed(id: string): void {
    this.#store.run('UPDATE webhook_outbox SET attempts = attempts + 1 WHERE id = :id', { id })
  }

  remove(id: string): void {
    this.#store.run('DELETE FROM webhook_outbox WHERE id = :id', { id })
  }

  /** Returns the receiver name of each deleted delivery. */
  removeOlderThan(time: number): string[] {
    return this.#store
      .all<{ receiver: string }>('DELETE FROM webhook_outbox WHERE created_at < :time RETURNING receiver', {
        time,
      })
      .map(({ receiver }) => receiver)
  }

  /** Returns true only on the first call for a prompt. */
  claimPrompt(taskId: string, promptId: string): boolean {
    const sql = 'INSERT OR IGNORE INTO announced_prompts (job_id, prompt_id) VALUES (:taskId, :promptId)'
    return this.#store.run(sql, { taskId, promptId }) > 0
  }

  /** Deletes the task's undelivered prompt webhooks, except those for `pendingIds`. */
  removePrompts(taskId: string, pendingIds: string[]): void {
    this.#store.run(
      `DELETE FROM webhook_outbox
        WHERE job_id = :taskId AND prompt_id IS NOT NULL AND prompt_id NOT IN (SELECT value FROM json_each(:pendingIds))`,
      { taskId, pendingIds: JSON.stringify(pendingIds) },
    )
  }

  disableReceiver({ name, url }: Receiver): void {
    const sql = 'REPLACE INTO disabled_receivers (receiver, url_hash) VALUES (:name, :urlHash)'
    this.#store.run(sql, { name, urlHash: hashSecret(url) })
  }

  /** Enables every disabled receiver, except those in `excluded` whose name and URL are unchanged. */
  enableReceivers(excluded: Receiver[]): void {
    this.#store.run(
      `DELETE FROM disabled_receivers
        WHERE (receiver, url_hash) NOT IN (SELECT value ->> 0, value ->> 1 FROM json_each(:excluded))`,
      { excluded: JSON.stringify(excluded.map(({ name, url }) => [name, hashSecret(url)])) },
    )
  }

  listDisabledReceivers(): string[] {
    const rows = this.#store.all<{ receiver: string }>('SELECT receiver FROM disabled_receivers')
    return rows.map(({ receiver }) => receiver)
  }

  /** Lists the number of deliveries and of their failed attempts, per receiver. */
  listBacklogs(): { receiver: string; count: number; attempts: number }[] {
    return this.#store.all(
      'SELECT receiver, count(*) AS count, sum(attempts) AS attempts FROM webhook_outbox GROUP BY receiver',
    )
  }
}
