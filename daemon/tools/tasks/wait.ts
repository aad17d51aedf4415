import type { ToolContext } from '../define.ts'
import { withProgress } from '../progress.ts'
import { formatProgressLine } from './views.ts'

/** Waits until one of the tasks finishes or has a pending prompt. Returns false on timeout. */
export function waitWithProgress(ids: string[], timeoutMs: number, context: ToolContext): Promise<boolean> {
  const { tasks, signal, caller } = context
  const formatLine = () => {
    const task = ids.length === 1 ? tasks.events.find(ids[0] ?? '') : undefined
    return task ? formatProgressLine(task, context) : `waiting for the first of ${ids.length} tasks`
  }
  const wait = () => tasks.waitForAny(ids, { timeoutMs, signal: AbortSignal.any([signal, caller.signal]) })
  return withProgress(formatLine, wait, context)
}
