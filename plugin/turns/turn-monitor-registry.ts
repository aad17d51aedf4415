import type { TurnRef } from '../../shared/turns.ts'
import { getLiveAgent, logWarning, withErrorLogging, subscribeToEvent } from '../dsh/access.ts'
import type { Agent, Context, Session } from '../dsh/api.ts'
import type { Event, Message } from '../dsh/events.ts'
import { getExitCode } from '../dsh/exit-codes.ts'
import { isUserRequest } from '../dsh/messages.ts'
import { closeAbortedTurn, subscribeToJobChanges } from '../dsh/versions.ts'
import type { NotificationQueue } from '../rpc/notification-queue.ts'
import { getLiveLog, type SessionLogs } from '../sessions/session-logs.ts'
import { wakeAgent } from './message-delivery.ts'
import { MessageTracker } from './message-tracker.ts'
import { TurnMonitor } from './turn-monitor.ts'

const STATE_EVENTS = new Set<Event['type']>(['agent/inbox/spliced', 'turn/end', 'goal/change'])
const DELEGATING_TOOL_PATTERN = /subagent|send_message|workflow|ralph|run_code/

type Restrictions = Pick<TurnMonitor, 'toolRules' | 'sandbox'>

/** Maps agents to their `TurnMonitor`, and dispatches dsh events to the monitors. */
export class TurnMonitorRegistry {
  readonly #bySession = new Map<string, TurnMonitor[]>()
  readonly #bySubagent = new WeakMap<Session, TurnMonitor>()
  readonly #bySubagentRun = new Map<string, TurnMonitor>()
  readonly #lastRestrictions = new WeakMap<Agent, Restrictions>()
  readonly #ctx: Context
  readonly #logs: SessionLogs
  readonly #notifications: NotificationQueue

  constructor(ctx: Context, logs: SessionLogs, notifications: NotificationQueue) {
    this.#ctx = ctx
    this.#logs = logs
    this.#notifications = notifications

    subscribeToEvent(ctx, 'session/event', (session, event) =>
      this.#dispatchEvent(session, event, logs.applyEvent(session, event)),
    )
    subscribeToEvent(ctx, 'agent/assistant-stream', ({ agent, frame }) => {
      const monitor = this.findByAgent(agent)
      if (monitor?.agent === agent && frame.chunk) monitor.tracker.statistics.addChunk(frame.chunk)
      monitor?.notifyProgress()
    })
    subscribeToEvent(ctx, 'agent/status', ({ agent }) => {
      for (const monitor of this.listBySession(agent.id)) {
        const { openTurn } = logs.getState(agent.session)
        if (openTurn && agent.status === 'idle') closeAbortedTurn(agent.session, openTurn.turn)
        monitor.notifyChange()
        // dsh stops processing the inbox after an aborted or failed turn.
        if (agent.status === 'idle')
          setImmediate(
            withErrorLogging(() => !monitor.isStopping && monitor.hasQueuedTurn && wakeAgent(agent)),
          )
      }
    })
    subscribeToEvent(ctx, 'agent/created', ({ agent: { id, session } }) => {
      const { origin, parentSession } = session.header
      const monitor = origin === 'subagent' ? this.findByAgent(getLiveAgent(ctx, parentSession)) : undefined
      if (!monitor) return
      this.#bySubagent.set(session, monitor)
      if (parentSession === monitor.agent.id) monitor.tracker.subagents.set(id, { isFinished: true })
    })
    subscribeToEvent(ctx, 'agent/disposed', ({ agent }) => {
      for (const monitor of this.listBySession(agent.id)) {
        monitor.tracker.markAgentDisposed()
        monitor.notifyChange()
      }
      this.#bySession.delete(agent.id)
    })
    subscribeToEvent(ctx, 'subagent/start', ({ id }) => {
      const child = getLiveAgent(ctx, id)
      const monitor = child && this.#bySubagent.get(child.session)
      if (!monitor) return
      this.#bySubagentRun.set(id, monitor)
      monitor.subagents.set(id, child)
      monitor.notifyChange()
    })
    // `subagent/end` is emitted after the notice to the parent; `agent/disposed` is emitted before it.
    subscribeToEvent(ctx, 'subagent/end', ({ id }) => {
      const monitor = this.#bySubagentRun.get(id)
      this.#bySubagentRun.delete(id)
      monitor?.subagents.delete(id)
      monitor?.notifyChange()
    })
    subscribeToEvent(ctx, 'tools/result', ({ agent, callId }, { value }) => {
      const monitor = this.findByAgent(agent)
      const exitCode = getExitCode(value)
      if (exitCode !== undefined) monitor?.tracker.statistics.setExitCode(callId, exitCode)
      // The log records a job id late, and never for a job started by `run_code`.
      if (value?.jobId && monitor && monitor.agent === agent)
        monitor.tracker.jobs.set(value.jobId, { isFinished: false })
    })
    subscribeToJobChanges(ctx, (sessionId) => {
      for (const monitor of this.listBySession(sessionId)) monitor.notifyChange()
    })
  }

  listBySession(sessionId: string): TurnMonitor[] {
    return this.#bySession.get(sessionId) ?? []
  }

  listAll(): TurnMonitor[] {
    return [...this.#bySession.values()].flat()
  }

  findByRef({ sessionId, messageId }: TurnRef): TurnMonitor | undefined {
    return this.listBySession(sessionId).find(({ ref }) => ref.messageId === messageId)
  }

  /** Returns the monitor that owns the open turn of `agent`, or that owns `agent` as a subagent. */
  findByAgent(agent: Agent | undefined): TurnMonitor | undefined {
    return (
      agent &&
      (this.#bySubagent.get(agent.session) ??
        this.listBySession(agent.id).find(({ tracker }) => tracker.isRunning))
    )
  }

  /**
   * An injected message can start a turn that no task owns. Unless that turn includes a user request, the
   * last task's restrictions apply.
   */
  getRestrictions(agent: Agent | undefined): Restrictions | undefined {
    if (!agent) return undefined
    const owner = this.findByAgent(agent)
    if (owner) return owner
    const { origin, parentSession } = agent.session.header
    if (origin === 'subagent') return this.getRestrictions(getLiveAgent(this.#ctx, parentSession))
    const restrictions = this.listBySession(agent.id).at(-1) ?? this.#lastRestrictions.get(agent)
    return restrictions && !this.#logs.getState(agent.session).initialMessages.some(isUserRequest)
      ? restrictions
      : undefined
  }

  /** Replays the log only if the session has already received the message. */
  async getOrCreate(ref: TurnRef, agent: Agent): Promise<TurnMonitor> {
    const existingMonitor = this.findByRef(ref)
    if (existingMonitor) return existingMonitor
    // `getState` also starts state tracking for the session, which `applyEvent` requires.
    const tracker = this.#logs.getState(agent.session).messageIds.has(ref.messageId)
      ? MessageTracker.fromLog(ref.messageId, getLiveLog(agent.session))
      : new MessageTracker(ref.messageId)
    const monitor = new TurnMonitor(this.#ctx, this.#notifications, ref, agent, tracker)
    this.#bySession.set(agent.id, [...this.listBySession(agent.id), monitor])
    if ([...tracker.statistics.toolNames].some((name) => DELEGATING_TOOL_PATTERN.test(name)))
      await this.#addStoredSubagents(monitor).catch(logWarning)
    return monitor
  }

  remove(monitor: TurnMonitor): void {
    this.#lastRestrictions.set(monitor.agent, { toolRules: monitor.toolRules, sandbox: monitor.sandbox })
    const otherMonitors = this.listBySession(monitor.agent.id).filter((other) => other !== monitor)
    if (otherMonitors.length > 0) this.#bySession.set(monitor.agent.id, otherMonitors)
    else this.#bySession.delete(monitor.agent.id)
  }

  /** Lists all sessions, because the parent's log does not contain the id of every subagent. */
  async #addStoredSubagents({ agent, tracker }: TurnMonitor): Promise<void> {
    const subagents = (await this.#logs.list())
      .map(({ header }) => header)
      .filter(({ origin }) => origin === 'subagent')
    const childrenByParentId = Map.groupBy(subagents, (header) => header.parentSession)
    const descendants = (childrenByParentId.get(agent.id) ?? []).filter((child) =>
      tracker.ownsSubagent(child),
    )
    for (const { id } of descendants) {
      descendants.push(...(childrenByParentId.get(id) ?? []))
      tracker.addSubagentLog(await this.#logs.read(id))
    }
  }

  #dispatchEvent(session: Session, event: Event, removed: Message[]): void {
    const parentMonitor = this.#bySubagent.get(session)
    parentMonitor?.tracker.statistics.addAgentEvent(event, session.id)
    parentMonitor?.notifyProgress()
    for (const monitor of this.listBySession(session.id)) {
      monitor.tracker.apply(event, removed, this.#logs.getState(session))
      if (monitor.tracker.isRunning) monitor.notifyProgress()
      if (STATE_EVENTS.has(event.type)) monitor.notifyChange()
    }
  }
}
