import { z } from 'zod'
import { AppError } from '../../../shared/errors.ts'
import { expandPath } from '../../../shared/home.ts'
import { resolveRealPath } from '../../auth/directory-resolver.ts'
import { parseTime, TIME_FORMATS } from '../../utils/time.ts'
import { getTextPage } from '../../utils/text.ts'
import type { TaskService } from '../../tasks/service.ts'
import { isFinished, TaskStatus, type Task } from '../../tasks/task.ts'
import { defineReadOnlyTool, defineTool, type ToolContext } from '../define.ts'
import { createNameSchema, createPathSchema, createWaitMsSchema } from '../fields.ts'
import { truncateToBudget } from './budgets.ts'
import { CancelOutput, ListOutput, ResultOutput, WaitOutput } from './outputs.ts'
import { ChangesState } from './schemas.ts'
import { toTaskView } from './results.ts'
import { getElapsedMs, toRowView, toStatusView } from './views.ts'
import { waitWithProgress } from './wait.ts'

const ANSWER_PAGE_CHARS = 10_000
/** Budget for the results after the first. Clients exclude larger responses from the model's context. */
const MAX_RESULTS_CHARS = 35_000
const MAX_WAIT_IDS = 1000
const MAX_DETAILED_STATUSES = 10

const ResultDetail = z.enum(['status', 'summary', 'normal', 'full'])

type StatusView = ReturnType<typeof toStatusView>
type UnfinishedStatus = Pick<StatusView, 'taskId' | 'status'> & Partial<StatusView>
const timeField = z
  .string()
  .transform(parseTime)
  .refine(Number.isFinite, `must be ${TIME_FORMATS}`)
  .optional()

/** `answerCut` in a result tells a model when to pass it. */
const offsetField = z.int().min(0).optional()

function readAnswerPage(task: Task, offset: number, { tasks }: ToolContext) {
  const answer = tasks.readAnswer(task)
  return { totalChars: answer.length, offset, ...getTextPage(answer, offset, ANSWER_PAGE_CHARS) }
}

function resolveDetail(detail: z.infer<typeof ResultDetail> | undefined, { config }: ToolContext) {
  const { defaultDetail } = config()
  return detail ?? (defaultDetail === 'uri' ? 'summary' : defaultDetail)
}

export const taskResult = defineReadOnlyTool({
  name: 'task_result',
  output: ResultOutput,
  title: "Read a task's result",
  replacedByResource: true,
  description:
    "A task's result, or its status if it has not finished. It never waits, and can be read again.",
  input: z.strictObject({
    taskId: createNameSchema(),
    detail: ResultDetail.optional(),
    offset: offsetField,
  }),
  handler({ taskId, detail, offset }, context) {
    const task = context.tasks.require(context.caller, taskId)
    if (offset === undefined || !isFinished(task))
      return toTaskView(task, resolveDetail(detail, context), context)
    return { taskId: task.id, status: task.status, ...readAnswerPage(task, offset, context) }
  },
})

export const taskWait = defineReadOnlyTool({
  name: 'task_wait',
  output: WaitOutput,
  title: 'Wait for tasks',
  core: true,
  description: 'Wait up to 45 s for a result or a prompt.',
  input: z.strictObject({
    taskId: createNameSchema().optional(),
    taskIds: z.array(createNameSchema()).max(MAX_WAIT_IDS).optional(),
    timeoutMs: createWaitMsSchema(),
    detail: ResultDetail.optional(),
    offset: offsetField,
  }),
  async handler({ taskId, taskIds = [], timeoutMs, detail, offset }, context) {
    const { tasks, caller } = context
    const requestedIds = taskId === undefined ? taskIds : [taskId, ...taskIds]
    if (requestedIds.length === 0)
      throw new AppError('invalid_input', 'taskId or taskIds is required. task_list has the ids.')
    const ids = [...new Set(requestedIds.map((id) => tasks.require(caller, id).id))]
    if (offset !== undefined && ids.length > 1)
      throw new AppError('invalid_input', "offset pages one task's answer. Pass a single taskId.")
    const isReady = await waitWithProgress(ids, timeoutMs, context)

    const { finished = [], unfinished = [] } = Object.groupBy(
      ids.map((id) => tasks.require(caller, id)),
      (task) => (isFinished(task) ? 'finished' : 'unfinished'),
    )
    const detailLevel = resolveDetail(offset === undefined ? detail : (detail ?? 'status'), context)
    const toView = (task: Task) => toTaskView(task, detailLevel, context)
    const results = [
      ...finished.slice(0, 1).map(toView),
      ...truncateToBudget(finished.values().drop(1).map(toView), MAX_RESULTS_CHARS),
    ]
    const unreadIds = finished.slice(results.length).map(({ id }) => id)
    const needsAttention = (task: Task) =>
      tasks.getTurnStatus(task.id)?.prompts.length || tasks.findOutage(task)?.needsOperator
    const statuses = unfinished
      .filter((task, index) => index < MAX_DETAILED_STATUSES || needsAttention(task))
      .map((task) => toStatusView(task, context, detailLevel))
    const prompts = statuses.flatMap((status) => status.prompts ?? [])
    const primaryStatus =
      statuses.find((status) => status.prompts) ??
      statuses.find((status) => status.outage?.needsOperator) ??
      statuses[0]
    return {
      status: ids.length === 1 ? (finished[0] ?? unfinished[0])?.status : undefined,
      timeout: !isReady,
      // Also makes successive results differ: Hermes stops a model that repeats a call with identical results.
      elapsedMs: Math.max(...[...finished, ...unfinished].map(getElapsedMs)),
      results,
      ...(offset !== undefined && finished[0] && readAnswerPage(finished[0], offset, context)),
      unfinished: unfinished.map(({ id, status }, index): UnfinishedStatus => {
        const view = index < MAX_DETAILED_STATUSES ? statuses[index] : undefined
        if (!view) return { taskId: id, status }
        const { prompts: _prompts, next: _next, resource: _resource, sessionId: _sessionId, ...fields } = view
        // A client polls one task many times, and already has these fields.
        return ids.length === 1 ? { ...fields, title: undefined, elapsedMs: undefined } : fields
      }),
      prompts: prompts.length > 0 ? prompts : undefined,
      unread: unreadIds.length > 0 ? unreadIds : undefined,
      next:
        ids.length === 1 || prompts.length > 0 || primaryStatus?.outage?.needsOperator
          ? primaryStatus?.next
          : unfinished.length + unreadIds.length > 0
            ? `Call task_wait again with the unfinished${unreadIds.length > 0 ? ' and unread' : ''} ids.`
            : undefined,
    }
  },
})

export function findTasks(
  { cwd, ...filter }: Parameters<TaskService['list']>[1],
  { tasks, caller }: ToolContext,
) {
  // Unlike a working directory, this one need not exist any more.
  return tasks.list(caller, { ...filter, cwd: cwd && resolveRealPath(expandPath(cwd, caller.roots[0])) })
}

export const taskList = defineReadOnlyTool({
  name: 'task_list',
  needs: 'rows',
  output: ListOutput,
  title: 'List tasks',
  core: true,
  replacedByResource: true,
  description: 'Your last 100 tasks.',
  advancedArguments: ['sessionId', 'idempotencyKey', 'until', 'limit'],
  input: z.strictObject({
    status: TaskStatus.optional(),
    sessionId: createNameSchema().optional(),
    idempotencyKey: createNameSchema().optional(),
    cwd: createPathSchema().optional(),
    text: createNameSchema().optional(),
    since: timeField.describe('ISO time, or an age: 7d.'),
    until: timeField,
    changesState: ChangesState.optional(),
    limit: z.int().min(1).max(1000).default(100),
    before: z.int().min(0).optional(),
  }),
  async handler(filter, context) {
    const { tasks: page, hasMore } = await findTasks(filter, context)
    return {
      tasks: page.map((task) => toRowView(task, context)),
      ...(hasMore && {
        truncated: true,
        nextBefore: page[0]?.seq,
        next: 'There are older tasks. Pass nextBefore as before.',
      }),
    }
  },
})

export const taskCancel = defineTool({
  name: 'task_cancel',
  output: CancelOutput,
  title: 'Cancel a task',
  scope: 'run',
  effect: { repeatable: true, destructive: true },
  core: true,
  description: 'Stop a task. Its changes remain.',
  input: z.strictObject({ taskId: createNameSchema() }),
  async handler({ taskId }, { tasks, caller }) {
    const isAlreadyFinished = isFinished(tasks.require(caller, taskId))
    const { id, status } = await tasks.cancel(caller, taskId)
    if (status === 'running') {
      return {
        taskId: id,
        status,
        cancelling: true,
        cancelRequested: true,
        note: 'It turns cancelled once the agent has stopped. Call task_wait to see that.',
      }
    }
    if (status === 'cancelled' && !isAlreadyFinished) return { taskId: id, status, cancelled: true }
    return { taskId: id, status, cancelled: false, note: 'It had already finished.' }
  },
})
