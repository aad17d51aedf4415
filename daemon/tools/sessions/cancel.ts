import { z } from 'zod'
import { canSee } from '../../auth/caller.ts'
import { defineTool } from '../define.ts'
import { createNameSchema } from '../fields.ts'
import { rejectSubagent } from './write-access.ts'
import { listOwnTasks, readSession, findRunningTask, findRunningTurn } from './views.ts'

export const sessionCancel = defineTool({
  name: 'session_cancel',
  title: "Cancel a session's work",
  description:
    "Stop a session's running turn, yours or a person's. Its queued messages are dropped. Changed files stay changed, and the session stays usable.",
  scope: 'run',
  effect: { repeatable: false, destructive: true },
  audit: true,
  input: z.strictObject({
    sessionId: createNameSchema(),
    keepInbox: z.boolean().default(false).describe('True keeps queued messages, which then run.'),
  }),
  async handler({ sessionId, keepInbox }, context) {
    const { sessions, tasks, host, caller } = context
    const session = await sessions.find(caller, sessionId)
    if (!session)
      return {
        sessionId,
        live: false,
        cancelled: false,
        note: 'session not found; session_list has the ids.',
      }
    rejectSubagent(session)
    await (findRunningTask(sessionId, context)
      ? readSession(sessionId, context)
      : sessions.refreshAgent(session))
    const isLive = context.liveSessions.get(sessionId) !== undefined
    const openTurn = findRunningTurn(sessionId, sessions.getDigest(sessionId), context)
    const runningTask = findRunningTask(sessionId, context)
    const isTaskTurn = runningTask !== undefined && tasks.getTurnStatus(runningTask.id)?.state !== 'pending'
    const isOtherTokensTask = runningTask !== undefined && !canSee(caller, runningTask)
    const ownTasks = listOwnTasks(sessionId, context).slice(0, keepInbox ? 1 : undefined)
    // keepInbox also keeps a task that is queued behind a turn that the caller did not start.
    const tasksToCancel = keepInbox && openTurn && !(isTaskTurn && !isOtherTokensTask) ? [] : ownTasks
    await tasks.cancelAll(tasksToCancel, caller.name)
    const canAbort = isLive && !(isOtherTokensTask && isTaskTurn)
    if (canAbort && !(isTaskTurn && keepInbox))
      await host.call('session.abort', { sessionId, keepInbox: keepInbox || isOtherTokensTask })

    if (!canAbort && tasksToCancel.length === 0) {
      const note = isOtherTokensTask
        ? "Another token's task is running here, and was not cancelled."
        : 'Nothing is running here.'
      return { sessionId, live: isLive, cancelled: false, note }
    }
    return {
      sessionId,
      live: isLive,
      cancelled: true,
      keepInbox,
      openTurn: openTurn ? { turn: openTurn.turn, startedSeq: openTurn.startedSeq } : null,
      taskIds: tasksToCancel.map(({ id }) => id),
      note: openTurn || tasksToCancel.length > 0 ? 'The work is being stopped.' : 'No turn was running.',
      next: 'Call session_wait with until "idle" to see it stop.',
    }
  },
})
