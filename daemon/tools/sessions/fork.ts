import { z } from 'zod'
import { ModelChoice } from '../../../shared/sessions.ts'
import { AppError } from '../../../shared/errors.ts'
import { isIsolated } from '../../utils/paths.ts'
import { createSessionId } from '../../sessions/ids.ts'
import { defineTool } from '../define.ts'
import { createNameSchema } from '../fields.ts'
import { requireWritableSession } from './write-access.ts'

export const sessionFork = defineTool({
  name: 'session_fork',
  title: 'Fork a session',
  description:
    'Copy a conversation into a new session. The copy ends at a finished turn, and has the same directory, model and mode. Files are neither copied nor rolled back.',
  scope: 'run',
  effect: { repeatable: false, destructive: false },
  audit: true,
  input: z.strictObject({
    sessionId: createNameSchema(),
    turn: z.int().min(1).optional().describe('The last turn to keep. Default: the last finished one.'),
    title: createNameSchema().optional(),
  }),
  async handler({ sessionId, turn, title }, context) {
    const { sessions, host, store, registry, agents, caller } = context
    const source = await requireWritableSession(sessionId, context)
    if (isIsolated(source)) {
      throw new AppError(
        'invalid_input',
        'An isolated session cannot be forked, because its clone cannot be shared. Continue it, or start another with isolate.',
      )
    }
    const forkId = createSessionId()
    const model = ModelChoice.safeParse(source.model).data
    const forked = await host.call('session.fork', { sessionId, forkId, turn, model })
    const record = {
      ...source,
      sessionId: forkId,
      owner: source.owner ?? caller.identity,
      title: undefined,
      pooled: false,
      stored: true,
      createdAt: Date.now(),
    }
    await store.write(() => registry.upsert(record))
    if (title !== undefined)
      await agents.withAgent(forkId, () => host.call('session.rename', { sessionId: forkId, title }))
    await sessions.notifyChanged(record)
    return {
      sessionId: forkId,
      parentSessionId: sessionId,
      turn: forked.turn,
      cwd: source.cwd,
      next: 'Continue the fork with agent_run or session_send and this sessionId.',
    }
  },
})
