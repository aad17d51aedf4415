/** Types of the dsh log events that the plugin reads. Other event types are ignored. */
import type { ModelFailure } from '../../shared/model-requests.ts'
import type { Approval, ModelChoice, Sandbox } from '../../shared/sessions.ts'
import type { Usage } from '../../shared/turns.ts'

export interface Header {
  id: string
  version: number
  createdAt: number
  cwd?: string
  agentPreset?: string
  parentSession?: string
  origin?: string
  seedLength?: number
}

export interface Block {
  type: string
  text?: string
}

export type TokenUsage = Partial<Usage> & { cacheWriteTokens?: number }

export interface Chunk {
  type: string
  text?: string
  usage?: TokenUsage
  /** Set on the `finish` chunk. */
  reason?: { kind: string; failure?: ModelFailure }
}

export interface Message {
  id: string
  role: 'user'
  content: Block[]
  source: { kind: string; plugin?: string; form?: string; summary?: string; senderSessionId?: string }
}

export interface ToolResult {
  toolCallId: string
  content: Block[]
  isError?: boolean
}

export type ToolMessage = (ToolResult & { role: 'tool' }) | { role: 'user'; content: [ToolResult] }

/** A tool call that a `run_code` script made, with its result. */
interface NestedToolCall {
  subCallId: string
  name: string
  arguments: unknown
  content: Block[]
  isError: boolean
}

export interface EndReason {
  kind: string
  error?: { code?: string; message?: string }
  reason?: { kind?: string; reason?: string }
}

interface EventData {
  'agent/inbox/spliced': {
    target: 'next-turn' | 'next-step'
    start: number
    removedCount?: number
    inserted: Message[]
    outcome?: 'canceled'
  }
  'agent-preset/selected': { agentPreset: string }
  'approval/asked': { id: string; callId?: string }
  'approval/decided': { outcome: string }
  'approval/policy': { policy: Approval }
  'assistant/chunk': { chunk: Chunk }
  'assistant/message': { message: { content: Block[] }; usage?: TokenUsage }
  'compaction/start': object
  'compaction/summary': { usage?: TokenUsage }
  'compaction/end': object
  'goal/change': { goal?: { phase: string } }
  'model/selection': ModelChoice
  'request/header': { header: { config: ModelChoice; adapterDefaults?: { reasoningEffort?: boolean } } }
  'sandbox/mode': { mode: Sandbox }
  'session/end-seed': object
  'session/title': { title: string }
  'step/start': object
  'subagent/catalog': { childId: string; name?: string }
  'tool/call': { callId: string; name: string; arguments: string }
  'tool/code-dispatch': NestedToolCall
  'tool/ptc-dispatch': NestedToolCall
  'tool/result': { message: ToolMessage }
  'turn/start': { turn: number }
  'turn/end': { turn: number; reason: EndReason }
  'user/message': Message
}

export type Event<Type extends keyof EventData = keyof EventData> = {
  [T in Type]: { type: T; seq: number; time: number; data: EventData[T]; surfaceOp?: 'append' | object }
}[Type]

export interface Log {
  header: Header
  events: readonly Event[]
}
