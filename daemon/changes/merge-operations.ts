// Apply and revert: three-way merges into a working tree.
import { randomUUID } from 'node:crypto'
import { existsSync } from 'node:fs'
import { apiName, AppError, buildMessage, type Message } from '../../shared/errors.ts'
import type { Input, Output } from '../git-helper/operations.ts'
import { isIsolated } from '../utils/paths.ts'
import { truncateEnd } from '../utils/text.ts'
import { getTaskIds, isPending, isPendingStep, type Change } from './change-repository.ts'
import type { CheckoutEffects } from './checkout-runner.ts'
import { catchHelperError } from './helper-client.ts'
import {
  beginOperation,
  listObjectDirectories,
  loadChanges,
  lockDirectory,
  releaseSnapshotContexts,
  type OperationDependencies,
} from './session-operations.ts'
import { isUnchangedRealPath } from './storage-layout.ts'
import type { AuthorizedLocation, ChangedFile, TaskLocation } from './types.ts'

export const MAX_LISTED_FILES = 100

const APPLY_FIX = buildMessage`${apiName('task_update')} has the agent resolve them in its clone.`
const REVERT_FIX = buildMessage`Revert the later tasks that changed those files first, or undo it by hand from ${apiName('task_diff')}.`

export interface MergeResult {
  directory: string
  /** What changed in `directory`. */
  files: ChangedFile[]
}

export interface RevertResult extends MergeResult {
  /** The task's changes that the revert cannot undo. */
  losses: string[]
  /** Has a copy of each file that the revert deleted or overwrote. */
  keptIn?: string
  /** Set if the task's work remains on this branch. */
  branch?: string
}

export interface ApplyOptions {
  /** Globs that select a part of the changes. */
  paths?: string[]
  /** The tree that the origin's whole work tree must have. Otherwise an `OriginChangedError` is thrown. */
  expectedTree?: string
}

export class OriginChangedError extends Error {}

export function requireApplicable({ changes }: OperationDependencies, task: TaskLocation): void {
  if (!isIsolated(task))
    throw new AppError(
      'invalid_input',
      `This task was not isolated: it worked in ${task.cwd} itself, so there is nothing to apply.`,
    )
  if (changes.find(task.id)?.state === 'discarded') {
    throw new AppError(
      'not_found',
      buildMessage`This task's work was discarded. ${apiName('task_diff')} still shows it; run the task again to get it back.`,
    )
  }
}

/** Merges an isolated task's changes into its origin, after those of earlier tasks in the same clone. */
export async function applyChanges(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  { paths, expectedTree }: ApplyOptions = {},
): Promise<MergeResult> {
  const { changes: repository, clones, helper } = dependencies
  using _operation = await beginOperation(dependencies, task)
  requireApplicable(dependencies, task)
  const changes = repository
    .listInClone(task.workdir, task.id)
    .filter((change) => isPendingStep(change) || (change.taskId === task.id && change.state === 'reverted'))
  const taskIds = getTaskIds(changes)
  const appliedPathLists = taskIds.map((taskId) => repository.readAppliedPaths(taskId))
  const input = {
    context: helper.createSnapshotContext(`merge:${task.id}`, task.cwd),
    paths,
    appliedPaths: appliedPathLists[0]?.filter((glob) =>
      appliedPathLists.every((list) => list.includes(glob)),
    ),
    setupChanges: clones.findCreated(task.workdir)?.trees.setupChanges,
    expectedTree,
  }
  return await mergeChanges(dependencies, task, changes, APPLY_FIX, input, (plan) => {
    // After a partial apply, this merge has only the rest of the changes.
    const isWhole = appliedPathLists.flat().length === 0
    if (plan.isComplete) return { taskIds, state: 'applied', appliedTrees: isWhole ? plan.appliedTrees : {} }
    return {
      taskIds,
      appliedPaths: appliedPathLists.map((list) => [...list, ...(paths ?? [])]),
    }
  })
}

/** Reverts a task in its origin, or in its clone if it has not been applied. */
export async function revertChanges(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
): Promise<RevertResult> {
  const { changes, clones, helper, layout, patches } = dependencies
  using _operation = await beginOperation(dependencies, task)
  const change = changes.find(task.id)
  const appliedPaths = changes.readAppliedPaths(task.id)
  if (!change || (['reverted', 'discarded'].includes(change.state) && appliedPaths.length === 0))
    return { directory: task.cwd, files: [], losses: [] }
  if (isPending(change) && change.mergedInto !== null) {
    throw new AppError(
      'conflict',
      `Nothing was changed: this task's work is now part of task ${change.mergedInto}. Revert that task, or ask the agent to undo this part.`,
    )
  }
  const backupDirectory = layout.getBackupDirectory(`${task.id}-${randomUUID().slice(0, 8)}`, task.cwd)
  const taskIds = [task.id]
  const contextName = `merge:${task.id}`
  const clone =
    isPending(change) && appliedPaths.length === 0 ? clones.requireCreated(task.workdir) : undefined
  const context = clone
    ? clones.createSnapshotContext(contextName, clone)
    : helper.createSnapshotContext(contextName, task.cwd)
  const paths = appliedPaths.length > 0 ? appliedPaths : undefined
  const result = await mergeChanges(
    dependencies,
    task,
    [change],
    REVERT_FIX,
    { context, paths, backupDirectory },
    ({ checkout }) => {
      // After a partial apply, the revert undoes that part, and the change is pending as before.
      if (paths) return { taskIds, appliedPaths: [[]] }
      const getRevertedTree = (tree: string) => (tree === checkout.before ? checkout.after : tree)
      const cloneTrees = clone && {
        tip: getRevertedTree(clone.trees.tip),
        trusted: getRevertedTree(clone.trees.trusted),
      }
      return { taskIds, state: 'reverted', cloneTrees }
    },
  )
  return {
    ...result,
    // Losses in a clone do not affect its origin.
    losses: result.directory === task.workdir ? await patches.readLosses(task.id) : [],
    keptIn: result.files.some(({ status }) => status !== 'added') ? backupDirectory : undefined,
    branch: clones.repository.find(task.workdir)?.branch ?? undefined,
  }
}

/** With `backupDirectory`, `changes` are reversed. */
async function mergeChanges(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  changes: Change[],
  conflictFix: Message,
  input: Omit<Input<'planMerge'>, 'changes' | 'objectDirectories'>,
  getEffects: (plan: NonNullable<Output<'planMerge'>>) => CheckoutEffects,
): Promise<MergeResult> {
  const { helper, checkouts, layout, changes: repository } = dependencies
  const { directory } = input.context
  if (changes.length === 0) return { directory, files: [] }
  using _lock = lockDirectory(dependencies, directory)
  try {
    const loaded = await loadChanges(dependencies, task, changes)
    if (loaded.length === 0) return { directory, files: [] }
    if (!isUnchangedRealPath(directory))
      throw new AppError(
        'not_found',
        `${directory} was removed, or replaced by a link. Restore it, then try again.`,
      )
    const pairs = loaded.map(({ taskId, ...change }) => {
      const objectDirectory = layout.getObjectDirectory(taskId, task.workdir)
      const { before, after } = (existsSync(objectDirectory) && repository.readAppliedTrees(taskId)) || change
      return {
        taskId,
        objectDirectory,
        ...(input.backupDirectory ? { before: after, after: before } : { before, after }),
      }
    })
    const objectDirectories = listObjectDirectories(dependencies, task.workdir, loaded)
    const plan = await helper.call(
      'planMerge',
      { ...input, changes: pairs, objectDirectories },
      { location: task },
    )
    if (!plan) throw new OriginChangedError()
    await checkouts.runCheckout(directory, plan.checkout, { ...getEffects(plan), task })
    return { directory, files: plan.files }
  } catch (error) {
    const { reason, conflicts } = catchHelperError(error)
    if (!conflicts)
      throw new AppError(
        'operation_failed',
        `Nothing was changed in ${directory}: ${reason}. Fix that, then try again.`,
      )
    throw new AppError(
      'conflict',
      buildMessage`Nothing was changed in ${directory}: there are conflicts in ${truncateEnd(conflicts.join(', '), 1000)}. ${conflictFix}`,
      { conflicts: conflicts.slice(0, MAX_LISTED_FILES) },
    )
  } finally {
    await releaseSnapshotContexts(dependencies, task, [input.context])
  }
}
