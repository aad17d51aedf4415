import { randomUUID } from 'node:crypto'
import { AppError } from '../../shared/errors.ts'
import type { Prompt, PromptReply } from '../../shared/prompts.ts'
import { Sandbox } from '../../shared/sessions.ts'
import { withErrorLogging, overrideMethods } from '../dsh/access.ts'
import type { Agent, ApprovalRequest, Context, QuestionRequest } from '../dsh/api.ts'
import type { Event } from '../dsh/events.ts'
import { createNoticeMessage, parseToolArgument } from '../dsh/messages.ts'
import { getSessionEvents } from '../dsh/versions.ts'
import type { TurnMonitor } from './turn-monitor.ts'
import type { TurnMonitorRegistry } from './turn-monitor-registry.ts'

const OUTCOMES = { approve: 'approved', reject: 'rejected', answer: 'answered' } as const

/** Reads the approval id and the call's arguments from the log, because the request contains neither. */
function createApprovalPrompt({ agent, toolName, callId, reason }: ApprovalRequest): Prompt {
  const findLastEvent = <Type extends 'approval/asked' | 'tool/call'>(type: Type) =>
    getSessionEvents(agent.session).findLast(
      (event) => event.type === type && 'callId' in event.data && event.data.callId === callId,
    ) as Event<Type> | undefined
  const args = findLastEvent('tool/call')?.data.arguments
  const requestedMode =
    /^escalate sandbox to (\S+):/.exec(reason ?? '')?.[1] ?? parseToolArgument(args, 'sandbox_permissions')
  return {
    type: 'approval',
    id: findLastEvent('approval/asked')?.data.id ?? randomUUID(),
    askedAt: Date.now(),
    toolName,
    reason,
    arguments: args,
    // An unknown mode is treated as `danger-full-access`.
    escalation:
      requestedMode === undefined ? undefined : Sandbox.catch('danger-full-access').parse(requestedMode),
  }
}

function createQuestionPrompt(request: QuestionRequest): Prompt {
  const questions = request.questions.map(({ intent, ...question }) => ({
    ...question,
    approveLabel: intent?.approve,
  }))
  return { type: 'question', id: `q-${randomUUID()}`, askedAt: Date.now(), questions }
}

/** Publishes `prompt` to the daemon. Resolves with the reply, or with undefined if `signal` aborts. */
function waitForReply(
  monitor: TurnMonitor,
  agent: Agent,
  prompt: Prompt,
  signal?: AbortSignal,
): Promise<PromptReply | undefined> {
  const subject = prompt.type === 'approval' ? `approval of ${prompt.toolName}` : 'question'
  // The inbox is read at the next step, so a notice never comes between a tool call and its result.
  const injectNotice = withErrorLogging((summary: string, detail?: string) =>
    agent.inject(createNoticeMessage(agent.session.header, `${summary} (${prompt.id}).`, detail)),
  )
  return new Promise((resolve) => {
    const onAbort = () => settle()
    const settle = (reply?: PromptReply) => {
      signal?.removeEventListener('abort', onAbort)
      monitor.prompts.delete(prompt.id)
      monitor.notifyChange()
      if (!reply) injectNotice(`❌ The ${subject} ended without an answer`)
      else
        injectNotice(
          `✅ dsh-sidecar ${OUTCOMES[reply.kind]} the ${subject}`,
          'reason' in reply ? `Reason: ${reply.reason}` : '',
        )
      resolve(reply)
    }
    injectNotice(`⏳ The ${subject} went to dsh-sidecar`)
    monitor.prompts.set(prompt.id, { prompt, settle })
    monitor.notifyChange()
    signal?.addEventListener('abort', onAbort)
    if (signal?.aborted) onAbort()
  })
}

/** Routes the approvals and questions of tasks to the daemon. All others keep dsh's default handling. */
export function interceptPrompts(ctx: Context, monitors: TurnMonitorRegistry): void {
  ctx.on(
    'approval/request',
    async (request, next) => {
      const monitor = monitors.findByAgent(request.agent)
      if (!monitor) return next()
      const reply = await waitForReply(monitor, request.agent, createApprovalPrompt(request), request.signal)
      if (!reply) return 'cancelled'
      return reply.kind === 'approve' ? 'allowed-once' : 'rejected'
    },
    { prepend: true },
  )

  // Overrides `ask`, which all questions pass through in every profile. The web UI occupies the only provider slot, and
  // plan review calls `ask` inside its tool, where no tool hook applies.
  ctx.inject(['userQuestions'], (scope) => {
    overrideMethods(scope, 'userQuestions', (original) => ({
      async ask(request) {
        const { agent, signal, questions } = request
        const monitor = monitors.findByAgent(agent)
        if (!agent || !monitor || questions.length === 0) return original.ask.call(this, request)
        const reply = await waitForReply(monitor, agent, createQuestionPrompt(request), signal)
        if (reply?.kind === 'answer') return { answers: reply.answers }
        throw new Error(
          reply?.kind === 'reject' ? `No answer was given: ${reply.reason}` : 'The question was cancelled.',
        )
      },
    }))
  })
}

export function replyToPrompt(monitors: TurnMonitorRegistry, promptId: string, reply: PromptReply): void {
  const pendingPrompt = monitors
    .listAll()
    .find(({ prompts }) => prompts.has(promptId))
    ?.prompts.get(promptId)
  if (!pendingPrompt) throw new AppError('not_found', `Prompt ${promptId} is not pending.`)
  const expectedKind = pendingPrompt.prompt.type === 'approval' ? 'approve' : 'answer'
  if (reply.kind !== expectedKind && reply.kind !== 'reject') {
    throw new AppError(
      'operation_failed',
      `Prompt ${promptId} requires a reply of kind "${expectedKind}" or "reject".`,
    )
  }
  pendingPrompt.settle(reply)
}
