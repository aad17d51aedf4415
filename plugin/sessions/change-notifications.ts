import { getLiveAgent, subscribeToEvent } from '../dsh/access.ts'
import type { Context, Session } from '../dsh/api.ts'
import { toSessionHeader } from './log-pages.ts'
import type { NotificationQueue } from '../rpc/notification-queue.ts'
import type { AgentManager } from './agent-manager.ts'

/** Sends `session.changed` for every session, including those that the sidecar did not create. */
export function publishSessionChanges(
  ctx: Context,
  agents: AgentManager,
  notifications: NotificationQueue,
): void {
  const lastSeqs = new WeakMap<Session, number>()
  const publishChange = (session: Session) =>
    notifications.enqueue('session.changed', session.id, 'throttled', () => {
      const agent = getLiveAgent(ctx, session.id)
      const lastSeq = lastSeqs.get(agent?.session ?? session)
      return {
        header: toSessionHeader(session.header),
        live: agent ? agents.describeAgent(agent) : null,
        lastSeq,
      }
    })
  subscribeToEvent(ctx, 'session/event', (session, { type, seq }) => {
    if (type === 'assistant/chunk') return
    lastSeqs.set(session, seq)
    publishChange(session)
  })
  for (const eventName of ['agent/created', 'agent/status', 'agent/disposed'] as const) {
    subscribeToEvent(ctx, eventName, ({ agent }) => publishChange(agent.session))
  }
}
