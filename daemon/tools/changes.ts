import { z } from 'zod'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { requireSandbox } from '../auth/sandbox-limit.ts'
import type { BranchRequest } from '../changes/branch-operation.ts'
import { MAX_LISTED_FILES, type MergeResult, type RevertResult } from '../changes/merge-operations.ts'
import { describeCommit, requireVerifiedWork } from '../tasks/apply-rules.ts'
import { isFinished, type Task } from '../tasks/task.ts'
import { isIsolated, normalisePatterns, toRelativePath } from '../utils/paths.ts'
import { defineReadOnlyTool, defineTool, type ToolContext } from './define.ts'
import { createNameSchema, createPathSchema, createPatternsSchema } from './fields.ts'
import { taskFile } from './files.ts'
import { ApplyOutput, DiffOutput, DiscardOutput, RevertOutput, SubmitOutput } from './tasks/outputs.ts'
import { getDedupFields } from './tasks/start.ts'
import { toStatusView } from './tasks/views.ts'

const MAX_MESSAGE_CHARS = 20_000

const taskId = createNameSchema()
const REVIEW_TOOL = { scope: 'run', effect: { repeatable: true, destructive: true }, audit: true } as const

export const taskDiff = defineReadOnlyTool({
  name: 'task_diff',
  needs: 'patch',
  output: DiffOutput,
  title: "Read a task's diff",
  description: "A finished task's diff, in pages.",
  core: true,
  input: z.strictObject({
    taskId,
    path: createPathSchema().optional(),
    offset: z.int().min(0).default(0),
  }),
  async handler(args, { tasks, changes, caller }) {
    const task = tasks.require(caller, args.taskId)
    if (!isFinished(task))
      return {
        taskId: task.id,
        status: task.status,
        next: 'The diff comes when the task ends. Call task_wait.',
      }
    const page = await changes.readDiffPage(task, args.path && toRelativePath(task, args.path), args.offset)
    const earlierTaskIds = changes.listEarlierUnapplied(task)
    return {
      taskId: task.id,
      ...page,
      ...(earlierTaskIds.length > 0 && {
        earlierUnapplied: earlierTaskIds,
        next: 'task_apply also brings those earlier tasks and dependencies. Read their diffs too.',
      }),
    }
  },
})

export const taskApply = defineTool({
  name: 'task_apply',
  needs: 'objects',
  output: ApplyOutput,
  title: "Apply an isolated task's work",
  description: "Merge an isolated task's work, and earlier work, into cwd. A conflict changes nothing.",
  ...REVIEW_TOOL,
  core: true,
  input: z.strictObject({
    taskId,
    branch: createNameSchema().optional().describe('Commit to this new branch instead.'),
    message: z
      .string()
      .trim()
      .max(MAX_MESSAGE_CHARS)
      .refine((text) => !text.includes('\0'), 'must not contain a NUL character')
      .optional(),
    push: z.boolean().optional().describe('To its repository.'),
    paths: createPatternsSchema().min(1).optional(),
    force: z.boolean().optional().describe('Apply failed work too.'),
  }),
  async handler({ branch, message, push, force, ...args }, context) {
    const { changes, tasks, caller } = context
    if (message !== undefined && branch === undefined)
      throw new AppError(
        'invalid_input',
        buildMessage`${apiName('message')} is for a commit, so it needs ${apiName('branch')}. Add that, or leave it out.`,
      )
    const requestedTask = requireTaskForWrite(args.taskId, 'task_apply', context)
    const mergedTaskId = changes.findMergedTaskId(requestedTask.id)
    const task =
      mergedTaskId && tasks.events.find(mergedTaskId)
        ? requireTaskForWrite(mergedTaskId, 'task_apply', context)
        : requestedTask
    const mirror = await openMirror(task, { branch, push }, context)
    const paths = args.paths && normalisePatterns('paths', args.paths, task)
    const lastTask = branch === undefined ? task : undefined
    const includedIds = changes.listPendingTaskIds(task.workdir, lastTask?.id)
    const warning = isIsolated(task)
      ? requireVerifiedWork(tasks.events.repository, task, includedIds, {
          lastTask,
          force,
          isReverted: (id) => changes.getChangesState(id) === 'reverted',
        })
      : undefined
    const location = { ...getLocation(task), roots: caller.roots }
    using _notification = notifyChangesOnExit([task.id, ...includedIds], context)
    if (branch === undefined)
      return {
        ...toMergeView(requestedTask, await changes.applyChanges(location, { paths }), context),
        warning,
      }
    const result = await changes.applyToBranch(location, {
      name: branch,
      message,
      paths,
      mirror,
      describeCommit: (id) => describeCommit(tasks.events.repository, id),
    })
    return {
      taskId: requestedTask.id,
      branch,
      ...result,
      pushed: mirror && Boolean(push),
      changesState: changes.getChangesState(requestedTask.id),
      warning,
    }
  },
})

export const taskUpdate = defineTool({
  name: 'task_update',
  output: SubmitOutput,
  title: 'Update a clone',
  description: "Start a task that merges cwd into a task's clone. It resolves conflicts.",
  advancedArguments: ['idempotencyKey'],
  scope: 'run',
  effect: { repeatable: false, destructive: true },
  core: true,
  input: z.strictObject({ taskId: createNameSchema(), idempotencyKey: createNameSchema().optional() }),
  async handler(args, context) {
    const { tasks, caller } = context
    const original = tasks.require(caller, args.taskId)
    requireSandbox(caller, 'workspace-write', 'task_update')
    if (!isIsolated(original))
      throw new AppError(
        'invalid_input',
        `This task was not isolated: it worked in ${original.cwd} itself, so there is no clone to update.`,
      )
    const { task, deduplicated } = await tasks.update(caller, original, args.idempotencyKey)
    return { ...toStatusView(task, context), ...getDedupFields(deduplicated) }
  },
})

export const taskRevert = defineTool({
  name: 'task_revert',
  needs: 'clone',
  output: RevertOutput,
  title: "Undo a task's changes",
  description:
    "Undo a finished task's changes, and keep later edits. An isolated task is undone where it was applied, " +
    'or else in its clone. keptIn has a copy of each replaced file. If later edits overlap, nothing changes and ' +
    'conflicts names the files. A repeat does nothing.',
  ...REVIEW_TOOL,
  input: z.strictObject({ taskId }),
  async handler(args, context) {
    const task = requireTaskForWrite(args.taskId, 'task_revert', context)
    using _notification = notifyChangesOnExit([task.id], context)
    const result = await context.changes.revertChanges({ ...getLocation(task), roots: context.caller.roots })
    return {
      ...toMergeView(task, result, context),
      keptIn: result.keptIn,
      warning: formatRevertWarning(task, result),
    }
  },
})

export const taskDiscard = defineTool({
  name: 'task_discard',
  needs: 'clone',
  output: DiscardOutput,
  title: "Delete an isolated task's clone",
  description:
    "Delete an isolated task's clone and its unapplied work. That covers the whole session, which then takes no " +
    'more tasks. Fails while one is queued or running there.',
  ...REVIEW_TOOL,
  input: z.strictObject({ taskId }),
  async handler(args, context) {
    const { tasks, changes, caller } = context
    const task = tasks.require(caller, args.taskId)
    using _notification = notifyChangesOnExit(changes.listPendingTaskIds(task.workdir), context)
    return {
      taskId: task.id,
      changed: await changes.discardClone(task),
      changesState: changes.getChangesState(task.id),
    }
  },
})

export const changeTools = [taskDiff, taskFile, taskApply, taskUpdate, taskRevert, taskDiscard]

function requireTaskForWrite(id: string, action: string, { tasks, caller }: ToolContext): Task {
  const task = tasks.require(caller, id)
  requireSandbox(caller, 'workspace-write', action)
  if (isFinished(task)) return task
  throw new AppError(
    'conflict',
    buildMessage`This task is still ${task.status}. Wait for it with ${apiName('task_wait')}, or stop it with ${apiName('task_cancel')}.`,
  )
}

/** Returns undefined for a task with a `cwd`. The work of one with a `repository` is delivered only by a push. */
async function openMirror(
  task: Task,
  { branch, push }: { branch?: string; push?: boolean },
  { repositories, caller }: ToolContext,
): Promise<BranchRequest['mirror']> {
  const origin = repositories.findOrigin(task.cwd)
  if (!origin) {
    if (!push) return undefined
    throw new AppError(
      'invalid_input',
      buildMessage`${apiName('push')} needs a task that was started with ${apiName('repository')}. Leave it out, and push the branch from ${task.cwd}.`,
    )
  }
  if (branch === undefined)
    throw new AppError(
      'invalid_input',
      buildMessage`This task has a ${apiName('repository')}, and no working tree to apply to. Pass a new ${apiName('branch')}, and ${apiName('push: true')}.`,
    )
  const pushBranch = push ? repositories.createPusher(caller, origin) : undefined
  await repositories.ensureCheckout(origin.directory)
  return { push: pushBranch }
}

const getLocation = ({ id, sessionId, cwd, workdir }: Task) => ({ id, sessionId, cwd, workdir })

/** Tells the subscribers of these tasks that their `changesState` may have changed. */
function notifyChangesOnExit(taskIds: string[], { tasks: { events } }: ToolContext): Disposable {
  const notify = () => {
    for (const task of [...new Set(taskIds)].flatMap((id) => events.find(id) ?? []))
      events.emitChange(task, 'advanced')
  }
  return { [Symbol.dispose]: notify }
}

function formatRevertWarning(
  task: Task,
  { directory, files, losses, branch }: RevertResult,
): string | undefined {
  const sentences = [
    losses.length > 0 && `This task ${losses.join(', ')}. No snapshot contains that, so it was not undone.`,
    branch !== undefined &&
      files.length > 0 &&
      `This was undone ${directory === task.cwd ? 'in the working tree' : 'in the clone'} only. The branch ${branch}, and any branch that it was merged into, are unchanged; use git revert there.`,
  ]
  return sentences.filter(Boolean).join(' ') || undefined
}

function toMergeView({ id }: Task, { directory, files }: MergeResult, { changes }: ToolContext) {
  return {
    taskId: id,
    changed: files.length > 0,
    changesState: changes.getChangesState(id),
    directory,
    fileCount: files.length,
    files: files.slice(0, MAX_LISTED_FILES),
  }
}
