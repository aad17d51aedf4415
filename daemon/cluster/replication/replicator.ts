import pLimit from 'p-limit'
import type { Store } from '../../database/store.ts'
import { coalesceCalls } from '../../utils/coalesce.ts'
import type { Logger } from '../../utils/log.ts'
import type { ClusterLink } from '../link.ts'
import type { ClusterDatabase, Connection } from '../postgres/database.ts'
import type { ClusterOutbox, OutboxEntry } from './outbox.ts'
import type { RecordTable, VersionedRecord } from './record-table.ts'
import type { ClusterRecord, RecordKind } from './record.ts'

export const CURSOR_KEY = 'clusterCursor'
export const BATCH_ENTRIES = 200
/** One failure can skip every queued task, in one transaction. */
const MS_PER_QUEUED_TASK = 2
const BATCH_CHARS = 8 * 2 ** 20

/** One write to the cluster's database. The store has every earlier write. */
export interface WriteBatch {
  transaction: Connection
  /** Publishes the store's current value of a record. */
  addRecord(kind: string, id: string): void
  /** As `addRecord`, and then removes the entries from the outbox. Returns those that fit into the batch. */
  addEntries(entries: OutboxEntry[]): OutboxEntry[]
}

interface Dependencies {
  log: Logger
  store: Store
  database: ClusterDatabase
  link: ClusterLink
  outbox: ClusterOutbox
  table: RecordTable
  kinds: RecordKind[]
  countQueuedTasks: () => number
}

/** Copies the cluster's records into the store, and writes new ones. */
export class Replicator {
  readonly #dependencies: Dependencies
  readonly #writeQueue = pLimit(1)
  /** The outbox entries that the current transaction publishes. They are no longer local changes. */
  #publishedSeqs = new Set<number>()

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Resolves when the store has every record that was committed before the call. */
  readonly pull = coalesceCalls(async () => {
    for (let hasMore = true; hasMore;) {
      const page = await this.#dependencies.table.readPage(this.#readCursor())
      await this.#importRecords(page.records)
      hasMore = page.hasMore
    }
  })

  /** Resolves when the database and then the store have the records that `build` adds. */
  write<Result>(build: (batch: WriteBatch) => Promise<Result>): Promise<Result> {
    const { database, link, table, outbox } = this.#dependencies
    return this.#writeQueue(async () => {
      link.requireAvailable()
      const records: ClusterRecord[] = []
      const entries: OutboxEntry[] = []
      try {
        const { result, written } = await database.runLocked(async (transaction) => {
          await this.pull()
          const buildResult = await build(this.#createBatch(transaction, records, entries))
          this.#publishedSeqs = new Set(entries.map(({ seq }) => seq))
          return { result: buildResult, written: await table.write(transaction, records) }
        }, this.#dependencies.countQueuedTasks() * MS_PER_QUEUED_TASK)
        await Promise.all([
          this.#importRecords(written),
          entries.length > 0 &&
            this.#dependencies.store.write(() => entries.forEach((entry) => outbox.remove(entry))),
        ])
        return result
      } finally {
        this.#publishedSeqs = new Set()
      }
    })
  }

  /** Returns the oldest entries of the outbox, ready for `addEntries`. */
  async prepareEntries(isDeferred: boolean): Promise<OutboxEntry[]> {
    const entries = this.#dependencies.outbox.listOldest(BATCH_ENTRIES, { isDeferred })
    for (const { kind, id } of entries) await this.#getKind(kind).prepare?.(id)
    return entries
  }

  #createBatch(transaction: Connection, records: ClusterRecord[], addedEntries: OutboxEntry[]): WriteBatch {
    const { link, outbox } = this.#dependencies
    const addRecord = (kind: string, id: string) =>
      void records.push({ kind, id, value: this.#getKind(kind).read(id), publisher: link.nodeId })
    return {
      transaction,
      addRecord,
      addEntries(entries) {
        let charCount = 0
        for (const entry of entries) {
          // An entry that has changed since `prepareEntries` is prepared again.
          if (charCount > BATCH_CHARS || outbox.find(entry.kind, entry.id)?.seq !== entry.seq) continue
          addRecord(entry.kind, entry.id)
          addedEntries.push(entry)
          charCount += JSON.stringify(records.at(-1)).length
        }
        return addedEntries
      },
    }
  }

  /** `records` directly follow a version that the store has. A concurrent call may have imported some of them. */
  async #importRecords(records: VersionedRecord[]): Promise<void> {
    const { store, outbox } = this.#dependencies
    if (records.length === 0) return
    const callbacks = await store.write(() => {
      const cursor = this.#readCursor()
      const newRecords = records.filter(({ version }) => version > cursor)
      store.setMeta(CURSOR_KEY, newRecords.at(-1)?.version ?? cursor)
      return outbox.importRecords(() => newRecords.map((record) => this.#importRecord(record)))
    })
    for (const callback of callbacks) callback?.()
  }

  #importRecord(record: ClusterRecord): (() => void) | void {
    const { store, outbox, log } = this.#dependencies
    const kind = this.#getKind(record.kind)
    const entry = outbox.find(record.kind, record.id)
    const hasLocalChange = entry !== undefined && !this.#publishedSeqs.has(entry.seq)
    if (hasLocalChange && !kind.overridesLocalChange?.(record, entry)) return
    const result = store.tryChange(() => kind.write(record))
    if (result.status === 'fulfilled') return result.value
    // One record must not keep the node from all later ones.
    log.error(
      { err: result.reason, kind: record.kind, id: record.id },
      'a record of the cluster was not imported',
    )
  }

  #readCursor(): number {
    return (this.#dependencies.store.readMeta(CURSOR_KEY) as number | undefined) ?? 0
  }

  #getKind(name: string): RecordKind {
    return this.#dependencies.kinds.find((kind) => kind.name === name) as RecordKind
  }
}
