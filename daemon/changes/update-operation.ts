import { join } from 'node:path'
import { AppError } from '../../shared/errors.ts'
import { getSourceId, getTaskIds, isPendingStep } from './change-repository.ts'
import { getClonePaths } from './clone-manager.ts'
import { catchHelperError } from './helper-client.ts'
import { loadDependencyChanges } from './inheritance.ts'
import {
  beginOperation,
  listObjectDirectories,
  loadChanges,
  releaseSnapshotContexts,
  type OperationDependencies,
} from './session-operations.ts'
import type { AuthorizedLocation, TaskLocation } from './types.ts'

export interface UpdateOptions {
  /** The number of the task's current message. */
  attempt: number
  /** Whether `setup` depends on the file at an absolute path. */
  isDependencyFile: (path: string) => boolean
  /** For the merge before the task's first message: the tasks whose unapplied work the clone also receives. */
  dependencyTasks?: TaskLocation[]
  /** Whether the work that `dependencyTasks` did themselves becomes part of the task's own change. */
  includesDependencies?: boolean
  signal?: AbortSignal
}

export interface UpdateResult {
  /** The origin's whole work tree, as it was merged. */
  originTree: string
  /** The clone's whole work tree after the merge. */
  tree: string
  /** These files have conflict markers, or only one side's version. */
  conflicts: string[]
}

/**
 * Merges the origin's current files into the clone of a running task. The task's change then includes all the
 * clone's unapplied work, except that the changes of dependencies stay separate unless they conflict.
 */
export async function updateClone(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  { attempt, isDependencyFile, dependencyTasks, includesDependencies, signal }: UpdateOptions,
): Promise<UpdateResult> {
  const { changes, clones, checkouts, helper, layout } = dependencies
  const directory = getClonePaths(clones.require(task.workdir)).originTop
  using _operation = await beginOperation(dependencies, task, { directory, signal })
  const clone = clones.requireCreated(task.workdir)
  const { start, tip, trusted, setupChanges, isSetupStale, lastUpdate } = clone.trees
  // The agent has not seen these conflicts yet, and a second merge would not find them.
  const isRepeat = dependencyTasks ? lastUpdate?.isInheritance : lastUpdate?.attempt === attempt
  if (isRepeat && lastUpdate?.taskId === task.id && lastUpdate.conflicts.length > 0)
    return { originTree: start, tree: lastUpdate.topTree, conflicts: lastUpdate.conflicts }

  const cloneChanges = changes.listInClone(task.workdir)
  const paths = clones.getHelperPaths(clone)
  const context = helper.createSnapshotContext(`merge:${task.id}`, task.cwd)
  const cloneContext = clones.createSnapshotContext(`clone-merge:${task.id}`, clone)
  try {
    // The work of a change that could not be measured is in the clone, which the helper records first.
    const steps = cloneChanges
      .filter(isPendingStep)
      .map((change) => ({ ...change, after: change.after ?? (change.before && tip) }))
    const loaded = await loadChanges(dependencies, task, steps)
    const pending = loaded.filter(({ sourceId }) => sourceId === null)
    const added = await loadDependencyChanges(dependencies, task, dependencyTasks ?? [])
    const inherited = [...loaded.filter(({ sourceId }) => sourceId !== null), ...added.changes]
    // The work of a dependency can build on that of this clone, and then cannot precede it.
    const laterChanges =
      pending.length > 0
        ? added.changes
        : added.changes.filter(({ sourceId }) => includesDependencies && sourceId === null)
    const input = {
      context,
      cloneContext,
      clone: paths,
      changes: [...pending, ...laterChanges].map(({ before, after }) => ({ before, after })),
      inheritedChanges: inherited
        .slice(0, inherited.length - laterChanges.length)
        .map(({ before, after }) => ({ before, after })),
      objectDirectories: [
        ...listObjectDirectories(dependencies, task.workdir, pending),
        ...added.objectDirectories,
      ],
      objectDirectory: layout.getObjectDirectory(task.id, task.workdir),
      setupChanges,
      base: clone.base,
      trustedTree: trusted,
      previousConflicts: lastUpdate?.conflicts ?? [],
    }
    const plan = await helper.call('planUpdate', input, { location: task })
    const { change, conflicts, originTree } = plan
    await checkouts.runCheckout(paths.top, plan.checkout, {
      task,
      taskIds: getTaskIds(pending),
      update: {
        change,
        base: plan.head,
        inherited: inherited.map((step, index) => ({
          sourceId: getSourceId(step),
          ...plan.inheritedChanges[index],
        })),
      },
      cloneTrees: {
        start: originTree,
        tip: change.after,
        trusted: plan.trustedTree,
        setupChanges: [{ before: originTree, after: plan.setupTree }],
        isSetupStale:
          isSetupStale || plan.changedPaths.some((path) => isDependencyFile(join(paths.top, path))),
        lastUpdate: {
          taskId: task.id,
          attempt: dependencyTasks ? null : attempt,
          isInheritance: dependencyTasks !== undefined,
          conflicts,
          trustedConflicts: plan.trustedConflicts,
          topTree: plan.checkout.after,
          mergedTaskIds: [...getTaskIds(cloneChanges.filter(({ sourceId }) => sourceId === null)), task.id],
        },
      },
    })
    return { originTree: plan.originTopTree, tree: plan.checkout.after, conflicts }
  } catch (error) {
    const { reason, conflicts } = catchHelperError(error)
    const cause = conflicts ? `other files block ${conflicts.slice(0, 10).join(', ')}` : reason
    throw new AppError('merge_failed', `${task.cwd} could not be merged into the clone: ${cause}`)
  } finally {
    await releaseSnapshotContexts(dependencies, task, [context, cloneContext])
  }
}
