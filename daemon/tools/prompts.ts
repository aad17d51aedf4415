import { z } from 'zod'
import type { PromptReply, Question } from '../../shared/prompts.ts'
import { canSee } from '../auth/caller.ts'
import { requireSandbox } from '../auth/sandbox-limit.ts'
import { apiName, AppError, buildMessage, hasErrorCode } from '../../shared/errors.ts'
import { findMatchingName } from '../utils/normalise.ts'
import { formatCliCommand } from '../utils/package.ts'
import { quoteValue } from '../utils/parse.ts'
import type { PendingPrompt } from '../tasks/task.ts'
import { defineReadOnlyTool, defineTool, type ToolContext } from './define.ts'
import { createNameSchema, createTextSchema } from './fields.ts'
import { toPromptViews, getRequestedSandbox } from './tasks/views.ts'

const listVisibleRunningTasks = ({ tasks, caller }: ToolContext) =>
  tasks.listAllRunning().filter((task) => canSee(caller, task))

export const pendingPrompts = defineReadOnlyTool({
  name: 'pending_prompts',
  needs: 'rows',
  title: 'List pending prompts',
  description:
    'The approvals and questions that your tasks are waiting on. One unanswered at its deadline is rejected.',
  input: z.strictObject({ sessionId: createNameSchema().optional() }),
  handler({ sessionId }, context) {
    const prompts = listVisibleRunningTasks(context)
      .filter((task) => sessionId === undefined || task.sessionId === sessionId)
      .flatMap((task) => toPromptViews(task, context))
    return {
      total: prompts.length,
      prompts,
      next: prompts.length > 0 ? 'Answer each with prompt_respond.' : undefined,
    }
  },
})

const PromptResponse = z.strictObject({
  promptId: createNameSchema(),
  sessionId: createNameSchema().optional(),
  decision: z.enum(['approve', 'deny']).optional(),
  answer: createTextSchema().optional(),
  answers: z
    .array(
      z.strictObject({
        id: createNameSchema(),
        selected: z.array(z.string().max(2000)).max(100).default([]),
        custom: createTextSchema().optional(),
      }),
    )
    .max(100)
    .optional(),
})
type PromptResponse = z.infer<typeof PromptResponse>

export const promptRespond = defineTool({
  name: 'prompt_respond',
  needs: 'prompt',
  title: 'Answer a prompt',
  scope: 'approve',
  effect: { repeatable: false, destructive: true },
  core: true,
  audit: true,
  description: 'Answer an approval (decision) or a question (answer).',
  advancedArguments: ['sessionId'],
  input: PromptResponse,
  async handler(response, context) {
    const { promptId, sessionId } = response
    const notFoundError = new AppError(
      'not_found',
      buildMessage`prompt not found: ${quoteValue(promptId)}. It may have been answered or have expired; ${apiName('task_wait')} shows the open ones.`,
    )
    const prompt = listVisibleRunningTasks(context)
      .flatMap((task) => context.tasks.listPrompts(task))
      .find(({ id }) => id === promptId)
    if (!prompt) throw notFoundError
    if (sessionId !== undefined && sessionId !== prompt.sessionId) {
      throw new AppError(
        'invalid_input',
        `This prompt belongs to the session ${prompt.sessionId}. Pass that sessionId, or none.`,
      )
    }
    const reply = buildReply(prompt, response, context)
    await context.tasks.reply(prompt, reply).catch((error: unknown) => {
      throw hasErrorCode(error, 'not_found') ? notFoundError : error
    })
    const outcome =
      reply.kind === 'answer'
        ? { answered: reply.answers.length }
        : { resolved: reply.kind === 'approve' ? 'allowed-once' : 'rejected' }
    return { ok: true, promptId, taskId: prompt.taskId, type: prompt.type, ...outcome }
  },
})

function buildReply(prompt: PendingPrompt, response: PromptResponse, { caller }: ToolContext): PromptReply {
  const { decision, answer } = response
  if (decision === 'deny') return { kind: 'reject', reason: answer ?? 'The caller declined.' }
  if (prompt.type === 'question') {
    const unknownAnswer = response.answers?.find(
      ({ id }) => !prompt.questions.some((question) => question.id === id),
    )
    if (unknownAnswer)
      throw new AppError(
        'invalid_input',
        `answers names the unknown question ${quoteValue(unknownAnswer.id)}. Valid ids: ${prompt.questions.map(({ id }) => id).join(', ')}.`,
      )
    return { kind: 'answer', answers: prompt.questions.map((question) => buildAnswer(question, response)) }
  }
  if (decision === undefined)
    throw new AppError('invalid_input', 'decision is required for an approval. Valid values: approve, deny.')
  requireSandbox(
    caller,
    getRequestedSandbox(prompt),
    `A person can approve this with: ${formatCliCommand(`approve ${prompt.id}`)}. Approving it`,
  )
  return { kind: 'approve' }
}

function buildAnswer(
  { id, options = [], multiSelect, approveLabel }: Question,
  { answers, answer, decision }: PromptResponse,
) {
  const labels = options.map(({ label }) => label)
  const explicitAnswer = answers?.find((candidate) => candidate.id === id)
  if (explicitAnswer && (explicitAnswer.selected.length > 0 || explicitAnswer.custom !== undefined)) {
    if (explicitAnswer.selected.length > 1 && !multiSelect)
      throw new AppError('invalid_input', `The question ${quoteValue(id)} takes one option in selected.`)
    const selected = explicitAnswer.selected.map((label) => {
      const matchedLabel = findMatchingName(labels, label)
      if (matchedLabel !== undefined) return matchedLabel
      throw new AppError(
        'invalid_input',
        `selected has the unknown option ${quoteValue(label)}. Valid values: ${labels.join(', ') || 'none'}; free text goes in custom.`,
      )
    })
    if (explicitAnswer.custom !== undefined && selected.some((label) => label === approveLabel)) {
      throw new AppError(
        'invalid_input',
        'dsh approves a plan only if custom is absent. Omit custom, and send comments with agent_steer.',
      )
    }
    return { id, selected, custom: explicitAnswer.custom }
  }
  // dsh approves a plan only if `approveLabel` is selected and `custom` is absent.
  if (
    approveLabel !== undefined &&
    (decision === 'approve' || findMatchingName([approveLabel], answer ?? ''))
  )
    return { id, selected: [approveLabel] }
  if (answer !== undefined) return { id, selected: [], custom: answer }
  throw new AppError(
    'invalid_input',
    `answer or answers is required for the question ${quoteValue(id)}. Give each question its own, as answers: [{"id": ${quoteValue(id)}, "custom": "…"}]; a single answer goes to every question that has none.`,
  )
}
