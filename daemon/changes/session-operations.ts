// What apply, revert, branch and update have in common.
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import type { SnapshotContext } from '../git-helper/snapshot-store.ts'
import type { TreePair } from '../git-helper/trees.ts'
import type { DirectoryLocks } from '../utils/directory-locks.ts'
import type { DirectoryQueue } from '../utils/directory-queue.ts'
import type { Change, ChangeRepository } from './change-repository.ts'
import type { CheckoutRunner } from './checkout-runner.ts'
import { getClonePaths, type CloneManager } from './clone-manager.ts'
import type { DeletionQueue } from './deletion-queue.ts'
import type { PatchStore } from './patch-store.ts'
import { migrateClone, migratePatches } from './schema4-migration.ts'
import type { SnapshotManager } from './snapshot-manager.ts'
import type { AuthorizedLocation, ChangeDependencies } from './types.ts'

export interface OperationDependencies extends ChangeDependencies {
  /** Shows which directories tasks are writing. */
  locks: DirectoryLocks
  /** Orders the operations on each origin and its clones. */
  operationQueue: DirectoryQueue
  changes: ChangeRepository
  patches: PatchStore
  clones: CloneManager
  checkouts: CheckoutRunner
  snapshots: SnapshotManager
  deletionQueue: DeletionQueue
}

/** Waits for earlier operations on `directory`, and recovers any that were interrupted. */
export async function beginOperation(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  { directory = task.cwd, ...options }: { directory?: string; isShared?: boolean; signal?: AbortSignal } = {},
): Promise<Disposable> {
  using resources = new DisposableStack()
  resources.use(await dependencies.operationQueue.acquire(directory, options))
  await dependencies.checkouts.recover([directory, task.workdir])
  dependencies.checkouts.requireRecovered(directory)
  dependencies.checkouts.requireRecovered(task.workdir)
  await migrateClone(dependencies, task)
  return resources.move()
}

/** Keeps tasks from starting in `directory`. Throws if one is running there. */
export function lockDirectory({ locks }: OperationDependencies, directory: string): Disposable {
  if (locks.listOverlapping(directory).length > 0) {
    throw new AppError(
      'conflict',
      buildMessage`Nothing was changed: a task is running in ${directory}. Wait for it to end (${apiName('task_list')} shows it), then try again.`,
    )
  }
  return { [Symbol.dispose]: locks.acquire({ holder: 'an apply or revert', kind: 'operation', directory }) }
}

/** Lists the directories that may have the objects of `changes`. */
export function listObjectDirectories(
  { layout, clones }: OperationDependencies,
  workdir: string,
  changes: Change[],
): string[] {
  const clone = clones.findCreated(workdir)
  const { shared, sessionId = '' } = clones.repository.find(workdir) ?? {}
  const directories = changes
    .flatMap(({ taskId, sourceId }) => (clone || sourceId === null ? [taskId] : [taskId, sourceId]))
    .concat(shared ? sessionId : [])
    .map((id) => layout.getObjectDirectory(id, workdir))
    .filter(existsSync)
  return clone ? [join(getClonePaths(clone).store, 'objects'), ...directories] : directories
}

/**
 * Returns `changes` with their trees. Measures a change in an idle clone again if its measurement failed, and
 * throws if a change has no stored objects.
 */
export async function loadChanges(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  changes: Change[],
): Promise<(Change & TreePair)[]> {
  const { clones, snapshots, changes: repository } = dependencies
  const loaded: (Change & TreePair)[] = []
  for (let change of await migratePatches(dependencies, task, changes)) {
    if (change.before && !change.after && !clones.repository.hasUnfinishedTask(task.workdir)) {
      const location = { ...task, id: change.taskId }
      await snapshots.measureChanges(location)
      await snapshots.releaseSnapshots(location)
      const measured = repository.find(change.taskId)
      if (!measured) continue
      change = measured
    }
    const { before, after, problem } = change
    if (
      !before ||
      !after ||
      (before !== after && listObjectDirectories(dependencies, task.workdir, [change]).length === 0)
    )
      throw new AppError(
        'operation_failed',
        `${problem ?? `The stored changes are missing: ${dependencies.layout.getStorageRoot(task.workdir)} was deleted, or state.db was restored without it.`} The files themselves are in ${task.workdir}.`,
      )
    loaded.push({ ...change, before, after })
  }
  return loaded
}

/** Deletes the temporary directories of `contexts`, unless the rollback of an interrupted checkout needs them. */
export async function releaseSnapshotContexts(
  { helper, checkouts }: OperationDependencies,
  task: AuthorizedLocation,
  contexts: SnapshotContext[],
): Promise<void> {
  if (contexts.some(({ directory }) => checkouts.findInterrupted(directory))) return
  for (const context of contexts)
    await helper.call('releaseSnapshotContext', context, { location: task }).catch(() => {})
}
