// The views of a task. They are the types of the view functions, and parts of the tools' output schemas.
import { z } from 'zod'
import { ErrorCode } from '../../../shared/errors.ts'
import { Prompt, Question } from '../../../shared/prompts.ts'
import { ContextUsage, ModelChoice } from '../../../shared/sessions.ts'
import { Usage } from '../../../shared/turns.ts'
import { ChangedFile, GitEvidence } from '../../changes/types.ts'
import { Detail } from '../../config/schema.ts'
import { CommandOutcome, Verification } from '../../tasks/documents.ts'
import { TaskStatus } from '../../tasks/task.ts'

export const ChangesState = z.enum(['pending', 'applied', 'reverted', 'discarded'])

/** A set of optional fields. */
export const defineOptionalFields = <Shape extends z.ZodRawShape>(shape: Shape) =>
  z.object(shape).partial().shape

const [ApprovalPrompt, QuestionPrompt] = Prompt.options
const promptFields = { taskId: z.string(), sessionId: z.string(), deadline: z.number().optional() }

export const PromptView = z.discriminatedUnion('type', [
  ApprovalPrompt.extend({
    ...promptFields,
    canApprove: z.boolean(),
    ...defineOptionalFields({ argumentsCut: z.boolean(), approveCommand: z.string() }),
  }),
  QuestionPrompt.extend({
    ...promptFields,
    questions: z.array(Question.extend({ detailCut: z.boolean().optional() })),
  }),
])
export type PromptView = z.infer<typeof PromptView>

const OutageView = z.object({
  provider: z.string(),
  errorCode: ErrorCode.extract(['model_auth_failed', 'model_quota_exceeded', 'model_unavailable']),
  error: z.string(),
  since: z.number(),
  nextProbeAt: z.number(),
  needsOperator: z.boolean(),
})

export const TaskReference = z.object({ taskId: z.string(), status: TaskStatus })

const CommonFields = TaskReference.extend({
  sessionId: z.string(),
  ...defineOptionalFields({
    title: z.string(),
    dependsOn: z.array(z.string()),
    /** The URL of a remote repository. Such a task's `cwd` is internal. */
    repository: z.string(),
    /** In a cluster, the node that has the task. */
    node: z.string(),
    /** The nodes after whose loss the task started again. */
    lostNodes: z.array(z.string()),
    retriedAs: z.string(),
    changesState: ChangesState,
    cancelRequested: z.boolean(),
    error: z.string(),
    errorCode: ErrorCode,
  }),
})

export const RowView = CommonFields.extend({
  title: z.string(),
  cwd: z.string(),
  caller: z.string(),
  createdAt: z.number(),
  ...defineOptionalFields({
    isolated: z.boolean(),
    candidateOf: z.string(),
    /** Set while a provider outage holds the task. */
    held: z.boolean(),
    startedAt: z.number(),
    finishedAt: z.number(),
    tokens: z.number(),
  }),
})
export type RowView = z.infer<typeof RowView>

export const CandidateView = TaskReference.extend({
  tokens: z.number(),
  best: z.boolean(),
  diffLines: z.number().nullable(),
  ...defineOptionalFields({ errorCode: ErrorCode, tampering: z.boolean() }),
})

export type CandidateView = z.infer<typeof CandidateView>

export const StatusView = CommonFields.extend({
  resource: z.string(),
  ...defineOptionalFields({
    phase: z.string(),
    activity: z.string(),
    elapsedMs: z.number(),
    waitingFor: z.string(),
    outage: OutageView,
    candidates: z.array(CandidateView),
    resumed: z.number(),
    toolCallCount: z.number(),
    lastTool: z.string(),
    prompts: z.array(PromptView),
    next: z.string(),
  }),
})
export type StatusView = z.infer<typeof StatusView>

export const EvidenceView = z.object({
  /** Null if the measurement failed. */
  files: z.array(ChangedFile).nullable(),
  commands: z.array(z.object({ command: z.string(), exitCode: z.number().nullable() })),
  warnings: z.array(z.string()),
  ...defineOptionalFields({
    moreFiles: z.number(),
    earlierCommands: z.number(),
    setup: CommandOutcome,
    git: GitEvidence,
    verify: Verification,
  }),
})
export type EvidenceView = z.infer<typeof EvidenceView>

const ContextView = ContextUsage.extend({ ratio: z.number().nullable() }).nullable()

const compactionFields = {
  ok: z.boolean(),
  compactionId: z.string(),
  summarySeq: z.number(),
  endSeq: z.number(),
  shadowedNodes: z.number(),
  shadowedTokens: z.number(),
  shadowedTokenCount: z.number(),
  summary: z.string(),
  before: ContextView,
  after: ContextView,
}

/** The status of a task and, once it has finished, the result fields that `detail` selects. */
export const TaskView = StatusView.extend(
  defineOptionalFields({
    detail: Detail,
    model: ModelChoice.partial(),
    preset: z.string(),
    durationMs: z.number(),
    note: z.string(),
    changes: z.string(),
    verification: z.string(),
    leftovers: z.string(),
    evidence: EvidenceView,
    output: z.unknown(),
    usage: Usage.extend({ totalTokens: z.number() }),
    toolResultCount: z.number(),
    assistantText: z.string(),
    assistantTail: z.string(),
    answerCut: z.string(),
    toolCallNames: z.array(z.string()),
    toolCalls: z.array(z.object({ name: z.string(), args: z.string() })),
    toolResults: z.array(z.string()),
    ...compactionFields,
  }),
)
export type TaskView = z.infer<typeof TaskView>
