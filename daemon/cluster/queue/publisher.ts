import { AppError } from '../../../shared/errors.ts'
import type { Store } from '../../database/store.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import { isFinished, isLocal, type Task } from '../../tasks/task.ts'
import { coalesceCalls } from '../../utils/coalesce.ts'
import { DatabaseUnavailableError } from '../postgres/database.ts'
import { CLONE_KIND } from '../replication/change-records.ts'
import type { ClusterOutbox } from '../replication/outbox.ts'
import { BATCH_ENTRIES, type Replicator, type WriteBatch } from '../replication/replicator.ts'
import { TASK_KIND } from '../replication/task-records.ts'
import type { JobQueue } from './job-queue.ts'
import type { QueueRepository } from './queue-repository.ts'
import type { SharedTransitions } from './transitions.ts'

const MAX_BATCH_SIZE = 100

type Proposal = PromiseWithResolvers<Task[]> & {
  transition: () => Task[]
  result?: PromiseSettledResult<Task[]>
}

class LeaseExpiredError extends AppError {
  readonly taskIds: string[]

  constructor(taskIds: string[]) {
    super(
      'unavailable',
      'This node has lost the lease of the task, which is about to start again. Repeat the call.',
    )
    this.taskIds = taskIds
  }
}

interface Dependencies {
  store: Store
  events: TaskEvents
  outbox: ClusterOutbox
  replicator: Replicator
  queue: QueueRepository
  jobs: JobQueue
  transitions: SharedTransitions
}

/** Writes the changes of tasks to the cluster's database, in one transaction with those of their jobs. */
export class Publisher {
  readonly #dependencies: Dependencies
  readonly #proposals: Proposal[] = []

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Transitions that wait at the same time share a transaction. */
  commitShared(transition: () => Task[]): Promise<Task[]> {
    const proposal = { ...Promise.withResolvers<Task[]>(), transition }
    this.#proposals.push(proposal)
    void this.#commitProposals()
    return proposal.promise
  }

  /** The tasks are in the store even if the database then fails, and are published later. */
  async runExclusively(commitTasks: () => Promise<Task[]>): Promise<Task[]> {
    const { replicator, outbox } = this.#dependencies
    let tasks: Task[] | undefined
    await replicator
      .write(async (batch) => {
        tasks = await commitTasks()
        batch.addEntries(tasks.flatMap(({ id }) => outbox.find(TASK_KIND, id) ?? []))
      })
      .catch((error: unknown) => {
        if (!tasks || !(error instanceof DatabaseUnavailableError)) throw error
      })
    return tasks as Task[]
  }

  /** Resolves when the database has every change that was in the outbox at the call, except the deferred ones. */
  readonly flushOutbox = coalesceCalls(async () => {
    while (await this.publishEntries({ isDeferred: false }));
  })

  /** Publishes one batch of the outbox. Returns whether it left entries of that kind. */
  async publishEntries({ isDeferred }: { isDeferred: boolean }): Promise<boolean> {
    const { replicator, events } = this.#dependencies
    const entries = await replicator.prepareEntries(isDeferred)
    if (entries.length === 0) return false
    return replicator.write(async (batch) => {
      const addedEntries = batch.addEntries(entries)
      const tasks = addedEntries.flatMap(
        ({ kind, id }) => (kind === TASK_KIND && events.repository.get(id)) || [],
      )
      await this.addTransition(batch, () => [], tasks)
      return addedEntries.length < entries.length || entries.length === BATCH_ENTRIES
    })
  }

  /**
   * Adds the tasks that `transition` changes to `batch`, with the tasks that this releases. The batch has
   * `publishedTasks` already. Throws if a task of this node finishes after its lease has expired.
   */
  async addTransition(
    batch: WriteBatch,
    transition: () => Task[],
    publishedTasks: Task[] = [],
  ): Promise<void> {
    const { store, queue, jobs, transitions } = this.#dependencies
    const { transaction } = batch
    const { newJobs, leases, cancelledIds } = await store.simulate(() => {
      const ownChanges = transition()
      const { changed, queued } = transitions.releaseTasks([...ownChanges, ...publishedTasks])
      const tasks = [...ownChanges, ...changed]
      const finished = tasks.filter(isFinished).map((task) => ({ task, entry: queue.find(task.id) }))
      const ownRuns = finished.filter(({ task }) => isLocal(task))
      for (const { task } of finished) queue.setEntry(task, undefined)
      for (const { task } of ownRuns) if (task.startedAt !== null) batch.addRecord(CLONE_KIND, task.sessionId)
      for (const { id } of tasks) batch.addRecord(TASK_KIND, id)
      return {
        newJobs: queued.flatMap(({ id }) =>
          [queue.find(id) ?? []].flat().map(({ group }) => ({ id, group })),
        ),
        leases: ownRuns.map(({ task, entry }) => ({ id: task.id, retryCount: entry?.lease ?? -1 })),
        cancelledIds: finished
          .filter(({ task, entry }) => entry && !isLocal(task))
          .map(({ task }) => task.id),
      }
    })
    const completedIds = await jobs.complete(transaction, leases)
    const expiredIds = leases.map(({ id }) => id).filter((id) => !completedIds.includes(id))
    if (expiredIds.length > 0) throw new LeaseExpiredError(expiredIds)
    await jobs.add(transaction, newJobs)
    await jobs.cancel(transaction, cancelledIds)
  }

  readonly #commitProposals = coalesceCalls(async () => {
    while (this.#proposals.length > 0) await this.#commitBatch(this.#proposals.splice(0, MAX_BATCH_SIZE))
  })

  async #commitBatch(proposals: Proposal[]): Promise<void> {
    const { store, events, replicator } = this.#dependencies
    const listTasks = ({ result }: Proposal) => (result?.status === 'fulfilled' ? result.value : [])
    const runTransitions = () =>
      proposals.flatMap((proposal) =>
        listTasks(Object.assign(proposal, { result: store.tryChange(proposal.transition) })),
      )
    try {
      await replicator.write((batch) => this.addTransition(batch, runTransitions))
      for (const proposal of proposals)
        if (proposal.result?.status === 'rejected') proposal.reject(proposal.result.reason)
        else proposal.resolve(listTasks(proposal).map((task) => events.find(task.id) ?? task))
    } catch (error) {
      for (const proposal of proposals) {
        const isUnaffected =
          error instanceof LeaseExpiredError &&
          !listTasks(proposal).some(({ id }) => error.taskIds.includes(id))
        if (isUnaffected) this.#proposals.push(proposal)
        else proposal.reject(error)
      }
    }
  }
}
