import { EventEmitter } from 'node:events'
import type { DatabaseSync, SQLInputValue, StatementSync } from 'node:sqlite'
import { AppError, getErrorMessage } from '../../shared/errors.ts'
import type { Cipher } from './cipher.ts'
import { SqliteCode, getSqliteCode } from './sqlite.ts'

export type StoredText = string | Uint8Array
export type Bindings = Record<string, SQLInputValue>

type PendingWrite = PromiseWithResolvers<unknown> & { change: () => unknown }

const STORAGE_ERROR_CODES: (number | undefined)[] = [
  SqliteCode.full,
  SqliteCode.ioError,
  SqliteCode.busy,
  SqliteCode.readOnly,
]

/** The disk is full or failing. The write was rolled back, and can be retried. */
export class StorageError extends AppError {
  constructor(cause: unknown) {
    super(
      'unavailable',
      `Nothing was saved: the sidecar cannot write its store (${getErrorMessage(cause)}). Free some disk space, then try again.`,
    )
  }
}

/** Wraps `state.db` with a statement cache, group commit and column encryption. */
export class Store extends EventEmitter<{ committed: [] }> {
  readonly #db: DatabaseSync
  readonly #cipher: Cipher | undefined
  readonly #statements = new Map<string, StatementSync>()
  #pendingWrites: PendingWrite[] = []

  constructor(db: DatabaseSync, cipher?: Cipher) {
    super()
    this.#db = db
    this.#cipher = cipher
  }

  get<Row>(sql: string, bindings: Bindings = {}): Row | undefined {
    // `all` steps the statement to completion, which is when a write reports a full disk.
    return this.all<Row>(sql, bindings)[0]
  }

  all<Row>(sql: string, bindings: Bindings = {}): Row[] {
    return this.#prepareStatement(sql).all(bindings) as Row[]
  }

  /** Call inside `write`. Returns the number of changed rows. */
  run(sql: string, bindings: Bindings = {}): number {
    return Number(this.#prepareStatement(sql).run(bindings).changes)
  }

  /**
   * Runs the synchronous `change` atomically, and resolves after the commit. Writes in one tick share a
   * transaction; one that throws is rolled back to its own savepoint. Reads never see an uncommitted change.
   */
  write<T>(change: () => T): Promise<T> {
    const pendingWrite = { ...Promise.withResolvers<unknown>(), change }
    if (this.#pendingWrites.push(pendingWrite) === 1) setImmediate(() => this.#commitBatch())
    return pendingWrite.promise as Promise<T>
  }

  /** As `write`, but rolls `change` back. Resolves to its result. */
  simulate<T>(change: () => T): Promise<T> {
    return this.write(() => {
      const value = change()
      this.run('ROLLBACK TO change')
      return value
    })
  }

  /** Call inside `write`. If `change` throws, only its own writes are rolled back, unless the disk has failed. */
  tryChange<T>(change: () => T): PromiseSettledResult<T> {
    this.run('SAVEPOINT change')
    try {
      const value = change()
      this.run('RELEASE change')
      return { status: 'fulfilled', value }
    } catch (reason) {
      if (STORAGE_ERROR_CODES.includes(getSqliteCode(reason))) throw reason
      this.run('ROLLBACK TO change')
      this.run('RELEASE change')
      return { status: 'rejected', reason }
    }
  }

  readMeta(key: string): unknown {
    const row = this.get<{ value: string }>('SELECT value FROM meta WHERE key = :key', { key })
    return row && JSON.parse(row.value)
  }

  /** Call inside `write`. */
  setMeta(key: string, value: unknown): void {
    this.run('REPLACE INTO meta (key, value) VALUES (:key, :value)', { key, value: JSON.stringify(value) })
  }

  writeMeta(key: string, value: unknown): Promise<void> {
    return this.write(() => this.setMeta(key, value))
  }

  /** For a column in `ENCRYPTED_COLUMNS`. Without a key, returns `text` unchanged. */
  encrypt(text: string): StoredText {
    return this.#cipher?.encrypt(text) ?? text
  }

  decrypt(value: StoredText): string {
    if (typeof value === 'string') return value
    if (!this.#cipher)
      throw new Error('An encrypted value was read from a store that was opened without its key.')
    return this.#cipher.decrypt(value).toString()
  }

  close(): void {
    this.#commitBatch()
    this.#db.close()
  }

  #commitBatch(): void {
    const batch = this.#pendingWrites
    this.#pendingWrites = []
    if (batch.length === 0) return
    try {
      this.run('BEGIN IMMEDIATE')
      const callbacks = batch.map((write) => this.#applyWrite(write))
      this.run('COMMIT')
      for (const callback of callbacks) callback()
    } catch (error) {
      if (this.#db.isOpen && this.#db.isTransaction) this.run('ROLLBACK')
      const reason = STORAGE_ERROR_CODES.includes(getSqliteCode(error)) ? new StorageError(error) : error
      for (const write of batch) write.reject(reason)
      return
    }
    this.emit('committed')
  }

  #applyWrite({ change, resolve, reject }: PendingWrite): () => void {
    const result = this.tryChange(change)
    return () => (result.status === 'fulfilled' ? resolve(result.value) : reject(result.reason))
  }

  #prepareStatement(sql: string): StatementSync {
    let statement = this.#statements.get(sql)
    if (!statement) {
      statement = this.#db.prepare(sql)
      statement.setAllowUnknownNamedParameters(true)
      this.#statements.set(sql, statement)
    }
    return statement
  }
}
