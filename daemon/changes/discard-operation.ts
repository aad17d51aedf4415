import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { isIsolated } from '../utils/paths.ts'
import { getTaskIds } from './change-repository.ts'
import type { OperationDependencies } from './session-operations.ts'
import type { TaskLocation } from './types.ts'

/** Deletes an isolated task's clone, including unapplied changes. Returns false if it was already deleted. */
export async function discardClone(
  dependencies: OperationDependencies,
  task: TaskLocation,
): Promise<boolean> {
  const { changes, clones, deletionQueue, operationQueue, checkouts, store } = dependencies
  if (!isIsolated(task)) {
    throw new AppError(
      'invalid_input',
      buildMessage`This task was not isolated, so it has no clone to discard. ${apiName('task_revert')} undoes its changes.`,
    )
  }
  using _operation = await operationQueue.acquire(task.cwd, { isShared: true })
  await checkouts.recover([task.cwd, task.workdir])
  const deletedClone = await store.write(() => {
    const clone = clones.repository.find(task.workdir)
    if (!clone) return undefined
    if (clones.repository.hasUnfinishedTask(task.workdir)) {
      throw new AppError(
        'conflict',
        buildMessage`A task of this session is still queued or running in the clone. Wait for it with ${apiName('task_wait')}, or stop it with ${apiName('task_cancel')}.`,
      )
    }
    const cloneChanges = changes.listInClone(task.workdir)
    const lastUnappliedId = cloneChanges.findLast(({ state }) => state === 'unapplied')?.taskId
    // Discarding an applied task must not delete the unapplied changes of later tasks.
    if (lastUnappliedId && changes.find(task.id)?.state === 'applied') {
      throw new AppError(
        'conflict',
        `Nothing was deleted: this task is applied, but ${lastUnappliedId} has unapplied work in the same clone. Apply that task, or discard it by its own id.`,
      )
    }
    clones.drop(clone)
    changes.setState(getTaskIds(cloneChanges.filter(({ state }) => state !== 'applied')), 'discarded')
    return clone
  })
  if (deletedClone) await deletionQueue.removeNow(deletedClone.cloneDirectory)
  return deletedClone !== undefined
}
