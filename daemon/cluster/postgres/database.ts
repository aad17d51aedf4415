import { createRequire } from 'node:module'
import type { Client, Pool, PoolClient } from 'pg'
import { AppError, getErrno, getErrorMessage } from '../../../shared/errors.ts'
import type { Cipher } from '../../database/cipher.ts'
import { createErrorWithFix } from '../../utils/errors.ts'
import { getPackagePath } from '../../utils/package.ts'
import { addDefaultSslMode } from './connection-url.ts'
import type * as Driver from './driver.ts'

const POOL_SIZE = 4
const STATEMENT_TIMEOUT_MS = 15_000
/** Bounds the time for which a frozen node holds the write lock. */
const IDLE_TRANSACTION_TIMEOUT_MS = 5000
/** "dshs" */
const WRITE_LOCK_KEY = 0x64736873
const CHANNEL = 'dsh_sidecar'

export class DatabaseUnavailableError extends AppError {
  readonly reason: string

  constructor(reason: string, consequence = 'Nothing was changed.') {
    super(
      'unavailable',
      `The cluster's database is unavailable (${reason}). ${consequence} Running tasks continue. Try again later, and tell the operator if it persists.`,
    )
    this.reason = reason
  }
}

/** Runs statements on the pool, or in one transaction. Every failure is a `DatabaseUnavailableError`. */
export interface Connection {
  query<Row>(sql: string, values?: unknown[]): Promise<Row[]>
  /** The interface that pg-boss uses. */
  executeSql(sql: string, values?: unknown[]): Promise<{ rows: unknown[] }>
}

/** A failure to connect to each of a host's addresses has no message. */
const throwUnavailable = (error: unknown): never => {
  throw new DatabaseUnavailableError(getErrorMessage(error) || (getErrno(error) ?? 'no connection'))
}

function wrapClient(client: Pool | PoolClient | Client): Connection {
  const executeSql = (sql: string, values?: unknown[]) => client.query(sql, values).catch(throwUnavailable)
  return { executeSql, query: async (sql, values) => (await executeSql(sql, values)).rows }
}

/** Returns a statement that delivers `topic`, an SQL expression, to every node's listener at the commit. */
export const buildNotification = (topic: string) => `pg_notify('${CHANNEL}', ${topic})`

/** The connections to the cluster's PostgreSQL database, and the encoding of the values that are stored there. */
export class ClusterDatabase {
  readonly driver = createRequire(import.meta.url)(getPackagePath('dist/postgres.cjs')) as typeof Driver
  readonly pool: Connection
  /** Set after the first connection, if the cluster has a `queuePersistKey`. */
  cipher: Cipher | undefined
  readonly #pool: Pool
  readonly #options: object
  #listener: Client | undefined

  constructor(databaseUrl: string) {
    this.#options = {
      application_name: 'dsh-sidecar',
      connectionTimeoutMillis: 5000,
      statement_timeout: STATEMENT_TIMEOUT_MS,
      query_timeout: STATEMENT_TIMEOUT_MS + 5000,
      // A frozen node that does not read a large result is not idle.
      options: `-c tcp_user_timeout=${STATEMENT_TIMEOUT_MS}`,
      keepAlive: true,
      ...this.#parseUrl(databaseUrl),
    }
    this.#pool = new this.driver.Pool({
      ...this.#options,
      Client: this.driver.Client,
      max: POOL_SIZE,
      idleTimeoutMillis: 60_000,
    })
    // The pool discards a broken connection, and the next statement on it reports the cause.
    this.#pool.on('error', () => {}).on('connect', (client) => client.on('error', () => {}))
    this.pool = wrapClient(this.#pool)
  }

  /**
   * Runs `action` in a transaction that excludes every other node's. Writes are therefore committed in the order
   * of their versions, and each one sees all that precede it. `extraIdleMs` extends the time that `action` may
   * take between two statements.
   */
  async runLocked<Result>(
    action: (transaction: Connection) => Promise<Result>,
    extraIdleMs = 0,
  ): Promise<Result> {
    const client = await this.#pool.connect().catch(throwUnavailable)
    const transaction = wrapClient(client)
    let isReusable = false
    try {
      await transaction.executeSql(
        `BEGIN ISOLATION LEVEL READ COMMITTED;
         SET LOCAL idle_in_transaction_session_timeout = ${IDLE_TRANSACTION_TIMEOUT_MS + extraIdleMs};
         SELECT pg_advisory_xact_lock(${WRITE_LOCK_KEY})`,
      )
      const result = await action(transaction)
      await transaction.executeSql('COMMIT').catch(({ reason }: DatabaseUnavailableError) => {
        throw new DatabaseUnavailableError(
          reason,
          'The call may have taken effect; with an idempotencyKey, a submission is safe to repeat.',
        )
      })
      isReusable = true
      return result
    } finally {
      // Closing the connection rolls its transaction back.
      client.release(!isReusable)
    }
  }

  /** Replaces the listening connection. Returns it, so that a heartbeat detects its loss. */
  async listen(onTopic: (topic: string) => void, onError: (error: unknown) => void): Promise<Connection> {
    this.#closeListener()
    const client = (this.#listener = new this.driver.Client(this.#options))
    client.on('notification', ({ payload = '' }) => onTopic(payload))
    client.on('error', (error) => client === this.#listener && onError(error))
    await client.connect().catch(throwUnavailable)
    const connection = wrapClient(client)
    await connection.executeSql(`LISTEN ${CHANNEL}`)
    return connection
  }

  encodeBytes(bytes: Buffer): Buffer {
    return this.cipher?.encrypt(bytes) ?? bytes
  }

  decodeBytes(stored: Buffer): Buffer {
    return this.cipher?.decrypt(stored) ?? stored
  }

  /** For a `bytea` column: `jsonb` rejects NUL. */
  encodeJson(value: unknown): Buffer {
    return this.encodeBytes(Buffer.from(JSON.stringify(value)))
  }

  decodeJson(stored: Buffer): unknown {
    return JSON.parse(this.decodeBytes(stored).toString())
  }

  /** Does not wait for a server that does not respond. */
  close(): void {
    this.#closeListener()
    this.#pool.end().catch(() => {})
  }

  /** Reads the certificate files that `databaseUrl` names. */
  #parseUrl(databaseUrl: string) {
    try {
      return this.driver.parseIntoClientConfig(addDefaultSslMode(databaseUrl))
    } catch (error) {
      throw createErrorWithFix(
        `clusterDatabaseUrl cannot be used (${getErrorMessage(error)}).`,
        'Correct its parameters, such as the path in sslrootcert.',
      )
    }
  }

  #closeListener(): void {
    this.#listener?.end().catch(() => {})
    this.#listener = undefined
  }
}
