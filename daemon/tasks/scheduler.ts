import type { DirectoryLock, DirectoryLocks } from '../utils/directory-locks.ts'
import { DirectoryIndex } from './directory-index.ts'
import { createTaskQueue, type TaskQueue } from './task-queue.ts'
import type { Task } from './task.ts'

export type Blocker =
  /** An earlier task of the session is unfinished. */
  | { type: 'session' }
  | { type: 'lock'; lock: DirectoryLock }
  /** The task with this id is ahead in the queue, for an overlapping directory. */
  | { type: 'task'; taskId: string }

interface OwnerQueue {
  /** The tasks that had no blocker when they were last checked, by provider. */
  ready: Map<string | null, TaskQueue>
  /** The tasks that are ready or wait only for a directory. */
  writers: DirectoryIndex
  runningCount: number
  lastDispatchIndex: number
}

interface Dependencies {
  locks: DirectoryLocks
  getFirstInSession: (sessionId: string) => string | undefined
}

const compareQueues = (a: OwnerQueue, b: OwnerQueue) =>
  a.runningCount - b.runningCount || a.lastDispatchIndex - b.lastDispatchIndex

function getWakeKey(blocker: Blocker): unknown {
  switch (blocker.type) {
    case 'session':
      return undefined
    case 'lock':
      return blocker.lock
    case 'task':
      return blocker.taskId
  }
}

/**
 * Selects the next queued task. Tokens are served round-robin, each session runs its tasks in order, and each
 * directory has one writer at a time, in order. A blocked task holds no slot, and is not checked again until its
 * blocker is gone, so the cost of a call does not depend on the length of the queue.
 */
export class Scheduler {
  readonly #dependencies: Dependencies
  readonly #queues = new Map<string, OwnerQueue>()
  readonly #blocked = new Map<string, { task: Task; blocker: Blocker }>()
  readonly #blockedByKey = new Map<unknown, Set<Task>>()
  /** The tasks of all tokens that wait for a lock. A later task must not overtake them. */
  readonly #lockWaiters = new DirectoryIndex()
  #dispatchCount = 0

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
    dependencies.locks.on('released', (lock) => this.#wakeBlocked(lock))
  }

  add(task: Task): void {
    this.#classifyTask(task)
  }

  /** Call for each task that has finished, whether it was queued or running. */
  removeTask(task: Task): void {
    this.#dequeueTask(task)
    this.wakeSession(task.sessionId)
    this.#wakeBlocked(task.id)
  }

  wakeSession(sessionId: string): void {
    const next = this.#blocked.get(this.#dependencies.getFirstInSession(sessionId) ?? '')
    if (next?.blocker.type === 'session') this.#classifyTask(next.task)
  }

  /** Considers only the tasks of providers for which `canStart` is true. */
  selectNext(canStart: (provider: string | null) => boolean): Task | undefined {
    for (let task; (task = this.#findFirstReady(canStart));) {
      this.#classifyTask(task)
      if (!this.#blocked.has(task.id)) return task
    }
    return undefined
  }

  /** Whether `selectNext` would return `task` before `other`, if both were ready. */
  isScheduledBefore(task: Task, other: Task): boolean {
    return (compareQueues(this.#getQueue(task), this.#getQueue(other)) || task.seq - other.seq) < 0
  }

  /** Call after locking the task's directory. Returns a function that subtracts it from `runningCount` again. */
  markRunning(task: Task): () => void {
    const queue = this.#getQueue(task)
    this.#dequeueTask(task)
    this.#wakeBlocked(task.id)
    queue.runningCount++
    queue.lastDispatchIndex = ++this.#dispatchCount
    return () => queue.runningCount--
  }

  /** Returns undefined for a task that waits only for a slot. */
  findBlocker(task: Task): Blocker | undefined {
    const blocker = this.#blocked.get(task.id)?.blocker
    if (blocker && blocker.type !== 'task') return blocker
    return this.#findLock(task) ?? blocker
  }

  #findFirstReady(canStart: (provider: string | null) => boolean): Task | undefined {
    return [...this.#queues.values()].sort(compareQueues).flatMap(({ ready }) =>
      [...ready]
        .filter(([provider, tasks]) => tasks.size > 0 && canStart(provider))
        .flatMap(([, tasks]) => tasks.get(tasks.minKey() ?? 0) ?? [])
        .sort((a, b) => a.seq - b.seq),
    )[0]
  }

  #getReadyTasks(task: Task): TaskQueue {
    const { ready } = this.#getQueue(task)
    const tasks = ready.get(task.provider) ?? createTaskQueue()
    ready.set(task.provider, tasks)
    return tasks
  }

  #classifyTask(task: Task): void {
    const { writers } = this.#getQueue(task)
    const ready = this.#getReadyTasks(task)
    this.#unblockTask(task)
    if (this.#dependencies.getFirstInSession(task.sessionId) !== task.id)
      return this.#blockTask(task, { type: 'session' })
    if (task.locking !== 'none') writers.add(task)
    const blocker = task.locking === 'none' ? undefined : this.#findDirectoryBlocker(task, writers)
    if (!blocker) return void ready.set(task.seq, task)
    ready.delete(task.seq)
    this.#blockTask(task, blocker)
  }

  /** A task waits for its predecessor rather than for the lock, so that a release wakes one task of each token. */
  #findDirectoryBlocker(task: Task, writers: DirectoryIndex): Blocker | undefined {
    const predecessor = writers.findPredecessor(task)
    if (predecessor) return { type: 'task', taskId: predecessor.id }
    const lockWaiter = this.#lockWaiters.findPredecessor(task)
    return this.#findLock(task) ?? (lockWaiter && { type: 'task', taskId: lockWaiter.id })
  }

  #findLock({ locking, workdir }: Task): Blocker | undefined {
    const locks = locking === 'none' ? [] : this.#dependencies.locks.listOverlapping(workdir)
    const lock = locks.find(({ shared }) => !(shared && locking === 'shared'))
    return lock && { type: 'lock', lock }
  }

  #blockTask(task: Task, blocker: Blocker): void {
    const key = getWakeKey(blocker)
    this.#blocked.set(task.id, { task, blocker })
    this.#blockedByKey.set(key, (this.#blockedByKey.get(key) ?? new Set<Task>()).add(task))
    if (blocker.type === 'lock') this.#lockWaiters.add(task)
  }

  #unblockTask({ id }: Task): void {
    const entry = this.#blocked.get(id)
    if (!entry) return
    const key = getWakeKey(entry.blocker)
    const tasks = this.#blockedByKey.get(key)
    if (tasks?.delete(entry.task) && tasks.size === 0) this.#blockedByKey.delete(key)
    this.#blocked.delete(id)
    this.#lockWaiters.remove(entry.task)
  }

  #wakeBlocked(key: unknown): void {
    const tasks = [...(this.#blockedByKey.get(key) ?? [])].sort((a, b) => a.seq - b.seq)
    for (const task of tasks) this.#classifyTask(task)
  }

  #dequeueTask(task: Task): void {
    this.#unblockTask(task)
    this.#getReadyTasks(task).delete(task.seq)
    this.#getQueue(task).writers.remove(task)
  }

  #getQueue({ owner }: Task): OwnerQueue {
    let queue = this.#queues.get(owner)
    if (!queue) {
      queue = {
        ready: new Map(),
        writers: new DirectoryIndex(),
        runningCount: 0,
        lastDispatchIndex: 0,
      }
      this.#queues.set(owner, queue)
    }
    return queue
  }
}
