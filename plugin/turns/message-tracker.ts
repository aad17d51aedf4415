import type { Ending } from '../../shared/sessions.ts'
import type { EndReason, Event, Header, Log, Message } from '../dsh/events.ts'
import {
  isUserRequest,
  isRewrittenToolResult,
  getSteeringIdPrefix,
  extractText,
  parseToolArgument,
} from '../dsh/messages.ts'
import { getMessageAuthor, getToolResult } from '../dsh/versions.ts'
import { toEnding, SessionState } from '../sessions/session-state.ts'
import { TurnStatistics } from './turn-statistics.ts'

// The log contains subagent and job ids only in the text of tool results and notices.
const SUBAGENT_STARTED_PATTERN = /^(?:started|message queued as the next turn for) subagent (\S+)$/
const JOB_STARTED_PATTERN = /^started background (?:subagent )?job (\S+)$/
const JOB_PROMOTED_PATTERN = /^\[still running after \d+ms; moved to background job (\S+)\]$/m
const JOB_NOTICE_PATTERN = /^background job (\S+)/
const JOB_FINISHED_PATTERN = /^requested cancellation|\[status: (?:completed|killed|failed)[^\n]*\]$/

/** Whether the turn ended because dsh exited or the agent was disposed. */
const isInterrupted = ({ kind, reason }: EndReason) => kind === 'interrupted' || reason?.kind === 'disposed'

const parseNoticeJobId = (message: Message) =>
  getMessageAuthor(message) === 'tool-jobs'
    ? JOB_NOTICE_PATTERN.exec(extractText(message.content))?.[1]
    : undefined

/** Tracks the delivery state of one message, and the turns that it owns, from stored or live log events. */
export class MessageTracker {
  readonly statistics = new TurnStatistics()
  delivery: 'absent' | 'pending' | 'claimed' | 'discarded' = 'absent'
  /** Whether the message is in the model's history. A claimed message may not be yet. */
  isInHistory = false
  /** The turn that claimed the message. */
  turn: number | undefined
  /** Whether the message owns the session's open turn. */
  isRunning = false
  /** How the last owned turn ended. */
  ending: Ending | undefined
  /** Subagents and background jobs that the owned turns started, by id. */
  readonly subagents = new Map<string, { isFinished: boolean }>()
  readonly jobs = new Map<string, { isFinished: boolean }>()
  /**
   * Messages that owned turns claimed. Later dsh versions return them to the inbox if the turn ends before its
   * first step. They are not run again unless that turn was interrupted, because the failure would repeat.
   */
  readonly claimedMessageIds = new Set<string>()
  hasActiveGoal = false
  /** Work that was unfinished when the agent of the owned turns was disposed. */
  lostWork: { subagents: number; commands: number; goal: boolean } | undefined
  /** Whether a turn ended without interruption after the message was discarded. */
  #isDiscardFinal = false
  readonly #messageId: string
  readonly #turnIntervals: { from: number; to: number }[] = []
  /** The `job_id` argument of each pending `job_*` tool call. */
  readonly #jobIdByCallId = new Map<string, string | undefined>()
  /** Later dsh versions give a subagent's name, not its id, in tool results. */
  readonly #subagentIdByName = new Map<string, string>()

  constructor(messageId: string) {
    this.#messageId = messageId
  }

  static fromLog(messageId: string, { header, events }: Log): MessageTracker {
    const tracker = new MessageTracker(messageId)
    const state = new SessionState(header)
    for (const event of events) {
      tracker.apply(event, state.apply(event), state)
      if (tracker.isRunning) tracker.statistics.addLoggedUsage(event)
    }
    return tracker
  }

  /** Exactly-once delivery: true if dsh never received the message, or crashed before adding it to the history. */
  get needsDelivery(): boolean {
    return this.delivery === 'absent' || (!this.isInHistory && this.ending?.kind === 'interrupted')
  }

  /** Whether `message` is the tracked message, or steering, a notice or a goal round that results from it. */
  ownsMessage(message: Message): boolean {
    const { id, source } = message
    if (id === this.#messageId || id.startsWith(getSteeringIdPrefix(this.#messageId))) return true
    // A new agent reuses job ids, and its work belongs to other messages.
    if (this.lostWork) return false
    if (source.kind === 'goal') return this.hasActiveGoal
    return this.subagents.has(source.senderSessionId ?? '') || this.jobs.has(parseNoticeJobId(message) ?? '')
  }

  /** Applies `event`. `state` must already include it, and `removed` is the result of `state.apply(event)`. */
  apply(event: Event, removed: Message[], state: SessionState): void {
    if (event.type === 'turn/end' && !isInterrupted(event.data.reason))
      this.#isDiscardFinal = this.delivery === 'discarded'
    if (event.type === 'agent/inbox/spliced') this.#applySplice(event, removed, state)
    else if (event.type === 'user/message') this.isInHistory ||= event.data.id === this.#messageId
    else if (event.type === 'session/end-seed') this.markAgentDisposed()
    else if (event.type === 'goal/change') {
      this.hasActiveGoal = (this.isRunning || this.hasActiveGoal) && event.data.goal?.phase === 'active'
    } else if (this.isRunning) this.#applyOwnedEvent(event)
  }

  /** Records that the agent was disposed, which terminates its subagents, jobs and goal. */
  markAgentDisposed(): void {
    // dsh clears its inboxes on shutdown, which does not count as cancelling the message.
    if (this.delivery === 'discarded' && !this.#isDiscardFinal) this.delivery = 'absent'
    if (this.delivery !== 'claimed') return
    const countUnfinished = (work: MessageTracker['jobs']) =>
      [...work.values()].filter(({ isFinished }) => !isFinished).length
    this.lostWork ??= {
      subagents: countUnfinished(this.subagents),
      commands: countUnfinished(this.jobs),
      goal: this.hasActiveGoal,
    }
    this.statistics.pendingCalls.clear()
  }

  /** Whether an owned turn started or messaged this direct subagent. */
  ownsSubagent({ id, createdAt }: Header): boolean {
    return (
      this.subagents.has(id) ||
      this.#turnIntervals.some(({ from, to }) => from <= createdAt && createdAt <= to)
    )
  }

  /** Adds a subagent's events to `statistics`, except inherited events and those of earlier messages. */
  addSubagentLog({ header, events }: Log): void {
    const startTime = Math.max(header.createdAt, this.#turnIntervals[0]?.from ?? 0)
    for (const event of events.slice(header.seedLength)) {
      if (event.time < startTime) continue
      this.statistics.addAgentEvent(event, header.id)
      this.statistics.addLoggedUsage(event)
    }
    this.statistics.pendingCalls.clear()
  }

  #applySplice({ data, time }: Event<'agent/inbox/spliced'>, removed: Message[], state: SessionState): void {
    const isTrackedMessage = ({ id }: Message) => id === this.#messageId
    const isClaim = data.outcome !== 'canceled'
    const wasClaimed = this.claimedMessageIds.has(this.#messageId)
    if (!wasClaimed && removed.some(isTrackedMessage)) {
      this.delivery = isClaim ? 'claimed' : 'discarded'
      if (isClaim) this.turn = state.openTurn?.turn
    }
    if (!wasClaimed && data.inserted.some(isTrackedMessage)) {
      this.delivery = 'pending'
      this.turn = this.ending = this.lostWork = undefined
    }
    if (!isClaim || removed.length === 0) return

    // A turn that claims a user request is not owned, even if it also claims an owned notice.
    const { initialMessages } = state
    const wasRunning = this.isRunning
    this.isRunning =
      initialMessages.some(isTrackedMessage) ||
      (initialMessages.some((message) => this.ownsMessage(message)) && !initialMessages.some(isUserRequest))
    if (this.isRunning && !wasRunning) this.#turnIntervals.push({ from: time, to: Infinity })
    if (wasRunning && !this.isRunning) this.#turnIntervals.pop()
    if (this.isRunning) for (const { id } of initialMessages) this.claimedMessageIds.add(id)
    for (const message of removed) this.#recordCompletionNotice(message)
  }

  #recordCompletionNotice(message: Message): void {
    if (this.lostWork) return
    const { kind, senderSessionId = '' } = message.source
    const work =
      kind === 'subagent-settled'
        ? this.subagents.get(senderSessionId)
        : this.jobs.get(parseNoticeJobId(message) ?? '')
    if (work) work.isFinished = true
  }

  #applyOwnedEvent(event: Event): void {
    this.statistics.addOwnedEvent(event)
    if (event.type === 'subagent/catalog' && event.data.name)
      this.#subagentIdByName.set(event.data.name, event.data.childId)
    if (event.type === 'tool/call' && event.data.name.startsWith('job_')) {
      this.#jobIdByCallId.set(event.data.callId, parseToolArgument(event.data.arguments, 'job_id'))
    }
    if (event.type === 'tool/result' && !isRewrittenToolResult(event)) {
      const { toolCallId, content } = getToolResult(event.data.message)
      const text = extractText(content)
      const subagentName = SUBAGENT_STARTED_PATTERN.exec(text)?.[1]
      const subagentId = subagentName && (this.#subagentIdByName.get(subagentName) ?? subagentName)
      const jobId = (JOB_STARTED_PATTERN.exec(text) ?? JOB_PROMOTED_PATTERN.exec(text))?.[1]
      if (subagentId) this.subagents.set(subagentId, { isFinished: false })
      if (jobId) this.jobs.set(jobId, { isFinished: false })
      const queriedJob = this.jobs.get(this.#jobIdByCallId.get(toolCallId) ?? '')
      if (queriedJob && JOB_FINISHED_PATTERN.test(text)) queriedJob.isFinished = true
      this.#jobIdByCallId.delete(toolCallId)
    }
    if (event.type === 'turn/end') {
      this.isRunning = false
      this.ending = isInterrupted(event.data.reason) ? { kind: 'interrupted' } : toEnding(event.data.reason)
      if (this.ending.kind === 'interrupted') this.claimedMessageIds.clear()
      const interval = this.#turnIntervals.at(-1)
      // The `turn/end` of an interrupted turn has the time of the last flushed event, which may be too early.
      if (interval && this.ending.kind !== 'interrupted') interval.to = event.time
    }
  }
}
