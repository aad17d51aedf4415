import { isIsolated } from '../../utils/paths.ts'
import type { Task } from '../../tasks/task.ts'
import type { OutageReport } from '../../tasks/provider-health.ts'
import type { TaskRecord } from '../../tasks/documents.ts'

interface NextStepContext {
  prompts?: { canApprove?: boolean; argumentsCut?: boolean; questions?: { detailCut?: boolean }[] }[]
  /** True if the prompts are rendered with detail "full". */
  isFull?: boolean
  canAnswer?: boolean
  isHostUp?: boolean
  outage?: OutageReport
  record?: TaskRecord
  /** Whether the task's changes are only in its clone. */
  isPending?: boolean
}

const OUTAGE_FIXES: Record<OutageReport['errorCode'], string> = {
  model_auth_failed:
    'Ask the operator to give dsh a valid model key (DEEPSEEK_API_KEY, or that of the provider).',
  model_quota_exceeded: "Ask the operator to add credit to the model provider's account.",
  model_unavailable: 'Wait for the model provider to recover.',
}

const isOutageCode = (code: string | null): code is OutageReport['errorCode'] => String(code) in OUTAGE_FIXES

export const describeOutageFix = ({ errorCode }: OutageReport) => OUTAGE_FIXES[errorCode]

/** Returns the caller's next step for `task`, if any. Names only core tools, which every client has. */
export function describeNextStep(task: Task, context: NextStepContext): string | undefined {
  const { isHostUp = true, record } = context
  switch (task.status) {
    case 'queued':
    case 'running':
      if (!isHostUp)
        return 'dsh is down. The task is saved and continues when dsh is back, so do not submit it again. Call task_wait with this taskId.'
      if (task.stop) return 'It is being stopped. Call task_wait with this taskId to see it end.'
      if (context.prompts?.length) return describePromptStep(context)
      if (context.outage)
        return `${describeOutageFix(context.outage)} The task is saved and then continues, so do not submit it again. Call task_wait ${context.outage.needsOperator ? 'once that is done' : 'with this taskId'}.`
      return 'Call task_wait.'
    case 'done':
      return context.isPending
        ? 'The work is in a clone. Review it with task_diff, then call task_apply.'
        : undefined
    case 'cancelled':
      return record?.files?.length
        ? 'Changes made before the cancel remain; task_diff shows them. The session can be used again.'
        : undefined
    case 'error':
      if (isOutageCode(task.errorCode))
        return `${OUTAGE_FIXES[task.errorCode]} Then call agent_run with this sessionId, and say to continue.`
      if (task.startedAt === null) return 'Fix the cause, then call task_retry with this taskId.'
      if (task.kind === 'compaction') return 'The session can be used as before.'
      if (!record) return 'Call task_wait with this taskId and detail "summary" for the evidence.'
      if (!record.report && record.files?.length === 0)
        return 'The agent did not start. Fix the cause, then submit the task again.'
      return `Check error and evidence; changes made so far remain${isIsolated(task) ? ' in its clone' : ''}. To continue, call agent_run with this sessionId and say what to do.`
  }
}

function describePromptStep({ prompts = [], canAnswer, isFull }: NextStepContext): string {
  if (!canAnswer)
    return 'This token may not answer prompts. Ask a person to run dsh-sidecar approve, deny or answer with its id. Then call task_wait.'
  if (prompts.some(({ canApprove }) => canApprove === false))
    return 'This token may not approve that. Deny it with prompt_respond, or ask a person to run approveCommand. Then call task_wait.'
  if (!prompts.some((prompt) => prompt.argumentsCut ?? prompt.questions?.some(({ detailCut }) => detailCut)))
    return 'The agent is waiting. Answer with prompt_respond, then call task_wait.'
  return isFull
    ? 'A prompt is too long to show. Deny it with prompt_respond and ask for a shorter one, then call task_wait.'
    : 'A prompt is truncated. Read all of it with task_wait and detail "full", then answer with prompt_respond.'
}
