import type { Ending, LiveSession, SessionSettings } from '../../shared/sessions.ts'
import type { EndReason, Event, Header, Log, Message } from '../dsh/events.ts'
import { parseSteeringId } from '../dsh/messages.ts'
import { isDiskFullMessage } from '../dsh/versions.ts'

/** Returns the session settings that `event` changes. */
export function getSettingsChange(event: Event): SessionSettings | undefined {
  switch (event.type) {
    case 'agent-preset/selected':
      return { preset: event.data.agentPreset }
    case 'sandbox/mode':
      return { sandbox: event.data.mode }
    case 'approval/policy':
      return { approval: event.data.policy }
    case 'session/title':
      return { title: event.data.title }
    case 'model/selection':
      return { model: event.data }
    case 'request/header': {
      const { config, adapterDefaults } = event.data.header
      const { provider, model, reasoningEffort } = config
      // Ignores a `reasoningEffort` that is the adapter's default.
      const isExplicitEffort = reasoningEffort !== undefined && !adapterDefaults?.reasoningEffort
      return { model: { provider, model, ...(isExplicitEffort && { reasoningEffort }) } }
    }
    default:
      return undefined
  }
}

export function toEnding({ kind, error, reason }: EndReason): Ending {
  const ending = { kind, code: error?.code ?? reason?.kind, message: error?.message ?? reason?.reason }
  return isDiskFullMessage(error?.message) ? { ...ending, errorCode: 'disk_full' } : ending
}

/** Session state, derived incrementally from log events. */
export class SessionState {
  readonly settings: SessionSettings
  /** Ids of all messages ever inserted into the inbox. */
  readonly messageIds = new Set<string>()
  /** Accepted steering messages that are not yet in the model's history, by steering id. */
  readonly unreadSteering = new Map<string, { taskId: string; message: Message }>()
  openTurn: LiveSession['openTurn'] = null
  /** Messages that the open turn claimed before its first step. */
  initialMessages: Message[] = []
  isCompacting = false
  #hasStepStarted = false
  readonly #inbox = { 'next-turn': [] as Message[], 'next-step': [] as Message[] }
  readonly #inheritedEventCount: number

  constructor(header: Header) {
    this.settings = { preset: header.agentPreset }
    this.#inheritedEventCount = header.seedLength ?? 0
  }

  static fromLog({ header, events }: Log): SessionState {
    const state = new SessionState(header)
    for (const event of events) state.apply(event)
    return state
  }

  /** Returns the messages that `event` removed from the inbox; the event contains only their indexes. */
  apply(event: Event): Message[] {
    switch (event.type) {
      case 'agent/inbox/spliced':
        return event.seq < this.#inheritedEventCount ? [] : this.#applySplice(event)
      case 'turn/start':
        this.openTurn = { turn: event.data.turn, startedSeq: event.seq }
        this.initialMessages = []
        this.#hasStepStarted = false
        break
      case 'user/message':
        this.unreadSteering.delete(parseSteeringId(event.data)?.id ?? '')
        break
      case 'step/start':
        this.#hasStepStarted = true
        break
      case 'turn/end':
        this.openTurn = null
        this.initialMessages = []
        break
      case 'compaction/start':
      case 'compaction/end':
      case 'session/end-seed':
        this.isCompacting = event.type === 'compaction/start'
        break
      default:
        Object.assign(this.settings, getSettingsChange(event))
    }
    return []
  }

  #applySplice({ data }: Event<'agent/inbox/spliced'>): Message[] {
    for (const message of data.inserted) {
      this.messageIds.add(message.id)
      const steering = parseSteeringId(message)
      if (steering) this.unreadSteering.set(steering.id, { taskId: steering.taskId, message })
    }
    const removed = this.#inbox[data.target].splice(data.start, data.removedCount ?? 0, ...data.inserted)
    if (data.outcome !== 'canceled' && !this.#hasStepStarted) this.initialMessages.push(...removed)
    return removed
  }
}
