// Finds the unapplied work of a task's dependencies, which its clone inherits.
import { AppError } from '../../shared/errors.ts'
import { isIsolated } from '../utils/paths.ts'
import { TaskRepository } from '../tasks/repository.ts'
import { getSourceId, isPending, isPendingStep, type Change } from './change-repository.ts'
import { listObjectDirectories, loadChanges, type OperationDependencies } from './session-operations.ts'
import type { AuthorizedLocation, TaskLocation } from './types.ts'

/**
 * Returns the changes of `dependencyTasks` that are neither in the origin nor in the task's clone, each once, in
 * an order in which they can be replayed. `dependencyTasks` is oldest first, and has the `cwd` of `task`.
 */
export async function loadDependencyChanges(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  dependencyTasks: TaskLocation[],
) {
  const { changes, store } = dependencies
  const knownIds = new Set(changes.listInClone(task.workdir).map(getSourceId))
  const result = { changes: [] as Awaited<ReturnType<typeof loadChanges>>, objectDirectories: [] as string[] }
  // A later task may have resolved conflicts among earlier ones, so its versions of their changes come first.
  for (const dependency of dependencyTasks.toReversed()) {
    const { state, mergedInto } = changes.find(dependency.id) ?? {}
    if (state === 'discarded' || state === 'reverted')
      throw new AppError(
        'dependency_failed',
        `the work of its dependency ${dependency.id} was ${state}, so the agent did not start`,
      )
    if (!isIsolated(dependency)) continue
    // A later update includes the dependency's change, but can have conflict markers unless it is done.
    const updateId = mergedInto ?? null
    const usesUpdate = updateId !== null && new TaskRepository(store).get(updateId)?.status === 'done'
    const isStep = (change: Change) =>
      isPendingStep(change) || (!usesUpdate && isPending(change) && change.mergedInto === updateId)
    const steps = changes
      .listInClone(dependency.workdir, usesUpdate ? updateId : dependency.id)
      .filter((change) => isStep(change) && !knownIds.has(getSourceId(change)))
    const loaded = await loadChanges(dependencies, { ...dependency, roots: task.roots }, steps)
    for (const change of loaded.flatMap(({ taskId }) => changes.listEquivalent(taskId)))
      knownIds.add(getSourceId(change))
    result.changes.push(...loaded)
    if (loaded.length > 0)
      result.objectDirectories.push(...listObjectDirectories(dependencies, dependency.workdir, loaded))
  }
  return result
}
