import { z } from 'zod'
import { HeldRequest } from './model-requests.ts'
import { Prompt } from './prompts.ts'
import { Ending } from './sessions.ts'

/**
 * Identifies one message of a task. The message owns the turn that claims it, and the turns that its subagents,
 * background commands and goal rounds start. It never owns a turn that a user started.
 */
export const TurnRef = z.object({ sessionId: z.string(), taskId: z.string(), messageId: z.string() })
export type TurnRef = z.infer<typeof TurnRef>

/** Summed over requests, including retries, compactions and subagents. `inputTokens` excludes cache hits. */
export const Usage = z.object({
  inputTokens: z.number(),
  outputTokens: z.number(),
  cacheReadTokens: z.number(),
})
export type Usage = z.infer<typeof Usage>

export const TurnStatus = z.object({
  /** `pending` is in the inbox, behind another turn. `ended` has no owned turn open or about to start. */
  state: z.enum(['pending', 'running', 'ended']),
  /** The turn that claimed the message. */
  turn: z.number().optional(),
  /**
   * The ending of the last owned turn, once `state` is `ended`. `kind` is `discarded` for a message that was
   * dropped unclaimed, and `sandbox` if its sandbox failed.
   */
  ending: Ending.optional(),
  /** Work that the owned turns started, and that may start another turn when it finishes. */
  unfinished: z.object({ subagents: z.number(), commands: z.number(), goal: z.boolean() }),
  /** True if `unfinished` belongs to a dsh process that has exited, so that it will never finish. */
  lost: z.boolean(),
  prompts: z.array(Prompt),
  heldRequests: z.array(HeldRequest),
  /** The last model request that its provider answered. */
  lastResponse: z.object({ provider: z.string(), requestedAt: z.number() }).optional(),
  /** Increases with each event and streamed chunk, including those of subagents. */
  activity: z.number(),
  toolCallCount: z.number(),
  lastTool: z.string().optional(),
  toolRunning: z.boolean(),
  /** The end of the assistant's text: 400 characters while it streams, 16,000 once `ended`. */
  tail: z.string(),
  usage: Usage,
})
export type TurnStatus = z.infer<typeof TurnStatus>

export const REPORT_LIMITS = {
  toolCalls: 50,
  toolResults: 20,
  commands: 200,
  sandboxHints: 10,
  itemChars: 2000,
} as const

/** The results of a message's turns, read from the flushed log. */
export const TurnReport = z.object({
  /** `kind` is `discarded` for a message that dsh never received, or dropped unclaimed. */
  ending: Ending,
  /** All assistant text of the owned turns, not truncated. */
  text: z.string(),
  toolCallCount: z.number(),
  toolResultCount: z.number(),
  /** Unique names, in order of first use. */
  toolNames: z.array(z.string()),
  /** The first `REPORT_LIMITS.toolCalls` calls. */
  toolCalls: z.array(z.object({ name: z.string(), args: z.string() })),
  toolResults: z.array(z.string()),
  /** The last `REPORT_LIMITS.commands` commands, including those of subagents. `exitCode` is null if unknown. */
  commands: z.array(z.object({ command: z.string(), exitCode: z.number().nullable() })),
  commandCount: z.number(),
  usage: Usage,
  sandboxDenials: z.number(),
  /** Denied or reverted accesses, each with the setting that would allow it. Lost if dsh restarts. */
  sandboxHints: z.array(z.string()).optional(),
  refusedApprovals: z.number(),
  grantedApprovals: z.number(),
  /** The subagents, background commands and orphaned processes that were still running and were stopped. */
  stopped: z.array(z.string()),
})
export type TurnReport = z.infer<typeof TurnReport>
