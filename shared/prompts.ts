import { z } from 'zod'
import { Sandbox } from './sessions.ts'

const commonFields = { id: z.string(), askedAt: z.number() }

export const Question = z.object({
  id: z.string(),
  question: z.string(),
  /** The plan, in a plan review. */
  detail: z.string().optional(),
  options: z.array(z.object({ label: z.string(), description: z.string().optional() })).optional(),
  multiSelect: z.boolean().optional(),
  /** In a plan review, the option that approves the plan. */
  approveLabel: z.string().optional(),
})
export type Question = z.infer<typeof Question>

/** An approval request or question from a task's agent or one of its subagents. */
export const Prompt = z.discriminatedUnion('type', [
  z.object({
    ...commonFields,
    type: z.literal('approval'),
    toolName: z.string(),
    reason: z.string().optional(),
    /** The call's arguments as JSON: the command or edit that is to be approved. */
    arguments: z.string().optional(),
    /** The sandbox mode that the call requests. Undefined if the approval is not an escalation. */
    escalation: Sandbox.optional(),
  }),
  z.object({ ...commonFields, type: z.literal('question'), questions: z.array(Question) }),
])
export type Prompt = z.infer<typeof Prompt>

export const PromptReply = z.discriminatedUnion('kind', [
  z.object({ kind: z.literal('approve') }),
  /** Rejects an approval or a question. The model receives `reason`. */
  z.object({ kind: z.literal('reject'), reason: z.string() }),
  z.object({
    kind: z.literal('answer'),
    answers: z.array(
      z.object({ id: z.string(), selected: z.array(z.string()), custom: z.string().optional() }),
    ),
  }),
])
export type PromptReply = z.infer<typeof PromptReply>
