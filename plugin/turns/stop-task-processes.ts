import { setImmediate } from 'node:timers/promises'
import { requireService, logWarning } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import type { Message } from '../dsh/events.ts'
import { isUserRequest } from '../dsh/messages.ts'
import { abortTurn, stopSubagent } from '../dsh/versions.ts'
import { takeFirstChars } from '../text.ts'
import { wakeAgent } from './message-delivery.ts'
import type { TurnMonitor } from './turn-monitor.ts'

/**
 * Drops owned input until the returned function is called. When a subagent ends, dsh notifies the parent and
 * starts a turn in one call; dsh's own way to prevent that disables new subagents permanently.
 */
function suppressOwnedInput({ agent, tracker }: TurnMonitor): () => void {
  const restorers = (['followup', 'steer'] as const).map((method) => {
    const descriptor = Object.getOwnPropertyDescriptor(agent, method)
    const send = agent[method].bind(agent)
    agent[method] = (message: Message) => {
      if (!tracker.ownsMessage(message)) send(message)
    }
    return () =>
      descriptor ? Reflect.defineProperty(agent, method, descriptor) : Reflect.deleteProperty(agent, method)
  })
  return () => restorers.forEach((restore) => restore())
}

/** Stops a message's queued input, goal, turn, subagents and background jobs. Returns what was still running. */
export async function stopTaskProcesses(ctx: Context, monitor: TurnMonitor): Promise<string[]> {
  const { agent, tracker, subagents } = monitor
  const stoppedWork = new Set<string>()
  const restoreInput = suppressOwnedInput(monitor)
  try {
    for (;;) {
      for (const { id } of monitor.listQueuedMessages()) agent.inbox.remove(id)
      const goal = monitor.hasGoal && requireService(ctx, 'goals').get(agent)
      if (goal) {
        requireService(ctx, 'goals').clear(agent, goal)
        stoppedWork.add('goal')
      }
      const jobs = monitor.listBackgroundJobs()
      if (!tracker.isRunning && subagents.size === 0 && jobs.length === 0) break

      for (const id of subagents.keys()) stoppedWork.add(`subagent: ${id}`)
      for (const { kind, label } of jobs)
        if (kind !== 'subagent') stoppedWork.add(`command: ${takeFirstChars(label, 200)}`)
      if (tracker.isRunning) abortTurn(agent, 'user', true)
      await Promise.all([
        ...jobs.map((job) => job.kill()),
        ...[...subagents.values()].map((child) => stopSubagent(ctx, child).catch(logWarning)),
      ])
      if (tracker.isRunning || subagents.size > 0) await monitor.waitForChange()
    }
  } finally {
    restoreInput()
  }
  // dsh does not start a queued web UI message after an aborted or failed turn.
  if (tracker.ending && tracker.ending.kind !== 'completed' && agent.inbox.nextTurn.some(isUserRequest)) {
    // The agent becomes idle just after `turn/end` is logged.
    await setImmediate()
    wakeAgent(agent)
  }
  return [...stoppedWork]
}
