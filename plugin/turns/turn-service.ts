import { join } from 'node:path'
import { setImmediate } from 'node:timers/promises'
import type { Params } from '../../shared/bridge.ts'
import { AppError } from '../../shared/errors.ts'
import { getTaskStateDirectory } from '../../shared/sandbox.ts'
import type { TurnRef, TurnReport, TurnStatus } from '../../shared/turns.ts'
import type { CommandRunner } from '../command-runner.ts'
import { getLiveAgent, requireService } from '../dsh/access.ts'
import type { Agent, Context } from '../dsh/api.ts'
import { createInjectedMessage, createSteeringMessage } from '../dsh/messages.ts'
import { isSessionNotFoundError } from '../dsh/versions.ts'
import type { ProcessTracker } from '../process-tracker.ts'
import { RequestDeduplicator } from '../request-deduplicator.ts'
import { TaskSandbox } from '../sandbox/task-sandbox.ts'
import type { AgentManager } from '../sessions/agent-manager.ts'
import type { SessionLogs } from '../sessions/session-logs.ts'
import { deliverMessage } from './message-delivery.ts'
import { stopTaskProcesses } from './stop-task-processes.ts'
import type { TurnMonitorRegistry } from './turn-monitor-registry.ts'
import { DISCARDED_ENDING } from './turn-monitor.ts'
import { TurnStatistics } from './turn-statistics.ts'

const MAX_STOPPED_ENTRIES = 50

/** A task that starts again in a new session repeats its message ids. */
const getStopKey = ({ sessionId, messageId }: TurnRef) => `${sessionId}/${messageId}`

/** Implements `turn.start`, `turn.stop` and `session.post`. `realHome` is the home with symlinks resolved. */
export function createTurnService(
  ctx: Context,
  realHome: string,
  agents: AgentManager,
  commands: CommandRunner,
  logs: SessionLogs,
  monitors: TurnMonitorRegistry,
  processes: ProcessTracker,
) {
  const stopRequests = new RequestDeduplicator<{ report: TurnReport; status: TurnStatus }>()

  async function flushLog({ session }: Agent): Promise<void> {
    if (!(await requireService(ctx, 'sessions').flush(session)))
      throw new AppError('operation_failed', 'Session persistence is disabled in this dsh profile.')
  }

  async function startTurn(params: Params<'turn.start'>): Promise<TurnStatus> {
    const { sessionId, taskId, prelude, policy } = params
    // A `turn.start` that arrives after `turn.stop` must not deliver the message.
    const stopRequest = stopRequests.get(getStopKey(params))
    if (stopRequest) return (await stopRequest).status

    const monitor = await agents.withAgent({ sessionId }, async (agent) => {
      const monitor = await monitors.getOrCreate(params, agent)
      monitor.prelude = prelude && { ...prelude, taskId }
      monitor.toolRules = params.toolRules
      const stateDirectory = getTaskStateDirectory(realHome, taskId)
      const spillDirectory = (monitor.spillDirectory = join(stateDirectory, 'spill'))
      monitor.sandbox ??=
        policy && new TaskSandbox({ policy, stateDirectory, spillDirectory }, () => monitor.notifyChange())
      deliverMessage(monitor, logs.getState(agent.session), params.text)
      return monitor
    })
    // Deferred, so that this flush shares a write with dsh's flush before the model request.
    await setImmediate()
    await flushLog(monitor.agent)
    // Its worker starts while the model responds.
    if (prelude) commands.prepare(prelude)
    return monitor.getStatus()
  }

  async function stopAndReport(ref: TurnRef, agent: Agent) {
    const wasMonitored = monitors.findByRef(ref) !== undefined
    const monitor = await monitors.getOrCreate(ref, agent)
    const { statistics } = monitor.tracker
    monitor.isStopping = true
    // If the message was already stopped, the task's running commands belong to a later phase.
    const [stoppedWork] = await Promise.all([
      stopTaskProcesses(ctx, monitor),
      wasMonitored && commands.cancelByTask(ref.taskId),
    ])
    const { commandLines: orphans = [], warnings: sandboxHints } = (await monitor.sandbox?.stop()) ?? {}
    if (statistics.toolCallCount > 0 && monitor.sandbox?.hasUnconfinedProcess !== false)
      orphans.push(...(await processes.killByOwner(monitor.processOwnerId)))
    await flushLog(agent)
    monitors.remove(monitor)
    stoppedWork.push(...orphans.map((commandLine) => `process: ${commandLine}`))
    const stopped = stoppedWork.slice(0, MAX_STOPPED_ENTRIES)
    return {
      report: { ...statistics.toReport(), sandboxHints, ending: monitor.ending, stopped },
      status: monitor.getStatus(),
    }
  }

  async function stopTurn(ref: TurnRef): Promise<TurnReport> {
    const operation = () =>
      agents.withAgent({ sessionId: ref.sessionId }, (agent) => stopAndReport(ref, agent))
    try {
      return (await stopRequests.run(getStopKey(ref), operation)).report
    } catch (error) {
      if (!isSessionNotFoundError(error)) throw error
      return { ...new TurnStatistics().toReport(), ending: DISCARDED_ENDING, stopped: [] }
    }
  }

  function postMessage({ sessionId, messageId, text, target, taskId }: Params<'session.post'>) {
    const createIdleError = () => new AppError('session_idle', `No task is running in session ${sessionId}.`)
    if (target === 'steer' && !getLiveAgent(ctx, sessionId)) throw createIdleError()
    return agents.withAgent({ sessionId }, (agent) => {
      const { messageIds } = logs.getState(agent.session)
      if (target === 'steer') {
        const monitor = monitors.findByAgent(agent)
        if (monitor?.agent !== agent || (taskId ?? monitor.ref.taskId) !== monitor.ref.taskId)
          throw createIdleError()
        const message = createSteeringMessage(monitor.ref, messageId, text)
        if (!messageIds.has(message.id)) agent.steer(message)
      } else {
        const message = createInjectedMessage(messageId, text)
        if (!messageIds.has(message.id)) agent.inbox.append(target, message)
      }
      return flushLog(agent)
    })
  }

  return { startTurn, stopTurn, postMessage }
}
