// The data of the task tools, without the size budgets that protect a model's context.
import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import type { TaskDetail } from '../../shared/panel.ts'
import { canSee } from '../auth/caller.ts'
import { listCandidates } from '../tasks/candidates.ts'
import { getRequestText } from '../tasks/messages.ts'
import { isFinished } from '../tasks/task.ts'
import { taskApply, taskDiff } from '../tools/changes.ts'
import type { ToolContext } from '../tools/define.ts'
import { createNameSchema } from '../tools/fields.ts'
import { findTasks, taskList } from '../tools/tasks/lifecycle.ts'
import { toEvidenceView } from '../tools/tasks/results.ts'
import { toRowView, toStatusView } from '../tools/tasks/views.ts'

const DIFF_PAGE_BYTES = 500_000

const TaskInput = z.strictObject({ taskId: createNameSchema() })
type TaskInput = z.infer<typeof TaskInput>

const ListInput = taskList.input.extend({ needsAction: z.boolean().default(false) })

export const listTasks = {
  ...taskList,
  input: ListInput,
  async handler({ needsAction, ...filter }: z.infer<typeof ListInput>, context: ToolContext) {
    const { tasks, hasMore } = await findTasks(
      { ...filter, needsAction: needsAction ? 1 : undefined },
      context,
    )
    return {
      tasks: tasks.map((task) => toRowView(task, context)),
      nextBefore: hasMore ? tasks[0]?.seq : undefined,
    }
  },
}

/** A branch has all the work of a clone, and a review page shows none of a later task's. */
export const applyTask = {
  ...taskApply,
  handler(args: z.infer<typeof taskApply.input>, context: ToolContext) {
    const { id, workdir } = context.tasks.require(context.caller, args.taskId)
    const reviewedIds = context.changes.listPendingTaskIds(workdir, id)
    const laterId = context.changes
      .listPendingTaskIds(workdir)
      .findLast((other) => !reviewedIds.includes(other))
    if (args.branch === undefined || laterId === undefined) return taskApply.handler(args, context)
    throw new AppError(
      'conflict',
      `Nothing was changed: the branch would also have the work of the later task ${laterId}. Review that task, and use its page.`,
    )
  },
}

export const readPlan = {
  name: 'panel_plan',
  scope: 'read',
  input: TaskInput,
  handler({ taskId }: TaskInput, context: ToolContext) {
    const { tasks, caller } = context
    const { dependencies } = tasks.events
    const first = tasks.require(caller, taskId)
    const steps = new Map([[first.id, first]])
    for (const { id } of steps.values()) {
      for (const otherId of [...dependencies.listDependencyIds(id), ...dependencies.listDependentIds(id)]) {
        const other = steps.has(otherId) ? undefined : tasks.events.find(otherId)
        if (other && canSee(caller, other)) steps.set(otherId, other)
      }
    }
    // A task with candidates is connected to its dependencies through them.
    const sortedSteps = [...steps.values()]
      .filter(({ candidateOf }) => !candidateOf)
      .sort((a, b) => a.seq - b.seq)
    return { steps: sortedSteps.map((step) => toRowView(step, context)) }
  },
} as const

export const readTaskDetail = {
  name: 'panel_task',
  scope: 'read',
  input: TaskInput,
  handler({ taskId }: TaskInput, context: ToolContext): TaskDetail {
    const { tasks, changes, caller } = context
    const task = tasks.require(caller, taskId)
    const { phase, waitingFor, outage } = toStatusView(task, context)
    const record = isFinished(task) ? tasks.readRecord(task) : undefined
    return {
      ...toRowView(task, context),
      error: task.error ?? undefined,
      phase,
      waitingFor,
      outage,
      model: record?.model?.model,
      summary: record?.summary,
      evidence: toEvidenceView(task, 'full', context),
      output: record?.output?.value,
      candidates: listCandidates(tasks.events, task.id).map((candidate) => ({
        ...toRowView(candidate.task, context),
        diffLines: candidate.diffLines,
        passed: candidate.record.verify?.passed,
        tampering: Boolean(candidate.record.tampering),
        best: candidate.task.id === record?.bestId,
        changes: candidate.record.summary?.changes,
      })),
      hasDependents: tasks.events.dependencies
        .listDependentIds(task.id)
        .some((id) => id !== task.candidateOf),
      earlierUnapplied: isFinished(task) ? changes.listEarlierUnapplied(task) : [],
    }
  },
} as const

export const readTaskTexts = {
  name: 'panel_task_texts',
  scope: 'read',
  input: TaskInput,
  handler({ taskId }: TaskInput, { tasks, caller }: ToolContext) {
    const task = tasks.require(caller, taskId)
    const { repository } = tasks.events
    const submission = repository.readText(task.id, 'submission')?.arguments
    return {
      // A task of store schema 6 has only its last message.
      request: submission?.task ?? getRequestText(repository.readText(task.id, 'message') ?? ''),
      context: submission?.context,
      answer: tasks.readAnswer(task),
    }
  },
} as const

/** As `task_diff`, with larger pages. */
export const readDiff = {
  ...taskDiff,
  handler({ taskId, offset }: z.infer<typeof taskDiff.input>, { tasks, changes, caller }: ToolContext) {
    const task = tasks.require(caller, taskId)
    return isFinished(task) ? changes.readDiffPage(task, undefined, offset, DIFF_PAGE_BYTES) : { diff: '' }
  },
}
