// Store schema 4 has patches in place of trees. Converting them needs dsh, so it happens on first use.
import { existsSync } from 'node:fs'
import { isUnchangedRealPath } from './storage-layout.ts'
import type { SnapshotContext } from '../git-helper/snapshot-store.ts'
import { isPending, type Change, type ChangeRepository } from './change-repository.ts'
import type { CloneManager } from './clone-manager.ts'
import { HelperError } from './helper-client.ts'
import type { PatchStore } from './patch-store.ts'
import type { AuthorizedLocation, ChangeDependencies } from './types.ts'

type Dependencies = ChangeDependencies & {
  changes: ChangeRepository
  patches: PatchStore
  clones: CloneManager
}

const isPatch = ({ before, problem }: Change) => before === null && problem === null

/** Gives the clone of `task` a store, and converts its patches by reversing them from its current content. */
export async function migrateClone(dependencies: Dependencies, task: AuthorizedLocation): Promise<void> {
  const { helper, layout, store, changes, clones } = dependencies
  const clone = clones.repository.find(task.workdir)
  if (!clone?.made || clone.trees || !isUnchangedRealPath(clone.workdir)) return
  const paths = clones.getHelperPaths(clone)
  const context = helper.createSnapshotContext(`migration:${task.id}`, clone.workdir)
  const taskDirectory = layout.getContextDirectory(task.id, task.workdir)
  const input = {
    context,
    clone: paths,
    origin: clone.origin,
    base: clone.base,
    taskDirectory,
  }
  const { tip, baseTree } = await helper.call('createCloneStore', input, { location: task })
  const patchChanges = changes.listInClone(task.workdir).filter(isPatch).reverse()
  const { tree: start } = await convertPatches(
    dependencies,
    task,
    { ...context, clone: { ...paths, tip } },
    patchChanges,
    true,
  )
  await store.write(() => {
    // Work that has no patch could not be reversed, so it is what `start` adds to the commit that was cloned.
    for (const change of changes.listInClone(task.workdir))
      if (baseTree && isPending(change) && change.before === null && change.problem !== null)
        changes.setTrees(change.taskId, { before: baseTree, after: start })
    clones.repository.updateTrees(task.workdir, { start, tip, trusted: tip, setupChanges: [] })
  })
}

/** Converts the patches among `candidates` that `migrateClone` has not, against the origin. Returns the current rows. */
export async function migratePatches(
  dependencies: Dependencies,
  task: AuthorizedLocation,
  candidates: Change[],
): Promise<Change[]> {
  const patchChanges = candidates.filter(isPatch)
  if (patchChanges.length === 0 || !existsSync(task.cwd)) return candidates
  const context = dependencies.helper.createSnapshotContext(`migration:${task.id}`, task.cwd)
  const { conflicts } = await convertPatches(
    dependencies,
    task,
    context,
    patchChanges,
    patchChanges[0]?.state === 'applied',
  )
  if (conflicts) throw new HelperError('there are conflicts', conflicts)
  return candidates.map((change) => dependencies.changes.find(change.taskId) ?? change)
}

async function convertPatches(
  dependencies: Dependencies,
  task: AuthorizedLocation,
  context: SnapshotContext,
  patchChanges: Change[],
  isReversed: boolean,
) {
  const { helper, layout, store, changes } = dependencies
  const patches = await Promise.all(
    patchChanges.map(async ({ taskId, workdir }) => ({
      ...(await dependencies.patches.readSchema4Patch(taskId)),
      objectDirectory: layout.getObjectDirectory(taskId, workdir),
    })),
  )
  const { results, tree } = await helper.call(
    'convertPatches',
    { context, patches, isReversed },
    { location: task },
  )
  await helper.call('releaseSnapshotContext', context, { location: task })
  await store.write(() => {
    for (const [index, { taskId }] of patchChanges.entries()) {
      const result = results[index]
      if (result && 'before' in result) changes.setTrees(taskId, result)
    }
  })
  return { tree, conflicts: results.find((result) => 'conflicts' in result)?.conflicts }
}
