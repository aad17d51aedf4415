import { EventEmitter } from 'node:events'
import type { Logger } from '../utils/log.ts'
import type { Store } from '../database/store.ts'
import { isFinished, isLocal, type Task, type TaskChange } from './task.ts'
import type { TaskCluster } from './cluster-port.ts'
import { DependencyRepository } from './dependency-repository.ts'
import { TaskRepository } from './repository.ts'

interface Events {
  changed: [Task, TaskChange]
  expired: [Task[]]
  /** This node has lost the lease of a shared task. The argument is its last row here. */
  abandoned: [Task]
}

export interface CommitOptions {
  /** Whether the cluster's database must accept the transition first. */
  isShared?: boolean
  /** Writes that belong to the transition, other than those to its tasks. */
  onCommit?: (tasks: Task[]) => void
}

/**
 * Commits each task change, then emits `changed`, which drives waits, progress, subscriptions, webhooks and
 * metrics. Caches the last committed state of unfinished tasks.
 */
export class TaskEvents extends EventEmitter<Events> {
  /** Set on a node of a cluster, before any task starts. */
  cluster: TaskCluster | undefined
  readonly repository: TaskRepository
  readonly dependencies: DependencyRepository
  readonly #store: Store
  readonly #log: Logger
  readonly #unfinished = new Map<string, Task>()
  readonly #idsBySession = new Map<string, Set<string>>()
  /** Keyed by task id, so that a change notifies only that task's watchers. */
  readonly #watchers = new Map<string, Set<(id: string) => void>>()
  readonly #finishHooks: ((task: Task) => void)[] = []

  constructor(store: Store, log: Logger) {
    super()
    this.setMaxListeners(0)
    this.#store = store
    this.#log = log
    this.repository = new TaskRepository(store)
    this.dependencies = new DependencyRepository(store)
    for (const task of this.repository.listUnfinished()) this.#updateCache(task)
  }

  find(id: string): Task | undefined {
    return this.#unfinished.get(id) ?? this.repository.get(id)
  }

  /** Oldest first. */
  listUnfinished(): Iterable<Task> {
    return this.#unfinished.values()
  }

  /** Omits the replicas of other nodes' tasks. Oldest first. */
  listLocalUnfinished(): Task[] {
    return this.#unfinished.values().filter(isLocal).toArray()
  }

  /** Oldest first. */
  listUnfinishedInSession(sessionId: string): Task[] {
    return [...(this.#idsBySession.get(sessionId) ?? [])].flatMap((id) => this.#unfinished.get(id) ?? [])
  }

  /** Oldest first. Includes the task's candidates, and omits expired tasks. */
  listDependencies(taskId: string): Task[] {
    return this.dependencies.listDependencyIds(taskId).flatMap((id) => this.find(id) ?? [])
  }

  /** Returns the id of the session's oldest unfinished task. */
  getFirstInSession(sessionId: string): string | undefined {
    return this.#idsBySession.get(sessionId)?.values().next().value
  }

  /** Commits `transition` and emits the task that it returns. Resolves to undefined if its guard did not match. */
  async commit(
    change: TaskChange,
    transition: () => Task | undefined,
    options?: CommitOptions,
  ): Promise<Task | undefined> {
    return (await this.commitAll(change, () => [transition() ?? []].flat(), options))[0]
  }

  /** As `commit`, for several tasks in one transaction. */
  async commitAll(
    change: TaskChange,
    transition: () => Task[],
    { isShared, onCommit }: CommitOptions = {},
  ): Promise<Task[]> {
    if (isShared && this.cluster) {
      const sharedTasks = await this.cluster.commitShared(transition)
      await this.#store
        .write(() => onCommit?.(sharedTasks))
        .catch((err: unknown) =>
          this.#log.error({ err }, 'a shared task was committed without its local records'),
        )
      return sharedTasks
    }
    const tasks = await this.#store.write(() => {
      const updatedTasks = transition()
      onCommit?.(updatedTasks)
      for (const task of updatedTasks.filter(isFinished)) this.runFinishHooks(task)
      return updatedTasks
    })
    for (const task of tasks) this.announceCommit(task, change)
    return tasks
  }

  /** Call after the transaction that wrote `task`. */
  announceCommit(task: Task, change: TaskChange): void {
    this.#updateCache(task)
    this.emitChange(task, isFinished(task) ? 'finished' : change)
  }

  runFinishHooks(task: Task): void {
    for (const hook of this.#finishHooks) hook(task)
  }

  /** Registers `hook` to run inside the transaction that finishes a task. */
  addFinishHook(hook: (task: Task) => void): void {
    this.#finishHooks.push(hook)
  }

  emitChange(task: Task, change: TaskChange): void {
    for (const watcher of this.#watchers.get(task.id) ?? []) watcher(task.id)
    // An exception in one listener must not skip the others, or fail a committed change.
    for (const listener of this.listeners('changed')) {
      try {
        listener(task, change)
      } catch (err) {
        this.#log.error({ err, taskId: task.id }, 'a listener failed')
      }
    }
  }

  /** Calls `listener` on each change of a task in `ids`. Returns a function that unsubscribes. */
  watch(ids: string[], listener: (id: string) => void): () => void {
    for (const id of ids) this.#watchers.set(id, (this.#watchers.get(id) ?? new Set()).add(listener))
    return () => {
      for (const id of ids) {
        const watchers = this.#watchers.get(id)
        if (watchers?.delete(listener) && watchers.size === 0) this.#watchers.delete(id)
      }
    }
  }

  #updateCache(task: Task): void {
    const { id, sessionId } = task
    const previousSessionId = this.#unfinished.get(id)?.sessionId
    if (previousSessionId !== undefined && (isFinished(task) || previousSessionId !== sessionId)) {
      const ids = this.#idsBySession.get(previousSessionId)
      if (ids?.delete(id) && ids.size === 0) this.#idsBySession.delete(previousSessionId)
    }
    if (isFinished(task)) return void this.#unfinished.delete(id)
    this.#unfinished.set(id, task)
    if (previousSessionId === sessionId) return
    const sessionTaskIds = (this.#idsBySession.get(sessionId) ?? new Set<string>()).add(id)
    // Shared tasks arrive in the order of their last change.
    const getSeq = (taskId: string) => this.#unfinished.get(taskId)?.seq ?? 0
    const isUnordered = task.isShared && sessionTaskIds.values().some((otherId) => getSeq(otherId) > task.seq)
    this.#idsBySession.set(
      sessionId,
      isUnordered ? new Set([...sessionTaskIds].sort((a, b) => getSeq(a) - getSeq(b))) : sessionTaskIds,
    )
  }
}
