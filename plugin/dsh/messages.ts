import { randomUUID } from 'node:crypto'
import type { TurnRef } from '../../shared/turns.ts'
import { takeFirstChars } from '../text.ts'
import type { Block, Event, Header, Message } from './events.ts'
import { PLUGIN_NAME, getPluginSource } from './versions.ts'

// A later dsh version rejects a log with extra fields in `source`, so the message id encodes the origin.
const INJECTION_PREFIX = `${PLUGIN_NAME}:inject:`
export const getSteeringIdPrefix = (taskMessageId: string) => `${PLUGIN_NAME}:steer:${taskMessageId}:`
const STEERING_ID_PATTERN = new RegExp(`^${getSteeringIdPrefix('[^:]*')}([^:]*):(.*)$`)

export function createUserMessage(id: string, text: string): Message {
  return { id, role: 'user', content: [{ type: 'text', text }], source: { kind: 'user' } }
}

export const createSteeringMessage = ({ taskId, messageId }: TurnRef, id: string, text: string) =>
  createUserMessage(`${getSteeringIdPrefix(messageId)}${taskId}:${id}`, text)

/** Returns the task id and the steering id, which is stable across redelivery. Undefined for other messages. */
export function parseSteeringId(message: Pick<Message, 'id'>): { taskId: string; id: string } | undefined {
  const [, taskId, id] = STEERING_ID_PATTERN.exec(message.id) ?? []
  return taskId === undefined || id === undefined ? undefined : { taskId, id }
}

export const createInjectedMessage = (id: string, text: string) =>
  createUserMessage(INJECTION_PREFIX + id, text)
export const isInjectedMessage = ({ id }: Message) => id.startsWith(INJECTION_PREFIX)

/** True for a web UI or task message; false for steering, injected and notice messages. */
export const isUserRequest = ({ id, source }: Message) =>
  source.kind === 'user' && !id.startsWith(`${PLUGIN_NAME}:`)

/** Creates a plugin-authored message. The model receives it, and the web UI shows it as a collapsed row. */
export function createNoticeMessage(header: Header, summary: string, detail = ''): Message {
  return {
    ...createUserMessage(randomUUID(), `${summary} ${detail}`.trim()),
    source: { ...getPluginSource(header), form: 'notice', summary: takeFirstChars(summary, 120) },
  }
}

export function extractText(blocks: readonly Block[]): string {
  return blocks.flatMap((block) => (block.type === 'text' && block.text ? [block.text] : [])).join('\n')
}

/** True for the truncated copy of an earlier tool result that compaction logs. */
export const isRewrittenToolResult = (event: Event) =>
  event.type === 'tool/result' && typeof event.surfaceOp === 'object'

/** Returns string argument `name`. `json` is raw model output and may be invalid. */
export function parseToolArgument(json: string | undefined, name: string): string | undefined {
  try {
    const value = (JSON.parse(json ?? '') as Record<string, unknown>)[name]
    return typeof value === 'string' ? value : undefined
  } catch {
    return undefined
  }
}
