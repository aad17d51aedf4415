import { setTimeout as sleep } from 'node:timers/promises'
import type { JobAttempt } from 'pg-boss'
import { AppError } from '../../../shared/errors.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import { isFinished, UNASSIGNED, type Task } from '../../tasks/task.ts'
import type { Logger } from '../../utils/log.ts'
import type { ClusterLink } from '../link.ts'
import type { NodeDirectory } from '../node-directory.ts'
import type { ClusterDatabase, Connection } from '../postgres/database.ts'
import type { RecordTable } from '../replication/record-table.ts'
import type { Replicator, WriteBatch } from '../replication/replicator.ts'
import { TASK_KIND, type TaskSnapshot } from '../replication/task-records.ts'
import type { JobQueue } from './job-queue.ts'
import type { Publisher } from './publisher.ts'
import { getPreferredNode, type QueueRepository } from './queue-repository.ts'
import { failUnfinishedTasks, type SharedTransitions } from './transitions.ts'

/** A node delays its claim by this times its load, so that the least loaded one gets a new task. */
const MAX_CLAIM_DELAY_MS = 150
const CLAIM_RETRY_DELAY_MS = 1000

type CanStart = (provider: string | null) => boolean

interface Dependencies {
  log: Logger
  database: ClusterDatabase
  link: ClusterLink
  nodes: NodeDirectory
  events: TaskEvents
  table: RecordTable
  replicator: Replicator
  publisher: Publisher
  queue: QueueRepository
  jobs: JobQueue
  transitions: SharedTransitions
}

/** Takes shared tasks for this node, renews their leases, and restarts the tasks of lost nodes. */
export class LeaseManager {
  readonly #dependencies: Dependencies
  /** For each token, the start of its last task on any node. */
  readonly #lastStartTimes = new Map<string, number>()
  /** The leases of this node that its last heartbeat could not renew. A restored database may lack their jobs. */
  #rejectedLeases: JobAttempt[] = []

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
    dependencies.events.on('changed', ({ owner, startedAt }) => {
      if (startedAt !== null && startedAt > (this.#lastStartTimes.get(owner) ?? 0))
        this.#lastStartTimes.set(owner, startedAt)
    })
  }

  /** The token with the fewest running tasks in the cluster is next, and of those the one that has waited longest. */
  findNextTask(canStart: CanStart): Task | undefined {
    const { link, nodes, events, queue } = this.#dependencies
    if (!link.isAvailable || nodes.find(link.nodeName)?.isDraining) return undefined
    const isOpenToThisNode = (name = link.nodeName) => name === link.nodeName || !nodes.isAccepting(name)
    return queue
      .listGroupHeads()
      .filter(({ group }) => isOpenToThisNode(getPreferredNode(group)))
      .flatMap(({ taskId }) => events.find(taskId) ?? [])
      .filter(({ provider }) => canStart(provider))
      .map((task) => ({
        task,
        runningCount: events.repository.countByStatus(task.owner).running,
        lastStartTime: this.#lastStartTimes.get(task.owner) ?? 0,
      }))
      .sort(
        (a, b) =>
          a.runningCount - b.runningCount || a.lastStartTime - b.lastStartTime || a.task.seq - b.task.seq,
      )[0]?.task
  }

  async claimTask(canStart: CanStart, load: number): Promise<void> {
    const { log, replicator } = this.#dependencies
    await sleep(load * MAX_CLAIM_DELAY_MS)
    if (!this.findNextTask(canStart)) return
    await replicator
      .write((batch) => this.#addClaim(batch, canStart))
      .catch((err: unknown) => {
        log[err instanceof AppError ? 'debug' : 'warn']({ err }, 'a shared task could not be taken')
        return sleep(CLAIM_RETRY_DELAY_MS)
      })
  }

  async renewLeases(): Promise<void> {
    const { events, queue, jobs } = this.#dependencies
    const tasks = events.listLocalUnfinished().filter(({ isShared }) => isShared)
    const leases = tasks.map(({ id }) => ({ id, retryCount: queue.find(id)?.lease ?? -1 }))
    const renewedIds = await jobs.renew(leases)
    this.#rejectedLeases = leases.filter(({ id }) => !renewedIds.includes(id))
  }

  async restartLostTasks(): Promise<void> {
    const { database, events, table, replicator, publisher, queue, jobs, transitions } = this.#dependencies
    const listLostIds = async (connection: Connection) => {
      const leases = [...(await jobs.listExpired(connection)), ...this.#rejectedLeases]
      return new Set(
        leases.filter(({ id, retryCount }) => queue.find(id)?.lease === retryCount).map(({ id }) => id),
      )
    }
    await jobs.expireLeases()
    if ((await listLostIds(database.pool)).size === 0) return
    await replicator.write(async (batch) => {
      const snapshots = new Map<string, TaskSnapshot | undefined>()
      for (const id of await listLostIds(batch.transaction))
        snapshots.set(id, (await table.find<TaskSnapshot>(TASK_KIND, id))?.value)
      await publisher.addTransition(batch, () =>
        [...snapshots].flatMap(([id, snapshot]) =>
          snapshot?.task.status === 'running'
            ? transitions.restartTask(snapshot)
            : failUnfinishedTasks(
                events.repository,
                (task) => task.id === id,
                "the cluster's database was restored without its start",
              ),
        ),
      )
    })
  }

  async #addClaim(batch: WriteBatch, canStart: CanStart): Promise<void> {
    const { events, publisher, queue, jobs, transitions } = this.#dependencies
    const { transaction } = batch
    const next = this.findNextTask(canStart)
    const group = next && queue.find(next.id)?.group
    if (!next || !group) return
    let job = await jobs.fetch(transaction, group)
    if (!job) {
      // The database was restored from a backup that predates the job.
      await jobs.add(transaction, [{ id: next.id, group }])
      job = await jobs.fetch(transaction, group)
    }
    if (!job) throw new Error(`The job of the waiting task ${next.id} is not in the queue.`)
    const { id, retryCount } = job
    const task = events.repository.get(id)
    if (!task || isFinished(task)) return jobs.cancel(transaction, [id])
    if (task.node !== UNASSIGNED)
      throw new AppError(
        'unavailable',
        `The lease of task ${id} has expired, and the task has not been restarted yet.`,
      )
    await publisher.addTransition(batch, () => transitions.claimTask(id, retryCount))
  }
}
