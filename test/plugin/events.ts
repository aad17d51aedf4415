// Factories for dsh log events. The tests that use a real dsh verify the event formats.
import type { Event, Header, Log } from '../../plugin/dsh/events.ts'

export type EventDraft = { type: string; data: object; surfaceOp?: object }

export const createEvent = (type: string, data: object = {}): EventDraft => ({ type, data })
export const createTextBlocks = (text: string) => [{ type: 'text', text }]
export const createMessage = (id: string, text = id, source: object = { kind: 'user' }) => ({
  id,
  role: 'user',
  content: createTextBlocks(text),
  source,
})
type Message = ReturnType<typeof createMessage>

const createSpliceEvent = (target: string, overrides: object) =>
  createEvent('agent/inbox/spliced', { target, start: 0, inserted: [], ...overrides })
export const createInsertEvent = (inserted: Message, start = 0, target = 'next-turn') =>
  createSpliceEvent(target, { start, inserted: [inserted] })
export const createClaimEvent = (target = 'next-turn') => createSpliceEvent(target, { removedCount: 1 })
export const createDiscardEvent = (start = 0) =>
  createSpliceEvent('next-turn', { start, removedCount: 1, outcome: 'canceled' })
export const createTurnStart = (turn: number) => createEvent('turn/start', { turn })
export const createTurnEnd = (turn: number, kind = 'completed', overrides = {}) =>
  createEvent('turn/end', { turn, reason: { kind, ...overrides } })
export const createAssistantMessage = (text: string) =>
  createEvent('assistant/message', { message: { content: createTextBlocks(text) } })
export const createToolCall = (callId: string, name: string, args: object) =>
  createEvent('tool/call', { callId, name, arguments: JSON.stringify(args) })
export const createToolResult = (toolCallId: string, text: string, isError = false) =>
  createEvent('tool/result', {
    message: { role: 'user', content: [{ toolCallId, content: createTextBlocks(text), isError }] },
  })

export const createOpenTurn = (turn: number, initialMessage: Message) => [
  createInsertEvent(initialMessage),
  createTurnStart(turn),
  createClaimEvent(),
  createEvent('step/start'),
  createEvent('user/message', initialMessage),
]
export const createCompletedTurn = (turn: number, initialMessage: Message, ...body: EventDraft[]) => [
  ...createOpenTurn(turn, initialMessage),
  ...body,
  createTurnEnd(turn),
]

export const createLog = (drafts: EventDraft[], header: Partial<Header> = {}): Log => ({
  header: { id: 'session', version: 0, createdAt: 0, ...header },
  events: drafts.map((draft, seq) => ({ ...draft, seq, time: seq }) as Event),
})
