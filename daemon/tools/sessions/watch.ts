import { yieldIfBusy } from '../../utils/event-loop.ts'
import { waitUntil } from '../../utils/timers.ts'
import type { Task } from '../../tasks/task.ts'
import type { ToolContext } from '../define.ts'

/** Evaluates `predicate` after changes to the session or its tasks. Returns false on timeout or abort. */
export function waitInSession(
  sessionId: string,
  predicate: () => boolean,
  timeoutMs: number,
  { sessions, tasks, providers, signal, caller }: ToolContext,
): Promise<boolean> {
  const subscribe = (listener: () => void) => {
    // One commit can change many tasks, and `predicate` can read the session's whole queue.
    let isScheduled = false
    const onSessionChanged = (changedId: string) => {
      if (changedId !== sessionId || isScheduled) return
      isScheduled = true
      void yieldIfBusy().then(() => {
        isScheduled = false
        listener()
      })
    }
    const onTaskChanged = (task: Task) => onSessionChanged(task.sessionId)
    sessions.on('changed', onSessionChanged)
    tasks.events.on('changed', onTaskChanged)
    providers.on('changed', listener)
    return () => {
      providers.off('changed', listener)
      sessions.off('changed', onSessionChanged)
      tasks.events.off('changed', onTaskChanged)
    }
  }
  return waitUntil(predicate, { timeoutMs, subscribe, signal: AbortSignal.any([signal, caller.signal]) })
}
