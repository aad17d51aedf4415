import type { Logger } from '../utils/log.ts'
import { scheduleAt } from '../utils/timers.ts'
import { adoptBestCandidate } from './candidates.ts'
import type { TaskEvents } from './events.ts'
import { getDependencyFailure } from './outcomes.ts'
import { STEP_RETRY_DELAY_MS } from './retries.ts'
import { isFinished, type Task } from './task.ts'

interface Dependencies {
  events: TaskEvents
  log: Logger
  /** Receives a queued task that may now be scheduled. */
  onReady: (task: Task) => void
}

/**
 * Keeps a queued task from the scheduler until its dependencies are done, and fails it if one is not. Its state
 * is derived from the rows, so a restarted daemon repeats any step that was not committed.
 */
export class DependencyGate {
  readonly #dependencies: Dependencies
  /** The unfinished dependencies of each waiting task. */
  readonly #remainingIds = new Map<string, Set<string>>()
  #isClosed = false

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  add(task: Task): void {
    const { events, onReady } = this.#dependencies
    const dependencies = events.listDependencies(task.id)
    if (dependencies.length === 0) return onReady(task)
    this.#remainingIds.set(task.id, new Set(dependencies.map(({ id }) => id)))
    for (const dependency of dependencies.filter(isFinished)) this.#settleDependency(task, dependency)
  }

  onFinished(task: Task): void {
    const { events } = this.#dependencies
    this.#remainingIds.delete(task.id)
    if (this.#remainingIds.size === 0) return
    for (const id of events.dependencies.listDependentIds(task.id)) {
      const dependent = this.#remainingIds.has(id) && events.find(id)
      if (dependent) this.#settleDependency(dependent, task)
    }
  }

  findUnfinishedDependencyId(taskId: string): string | undefined {
    return this.#remainingIds.get(taskId)?.values().next().value
  }

  close(): void {
    this.#isClosed = true
  }

  #settleDependency(task: Task, dependency: Task): void {
    const { events, onReady } = this.#dependencies
    const remainingIds = this.#remainingIds.get(task.id)
    if (!remainingIds?.delete(dependency.id)) return
    const isCandidate = dependency.candidateOf === task.id
    const hasFailed = dependency.status !== 'done' && !isCandidate
    if (!hasFailed && remainingIds.size > 0) return
    this.#remainingIds.delete(task.id)
    if (hasFailed)
      this.#commitTransition(() => events.repository.failQueued(task.id, getDependencyFailure(dependency)))
    else if (isCandidate) this.#commitTransition(() => adoptBestCandidate(events, task.id))
    else onReady(task)
  }

  #commitTransition(transition: () => Task | undefined): void {
    const { events, log } = this.#dependencies
    if (this.#isClosed) return
    events.commit('rebound', transition).catch((err: unknown) => {
      log.warn({ err }, 'a dependent task was not updated, and will be retried')
      scheduleAt(Date.now() + STEP_RETRY_DELAY_MS, () => this.#commitTransition(transition))
    })
  }
}
