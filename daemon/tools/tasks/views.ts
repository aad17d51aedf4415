import { Sandbox } from '../../../shared/sessions.ts'
import type { TurnStatus } from '../../../shared/turns.ts'
import { hasScope } from '../../auth/caller.ts'
import { isWithinLimit } from '../../auth/sandbox-limit.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { isIsolated } from '../../utils/paths.ts'
import { truncateEnd, formatCount } from '../../utils/text.ts'
import type { Detail } from '../../config/schema.ts'
import { listCandidates } from '../../tasks/candidates.ts'
import { isFinished, type Task, type PendingPrompt } from '../../tasks/task.ts'
import type { ToolContext } from '../define.ts'
import { describeNextStep } from './next-step.ts'
import type { CandidateView, PromptView, RowView, StatusView } from './schemas.ts'

export type ViewContext = Pick<ToolContext, 'caller' | 'tasks' | 'changes' | 'repositories'>

/** Maximum length of a prompt's command or plan. */
const PROMPT_CHARS = { default: 8000, full: 100_000 }

export const getTaskUri = ({ id }: Task) => `dsh://queue/${id}`
export const getHistoryUri = ({ sessionId }: Task) =>
  `dsh://sessions/${encodeURIComponent(sessionId)}/history`

const isCancelRequested = (task: Task) => (task.status === 'running' && task.stop === 'cancel') || undefined
export const describeError = ({ error, errorCode }: Task, maxChars: number) => ({
  error: error === null ? undefined : truncateEnd(error, maxChars),
  errorCode: errorCode ?? undefined,
})

/** Defaults to the widest sandbox, since an approval without `escalation` can authorize any action. */
export const getRequestedSandbox = (prompt: PendingPrompt & { type: 'approval' }) =>
  prompt.escalation ?? Sandbox.enum['danger-full-access']

export function toPromptViews(
  task: Task,
  { caller, tasks }: ViewContext,
  detail?: Detail | 'status',
): PromptView[] {
  const maxChars = detail === 'full' ? PROMPT_CHARS.full : PROMPT_CHARS.default
  const isTruncated = (text = '') => text.length > maxChars || undefined
  return tasks.listPrompts(task).map((prompt) => {
    if (prompt.type === 'question') {
      const questions = prompt.questions.map((question) => ({
        ...question,
        detail: question.detail && truncateEnd(question.detail, maxChars),
        detailCut: isTruncated(question.detail),
      }))
      return { ...prompt, questions }
    }
    const canApprove =
      hasScope(caller, 'approve') && isWithinLimit(getRequestedSandbox(prompt), caller.maxSandbox)
    return {
      ...prompt,
      reason: prompt.reason && truncateEnd(prompt.reason, 1000),
      arguments: prompt.arguments && truncateEnd(prompt.arguments, maxChars),
      argumentsCut: isTruncated(prompt.arguments),
      canApprove,
      approveCommand: canApprove ? undefined : formatCliCommand(`approve ${prompt.id}`),
    }
  })
}

export const getChangesState = (task: Task, { changes }: ViewContext) =>
  isFinished(task) ? changes.getChangesState(task.id) : undefined

/** Returns the ids of the tasks that `task` was submitted to follow. */
function listDependencyIds(task: Task, { tasks }: Pick<ViewContext, 'tasks'>): string[] | undefined {
  const { repository, dependencies } = tasks.events
  const ids = dependencies.listDependencyIds(task.id)
  // A task with candidates depends on them, and they depend on its `dependsOn`.
  const candidate = ids.length > 0 ? repository.listCandidates(task.id)[0] : undefined
  const dependencyIds = candidate ? dependencies.listDependencyIds(candidate.id) : ids
  return dependencyIds.length > 0 ? dependencyIds : undefined
}

export function toCandidateViews(
  task: Task,
  { tasks }: Pick<ViewContext, 'tasks'>,
): CandidateView[] | undefined {
  const candidates = listCandidates(tasks.events, task.id)
  if (candidates.length === 0) return undefined
  const bestId = tasks.readRecord(task)?.bestId
  return candidates.map(({ task: { id, status, errorCode, tokens }, record, diffLines }) => ({
    taskId: id,
    status,
    errorCode: errorCode ?? undefined,
    diffLines,
    tampering: record.tampering !== undefined || undefined,
    tokens,
    best: id === bestId,
  }))
}

/** The fields that refer to other tasks, to a repository and to nodes. */
export function getReferences(task: Task, viewer: ViewContext) {
  const hasFailed = task.status === 'error' || task.status === 'cancelled'
  const { cluster, repository } = viewer.tasks.events
  const lostNodes = task.isShared ? repository.readText(task.id, 'request')?.placement?.lostNodes : undefined
  return {
    node: (task.node ?? cluster?.nodeName) || undefined,
    lostNodes: lostNodes?.length ? lostNodes : undefined,
    dependsOn: listDependencyIds(task, viewer),
    repository: viewer.repositories.findOrigin(task.cwd)?.address,
    retriedAs: hasFailed ? viewer.tasks.events.repository.findRetry(task.id)?.id : undefined,
  }
}

export function toRowView(task: Task, viewer: ViewContext): RowView {
  return {
    taskId: task.id,
    status: task.status,
    title: task.title,
    sessionId: task.sessionId,
    cwd: task.cwd,
    isolated: isIsolated(task) || undefined,
    changesState: getChangesState(task, viewer),
    ...getReferences(task, viewer),
    candidateOf: task.candidateOf ?? undefined,
    held: viewer.tasks.findOutage(task) && true,
    caller: task.caller,
    createdAt: task.createdAt,
    startedAt: task.startedAt ?? undefined,
    finishedAt: task.finishedAt ?? undefined,
    tokens: task.tokens || undefined,
    cancelRequested: isCancelRequested(task),
    ...describeError(task, 200),
  }
}

/** The time from submission to now, or to the end of a finished task. */
export const getElapsedMs = ({ createdAt, finishedAt }: Task) => (finishedAt ?? Date.now()) - createdAt

function describeActivity({ state, toolRunning, lastTool }: TurnStatus): string | undefined {
  if (state === 'pending') return undefined
  if (state === 'ended') return 'waiting for background work'
  return toolRunning ? `running ${lastTool ?? 'a tool'}` : 'generating'
}

export function toStatusView(task: Task, viewer: ViewContext, detail?: Detail | 'status'): StatusView {
  const { caller, tasks } = viewer
  const runState = tasks.getRunState(task)
  const prompts = toPromptViews(task, viewer, detail)
  const turnStatus = tasks.getTurnStatus(task.id)
  const outage = tasks.findOutage(task)
  const phase = runState.isInterrupted
    ? 'interrupted'
    : prompts.length > 0
      ? 'waiting_input'
      : (runState.phase ?? undefined)
  return {
    taskId: task.id,
    sessionId: task.sessionId,
    title: task.title,
    status: task.status,
    phase,
    activity: phase === 'working' && turnStatus ? describeActivity(turnStatus) : undefined,
    elapsedMs: getElapsedMs(task),
    changesState: getChangesState(task, viewer),
    waitingFor: isFinished(task) ? undefined : tasks.describeBlocker(caller, task),
    ...getReferences(task, viewer),
    candidates: toCandidateViews(task, viewer),
    outage,
    cancelRequested: isCancelRequested(task),
    resumed: task.resumed || undefined,
    toolCallCount: turnStatus?.toolCallCount || undefined,
    lastTool: turnStatus?.lastTool,
    prompts: prompts.length > 0 ? prompts : undefined,
    ...describeError(task, 400),
    resource: getTaskUri(task),
    next: describeNextStep(task, {
      prompts,
      isHostUp: runState.isHostUp,
      outage,
      canAnswer: hasScope(caller, 'approve'),
      isFull: detail === 'full',
    }),
  }
}

export function formatProgressLine(task: Task, viewer: ViewContext): string {
  const { status, phase, waitingFor } = toStatusView(task, viewer)
  const turnStatus = viewer.tasks.getTurnStatus(task.id)
  return [
    waitingFor ? `${status}, waiting for ${waitingFor}` : (phase ?? status),
    turnStatus?.turn !== undefined && `turn ${turnStatus.turn}`,
    turnStatus && formatCount(turnStatus.activity, 'event'),
    turnStatus?.lastTool &&
      `${formatCount(turnStatus.toolCallCount, 'tool call')}, last tool ${turnStatus.lastTool}`,
  ]
    .filter(Boolean)
    .join(', ')
}
