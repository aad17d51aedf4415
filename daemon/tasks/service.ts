import { LRUCache } from 'lru-cache'
import type { PromptReply } from '../../shared/prompts.ts'
import type { TurnStatus } from '../../shared/turns.ts'
import { canSee, getVisibility, type Caller } from '../auth/caller.ts'
import { yieldIfBusy } from '../utils/event-loop.ts'
import { waitUntil, type WaitOptions } from '../utils/timers.ts'
import type { AuditLog } from '../auth/audit.ts'
import type { Config } from '../config/schema.ts'
import type { Store } from '../database/store.ts'
import type { Host } from '../host/host.ts'
import type { OutageReport, ProviderHealth } from './provider-health.ts'
import type { TaskEvents } from './events.ts'
import type { TaskDispatcher } from './dispatcher.ts'
import { isFinished, isLocal, UNASSIGNED, type Task, type TaskStatus, type PendingPrompt } from './task.ts'
import { searchTasks, storeSearchText, type TaskFilter } from './history.ts'
import { requireTask } from './lookup.ts'
import { resubmitTasks } from './resubmission.ts'
import type { SubmitRequest, SubmitResult } from './cluster-port.ts'
import { hashText, type TaskSubmitter } from './submitter.ts'
import { getPromptDeadline } from './timers.ts'
import type { Submission, SubmitKind, TaskRecord } from './documents.ts'

const ANSWER_CACHE_TTL_MS = 60_000
const CANCEL_BATCH_SIZE = 100

interface Dependencies {
  config: () => Config
  store: Store
  audit: AuditLog
  host: Host
  events: TaskEvents
  submitter: TaskSubmitter
  dispatcher: TaskDispatcher
  providers: ProviderHealth
  listRevokedOwners: () => Set<string>
}

/** The task API for tools, resources and the panel. */
export class TaskService {
  /** Does not check the caller's visibility. Tools must look up tasks with `require`. */
  readonly events: TaskEvents
  readonly #dependencies: Dependencies
  readonly #dispatcher: TaskDispatcher
  /** Caches the answer of a finished task, so that pagination reads it once. */
  readonly #answers = new LRUCache<string, string>({ max: 1, ttl: ANSWER_CACHE_TTL_MS, ttlAutopurge: true })

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
    this.#dispatcher = dependencies.dispatcher
    this.events = dependencies.events
    this.events.addFinishHook((task) => storeSearchText(this.events.repository, task))
  }

  submit(caller: Caller, submission: Submission, submitKind: SubmitKind): Promise<SubmitResult> {
    return this.#dependencies.submitter.submit(caller, submission, submitKind)
  }

  /** For a request that another node has forwarded. */
  submitLocally(
    caller: Caller,
    { submission, submitKind, ...options }: SubmitRequest,
  ): Promise<SubmitResult> {
    return this.#dependencies.submitter.submit(caller, submission, submitKind, {
      ...options,
      isForwarded: true,
    })
  }

  /** Queues a task that merges the origin into the clone of `task`. */
  update(caller: Caller, { sessionId, title }: Task, idempotencyKey?: string): Promise<SubmitResult> {
    const submission = {
      sessionId,
      task: 'Merge the origin',
      title: `Merge the origin into: ${title}`.slice(0, 200),
      isUpdate: true,
      idempotencyKey,
    }
    return this.submit(caller, submission, 'task')
  }

  /** A compaction is queued as a task, so that it is ordered within the session and persists across a restart. */
  compact(caller: Caller, sessionId: string): Promise<SubmitResult> {
    const submission = { sessionId, task: 'Compact the session' }
    return this.#dependencies.submitter.submit(caller, submission, 'task', { kind: 'compaction' })
  }

  retry(caller: Caller, id: string) {
    return resubmitTasks(this.#dependencies, caller, this.require(caller, id))
  }

  /** Throws `not_found` for another token's task that `caller` cannot see, as for an unknown `id`. */
  require(caller: Caller, id: string): Task {
    return requireTask(this.events, caller, id)
  }

  /** Returns the newest `limit` tasks that `caller` can see, oldest first. */
  async list(caller: Caller, { idempotencyKey, ...filter }: TaskFilter & { idempotencyKey?: string }) {
    const { repository } = this.events
    if (idempotencyKey === undefined)
      return await searchTasks({ repository, store: this.#dependencies.store }, caller, filter)
    const task = repository.findByKey(caller.identity, hashText(idempotencyKey))?.task
    return { tasks: task && canSee(caller, task) ? [task] : [], hasMore: false }
  }

  /** Counts all tasks if `caller` is undefined. */
  countByStatus(caller?: Caller): Record<TaskStatus, number> {
    return this.events.repository.countByStatus(caller && getVisibility(caller).owner)
  }

  /** As `listRunning`, for all the nodes of a cluster. */
  listAllRunning(): Task[] {
    if (!this.events.cluster) return this.listRunning()
    return [...this.events.listUnfinished()].filter(({ status }) => status === 'running')
  }

  listRunning(): Task[] {
    return this.#dispatcher.listRunningIds().flatMap((id) => this.events.find(id) ?? [])
  }

  /** Oldest first. */
  listUnfinishedInSession(sessionId: string): Task[] {
    return this.events.listUnfinishedInSession(sessionId)
  }

  findLatestInSession(sessionId: string): Task | undefined {
    return this.events.repository.findLatestInSession(sessionId)
  }

  /** Returns the last turn status that dsh reported for a running task. */
  getTurnStatus(id: string): TurnStatus | undefined {
    const { cluster } = this.events
    const executor = this.#dispatcher.findExecutor(id)
    const task = cluster && !executor ? this.events.find(id) : undefined
    return task ? cluster?.findLiveStatus(task)?.turn : executor?.turn
  }

  /** `isHostUp` refers to the dsh of the task's node. `isInterrupted` is also set if that node is unavailable. */
  getRunState(task: Task): { phase: Task['phase']; isHostUp: boolean; isInterrupted: boolean } {
    const status = isLocal(task)
      ? { phase: task.phase, isHostUp: this.#dependencies.host.isUp }
      : this.events.cluster?.findLiveStatus(task)
    const isInterrupted = task.status === 'running' && !status?.isHostUp
    return { phase: status?.phase ?? task.phase, isHostUp: status?.isHostUp ?? true, isInterrupted }
  }

  /** Returns undefined for a task that never started. */
  readRecord(task: Task): TaskRecord | undefined {
    return this.events.repository.readText(task.id, 'record')
  }

  readAnswer(task: Task): string {
    const text = this.#answers.get(task.id) ?? this.events.repository.readText(task.id, 'answer') ?? ''
    if (isFinished(task)) this.#answers.set(task.id, text)
    return text
  }

  listPrompts({ id: taskId, sessionId }: Task): PendingPrompt[] {
    const config = this.#dependencies.config()
    return (this.getTurnStatus(taskId)?.prompts ?? []).map((prompt) => ({
      ...prompt,
      taskId,
      sessionId,
      deadline: getPromptDeadline(prompt.askedAt, config),
    }))
  }

  async reply(prompt: PendingPrompt, reply: PromptReply): Promise<void> {
    if (reply.kind === 'approve') await this.#dispatcher.acquireWriteLock(prompt.taskId)
    await this.#dependencies.host.call('prompt.reply', { promptId: prompt.id, reply })
    this.#dispatcher.findExecutor(prompt.taskId)?.onPromptAnswered(prompt.id)
  }

  /** Describes what blocks an unfinished task. Omits the ids of tasks that `caller` cannot see. */
  describeBlocker(caller: Caller, task: Task): string | undefined {
    const clusterBlocker = this.events.cluster?.describeBlocker(task)
    if (clusterBlocker) return clusterBlocker
    if (!this.getRunState(task).isHostUp) return 'dsh, which is down'
    const outage = this.findOutage(task)
    if (outage) return `the model provider ${outage.provider}, which is failing (${outage.errorCode})`
    if (task.status === 'running')
      return this.getTurnStatus(task.id)?.state === 'pending'
        ? 'a turn that is already running in this session'
        : undefined
    if (this.#dispatcher.listRunningIds().includes(task.id)) return undefined
    const describeTask = (id = '') => {
      const other = this.events.find(id)
      return other && canSee(caller, other) ? `task ${id}` : 'another task'
    }
    const dependencyId = isLocal(task)
      ? this.#dispatcher.gate.findUnfinishedDependencyId(task.id)
      : this.events.dependencies.findBlockingId(task.id)
    if (dependencyId !== undefined)
      return this.events.find(dependencyId)?.candidateOf === task.id
        ? 'its candidates'
        : `${describeTask(dependencyId)}, which it depends on`
    const isFirstInSession = this.events.getFirstInSession(task.sessionId) === task.id
    if (!isLocal(task) && isFirstInSession)
      return task.node === UNASSIGNED
        ? 'a node with a free slot'
        : `a slot or its directory on node ${task.node}`
    const blocker = isLocal(task)
      ? this.#dispatcher.scheduler.findBlocker(task)
      : ({ type: 'session' } as const)
    switch (blocker?.type) {
      case 'session':
        return `${describeTask(this.events.getFirstInSession(task.sessionId))}, in the same session`
      case 'lock': {
        const { directory, kind, holder } = blocker.lock
        const location =
          directory === task.workdir ? 'the same directory' : 'a directory above or below this one'
        return `${kind === 'task' ? describeTask(holder) : 'an apply or revert'}, which is writing ${location}`
      }
      case 'task':
        return `${describeTask(blocker.taskId)}, which is queued ahead of it for an overlapping directory`
      case undefined:
        return 'a free slot (maxConcurrent)'
    }
  }

  /** Returns the provider outage that holds `task`, if there is one. */
  findOutage(task: Task): OutageReport | undefined {
    return isLocal(task)
      ? this.#dependencies.providers.findOutage(task)
      : this.events.cluster?.findLiveStatus(task)?.outage
  }

  /** Returns a predicate for a wait that starts now: whether only the operator can let a task continue. */
  watchAccountFailures(): (task: Task) => boolean {
    const { providers } = this.#dependencies
    const startedAt = Date.now()
    providers.refreshAccountFailures(startedAt)
    return (task) =>
      task.stop === null &&
      (isLocal(task)
        ? providers.needsOperator(task, startedAt)
        : this.findOutage(task)?.needsOperator === true)
  }

  /** Resolves to true when a task in `ids` finishes, has a prompt or needs the operator. False on timeout or abort. */
  async waitForAny(ids: string[], options: Omit<WaitOptions, 'subscribe'>): Promise<boolean> {
    const { providers } = this.#dependencies
    const needsOperator = this.watchAccountFailures()
    const isActionable = (id: string) => {
      const task = this.events.find(id)
      if (!task || isFinished(task) || needsOperator(task)) return true
      return task.stop === null && (this.getTurnStatus(id)?.prompts.length ?? 0) > 0
    }
    let changedIds = ids
    let isReady = false
    // Many waits can end at once, so each one unsubscribes in its own time slice.
    using subscriptions = new DisposableStack()
    const subscribe = (listener: () => void) => {
      const checkTasks = (taskIds: string[]) => {
        changedIds = taskIds
        listener()
      }
      const onProviderChanged = () => void yieldIfBusy().then(() => checkTasks(ids))
      providers.on('changed', onProviderChanged)
      subscriptions.defer(this.events.watch(ids, (id) => checkTasks([id])))
      return () => void providers.off('changed', onProviderChanged)
    }
    await waitUntil(() => (isReady ||= changedIds.some(isActionable)), { ...options, subscribe })
    await yieldIfBusy()
    return isReady
  }

  /** Commits the cancellation and returns the updated task. A running task stays `running` until dsh has stopped it. */
  async cancel(caller: Caller, id: string): Promise<Task> {
    const task = this.require(caller, id)
    if (isLocal(task) || task.isShared) await this.#cancelTask(task, caller.name)
    else if (!isFinished(task)) await this.events.cluster?.forwardCancellation(caller, task)
    return this.events.find(task.id) ?? task
  }

  /**
   * `tasks` is oldest first. They are cancelled in reverse, so that none starts because an earlier one was
   * cancelled, and in batches, so that other requests are served meanwhile.
   */
  async cancelAll(tasks: Task[], actor: string): Promise<void> {
    for (let end = tasks.length; end > 0; end -= CANCEL_BATCH_SIZE) {
      const batch = tasks.slice(Math.max(end - CANCEL_BATCH_SIZE, 0), end).reverse()
      await Promise.all(batch.map((task) => this.#cancelTask(task, actor)))
    }
  }

  /** Each node stops its own tasks, even while the cluster's database is unavailable. */
  async cancelRevoked(): Promise<void> {
    const owners = this.#dependencies.listRevokedOwners()
    const tasks = [...this.events.listUnfinished()].filter(({ owner }) => owners.has(owner))
    const running = tasks.filter((task) => task.isShared && isLocal(task) && task.status === 'running')
    await Promise.all(running.map((task) => this.#cancelTask(task, 'revoke', { isShared: false })))
    await this.cancelAll(
      tasks.filter((task) => isLocal(task) || task.isShared),
      'revoke',
    )
  }

  async #cancelTask(task: Task, actor: string, { isShared = task.isShared } = {}): Promise<void> {
    const { events, audit } = this.#dependencies
    const { repository } = events
    if (isFinished(task)) return
    const stopTasks = () =>
      [task, ...repository.listCandidates(task.id)].flatMap(
        ({ id }) => repository.cancelQueued(id) ?? repository.requestStop(id, 'cancel') ?? [],
      )
    const onCommit = (tasks: Task[]) => tasks.forEach(({ id }) => audit.add(actor, 'cancel', { taskId: id }))
    await events.commitAll('stopping', stopTasks, { isShared, onCommit })
  }
}
