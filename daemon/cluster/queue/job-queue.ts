import type { JobAttempt, PgBoss } from 'pg-boss'
import type { Config } from '../../config/schema.ts'
import type { Logger } from '../../utils/log.ts'
import type { ClusterLink } from '../link.ts'
import { DatabaseUnavailableError, type ClusterDatabase, type Connection } from '../postgres/database.ts'

const QUEUE = 'tasks'
const DAY_SECONDS = 86_400

interface Dependencies {
  config: () => Config
  log: Logger
  database: ClusterDatabase
  link: ClusterLink
}

/** pg-boss's queue. A job has only the id of its task, and is settled with its retry count, which is the fence. */
export class JobQueue {
  readonly #dependencies: Dependencies
  readonly #boss: PgBoss
  #isStarted = false

  constructor(dependencies: Dependencies) {
    const { database, link, log } = (this.#dependencies = dependencies)
    // Each statement of the maintenance is guarded, because an outage can begin between two of them.
    const executeSql = (sql: string, values?: unknown[]) =>
      !this.#isStarted || link.canDetectLoss
        ? database.pool.executeSql(sql, values)
        : Promise.reject(new DatabaseUnavailableError('the connection is too recent to expire leases'))
    this.#boss = new database.driver.PgBoss({
      db: { executeSql },
      schema: 'dsh_sidecar_queue',
      supervise: false,
      schedule: false,
      registerInstance: false,
      reindex: false,
      monitorVacuum: false,
      monitorIntervalSeconds: 2,
    })
    this.#boss.on('error', (err) => log.debug({ err }, 'maintenance of the queue failed'))
  }

  /** Idempotent. */
  async start(): Promise<void> {
    if (this.#isStarted) return
    await this.#boss.start()
    await this.#boss.createQueue(QUEUE, {
      // The task's own limits end it, and not those of its job.
      retryLimit: 1000,
      expireInSeconds: 14 * DAY_SECONDS,
      retentionSeconds: 3650 * DAY_SECONDS,
      deleteAfterSeconds: DAY_SECONDS,
    })
    // Loads the queue into pg-boss's cache, which later calls could not do through the guarded connection.
    await this.#boss.findJobs(QUEUE, { limit: 1 })
    this.#isStarted = true
  }

  /** Ignores a job that exists. */
  async add(db: Connection, jobs: { id: string; group: string }[]): Promise<void> {
    const heartbeatSeconds = Math.ceil(this.#dependencies.config().clusterNodeTimeoutMs / 1000)
    if (jobs.length > 0)
      await this.#boss.insert(
        QUEUE,
        jobs.map(({ id, group }) => ({ id, group: { id: group }, heartbeatSeconds })),
        { db },
      )
  }

  /** Leases the oldest job of `group`. */
  async fetch(db: Connection, group: string): Promise<JobAttempt | undefined> {
    return (await this.#boss.fetch(QUEUE, { db, includeGroups: [group], ignoreStartAfter: true }))[0]
  }

  /** Returns the ids of the jobs that were completed. The other leases have expired. */
  async complete(db: Connection, leases: JobAttempt[]): Promise<string[]> {
    return leases.length > 0 ? ((await this.#boss.complete(QUEUE, leases, null, { db })).settled ?? []) : []
  }

  async cancel(db: Connection, ids: string[]): Promise<void> {
    if (ids.length > 0) await this.#boss.cancel(QUEUE, ids, { db })
  }

  /** Returns the ids of the jobs that were renewed. */
  async renew(leases: JobAttempt[]): Promise<string[]> {
    const db = this.#dependencies.database.pool
    return leases.length > 0 ? ((await this.#boss.touch(QUEUE, leases, { db })).settled ?? []) : []
  }

  /** Returns the jobs without a recent heartbeat to the queue. */
  expireLeases(): Promise<void> {
    return this.#boss.supervise(QUEUE)
  }

  /** Lists the expired leases whose jobs have not been fetched again. */
  listExpired(db: Connection): Promise<JobAttempt[]> {
    return this.#boss.findJobs(QUEUE, { db, where: { state: 'retry' } })
  }

  async stop(): Promise<void> {
    await this.#boss.stop({ graceful: false })
  }
}
