// Converts the patches and clones of store schema 4, which has no trees.
import { cpSync, existsSync, readFileSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { join, relative } from 'node:path'
import { gunzipSync } from 'node:zlib'
import { isRealPath } from '../../shared/paths.ts'
import { decodePath, removePath } from './files.ts'
import type { ClonePaths } from './git-directory.ts'
import { openStore, splitRecords, type ObjectFormat } from './git.ts'
import { copyObjects, linkObjects } from './object-files.ts'
import { createMergeStore } from './plans.ts'
import { findRepository } from './repository.ts'
import {
  COPIED_PATHS_FILE,
  getContextStore,
  resetContextDirectory,
  takeFirstSnapshot,
  type SnapshotContext,
} from './snapshot-store.ts'
import { findSubtree, packChange, withIndex, type TreePair } from './trees.ts'

/**
 * Gives a clone a store of its own. `tip`, its last recorded tree, is the baseline of the task in
 * `taskDirectory` if it was running during the upgrade, and otherwise the clone's current content.
 */
export async function createCloneStore(input: {
  context: SnapshotContext
  clone: ClonePaths
  origin: string
  /** The commit that the clone started from. */
  base: string | null
  taskDirectory: string
}) {
  const { context, clone, taskDirectory } = input
  await resetContextDirectory(context)
  const copiedPath = join(clone.store, '../copied')
  const forcedPaths =
    existsSync(copiedPath) && clone.top === context.directory
      ? splitRecords(readFileSync(copiedPath, 'latin1'))
      : []
  const { store, tree, repository } = await takeFirstSnapshot(context, { isWholeTree: true, forcedPaths })
  const objects = join(store, 'objects')
  const originRepository = repository && (await findRepository(input.origin).catch(() => undefined))
  if (originRepository)
    await copyObjects(
      join(originRepository.commonDirectory, 'objects'),
      objects,
      join(clone.mirror, 'objects'),
      context.storageRoot,
    )
  const cloneObjects = join(clone.top, '.git/objects')
  const hasObjects = repository && isRealPath(join(cloneObjects, 'info'))
  if (hasObjects) {
    // A copy, because the agent could write to a hard link.
    const copy = join(context.contextDirectory, 'objects')
    cpSync(cloneObjects, copy, { recursive: true })
    linkObjects(copy, objects)
  }
  linkObjects(join(getContextStore({ contextDirectory: taskDirectory }), 'objects'), objects)
  rmSync(join(objects, 'info/alternates'), { force: true })
  writeFileSync(join(store, COPIED_PATHS_FILE), '[]')
  if (existsSync(clone.store)) linkObjects(join(clone.store, 'objects'), objects)
  await removePath(clone.store)
  renameSync(store, clone.store)
  const alternatesPath = join(cloneObjects, 'info/alternates')
  if (hasObjects && existsSync(alternatesPath)) {
    rmSync(alternatesPath)
    writeFileSync(alternatesPath, `${join(clone.store, 'objects')}\n`)
  }
  await removePath(context.contextDirectory)
  const baselinePath = join(taskDirectory, 'tree')
  const git = openStore(clone.store)
  const baseTree =
    input.base &&
    (await git.run(['rev-parse', '-q', '--verify', `${input.base}^{tree}`], { allowedExitCodes: [1] }))
  return {
    tip: (existsSync(baselinePath) && readFileSync(baselinePath, 'utf8')) || tree,
    baseTree: baseTree && (await findSubtree(git, baseTree, relative(clone.top, context.directory))),
  }
}

export interface StoredPatch {
  /** Gzipped, in base64. */
  patch: string
  /** A pack with both versions of each edited text file, in base64. Empty if it was too large. */
  versions: string
  format: ObjectFormat
  /** As latin1 strings. */
  paths: string[]
  /** Receives the objects of the converted change. */
  objectDirectory: string
}

/**
 * Applies `patches` in order to the context's directory, or to its clone's last recorded tree, without writing it.
 * Returns the trees around each, or the paths at which it does not apply.
 */
export async function convertPatches(input: {
  context: SnapshotContext
  patches: StoredPatch[]
  isReversed: boolean
}) {
  const { context, patches, isReversed } = input
  await resetContextDirectory(context)
  const forcedPaths = patches.flatMap(({ paths }) => paths)
  const format = patches.find((patch) => patch.format === 'sha256')?.format
  let tree = context.clone?.tip ?? (await takeFirstSnapshot(context, { format, forcedPaths })).tree
  const store = createMergeStore(tree, context.clone ? [join(context.clone.store, 'objects')] : [], context)
  const results: (TreePair | { conflicts: string[] })[] = []
  for (const { patch, versions, paths, objectDirectory } of patches) {
    const options = { input: gunzipSync(Buffer.from(patch, 'base64')) }
    const applyPatch = ['apply', '--cached', '--whitespace=nowarn', ...(isReversed ? ['--reverse'] : [])]
    if (versions) await store.git.run(['index-pack', '--stdin'], { input: Buffer.from(versions, 'base64') })
    const result = await withIndex(store.git, store.directory, async (git) => {
      await git.run(['read-tree', tree])
      // Alone, `--3way` would overwrite an existing file, and a plain apply would accept any similar passage.
      for (const flag of ['--check', '--3way']) await git.run([...applyPatch, flag], options)
      return git.run(['write-tree', '--missing-ok'])
    }).catch((error: Error) => ({
      conflicts: paths.map(decodePath).filter((path) => error.message.includes(path)),
    }))
    if (typeof result !== 'string') {
      results.push(result)
      continue
    }
    const change = isReversed ? { before: result, after: tree } : { before: tree, after: result }
    await packChange(store.git, change, objectDirectory)
    if (context.clone) linkObjects(objectDirectory, join(context.clone.store, 'objects'))
    results.push(change)
    tree = result
  }
  return { results, tree }
}
