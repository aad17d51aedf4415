import { hash } from 'node:crypto'
import { buildNotification, type ClusterDatabase, type Connection } from '../postgres/database.ts'
import type { ClusterRecord } from './record.ts'

export const RECORDS_TOPIC = 'records'
const PAGE_ROWS = 500
const PAGE_BYTES = 8 * 2 ** 20

export type VersionedRecord = ClusterRecord & { version: number }

/** An id can exceed the size limit of an index entry, and can be text that must be encrypted. */
export const getRecordKey = ({ kind, id }: Pick<ClusterRecord, 'kind' | 'id'>) =>
  hash('sha256', `${kind}:${id}`, 'base64url')

/** The `records` table of the cluster's database. */
export class RecordTable {
  readonly #database: ClusterDatabase

  constructor(database: ClusterDatabase) {
    this.#database = database
  }

  async readPage(cursor: number): Promise<{ records: VersionedRecord[]; hasMore: boolean }> {
    const rows = await this.#database.pool.query<{ version: string; value: Buffer; count: string }>(
      `SELECT version, value, count FROM (
         SELECT *, count(*) OVER (), sum(octet_length(value)) OVER (ORDER BY version) - octet_length(value) AS start
           FROM (SELECT version, value FROM dsh_sidecar.records WHERE version > $1 ORDER BY version LIMIT ${PAGE_ROWS}) AS page
       ) AS page WHERE start < ${PAGE_BYTES} ORDER BY version`,
      [cursor],
    )
    return {
      records: rows.map(({ version, value }) => ({ ...this.#decodeRecord(value), version: Number(version) })),
      hasMore: rows.length === PAGE_ROWS || rows.length < Number(rows[0]?.count),
    }
  }

  async find<Value>(kind: string, id: string): Promise<ClusterRecord<Value> | undefined> {
    const [row] = await this.#database.pool.query<{ value: Buffer }>(
      'SELECT value FROM dsh_sidecar.records WHERE key = $1',
      [getRecordKey({ kind, id })],
    )
    return row && (this.#decodeRecord(row.value) as ClusterRecord<Value>)
  }

  /**
   * Call with the write lock. Returns the records that were written: a deletion is written only over a value.
   * Versions follow the clock, so that they also exceed every cursor after the database was restored from a backup.
   */
  async write(transaction: Connection, records: ClusterRecord[]): Promise<VersionedRecord[]> {
    if (records.length === 0) return []
    const recordsByKey = new Map(records.map((record) => [getRecordKey(record), record]))
    const uniqueRecords = [...recordsByKey.values()]
    const rows = await transaction.query<{ key: string; version: string }>(
      `INSERT INTO dsh_sidecar.records (key, version, value, deleted_at)
       SELECT key, position + (SELECT greatest(max(version), (extract(epoch FROM clock_timestamp()) * 1e6)::bigint) FROM dsh_sidecar.records),
              value, CASE WHEN deleted THEN now() END
         FROM unnest($1::text[], $2::bytea[], $3::boolean[]) WITH ORDINALITY AS input (key, value, deleted, position)
        WHERE NOT deleted OR EXISTS (SELECT FROM dsh_sidecar.records WHERE key = input.key AND deleted_at IS NULL)
       ON CONFLICT (key) DO UPDATE SET (version, value, deleted_at) = (excluded.version, excluded.value, excluded.deleted_at)
       RETURNING key, version, ${buildNotification(`'${RECORDS_TOPIC}'`)}`,
      [
        [...recordsByKey.keys()],
        uniqueRecords.map((record) => this.#database.encodeJson(record)),
        uniqueRecords.map(({ value }) => value === undefined),
      ],
    )
    return rows
      .map(({ key, version }) => ({ ...(recordsByKey.get(key) as ClusterRecord), version: Number(version) }))
      .sort((a, b) => a.version - b.version)
  }

  /** What a node misses after a longer absence has expired there too. */
  async removeOldDeletions(): Promise<void> {
    await this.#database.pool.query(
      "DELETE FROM dsh_sidecar.records WHERE deleted_at < now() - interval '30 days'",
    )
  }

  #decodeRecord(value: Buffer): ClusterRecord {
    return this.#database.decodeJson(value) as ClusterRecord
  }
}
