import { z } from 'zod'
import { AppError } from '../../../shared/errors.ts'
import { isFinished } from '../../tasks/task.ts'
import { defineTool } from '../define.ts'
import { createNameSchema, createWaitMsSchema } from '../fields.ts'
import { toTaskView } from './results.ts'
import { waitWithProgress } from './wait.ts'

export const sessionCompact = defineTool({
  name: 'session_compact',
  title: 'Compact a session',
  scope: 'run',
  effect: { repeatable: false, destructive: true },
  description:
    "Replace an idle session's early history with a summary. That frees its context. If it takes over 45 s, call task_wait with the taskId.",
  input: z.strictObject({ sessionId: createNameSchema(), timeoutMs: createWaitMsSchema() }),
  async handler({ sessionId, timeoutMs }, context) {
    const { tasks, sessions, liveSessions, caller } = context
    const session = await sessions.require(caller, sessionId)
    // dsh's turn-end notification is delayed, and this call often directly follows a turn.
    if (liveSessions.get(sessionId)?.running) await sessions.refreshAgent(session)
    if (liveSessions.get(sessionId)?.running || tasks.listUnfinishedInSession(sessionId).length > 0) {
      throw new AppError(
        'session_busy',
        `compact failed (busy): the session has work in progress. Call session_wait with until "idle", then try again.`,
        { busy: true },
      )
    }
    const { id } = (await tasks.compact(caller, sessionId)).task
    await waitWithProgress([id], timeoutMs, context)
    const task = tasks.require(caller, id)
    if (!isFinished(task) || task.status === 'done') return toTaskView(task, 'summary', context)
    const cause = task.error ?? 'it was stopped, and the session can be used as before.'
    const isBusy = task.errorCode === 'session_busy'
    const message = isBusy ? cause : `compact failed (${task.status}): ${cause}`
    throw new AppError(task.errorCode ?? 'operation_failed', message, { taskId: id, sessionId, busy: isBusy })
  },
})
