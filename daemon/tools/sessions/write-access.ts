import { canSee } from '../../auth/caller.ts'
import { requireMode } from '../../auth/sandbox-limit.ts'
import { AppError } from '../../../shared/errors.ts'
import type { SessionView } from '../../sessions/view.ts'
import type { ToolContext } from '../define.ts'

export function rejectSubagent({ subagent, parentSessionId }: SessionView): void {
  if (!subagent) return
  throw new AppError(
    'invalid_input',
    `This is a subagent's session, which only its parent can drive. Use the parent session, ${parentSessionId}.`,
  )
}

/** Returns the session if the caller may read it and send input to its agent. */
export async function requireWritableSession(sessionId: string, context: ToolContext): Promise<SessionView> {
  const { sessions, directories, caller, config } = context
  const { session } = await sessions.read(await sessions.require(caller, sessionId))
  rejectSubagent(session)
  requireMode(caller, session.mode, config())
  // A session created in dsh can have a cwd forbidden to tasks, such as a parent of the sidecar's home.
  if (session.owner === null) directories.resolveWritable(caller, session.cwd)
  return session
}

/** Tokens can share a session created in dsh, but may not send input to another's task or change its model. */
export function rejectOtherTokensTask(sessionId: string, { tasks, caller }: ToolContext): void {
  if (tasks.listUnfinishedInSession(sessionId).every((task) => canSee(caller, task))) return
  throw new AppError(
    'conflict',
    "Another token's task is using this session. Queue yours behind it with agent_run and this sessionId.",
  )
}

/** Opens the session's agent and runs `write`, a bridge call that flushes the session to disk. */
export async function writeToSession<T>(
  session: SessionView,
  { agents, store, registry }: ToolContext,
  write: Parameters<typeof agents.withAgent<T>>[1],
): Promise<T> {
  const result = await agents.withAgent(session.sessionId, write)
  if (!session.stored) await store.write(() => registry.markStored(session.sessionId))
  return result
}
