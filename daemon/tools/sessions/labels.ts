import { z } from 'zod'
import { AppError } from '../../../shared/errors.ts'
import { quoteValue } from '../../utils/parse.ts'
import { isIsolated } from '../../utils/paths.ts'
import { defineTool } from '../define.ts'
import { createNameSchema, createPathSchema } from '../fields.ts'
import { rejectSubagent, writeToSession } from './write-access.ts'

export const renameSession = defineTool({
  name: 'rename_session',
  title: 'Rename a session',
  description: "Set a session's title. session_list and dsh's web UI show it.",
  scope: 'run',
  effect: { repeatable: true, destructive: true },
  audit: true,
  input: z.strictObject({ sessionId: createNameSchema(), title: createNameSchema() }),
  async handler(args, context) {
    const { sessions, host, caller } = context
    const session = await sessions.require(caller, args.sessionId)
    rejectSubagent(session)
    const { title } = await writeToSession(session, context, () => host.call('session.rename', args))
    await sessions.notifyChanged(session)
    return { ok: true, sessionId: args.sessionId, title }
  },
})

export const attachSession = defineTool({
  name: 'attach_session',
  title: 'Attach a session to its workspace',
  description:
    "Group a session under its directory in dsh's web UI. Sessions used through this server are grouped already.",
  scope: 'run',
  effect: { repeatable: true, destructive: false },
  audit: true,
  input: z.strictObject({
    sessionId: createNameSchema(),
    path: createPathSchema()
      .optional()
      .describe("It must be the session's own directory, which is the default."),
  }),
  async handler({ sessionId, path }, { sessions, directories, host, caller }) {
    const session = await sessions.require(caller, sessionId)
    rejectSubagent(session)
    const workspacePath = directories.resolve(caller, path ?? session.cwd)
    if (workspacePath !== session.workdir) {
      const reason = isIsolated(session)
        ? 'an isolated session works in its own clone, and stays grouped under that.'
        : `the session's directory is ${quoteValue(session.cwd)}, not ${quoteValue(workspacePath)}. Omit path.`
      throw new AppError('invalid_input', `attach failed: ${reason}`)
    }
    const { workspaceId, attached } = await host.call('workspace.attach', { sessionId, path: workspacePath })
    if (attached) await sessions.notifyChanged(session)
    return {
      sessionId,
      workspaceId,
      workspacePath,
      attached,
      note: attached ? undefined : 'It was already attached.',
    }
  },
})
