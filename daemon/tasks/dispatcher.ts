import { hasErrorCode } from '../../shared/errors.ts'
import type { ChangeService } from '../changes/change-service.ts'
import type { Config } from '../config/schema.ts'
import type { Host } from '../host/host.ts'
import type { AgentPool } from '../sessions/agent-pool.ts'
import type { SessionRegistry } from '../sessions/registry.ts'
import type { Logger } from '../utils/log.ts'
import { isIsolated } from '../utils/paths.ts'
import { scheduleAt } from '../utils/timers.ts'
import { DependencyGate } from './dependency-gate.ts'
import type { TaskEvents } from './events.ts'
import type { TaskEnvironment } from './environment.ts'
import type { TaskRequest } from './documents.ts'
import type { ExecutorOptions, TaskExecutor } from './executor.ts'
import type { ProviderHealth } from './provider-health.ts'
import { STEP_RETRY_DELAY_MS } from './retries.ts'
import { isLocal, type Task, type TaskChange } from './task.ts'
import { Scheduler } from './scheduler.ts'

interface Dependencies {
  config: () => Config
  log: Logger
  host: Host
  events: TaskEvents
  agents: AgentPool
  registry: SessionRegistry
  changes: ChangeService
  environment: TaskEnvironment
  providers: ProviderHealth
  createExecutor: (task: Task, options: ExecutorOptions) => TaskExecutor
}

const SEEN_INTERVAL_MS = 60_000

/** One of the `maxConcurrent` slots. `executor` is set after the task's start is committed. */
interface Slot {
  executor?: TaskExecutor
  provider: string | null
  releaseShare: () => void
  releaseDirectory?: () => void
}

/** Starts runnable tasks, and forwards dsh's notifications to the executors of running tasks. */
export class TaskDispatcher {
  readonly scheduler: Scheduler
  readonly gate: DependencyGate
  readonly #dependencies: Dependencies
  readonly #slots = new Map<string, Slot>()
  readonly #unpinCallbacks = new Map<string, () => void>()
  readonly #seenTimer: NodeJS.Timeout
  /** Whether dsh is connected and every interrupted apply has been recovered. */
  #isReady = false
  #isClosed = false
  /** The shared tasks that this node has taken and not started, or lost and not stopped. It takes no other meanwhile. */
  readonly #unsettledIds = new Set<string>()
  /** A pending claim reserves a slot. */
  #isClaiming = false

  constructor(dependencies: Dependencies) {
    const { events, host, changes, providers, log } = (this.#dependencies = dependencies)
    this.scheduler = new Scheduler({
      locks: changes.locks,
      getFirstInSession: (sessionId) => events.getFirstInSession(sessionId),
    })
    this.gate = new DependencyGate({ events, log, onReady: (task) => this.scheduler.add(task) })
    for (const task of events.listLocalUnfinished()) {
      this.#registerTask(task)
      if (task.status === 'running') this.#attachExecutor(task, this.#allocateSlot(task), true)
    }
    events.on('changed', (task, change) => this.#onChange(task, change))
    events.on('abandoned', (task) => void this.#abandonTask(task))
    changes.locks.on('released', () => queueMicrotask(() => this.fillSlots()))
    providers.on('admitting', () => queueMicrotask(() => this.fillSlots()))
    host.on('turn.changed', ({ taskId, messageId, status }) =>
      this.findExecutor(taskId)?.onTurnChanged(messageId, status),
    )
    host.on('up', () => void this.#onHostUp())
    host.on('down', () => this.#onHostDown())
    this.#seenTimer = setInterval(() => this.#markSeen(), SEEN_INTERVAL_MS).unref()
  }

  findExecutor(taskId: string): TaskExecutor | undefined {
    return this.#slots.get(taskId)?.executor
  }

  listRunningIds(): string[] {
    return [...this.#slots.keys()]
  }

  fillSlots(): void {
    const { events, providers, config } = this.#dependencies
    const { maxConcurrent } = config()
    while (this.#isReady) {
      // A held task uses a slot only for its own provider, which has one more so that a queued task can probe.
      const slots = [...this.#slots]
      const usedCount = slots.filter(([id]) => !events.find(id)?.heldSince).length + Number(this.#isClaiming)
      if (usedCount >= maxConcurrent) return
      const canStart = (provider: string | null) =>
        providers.admitsTask(provider) &&
        slots.filter(([, slot]) => slot.provider === provider).length <= maxConcurrent
      const task = this.scheduler.selectNext(canStart)
      if (this.#tryClaimTask(task, canStart, usedCount / maxConcurrent)) continue
      if (!task) return
      providers.recordStart(task)
      void this.#startTask(task, this.#allocateSlot(task))
    }
  }

  /** Locks the working directory of a task that was accepted as read-only and has gained write access. */
  async acquireWriteLock(taskId: string): Promise<void> {
    const { events } = this.#dependencies
    const slot = this.#slots.get(taskId)
    if (!slot || slot.releaseDirectory) return
    const task = await events.commit('advanced', () => events.repository.markWriter(taskId))
    if (!task || !this.#slots.has(taskId)) return
    slot.releaseDirectory = this.#lockDirectory(task)
    this.#markOverlaps(task)
  }

  /** Running tasks keep their status, in dsh and in the database, so that the next daemon recovers them. */
  close(): void {
    this.#isClosed = true
    this.gate.close()
    this.#onHostDown()
    clearInterval(this.#seenTimer)
    for (const { executor } of this.#slots.values()) executor?.close()
  }

  #registerTask(task: Task): void {
    this.#unpinCallbacks.set(task.id, this.#dependencies.agents.pin(task.sessionId))
    if (task.status !== 'queued') return
    if (!task.isShared) return this.gate.add(task)
    // The cluster queues a shared task only after its dependencies.
    this.#unsettledIds.add(task.id)
    this.scheduler.add(task)
  }

  /** Takes a task from the cluster's queue, unless `localTask` is ahead of it. */
  #tryClaimTask(
    localTask: Task | undefined,
    canStart: (provider: string | null) => boolean,
    load: number,
  ): boolean {
    const { cluster } = this.#dependencies.events
    if (!cluster || this.#isClaiming || this.#unsettledIds.size > 0) return false
    const sharedTask = cluster.findNextTask(canStart)
    if (!sharedTask || (localTask && this.scheduler.isScheduledBefore(localTask, sharedTask))) return false
    this.#isClaiming = true
    // This node can lose a task while the claim waits, and must not take it again before its run has stopped.
    const canClaim = (provider: string | null) => this.#unsettledIds.size === 0 && canStart(provider)
    void cluster.claimTask(canClaim, load).then(() => {
      this.#isClaiming = false
      this.fillSlots()
    })
    return true
  }

  async #abandonTask(task: Task): Promise<void> {
    const { events, environment, changes, log } = this.#dependencies
    const executor = this.#releaseSlot(task)?.executor
    this.#unsettledIds.add(task.id)
    log.warn({ taskId: task.id }, 'the lease of a task has expired, so its run on this node is discarded')
    try {
      await executor?.abandon(task)
      await changes.removeAbandonedClone(task)
      await environment.release(task, events.repository.readText(task.id, 'request') as TaskRequest, true)
    } catch (err) {
      log.warn({ err, taskId: task.id }, 'cleanup of a discarded run failed')
    }
    this.#unsettledIds.delete(task.id)
    this.fillSlots()
  }

  #rebindTask(task: Task): void {
    const { events, agents } = this.#dependencies
    this.#unpinCallbacks.get(task.id)?.()
    this.#unpinCallbacks.set(task.id, agents.pin(task.sessionId))
    for (const { sessionId } of events.repository.listCandidates(task.id))
      this.scheduler.wakeSession(sessionId)
    this.scheduler.add(task)
  }

  #allocateSlot(task: Task): Slot {
    const releaseDirectory = task.locking === 'none' ? undefined : this.#lockDirectory(task)
    const slot = { provider: task.provider, releaseDirectory, releaseShare: this.scheduler.markRunning(task) }
    this.#slots.set(task.id, slot)
    this.#unsettledIds.delete(task.id)
    return slot
  }

  #lockDirectory(task: Task): () => void {
    return this.#dependencies.changes.locks.acquire({
      holder: task.id,
      kind: 'task',
      directory: task.workdir,
      shared: task.locking === 'shared',
    })
  }

  async #startTask(queuedTask: Task, slot: Slot): Promise<void> {
    const { events, registry, log } = this.#dependencies
    const { id, sessionId } = queuedTask
    try {
      const task = await events.commit('started', () => {
        const phase = isIsolated(queuedTask) && queuedTask.kind === 'task' ? 'preparing' : 'working'
        const startedTask = events.repository.start(id, phase)
        const switchModel = startedTask && events.repository.readText(id, 'request')?.switchModel
        if (switchModel) registry.setModel(sessionId, switchModel)
        return startedTask
      })
      if (!task || this.#isClosed || this.#slots.get(id) !== slot) return
      if (task.locking === 'shared') this.#markOverlaps(task)
      this.#attachExecutor(task, slot, false).reconcile()
    } catch (err) {
      log.warn({ err, taskId: id }, 'task start failed, and will be retried')
      scheduleAt(
        Date.now() + STEP_RETRY_DELAY_MS,
        () => !this.#isClosed && this.#slots.has(id) && void this.#startTask(queuedTask, slot),
      )
    }
  }

  #attachExecutor(task: Task, slot: Slot, isRecovered: boolean): TaskExecutor {
    return (slot.executor = this.#dependencies.createExecutor(task, {
      isRecovered,
      acquireWriteLock: () => this.acquireWriteLock(task.id),
    }))
  }

  #onChange(task: Task, change: TaskChange): void {
    if (change === 'finished') this.#releaseTask(task)
    else if (!isLocal(task)) return
    else if (change === 'submitted' || change === 'claimed') this.#registerTask(task)
    else if (change === 'rebound') this.#rebindTask(task)
    else if (change === 'stopping') this.findExecutor(task.id)?.onStopRequested(task)
    if (['submitted', 'claimed', 'rebound', 'held', 'finished'].includes(change)) this.fillSlots()
  }

  #releaseTask(task: Task): void {
    const slot = this.#releaseSlot(task)
    this.gate.onFinished(task)
    if (isLocal(task)) this.#unsettledIds.delete(task.id)
    if (!slot) return
    const { events, environment } = this.#dependencies
    const { report, verify } = events.repository.readText(task.id, 'record') ?? {}
    const request = events.repository.readText(task.id, 'request') as TaskRequest
    void environment.release(task, request, Boolean(report?.commandCount || verify) || isIsolated(task))
  }

  #releaseSlot(task: Task): Slot | undefined {
    const slot = this.#slots.get(task.id)
    this.#slots.delete(task.id)
    this.scheduler.removeTask(task)
    slot?.executor?.close()
    slot?.releaseShare()
    slot?.releaseDirectory?.()
    this.#unpinCallbacks.get(task.id)?.()
    this.#unpinCallbacks.delete(task.id)
    return slot
  }

  async #onHostUp(): Promise<void> {
    const { changes, host, log } = this.#dependencies
    for (const { executor } of this.#slots.values()) executor?.onHostUp()
    try {
      await changes.recover()
    } catch (err) {
      if (hasErrorCode(err, 'dsh_unavailable') || this.#isClosed) return
      log.error({ err }, 'recovery of an interrupted apply failed, and will be retried')
      scheduleAt(Date.now() + STEP_RETRY_DELAY_MS, () => host.isUp && void this.#onHostUp())
      return
    }
    this.#isReady = host.isUp && !this.#isClosed
    this.fillSlots()
  }

  #onHostDown(): void {
    const { events } = this.#dependencies
    this.#isReady = false
    this.#markSeen()
    for (const [id, { executor }] of this.#slots) {
      executor?.onHostDown()
      const task = events.find(id)
      if (task) events.emitChange(task, 'progress')
    }
  }

  /** Updates `seenAt`, from which `resumeWindowMs` is measured, for each task with an active turn. */
  #markSeen(): void {
    const { events } = this.#dependencies
    for (const [id, { executor }] of this.#slots)
      if (executor?.turn && !executor.turn.lost)
        this.#commitInBackground(() => events.repository.markSeen(id))
  }

  #markOverlaps(task: Task): void {
    const { events, changes } = this.#dependencies
    const locks = changes.locks.listOverlapping(task.workdir)
    if (locks.length > 1)
      for (const { holder } of locks) this.#commitInBackground(() => events.repository.markOverlapped(holder))
  }

  #commitInBackground(change: () => Task | undefined): void {
    const { events, log } = this.#dependencies
    events
      .commit('progress', change)
      .catch((err: unknown) => log.warn({ err }, 'task metadata update failed'))
  }
}
