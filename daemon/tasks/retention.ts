import { scheduleAt } from '../utils/timers.ts'
import type { Config } from '../config/schema.ts'
import type { DaemonDependencies } from '../dependencies.ts'
import type { TaskEvents } from './events.ts'
import type { Task } from './task.ts'

const DAY_MS = 86_400_000
const BATCH_SIZE = 200
const MIN_PERIOD_MS = 250
const MAX_PERIOD_MS = 60_000

/** `taskTtlMs` has no default in the config, because idempotency keys expire after a day unless it is set. */
export const getTaskTtlMs = ({ taskTtlMs }: Config) => taskTtlMs ?? 30 * DAY_MS

type Dependencies = Pick<DaemonDependencies, 'config' | 'log' | 'store' | 'changes'> & { events: TaskEvents }

/** Deletes tasks and patches older than `taskTtlMs`. Returns a function that stops the deletion. */
export function startRetention({ events, store, changes, config, log }: Dependencies): () => void {
  let isStopped = false
  const scheduleCleanup = () => {
    const ttlMs = config().taskTtlMs || MAX_PERIOD_MS
    const periodMs = Math.min(Math.max(ttlMs, MIN_PERIOD_MS), MAX_PERIOD_MS)
    scheduleAt(Date.now() + periodMs, () => {
      if (isStopped) return
      Promise.all([expireKeys(), deleteExpiredTasks()])
        .catch((err: unknown) => log.warn({ err }, 'deletion of expired tasks failed'))
        .finally(() => isStopped || scheduleCleanup())
    })
  }
  expireKeys().catch((err: unknown) => log.warn({ err }, 'expiry of idempotency keys failed'))
  scheduleCleanup()
  return () => void (isStopped = true)

  async function expireKeys(): Promise<void> {
    if (config().taskTtlMs === undefined)
      await store.write(() => events.repository.expireKeys(Date.now() - DAY_MS))
  }

  /** Deletes in batches, so that a large backlog does not block calls. Unapplied work and dependents keep a task. */
  async function deleteExpiredTasks(): Promise<void> {
    const taskTtlMs = getTaskTtlMs(config())
    if (taskTtlMs === 0) return
    const cutoff = Date.now() - taskTtlMs
    for (let cursor: Task | undefined; !isStopped;) {
      const batch = events.repository.listFinishedBefore(cutoff, cursor, BATCH_SIZE)
      if (batch.length === 0) return
      cursor = batch.at(-1)
      const expired = await store.write(() => {
        const deletable = batch.filter(
          ({ id, sessionId }) =>
            !changes.hasUnappliedWork(sessionId) && !events.dependencies.hasUnfinishedDependent(id),
        )
        for (const { id } of deletable) events.repository.remove(id)
        return deletable
      })
      if (expired.length === 0) continue
      events.emit('expired', expired)
      await changes.expire(expired)
    }
  }
}
