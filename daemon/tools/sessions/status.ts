import { z } from 'zod'
import type { Ending } from '../../../shared/sessions.ts'
import { canSee } from '../../auth/caller.ts'
import { truncateEnd } from '../../utils/text.ts'
import type { Task } from '../../tasks/task.ts'
import { findOpenTurn, type Digest } from '../../sessions/digest.ts'
import { defineReadOnlyTool, type ToolContext } from '../define.ts'
import { createNameSchema } from '../fields.ts'
import { toEvidenceView } from '../tasks/results.ts'
import { toPromptViews, toStatusView } from '../tasks/views.ts'
import {
  toContextView,
  hasOwnPrompt,
  toModelView,
  toModeView,
  listOwnTasks,
  readSession,
  findRunningTask,
  findRunningTurn,
} from './views.ts'

const MAX_FIELD_CHARS = 2000

const NEXT_STEPS = {
  waiting_input: 'Answer with prompt_respond, then call session_wait.',
  running: 'Call session_wait to wait for it, or session_tail to watch.',
  queued: 'The work is saved, and starts when dsh reconnects. Call session_wait.',
  interrupted: 'The last turn was interrupted. Call session_send to continue it.',
  idle: undefined,
}

function toEndingView({ kind, code, message }: Ending) {
  const hasDetail = (code ?? message) !== undefined
  const detail = hasDetail ? { code, message: message && truncateEnd(message, MAX_FIELD_CHARS) } : undefined
  return kind === 'error' ? { kind, error: detail } : { kind, cause: detail }
}

/** The queue is in the daemon, so a session with tasks not yet sent to dsh is not idle. */
function getPhase(sessionId: string, digest: Digest, context: ToolContext): keyof typeof NEXT_STEPS {
  const { tasks, host, liveSessions } = context
  const task = findRunningTask(sessionId, context)
  if (tasks.listUnfinishedInSession(sessionId).length > 0) {
    if (!host.isUp) return task ? 'interrupted' : 'queued'
    return hasOwnPrompt(sessionId, context) ? 'waiting_input' : 'running'
  }
  if (findRunningTurn(sessionId, digest, context)) return 'running'
  // dsh logs the `interrupted` ending only when it resumes the session; until then the turn is open.
  if (findOpenTurn(digest)) return liveSessions.get(sessionId) ? 'idle' : 'interrupted'
  return digest.ended?.ending.kind === 'interrupted' ? 'interrupted' : 'idle'
}

/** Returns the caller's unfinished task, else the latest task, unless a turn started after it finished. */
function findCurrentTask(sessionId: string, digest: Digest, context: ToolContext): Task | undefined {
  const task = listOwnTasks(sessionId, context)[0] ?? context.tasks.findLatestInSession(sessionId)
  if (!task || !canSee(context.caller, task)) return undefined
  return (digest.started?.time ?? 0) > (task.finishedAt ?? Infinity) ? undefined : task
}

export async function getSessionStatus(sessionId: string, context: ToolContext) {
  const { session, staleNote } = await readSession(sessionId, context)
  const digest = context.sessions.getDigest(sessionId)
  const phase = getPhase(sessionId, digest, context)
  const runningTurn = findRunningTurn(sessionId, digest, context)
  const openTurn = runningTurn ?? (phase === 'interrupted' ? findOpenTurn(digest) : undefined)
  const isLive = context.liveSessions.get(sessionId) !== undefined
  const task = findCurrentTask(sessionId, digest, context)
  const taskStatus = task && toStatusView(task, context)
  // Until the task's turn starts, `digest.summary` belongs to an earlier turn.
  const isSummaryCurrent =
    !task || task.finishedAt !== null || (digest.started?.time ?? 0) >= (task.startedAt ?? Infinity)
  const summary = isSummaryCurrent ? digest.summary : undefined
  const truncateField = (text?: string) => (text === undefined ? null : truncateEnd(text, MAX_FIELD_CHARS))
  const hasFailed = phase === 'idle' && digest.ended && digest.ended.ending.kind !== 'completed'
  return {
    sessionId,
    live: isLive,
    source: isLive ? 'live' : 'persisted',
    cwd: session.cwd,
    title: session.title,
    model: toModelView(session),
    mode: toModeView(session, context),
    agentStatus: isLive ? (runningTurn ? 'running' : 'idle') : undefined,
    phase,
    openTurn: openTurn ? { turn: openTurn.turn, startedSeq: openTurn.startedSeq } : null,
    lastTurn: digest.ended ? { turn: digest.ended.turn, reason: toEndingView(digest.ended.ending) } : null,
    prompts: task ? toPromptViews(task, context) : [],
    context: toContextView(context.sessions.getContextUsage(sessionId)),
    logEvents: session.eventCount,
    changes: truncateField(summary?.changes),
    verification: truncateField(summary?.verification),
    leftovers: truncateField(summary?.leftovers),
    lastText: digest.lastText ?? '',
    task: taskStatus && {
      taskId: taskStatus.taskId,
      status: taskStatus.status,
      phase: taskStatus.phase,
      waitingFor: taskStatus.waitingFor,
      outage: taskStatus.outage,
      cancelRequested: taskStatus.cancelRequested,
      error: taskStatus.error,
      errorCode: taskStatus.errorCode,
    },
    evidence: task && toEvidenceView(task, 'summary', context),
    note: staleNote,
    next:
      taskStatus?.next ??
      (hasFailed
        ? 'The last turn did not complete; see lastTurn. session_send continues.'
        : NEXT_STEPS[phase]),
  }
}

export const sessionStatus = defineReadOnlyTool({
  name: 'session_status',
  title: "Check a session's status",
  description:
    "A session's phase, pending prompts and last turn. Includes the agent's own summary, and the last task's measured evidence. It never waits.",
  input: z.strictObject({ sessionId: createNameSchema() }),
  handler: ({ sessionId }, context) => getSessionStatus(sessionId, context),
})
