// Operations on the clones of tasks that any node of a cluster can run.
import { rmSync } from 'node:fs'
import { listObjectDirectories, type OperationDependencies } from './session-operations.ts'
import type { AuthorizedLocation, TaskLocation } from './types.ts'

/**
 * Copies the objects that a branch or a dependent task needs, and that only the clone has, to the object directory
 * of its session. Each task's own change has a directory already.
 */
export async function packClone(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
): Promise<void> {
  const { changes, clones, helper, layout } = dependencies
  const trees = clones.findCreated(task.workdir)?.trees
  if (!trees) return
  const rows = changes.listInClone(task.workdir)
  const hasStartTree = rows.some(
    ({ before, after, sourceId }) => before === trees.start && after && !sourceId,
  )
  const pairs = [
    ...(hasStartTree ? [] : [{ before: trees.start, after: trees.start }]),
    ...trees.setupChanges,
    ...rows.flatMap(({ before, after, sourceId }) => (sourceId && before && after ? { before, after } : [])),
  ]
  if (rows.length === 0 || pairs.length === 0) return
  const input = {
    context: helper.createSnapshotContext(`merge:${task.id}`, task.workdir),
    changes: pairs,
    objectDirectories: listObjectDirectories(dependencies, task.workdir, rows),
    targetDirectory: layout.getObjectDirectory(task.sessionId, task.workdir),
  }
  await helper.call('packChanges', input, { location: task })
}

/**
 * Call inside `Store.write`. Deletes what a run wrote before its node lost the lease. The changes of the session's
 * earlier tasks remain.
 */
export function abandonRun({ changes, clones, layout }: OperationDependencies, task: TaskLocation): void {
  const clone = clones.repository.find(task.workdir)
  const rows = changes.listInClone(task.workdir)
  const hasEarlierWork = rows.some(({ taskId, sourceId }) => taskId !== task.id && sourceId === null)
  for (const { taskId } of rows) if (taskId === task.id || !hasEarlierWork) changes.remove(taskId)
  if (clone && hasEarlierWork) clones.archive(clone)
  else if (clone) clones.drop(clone)
  // The accepted patch is downloaded only if none is here.
  rmSync(layout.getPatchDirectory(task.id), { recursive: true, force: true })
}

/** Call when the abandoned run has stopped. A command that was in progress may have created its clone again. */
export async function removeAbandonedClone(
  { layout, store, deletionQueue }: OperationDependencies,
  task: TaskLocation,
): Promise<void> {
  await store.write(() => deletionQueue.add(layout.getCloneDirectory(task.sessionId, task.cwd)))
  void deletionQueue.flush()
}
