import type { ContextUsage } from '../../../shared/sessions.ts'
import { canSee } from '../../auth/caller.ts'
import { isIsolated } from '../../utils/paths.ts'
import { truncateStart } from '../../utils/text.ts'
import type { Task } from '../../tasks/task.ts'
import { findOpenTurn, type Digest } from '../../sessions/digest.ts'
import type { SessionView } from '../../sessions/view.ts'
import type { ToolContext } from '../define.ts'

const ACTIVITY_TAIL_CHARS = 400
/** Index refresh timeout while a task runs: dsh may be busy, and latency matters more than the latest events. */
const STREAMING_TIMEOUT_MS = 20

/** `ratio` is the percentage of the context window in use. */
export function toContextView(usage: ContextUsage | null) {
  return usage && { ...usage, ratio: usage.window && Math.round((usage.tokens / usage.window) * 1000) / 10 }
}

export function toModelView({ model }: Pick<SessionView, 'model'>) {
  return model.model === undefined ? undefined : model
}

export function toModeView({ mode }: SessionView, { catalogs }: Pick<ToolContext, 'catalogs'>) {
  const permission = catalogs.last?.permissions.find(
    ({ sandbox, approval }) => sandbox === mode.sandbox && approval === mode.approval,
  )
  return { ...mode, permissionPreset: permission?.id }
}

export function toSessionRow(session: SessionView, context: ToolContext) {
  const { sessionId } = session
  const agent = context.liveSessions.get(sessionId)
  return {
    sessionId,
    createdAt: session.createdAt,
    title: session.title,
    node: context.cluster?.nodeName,
    cwd: session.cwd,
    isolated: isIsolated(session) || undefined,
    parentSessionId: session.parentSessionId,
    subagent: session.subagent || undefined,
    source: agent ? (agent.held ? 'pool' : 'live') : 'persisted',
    agentPreset: session.mode.preset,
    model: toModelView(session),
    mode: toModeView(session, context),
    context: toContextView(context.sessions.getContextUsage(sessionId)),
  }
}

/** Lists the session's unfinished tasks that are visible to the caller, oldest first. Tokens can share a session. */
export function listOwnTasks(sessionId: string, { tasks, caller }: ToolContext): Task[] {
  return tasks.listUnfinishedInSession(sessionId).filter((task) => canSee(caller, task))
}

export function findRunningTask(sessionId: string, { tasks }: ToolContext): Task | undefined {
  return tasks.listUnfinishedInSession(sessionId).find(({ status }) => status === 'running')
}

/** Whether the caller's running task has a pending prompt. False while the task is stopping. */
export function hasOwnPrompt(sessionId: string, context: ToolContext): boolean {
  const task = findRunningTask(sessionId, context)
  return task?.stop === null && canSee(context.caller, task) && context.tasks.listPrompts(task).length > 0
}

/** dsh reports agent state with a delay, so this cross-checks it against `digest` and the task's turn status. */
export function findRunningTurn(sessionId: string, digest: Digest, context: ToolContext) {
  const reportedTurn = context.liveSessions.get(sessionId)?.openTurn
  if (reportedTurn && reportedTurn.turn > (digest.ended?.turn ?? 0)) return reportedTurn
  const task = findRunningTask(sessionId, context)
  const isRunning = context.host.isUp && task && context.tasks.getTurnStatus(task.id)?.state === 'running'
  return isRunning ? findOpenTurn(digest) : undefined
}

/** Returns the time that the indexed log must cover to include the activity of the session's tasks. */
export function getLastTaskActivity(sessionId: string, context: ToolContext): number {
  const { tasks, sessions } = context
  const task = findRunningTask(sessionId, context)
  const turn = (task && tasks.getTurnStatus(task.id)?.turn) ?? 0
  if (turn > (sessions.getDigest(sessionId).started?.turn ?? 0)) return Date.now()
  return task?.startedAt ?? tasks.findLatestInSession(sessionId)?.finishedAt ?? 0
}

export async function toActivityView(sessionId: string, context: ToolContext) {
  const { session, staleNote } = await readSession(sessionId, context)
  const digest = context.sessions.getDigest(sessionId)
  const task = findRunningTask(sessionId, context)
  const text = (task && context.tasks.getTurnStatus(task.id)?.tail) || digest.lastText
  return {
    sessionId,
    active: findRunningTurn(sessionId, digest, context) !== undefined,
    turns: digest.started?.turn ?? 0,
    totalEvents: session.eventCount,
    lastTool: digest.lastTool,
    lastEventTime: digest.lastEventTime,
    assistantTail: text && truncateStart(text, ACTIVITY_TAIL_CHARS),
    note: staleNote,
  }
}

/** Lists the caller's sessions that have a live agent in dsh. */
export async function toAgentsView(context: ToolContext) {
  const { liveSessions, sessions, caller } = context
  const lookups = liveSessions.listAll().map(({ sessionId }) => sessions.find(caller, sessionId))
  const agents = (await Promise.all(lookups))
    .filter((session) => session !== undefined)
    .map(({ sessionId, cwd, mode, model }) => ({
      sessionId,
      cwd,
      preset: mode.preset,
      model,
      activeTurn: findRunningTurn(sessionId, sessions.getDigest(sessionId), context) !== undefined,
    }))
  return { total: agents.length, agents }
}

/** Returns the session after refreshing its indexed log up to the latest turn boundary. */
export async function readSession(sessionId: string, context: ToolContext) {
  const { sessions, caller } = context
  return sessions.read(await sessions.require(caller, sessionId), {
    since: getLastTaskActivity(sessionId, context),
    timeoutMs: findRunningTask(sessionId, context) && STREAMING_TIMEOUT_MS,
  })
}
