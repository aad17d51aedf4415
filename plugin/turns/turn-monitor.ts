import type { Command } from '../../shared/commands.ts'
import type { HeldRequest, ModelFailure } from '../../shared/model-requests.ts'
import type { Prompt, PromptReply } from '../../shared/prompts.ts'
import type { Ending } from '../../shared/sessions.ts'
import type { ToolRule } from '../../shared/tool-rules.ts'
import type { TurnRef, TurnStatus } from '../../shared/turns.ts'
import type { Agent, Context } from '../dsh/api.ts'
import type { Message } from '../dsh/events.ts'
import { listRunningJobs } from '../dsh/versions.ts'
import type { MessageTracker } from './message-tracker.ts'
import type { TaskSandbox } from '../sandbox/task-sandbox.ts'
import { hasArmedGoal } from '../sessions/agent-manager.ts'
import { takeLastChars } from '../text.ts'
import type { NotificationQueue } from '../rpc/notification-queue.ts'

const ENDED_TAIL_CHARS = 16_000
export const DISCARDED_ENDING: Ending = { kind: 'discarded' }

/** Combines a message's `MessageTracker` with state that is not in the log: prompts, subagents and jobs. */
export class TurnMonitor {
  readonly ref: TurnRef
  readonly agent: Agent
  readonly tracker: MessageTracker
  /** Subagents at any depth, from their start until their parent is notified of their end. */
  readonly subagents = new Map<string, Agent>()
  readonly prompts = new Map<string, { prompt: Prompt; settle(reply?: PromptReply): void }>()
  readonly heldRequests = new Map<string, { request: HeldRequest; settle(shouldRetry: boolean): void }>()
  /** Since `lastResponse`. */
  failedRequestCount = 0
  /** The last request that failed because of its provider. */
  lastFailure: ModelFailure | undefined
  lastResponse: TurnStatus['lastResponse']
  toolRules: ToolRule[] = []
  sandbox: TaskSandbox | undefined
  /** Receives the oversized output of tool calls, in every mode. It is deleted with the task. */
  spillDirectory: string | undefined
  prelude: Command | undefined
  preludePromise: Promise<unknown> | undefined
  isStopping = false
  #activityCount = 0
  #waiters: (() => void)[] = []
  readonly #ctx: Context
  readonly #notifications: NotificationQueue

  constructor(
    ctx: Context,
    notifications: NotificationQueue,
    { sessionId, taskId, messageId }: TurnRef,
    agent: Agent,
    tracker: MessageTracker,
  ) {
    this.#ctx = ctx
    this.#notifications = notifications
    this.ref = { sessionId, taskId, messageId }
    this.agent = agent
    this.tracker = tracker
  }

  /** Part of the `DSH_SIDECAR_RUN` value. The format must stay stable to match processes of an earlier boot. */
  get processOwnerId(): string {
    return `job/${this.ref.taskId}/${this.ref.messageId}`
  }

  get ending(): Ending {
    const error = this.sandbox?.error
    if (error) return { kind: 'sandbox', message: error.message, errorCode: error.code }
    return this.tracker.ending ?? DISCARDED_ENDING
  }

  get hasGoal(): boolean {
    return this.tracker.hasActiveGoal && !this.tracker.lostWork && hasArmedGoal(this.#ctx, this.agent)
  }

  listBackgroundJobs() {
    const { jobs, lostWork } = this.tracker
    return jobs.size > 0 && !lostWork
      ? listRunningJobs(this.#ctx, this.agent).filter(({ id }) => jobs.has(id))
      : []
  }

  listQueuedMessages(): Message[] {
    const { nextTurn, nextStep } = this.agent.inbox
    return [...nextTurn, ...nextStep].filter((message) => this.tracker.ownsMessage(message))
  }

  /** Whether owned input is queued for a new turn. Excludes goal rounds, which dsh's goal driver starts. */
  get hasQueuedTurn(): boolean {
    return this.agent.inbox.nextTurn.some(
      (message) =>
        message.source.kind !== 'goal' &&
        this.tracker.ownsMessage(message) &&
        !this.tracker.claimedMessageIds.has(message.id),
    )
  }

  getStatus(): TurnStatus {
    const { delivery, isRunning, turn, lostWork, statistics } = this.tracker
    const isAboutToRun =
      this.hasQueuedTurn || (this.agent.status === 'running' && this.listQueuedMessages().length > 0)
    const isActive = (isRunning || isAboutToRun) && this.sandbox?.error === undefined
    const state = delivery === 'pending' ? 'pending' : isActive ? 'running' : 'ended'
    const jobs = this.listBackgroundJobs()
    // A subagent that runs as a job is finished when its job is, shortly after `subagent/end`.
    const subagentJobCount = jobs.filter(({ kind }) => kind === 'subagent').length
    return {
      state,
      turn,
      ending: state === 'ended' ? this.ending : undefined,
      unfinished: lostWork ?? {
        subagents: Math.max(this.subagents.size, subagentJobCount),
        commands: jobs.length - subagentJobCount,
        goal: this.hasGoal,
      },
      lost: lostWork !== undefined && (lostWork.subagents > 0 || lostWork.commands > 0 || lostWork.goal),
      prompts: [...this.prompts.values()].map(({ prompt }) => prompt),
      heldRequests: [...this.heldRequests.values()].map(({ request }) => request),
      lastResponse: this.lastResponse,
      activity: this.#activityCount,
      toolCallCount: statistics.toolCallCount,
      lastTool: statistics.lastTool,
      toolRunning: statistics.pendingCalls.size > 0,
      tail: state === 'ended' ? takeLastChars(statistics.text, ENDED_TAIL_CHARS) : statistics.streamTail,
      usage: statistics.usage,
    }
  }

  /** Increments the activity count and sends a throttled notification. */
  notifyProgress(): void {
    this.#activityCount++
    this.#publishStatus('throttled')
  }

  /** Sends an immediate notification. Call it when the state or the prompts may have changed. */
  notifyChange(): void {
    this.#publishStatus('now')
    for (const resolve of this.#waiters.splice(0)) resolve()
  }

  waitForChange(): Promise<void> {
    return new Promise((resolve) => this.#waiters.push(resolve))
  }

  #publishStatus(timing: 'now' | 'throttled'): void {
    this.#notifications.enqueue('turn.changed', this.ref.messageId, timing, this.#createPayload)
  }

  readonly #createPayload = () => (this.isStopping ? undefined : { ...this.ref, status: this.getStatus() })
}
