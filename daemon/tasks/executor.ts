import { once } from 'node:events'
import { AppError, hasErrorCode, type SerializedError } from '../../shared/errors.ts'
import type { TurnStatus } from '../../shared/turns.ts'
import type { AuditLog } from '../auth/audit.ts'
import { getEffectiveSandbox } from '../auth/sandbox-limit.ts'
import type { ChangeService } from '../changes/change-service.ts'
import type { Config } from '../config/schema.ts'
import { isOutage } from '../host/errors.ts'
import type { Host } from '../host/host.ts'
import type { OpenSession } from '../sessions/agent-pool.ts'
import type { SessionRegistry } from '../sessions/registry.ts'
import type { Logger } from '../utils/log.ts'
import { isIsolated } from '../utils/paths.ts'
import { scheduleAt } from '../utils/timers.ts'
import type { TaskEvents } from './events.ts'
import { composeMessage } from './briefing.ts'
import { getBudgetStart, readRemainingRequest } from './candidates.ts'
import { TaskDraft } from './draft.ts'
import type { TaskEnvironment } from './environment.ts'
import type { Task, StopReason } from './task.ts'
import { getInterruption, getTimeLimitMs, hasRemainingWork } from './outcomes.ts'
import { checkOutput } from './output.ts'
import { decideNextAction, type Effect, type EffectResult } from './state-machine.ts'
import type { TaskRecord, TaskRequest } from './documents.ts'
import type { MergeQueue } from './merge-queue.ts'
import type { ProviderHealth } from './provider-health.ts'
import { countMergeRetries, countMessages, STEP_RETRY_DELAY_MS } from './retries.ts'
import { runVerification } from './verification.ts'
import { TaskTimers } from './timers.ts'
import { getTurnRef, type TurnClient } from './turn-client.ts'

/** After a longer outage, a result is marked as measured late. */
const BRIEF_OUTAGE_MS = 5000

interface Dependencies {
  config: () => Config
  log: Logger
  audit: AuditLog
  host: Host
  events: TaskEvents
  registry: SessionRegistry
  turns: TurnClient
  environment: TaskEnvironment
  changes: ChangeService
  mergeQueue: MergeQueue
  providers: ProviderHealth
}

export interface ExecutorOptions {
  /** Whether the task was already running when the daemon started. */
  isRecovered: boolean
  /** Locks the working directory, for a task that was accepted as read-only. */
  acquireWriteLock: () => Promise<void>
}

/** Performs the actions that `decideNextAction` returns for one running task. Its state need not be durable. */
export class TaskExecutor {
  /** dsh's last status of the current message. Undefined while dsh is disconnected, and between messages. */
  turn: TurnStatus | undefined
  readonly #dependencies: Dependencies
  readonly #taskId: string
  readonly #request: TaskRequest
  readonly #isRecovered: boolean
  readonly #timers: TaskTimers
  readonly #stopController = new AbortController()
  readonly #acquireWriteLock: () => Promise<void>
  readonly #cancelTimeLimit: (() => void) | undefined
  /** Set from the start of a turn until its end. */
  #session: OpenSession | undefined
  #isMessageSent: boolean
  /** Time of the bridge disconnect, in epoch ms; -Infinity for a task recovered at startup. */
  #disconnectedAt: number | undefined
  /** The attempt whose work may have ended during a long outage. */
  #lateAttempt: number | undefined
  /** The task's `heldSince`, which may not be committed yet. */
  #heldSince: number | null
  #cancelRetry: (() => void) | undefined
  #isReconciling = false
  #reconciliation: Promise<void> | undefined
  #isStale = false
  #isClosed = false

  constructor(dependencies: Dependencies, task: Task, { isRecovered, acquireWriteLock }: ExecutorOptions) {
    const { events, config } = (this.#dependencies = dependencies)
    this.#taskId = task.id
    this.#heldSince = task.heldSince
    this.#request = readRemainingRequest(events, task)
    this.#isRecovered = this.#isMessageSent = isRecovered
    if (isRecovered) this.#disconnectedAt = -Infinity
    this.#acquireWriteLock = acquireWriteLock
    this.#timers = new TaskTimers(config, {
      onStalled: () => this.#requestStop('stalled'),
      onPromptExpired: (promptId) => this.#denyExpiredPrompt(promptId),
    })
    const limitMs = task.kind === 'task' ? getTimeLimitMs(this.#request, config()) : Infinity
    if (Number.isFinite(limitMs))
      this.#cancelTimeLimit = scheduleAt(getBudgetStart(events, task) + limitMs, () =>
        this.#requestStop('timeout'),
      )
  }

  /** Performs every action that is possible now. Actions never overlap. */
  reconcile(): void {
    this.#isStale = true
    if (!this.#isReconciling) this.#reconciliation = this.#runUntilIdle()
  }

  onTurnChanged(messageId: string, turn: TurnStatus): void {
    const task = this.#task
    if (task?.phase !== 'working' || messageId !== getTurnRef(task).messageId) return
    this.#setTurn(task, turn)
    this.reconcile()
  }

  /** Cancels a running command or compaction, whose effect would otherwise delay the stop until it ends. */
  onStopRequested(task: Task): void {
    const { turns, environment } = this.#dependencies
    this.#stopController.abort(new AppError('operation_failed', 'the task was stopped'))
    const cancellation =
      task.kind === 'compaction' ? turns.abortCompaction(task) : environment.cancelCommands(task)
    cancellation.catch(() => {})
    this.reconcile()
  }

  /** dsh's notification may arrive after the reply, and a wait that starts in between must not see the prompt. */
  onPromptAnswered(promptId: string): void {
    const [task, turn] = [this.#task, this.turn]
    if (task && turn)
      this.#setTurn(task, { ...turn, prompts: turn.prompts.filter(({ id }) => id !== promptId) })
  }

  onHostDown(): void {
    this.#disconnectedAt ??= Date.now()
    this.#clearTurn()
  }

  onHostUp(): void {
    if (Date.now() - (this.#disconnectedAt ?? Infinity) > BRIEF_OUTAGE_MS)
      this.#lateAttempt = this.#task?.attempt
    this.#disconnectedAt = undefined
    this.reconcile()
  }

  close(): void {
    this.#isClosed = true
    this.#cancelTimeLimit?.()
    this.#dependencies.mergeQueue.releaseLock(this.#taskId)
    this.#clearTurn()
  }

  /** Call after `close`, with the task's last row. Resolves when none of its commands, effects or turns is running. */
  async abandon(task: Task): Promise<void> {
    const { host, turns } = this.#dependencies
    this.#stopController.abort(new AppError('operation_failed', 'the task was moved to another node'))
    if (!host.isUp) await once(host, 'up')
    try {
      await host.call('command.cancel', { taskId: task.id })
      await this.#reconciliation
      if (task.phase === 'working' && this.#isMessageSent) await turns.abortTurn(task)
    } catch (error) {
      if (!hasErrorCode(error, 'dsh_unavailable')) throw error
      await this.abandon(task)
    }
  }

  get #task(): Task | undefined {
    const task = this.#isClosed ? undefined : this.#dependencies.events.find(this.#taskId)
    return task?.status === 'running' ? task : undefined
  }

  async #runUntilIdle(): Promise<void> {
    const { host, log } = this.#dependencies
    this.#isReconciling = true
    for (let task = this.#task; this.#isStale && task && host.isUp; task = this.#task) {
      this.#isStale = false
      if (this.#decideAction(task, {}).type === 'wait') continue
      try {
        await this.#runStep(task).catch((error: unknown) =>
          this.#runStep(task, this.#serializeError(task, error)),
        )
        this.#isStale = true
      } catch (err) {
        if (hasErrorCode(err, 'dsh_unavailable')) continue
        log.warn({ err, taskId: task.id }, 'a step failed, and will be retried')
        this.#cancelRetry?.()
        this.#cancelRetry = scheduleAt(Date.now() + STEP_RETRY_DELAY_MS, () => this.reconcile())
        break
      }
    }
    this.#isReconciling = false
  }

  #decideAction(task: Task, record: TaskRecord, result?: EffectResult, error?: SerializedError) {
    return decideNextAction(task, {
      request: this.#request,
      record,
      config: this.#dependencies.config(),
      now: Date.now(),
      // A notification can arrive before this daemon has opened the session.
      turn: this.#session || task.stop ? this.turn : undefined,
      isMessageSent: this.#isMessageSent,
      result,
      error,
    })
  }

  /** Performs effects until the state machine returns a transition, and commits that. */
  async #runStep(task: Task, error?: SerializedError): Promise<unknown> {
    const { events, registry, mergeQueue } = this.#dependencies
    const draft = new TaskDraft(task, events, registry)
    if (this.#lateAttempt === task.attempt && (task.phase === 'verifying' || task.phase === 'measuring'))
      draft.record.late = true
    for (let result: EffectResult | undefined; !this.#isClosed;) {
      const action = this.#decideAction(task, draft.record, result, error)
      switch (action.type) {
        case 'wait':
          return
        case 'start_turn':
          return this.#startTurn(task)
        case 'request_stop':
          return this.#commitStop(action.reason)
        case 'send_message':
          // Other tasks may be applied while the agent makes its first fix. Later fixes keep the lock, so that it cannot starve.
          if (countMergeRetries(task, draft.record) === 0) mergeQueue.releaseLock(task.id)
          return draft.commit(action).then(() => this.#clearTurn())
        case 'enter_phase':
        case 'enter_measuring':
        case 'finish':
          return draft.commit(action).then(() => this.#clearTurn())
        default:
          result = await this.#performEffect(action, draft).catch((cause: unknown) => {
            // After an error, the task must end even if its turn cannot be stopped.
            if (error && !isOutage(cause)) return { type: 'turn_aborted' } as const
            throw cause
          })
      }
    }
    return undefined
  }

  async #performEffect(
    effect: Exclude<Effect, { type: 'start_turn' }>,
    draft: TaskDraft,
  ): Promise<EffectResult> {
    const { turns, environment, changes, events, mergeQueue } = this.#dependencies
    const { task, record } = draft
    const request = this.#request
    const { signal } = this.#stopController
    const mode = record.mode?.sandbox ?? turns.getSandboxMode(task)
    const context = { task, request, mode, signal, mergeCount: record.merge?.count ?? 0 }
    switch (effect.type) {
      case 'prepare_clone': {
        record.warnings = await environment.ensureWorkingDirectory(task, request, signal)
        const setup =
          request.setup === undefined || environment.hasMergedDependencies(task)
            ? undefined
            : await environment.runSetup(context, request.setup, { usesCache: !this.#isRecovered })
        if (setup && setup.exitCode !== 0) record.setup = { ...setup, sandboxError: undefined }
        else record.inheritedConflicts = await environment.mergeDependencies(context)
        return { type: 'clone_prepared', setup }
      }
      case 'collect_turn': {
        const { model, mode } = this.#session ?? {}
        Object.assign(draft.record, { model, mode, late: this.#lateAttempt === task.attempt || undefined })
        const report = await turns.stopTurn(task)
        draft.addReport(report)
        draft.record.hasInputFiles =
          (isIsolated(task) && events.repository.readText(task.id, 'inputFiles') !== undefined) || undefined
        if (request.outputSchema && report.ending.kind === 'completed' && !getInterruption(effect.turn))
          Object.assign(draft.record, checkOutput(request.outputSchema, report.text, draft.record))
        if (task.attempt === 0)
          draft.record.warnings = [...(record.warnings ?? []), ...environment.listInheritanceWarnings(task)]
        if (isIsolated(task)) await environment.ensureWorkingDirectory(task, request)
        return { type: 'turn_collected', turn: effect.turn, report }
      }
      case 'abort_turn': {
        const { session, report } = await turns.abortTurn(task)
        Object.assign(draft.record, { model: session.model, mode: session.mode })
        draft.addReport(report)
        return { type: 'turn_aborted', report }
      }
      case 'query_turn':
        return { type: 'turn_queried', turn: await turns.queryStoppedTurn(task) }
      case 'run_verify': {
        await environment.ensureWorkingDirectory(task, request)
        const { verification, sandboxError, verifyOutputs, tree } = await runVerification(
          environment,
          context,
          record,
        )
        Object.assign(record, { verify: verification, verifyOutputs, verifiedTree: tree })
        return { type: 'verify_finished', verification, sandboxError }
      }
      case 'merge_origin': {
        await environment.ensureWorkingDirectory(task, request)
        if (request.autoApply) await mergeQueue.acquireLock(environment.getLocation(task, request), signal)
        const { tree, conflicts, originTree } = await environment.mergeOrigin(context)
        const earlierMessageCount = record.merge?.earlierMessageCount ?? countMessages(task)
        record.merge = {
          count: context.mergeCount + 1,
          attempt: task.attempt,
          earlierMessageCount,
          originTree,
        }
        return { type: 'origin_merged', tree, conflicts }
      }
      case 'apply_changes': {
        const location = environment.getLocation(task, request)
        const outcome = await environment
          .ensureWorkingDirectory(task, request)
          .then(() => mergeQueue.applyChanges(location, record.merge?.originTree, signal))
          .catch((error: unknown) => this.#serializeError(task, error))
        return { type: 'apply_finished', measurement: effect.measurement, outcome }
      }
      case 'cancel_commands':
        await environment.cancelCommands(task)
        return { type: 'commands_cancelled' }
      case 'measure_changes': {
        const options = {
          verify: request.verify,
          protectedPaths: request.protectedPaths,
          verifyOutputs: record.verifyOutputs,
          isTrusted: record.verdict?.status === 'done',
        }
        const measurement = await changes.measureChanges(environment.getLocation(task, request), options)
        return { type: 'changes_measured', measurement }
      }
      case 'compact_session':
        await turns.openSession(task, request)
        try {
          draft.record.compaction = await turns.compactSession(task)
          return { type: 'session_compacted' }
        } catch (error) {
          if (!hasErrorCode(error, 'session_busy')) throw error
          return { type: 'session_compacted', busyMessage: error.message }
        }
    }
  }

  async #startTurn(task: Task): Promise<void> {
    const { turns, environment, events, config } = this.#dependencies
    await environment.ensureWorkingDirectory(task, this.#request)
    const session = await turns.openSession(task, this.#request)
    if (getEffectiveSandbox(session.mode, config()) !== 'read-only') await this.#acquireWriteLock()
    if (this.#task?.stop !== null) return
    this.#session = session
    this.turn = undefined
    this.#isMessageSent = true
    const text = composeMessage(events, task, this.#request)
    const turn = await turns.startTurn(task, this.#request, session.mode, text)
    // A notification that arrived before this reply is newer, or is followed by another.
    if (!this.turn) this.#setTurn(task, turn)
    if (hasRemainingWork(turn)) this.#lateAttempt = undefined
    await turns.markSessionStored(task)
  }

  /** Rethrows an error that a retry can resolve, and masks a bug. */
  #serializeError(task: Task, error: unknown): SerializedError {
    if (
      isOutage(error) ||
      hasErrorCode(error, 'unavailable') ||
      (hasErrorCode(error, 'session_busy') && !task.stop)
    )
      throw error
    if (error instanceof AppError) return { code: error.code, message: error.message }
    this.#dependencies.log.error({ err: error, taskId: task.id }, 'a task failed inside the sidecar')
    return { code: 'internal_error', message: 'it failed inside the sidecar, whose log has the cause' }
  }

  #setTurn(task: Task, turn: TurnStatus): void {
    const joinPromptIds = (status?: TurnStatus) => status?.prompts.map(({ id }) => id).join()
    // After a disconnect there is no earlier status, and a prompt may have been closed meanwhile.
    const change = joinPromptIds(turn) === joinPromptIds(this.turn) ? 'progress' : 'prompt'
    this.turn = turn
    this.#timers.update(turn)
    this.#observeModelRequests(turn)
    this.#dependencies.events.emitChange(task, change)
  }

  #observeModelRequests(turn: TurnStatus): void {
    const { events, providers, log } = this.#dependencies
    const isAnswered = (turn.lastResponse?.requestedAt ?? 0) >= (this.#heldSince ?? 0)
    const heldSince = (isAnswered ? null : this.#heldSince) ?? turn.heldRequests[0]?.failedAt ?? null
    if (heldSince !== this.#heldSince)
      events
        .commit('held', () => events.repository.setHeldSince(this.#taskId, heldSince))
        .catch((err: unknown) => log.warn({ err }, 'task metadata update failed'))
    this.#heldSince = heldSince
    providers.observeTurn(this.#taskId, turn, heldSince ?? undefined)
  }

  #clearTurn(): void {
    this.turn = undefined
    this.#session = undefined
    this.#timers.update(undefined)
    this.#dependencies.providers.observeTurn(this.#taskId)
  }

  #commitStop(reason: StopReason): Promise<unknown> {
    const { events } = this.#dependencies
    return events.commit('stopping', () => events.repository.requestStop(this.#taskId, reason))
  }

  #requestStop(reason: StopReason): void {
    const retry = () => scheduleAt(Date.now() + STEP_RETRY_DELAY_MS, () => this.#requestStop(reason))
    if (this.#task) this.#commitStop(reason).catch(retry)
  }

  #denyExpiredPrompt(promptId: string): void {
    const { host, audit, config, log, events } = this.#dependencies
    const isQuestion = this.turn?.prompts.some(({ id, type }) => id === promptId && type === 'question')
    // Stored first, because the task can finish as soon as dsh has the reply.
    const counted = isQuestion
      ? events.commit('progress', () => events.repository.countExpiredQuestion(this.#taskId))
      : undefined
    const reason = `No one answered within ${config().promptTimeoutMs}ms, so it was rejected.`
    Promise.allSettled([counted])
      .then(() => host.call('prompt.reply', { promptId, reply: { kind: 'reject', reason } }))
      .then(() =>
        audit.record('deadline', 'prompt_respond', { taskId: this.#taskId, promptId, decision: 'deny' }),
      )
      .catch((err: unknown) => log.debug({ err, promptId }, 'an expired prompt was not denied'))
  }
}
