import { truncateEnd, truncateStart } from '../../utils/text.ts'
import type { Detail } from '../../config/schema.ts'
import { isFinished, type Task } from '../../tasks/task.ts'
import type { TaskRecord } from '../../tasks/documents.ts'
import { countTokens } from '../../tasks/outcomes.ts'
import type { ToolContext } from '../define.ts'
import { toContextView } from '../sessions/views.ts'
import { BUDGETS, truncateToBudget, getJsonLength, STEP_BUDGETS, type InlineDetail } from './budgets.ts'
import { describeNextStep } from './next-step.ts'
import type { EvidenceView, TaskView } from './schemas.ts'
import {
  describeError,
  getChangesState,
  getHistoryUri,
  getReferences,
  toCandidateViews,
  toStatusView,
  getTaskUri,
  type ViewContext,
} from './views.ts'

const MIN_TAIL_CHARS = 200
/** Package managers print the cause long before the last line. A failed setup has no agent output to budget for. */
const MIN_SETUP_OUTPUT_CHARS = 2000

/** Returns undefined for a task that is unfinished or never started. */
export function toEvidenceView(task: Task, detail: InlineDetail, { tasks }: Pick<ViewContext, 'tasks'>) {
  const record = isFinished(task) && task.kind === 'task' ? tasks.readRecord(task) : undefined
  return record && buildEvidence(record, detail)
}

function buildEvidence(
  { files = null, report, setup, verify, git, warnings = [] }: TaskRecord,
  detail: InlineDetail,
): EvidenceView {
  const budget = BUDGETS[detail]
  const listedFiles = files && truncateToBudget(files, budget.files)
  const reversedCommands = (report?.commands ?? [])
    .map(({ command, exitCode }) => ({ command: truncateEnd(command, budget.command), exitCode }))
    .reverse()
  const commands = truncateToBudget(reversedCommands, budget.commands).reverse()
  return {
    files: listedFiles,
    moreFiles: (files?.length ?? 0) - (listedFiles?.length ?? 0) || undefined,
    commands,
    earlierCommands: (report?.commandCount ?? 0) - commands.length || undefined,
    setup: setup && {
      ...setup,
      command: truncateEnd(setup.command, budget.command),
      outputTail: truncateStart(setup.outputTail, Math.max(budget.output, MIN_SETUP_OUTPUT_CHARS)),
    },
    git: git && {
      ...git,
      commits: git.commits && truncateToBudget(git.commits, budget.files),
      branches: git.branches && truncateToBudget(git.branches, budget.files),
      stashes: git.stashes && truncateToBudget(git.stashes, budget.files),
    },
    // Checks without a command are reported only if they fail.
    verify:
      verify?.command === '' && verify.passed
        ? undefined
        : verify && {
            ...verify,
            problem: verify.problem && truncateEnd(verify.problem, budget.output),
            changedFiles: verify.changedFiles && truncateToBudget(verify.changedFiles, budget.files),
            command: truncateEnd(verify.command, budget.command),
            outputTail: truncateStart(verify.outputTail, budget.output),
          },
    warnings: warnings.map((warning) => truncateEnd(warning, budget.warning)),
  }
}

/** Returns a finished task's result within the budget of `detail`, or an unfinished task's status. */
export function toTaskView(
  task: Task,
  detail: Detail | 'status',
  viewer: ViewContext,
  resource = getTaskUri(task),
): TaskView {
  const record = isFinished(task) && detail !== 'status' ? viewer.tasks.readRecord(task) : undefined
  if (!record || detail === 'status') return toStatusView(task, viewer, detail)
  if (task.kind === 'compaction') return { ...toStatusView(task, viewer), ...toCompactionView(record) }
  const changesState = getChangesState(task, viewer)
  const baseFields = {
    detail,
    taskId: task.id,
    sessionId: task.sessionId,
    title: task.title,
    status: task.status,
    changesState,
    ...getReferences(task, viewer),
    model: record.model ?? {},
    preset: record.mode?.preset,
    durationMs: (task.finishedAt ?? 0) - (task.startedAt ?? 0),
    resumed: task.resumed,
  }
  const next = describeNextStep(task, { record, isPending: changesState === 'pending' })
  if (detail === 'uri') {
    return {
      ...baseFields,
      ...describeError(task, 300),
      resource: getHistoryUri(task),
      note: `The result and its evidence are at ${getTaskUri(task)}.`,
      next,
    }
  }
  // `output` is outside the budget, because a program cannot use a part of it.
  return {
    ...buildInlineResult(task, record, detail, { ...baseFields, resource, next }),
    output: record.output?.value,
    candidates: toCandidateViews(task, viewer),
  }
}

/** Returns the result of `agent_run`. A cancelled task gets `error` too, since that call did not do its work. */
export function toRunView(
  task: Task,
  detail: Detail | undefined,
  context: ViewContext & Pick<ToolContext, 'config'>,
): TaskView {
  const { resourceFirst, defaultDetail } = context.config()
  const view = toTaskView(
    task,
    detail ?? (resourceFirst ? 'uri' : defaultDetail),
    context,
    getHistoryUri(task),
  )
  if (task.status !== 'error' && task.status !== 'cancelled') return view
  return {
    ...view,
    error: view.error ?? 'the task was cancelled. Submit it again if it is still needed.',
    errorCode: view.errorCode ?? 'operation_failed',
  }
}

function buildInlineResult(
  task: Task,
  record: TaskRecord,
  detail: InlineDetail,
  baseFields: TaskView,
): TaskView {
  const { report, summary, answerTail = '', answerChars = 0 } = record
  const budget = BUDGETS[detail]
  const result = {
    ...baseFields,
    ...describeError(task, budget.error),
    changes: truncateEnd(summary?.changes ?? '', budget.field),
    verification: truncateEnd(summary?.verification ?? '', budget.field),
    leftovers: truncateEnd(summary?.leftovers ?? '', budget.field),
    evidence: buildEvidence(record, detail),
    usage: report && { ...report.usage, totalTokens: countTokens(report.usage) },
    toolCallCount: report?.toolCallCount ?? 0,
    toolResultCount: report?.toolResultCount ?? 0,
  }
  // Budget priority: evidence, then the answer tail, then tool calls and results.
  const getRemainingChars = () => budget.total - getJsonLength(result) - 150
  const toolNames =
    detail === 'summary' ? { toolCallNames: truncateToBudget(report?.toolNames ?? [], budget.names) } : {}
  const text = truncateStart(
    answerTail,
    Math.max(MIN_TAIL_CHARS, Math.min(budget.tail, getRemainingChars() - getJsonLength(toolNames))),
  )
  const answer = {
    ...(detail === 'full' ? { assistantText: text } : { assistantTail: text }),
    answerCut:
      answerChars > text.length
        ? `${answerChars} characters in all; task_wait with offset 0 pages them`
        : undefined,
  }
  return {
    ...result,
    ...answer,
    ...toolNames,
    ...(detail !== 'summary' &&
      buildToolSteps(report, STEP_BUDGETS[detail], getRemainingChars() - getJsonLength(answer))),
  }
}

function buildToolSteps(
  report: TaskRecord['report'],
  budget: (typeof STEP_BUDGETS)[keyof typeof STEP_BUDGETS],
  maxChars: number,
) {
  const calls = (report?.toolCalls ?? [])
    .slice(0, budget.calls)
    .map(({ name, args }) => ({ name, args: truncateEnd(args, budget.args) }))
  const results = (report?.toolResults ?? [])
    .slice(0, budget.results)
    .map((text) => truncateEnd(text, budget.result))
  const toolCalls = truncateToBudget(calls, maxChars - Math.min(getJsonLength(results), maxChars / 3))
  return { toolCalls, toolResults: truncateToBudget(results, maxChars - getJsonLength(toolCalls)) }
}

function toCompactionView({ compaction: result }: TaskRecord): Partial<TaskView> {
  if (!result) return {}
  const { compaction, before, after } = result
  return {
    ok: true,
    ...(compaction
      ? {
          ...compaction,
          shadowedTokenCount: compaction.shadowedTokens,
          summary: truncateEnd(compaction.summary, 2000),
        }
      : {
          shadowedNodes: 0,
          shadowedTokens: 0,
          shadowedTokenCount: 0,
          note: 'There was nothing to compact.',
        }),
    before: toContextView(before),
    after: toContextView(after),
  }
}
