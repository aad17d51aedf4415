import { z } from 'zod'
import { canSee } from '../../auth/caller.ts'
import { defineReadOnlyTool, type ToolContext } from '../define.ts'
import { createNameSchema, createWaitMsSchema } from '../fields.ts'
import { withProgress } from '../progress.ts'
import { formatProgressLine, getElapsedMs } from '../tasks/views.ts'
import { getSessionStatus } from './status.ts'
import { hasOwnPrompt, listOwnTasks, readSession, findRunningTask, findRunningTurn } from './views.ts'
import { waitInSession } from './watch.ts'

const Until = z.enum(['turn-end', 'idle', 'input'])

/** A task's turn counts as ended only when the task finishes, since a failed verify command can start a retry. */
function hasTurnEnded(sessionId: string, turn: number, context: ToolContext): boolean {
  const { ended } = context.sessions.getDigest(sessionId)
  if (!ended || ended.turn < turn) return false
  const task = findRunningTask(sessionId, context)
  if (!task || (task.startedAt ?? 0) >= ended.time) return true
  return context.tasks.getTurnStatus(task.id)?.state === 'pending'
}

/** Builds the predicate for `until` from the session's current state. */
function createWaitPredicate(
  sessionId: string,
  until: z.infer<typeof Until>,
  sinceTurn: number | undefined,
  context: ToolContext,
): () => boolean {
  const { sessions, tasks, caller } = context
  const getRunningTurn = () => findRunningTurn(sessionId, sessions.getDigest(sessionId), context)?.turn
  if (until === 'input') return () => false
  if (until === 'idle')
    return () => tasks.listUnfinishedInSession(sessionId).length === 0 && getRunningTurn() === undefined
  if (sinceTurn !== undefined) return () => hasTurnEnded(sessionId, sinceTurn, context)

  const ownTask = listOwnTasks(sessionId, context).at(-1)
  if (ownTask) return () => tasks.events.find(ownTask.id)?.finishedAt !== null
  const openTurn = getRunningTurn()
  // A turn aborted in dsh may have no `turn/end` event.
  if (openTurn !== undefined) return () => getRunningTurn() !== openTurn
  const latestTask = tasks.findLatestInSession(sessionId)
  if (latestTask && canSee(caller, latestTask)) return () => true
  const nextTurn = (sessions.getDigest(sessionId).ended?.turn ?? 0) + 1
  return () => hasTurnEnded(sessionId, nextTurn, context)
}

export const sessionWait = defineReadOnlyTool({
  name: 'session_wait',
  title: 'Wait for a session',
  description:
    'Wait up to 45 s for a session, and return its status. It waits for the work that you sent, or else for the open or next turn. ' +
    'A prompt ends the wait early. If timeout is true, call it again.',
  input: z.strictObject({
    sessionId: createNameSchema(),
    until: Until.default('turn-end').describe('idle: nothing is left to run. input: a prompt is pending.'),
    timeoutMs: createWaitMsSchema(),
    sinceTurn: z
      .int()
      .min(1)
      .optional()
      .describe('With turn-end: wait for the end of this turn or a later one.'),
  }),
  async handler({ sessionId, until, timeoutMs, sinceTurn }, context) {
    const { tasks, liveSessions } = context
    // Set before the log read, which can be slow and counts toward the client's own timeout.
    const deadline = Date.now() + timeoutMs
    const { session } = await readSession(sessionId, context)
    if (tasks.listUnfinishedInSession(sessionId).length === 0) await context.sessions.refreshAgent(session)
    const startedAt = Date.now()
    const isConditionMet = createWaitPredicate(sessionId, until, sinceTurn, context)
    const isInactive = () =>
      !liveSessions.get(sessionId) && tasks.listUnfinishedInSession(sessionId).length === 0
    const needsOperator = tasks.watchAccountFailures()
    const isHeld = () => listOwnTasks(sessionId, context).slice(0, 1).some(needsOperator)
    const isDone = () => isInactive() || hasOwnPrompt(sessionId, context) || isHeld() || isConditionMet()
    const formatLine = () => {
      const [task] = listOwnTasks(sessionId, context)
      return task ? formatProgressLine(task, context) : `waiting for ${until}`
    }
    const wait = () => waitInSession(sessionId, isDone, deadline - startedAt, context)

    const isAlreadyDone = isDone()
    const hasTimedOut = !isAlreadyDone && !(await withProgress(formatLine, wait, context))
    const waitedMs = isAlreadyDone ? 0 : Date.now() - startedAt
    const status = await getSessionStatus(sessionId, context)
    return {
      sessionId,
      live: status.live,
      until,
      timeout: hasTimedOut,
      waitedMs,
      elapsedMs: listOwnTasks(sessionId, context).map(getElapsedMs)[0],
      reason: isInactive() ? 'The session is not live and has no work waiting.' : undefined,
      note: status.note,
      status,
      next: hasTimedOut ? 'The wait timed out; any work continues. Call session_wait again.' : status.next,
    }
  },
})
