import type { Agent } from '../dsh/api.ts'
import { isInjectedMessage, createSteeringMessage, extractText, createUserMessage } from '../dsh/messages.ts'
import type { SessionState } from '../sessions/session-state.ts'
import type { TurnMonitor } from './turn-monitor.ts'

/** Makes an idle agent process its inbox. Resending the last message preserves the order. */
export function wakeAgent(agent: Agent): void {
  const lastMessage = agent.inbox.nextTurn.findLast(({ source }) => source.kind !== 'goal')
  if (lastMessage && agent.status === 'idle' && agent.inbox.remove(lastMessage.id))
    agent.followup(lastMessage)
}

/** Delivers the message unless the log shows it as delivered. Synchronous, so that check and delivery are atomic. */
export function deliverMessage(
  { agent, tracker, ref }: TurnMonitor,
  { unreadSteering }: SessionState,
  text: string,
): void {
  if (tracker.needsDelivery) {
    // In `nextTurn`, each injected message would run first as a separate, unmonitored turn.
    for (const injected of agent.status === 'idle' ? agent.inbox.nextTurn.filter(isInjectedMessage) : []) {
      agent.inbox.remove(injected.id)
      agent.inject(injected)
    }
    // Redelivers steering messages that did not reach the model before a crash.
    for (const [id, { taskId, message }] of unreadSteering) {
      if (taskId !== ref.taskId) continue
      agent.inbox.remove(message.id)
      agent.inject(createSteeringMessage(ref, id, extractText(message.content)))
    }
    // Later dsh versions return the message of an interrupted turn to the inbox, and reject a duplicate id.
    agent.inbox.remove(ref.messageId)
    agent.followup(createUserMessage(ref.messageId, text))
  } else if (tracker.delivery === 'pending') {
    wakeAgent(agent)
  }
}
