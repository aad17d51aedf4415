import { z } from 'zod'
import { ErrorCode } from './errors.ts'

/** From narrowest to widest. */
export const Sandbox = z.enum(['read-only', 'workspace-write', 'danger-full-access'])
export type Sandbox = z.infer<typeof Sandbox>

export const Approval = z.enum(['ask', 'never'])
export type Approval = z.infer<typeof Approval>

export const ModelChoice = z.object({
  provider: z.string(),
  model: z.string(),
  reasoningEffort: z.string().optional(),
})
export type ModelChoice = z.infer<typeof ModelChoice>

export const SessionMode = z.object({ preset: z.string(), sandbox: Sandbox, approval: Approval })
export type SessionMode = z.infer<typeof SessionMode>

/** Selects a session's agent: the live one, otherwise a resumed one, otherwise a new one. */
export const SessionSpec = z.object({
  sessionId: z.string(),
  /** If undefined, an unknown `sessionId` fails with `not_found`. */
  create: SessionMode.extend({ cwd: z.string(), title: z.string().optional() }).optional(),
  /** The current path of an isolated session's clone. A stored log with another `cwd` is moved to it. */
  clonePath: z.string().optional(),
  /**
   * Applies from the next step. If undefined, the session keeps the model in its log. It is logged with the
   * next model request, and is lost if dsh restarts before that.
   */
  model: ModelChoice.optional(),
})
export type SessionSpec = z.infer<typeof SessionSpec>

export const SessionHeader = z.object({
  sessionId: z.string(),
  createdAt: z.number(),
  cwd: z.string().optional(),
  /** Set on subagents and forks. */
  parentSessionId: z.string().optional(),
  subagent: z.boolean(),
  /** dsh's log format. Converting a log to another one renumbers its events. */
  format: z.number(),
})
export type SessionHeader = z.infer<typeof SessionHeader>

/** The settings in effect at the end of a range of a log. Those that the range does not set are undefined. */
export const SessionSettings = SessionMode.partial().extend({
  title: z.string().optional(),
  model: ModelChoice.optional(),
})
export type SessionSettings = z.infer<typeof SessionSettings>

export const ContextUsage = z.object({
  events: z.number(),
  tokens: z.number(),
  pressure: z.number(),
  window: z.number().nullable(),
})
export type ContextUsage = z.infer<typeof ContextUsage>

/** A session that has an agent in memory. */
export const LiveSession = z.object({
  sessionId: z.string(),
  running: z.boolean(),
  /** True if the plugin created the agent, and so may release it. */
  held: z.boolean(),
  inboxDepth: z.number(),
  openTurn: z.object({ turn: z.number(), startedSeq: z.number() }).nullable(),
})
export type LiveSession = z.infer<typeof LiveSession>

/** How a turn ended. The set of kinds is open, and only `completed` is success. */
export const Ending = z.object({
  kind: z.string(),
  code: z.string().optional(),
  message: z.string().optional(),
  /** Set where the cause is known to the plugin but has no `code` in dsh. */
  errorCode: ErrorCode.optional(),
})
export type Ending = z.infer<typeof Ending>

/** Longer text in a log entry is truncated in the middle. */
export const MAX_ENTRY_CHARS = 16_000

/** A message, tool or turn event. Token chunks, request headers and internal events have no entry. */
export const LogEntry = z.object({
  seq: z.number(),
  time: z.number(),
  type: z.enum(['user/message', 'assistant/message', 'tool/call', 'tool/result', 'turn/start', 'turn/end']),
  turn: z.number().optional(),
  /** A message's or result's text, or a call's arguments. */
  text: z.string(),
  /** The tool name of a `tool/call`. */
  name: z.string().optional(),
  /** The author of a `user/message`: `user`, or the plugin or service that added it. */
  source: z.string().optional(),
  ending: Ending.optional(),
})
export type LogEntry = z.infer<typeof LogEntry>

export const LogPage = z.object({
  header: SessionHeader,
  settings: SessionSettings,
  entries: z.array(LogEntry),
  /** The `fromSeq` of the next page. Equal to `eventCount` on the last page. */
  nextSeq: z.number(),
  eventCount: z.number(),
})
export type LogPage = z.infer<typeof LogPage>
