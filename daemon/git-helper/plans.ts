// Computes the tree that an apply, revert or update leads to. `checkOutTree` then writes it.
import { dirname, join } from 'node:path'
import { toChangedFile } from '../changes/patch-format.ts'
import { createPrivateDirectory, decodePath, removePath } from './files.ts'
import { copyRepositories, type ClonePaths } from './git-directory.ts'
import { getObjectFormat } from './git.ts'
import { joinChanges, listUnresolvedFiles, MergeStore } from './merge.ts'
import { linkObjects } from './object-files.ts'
import { ConflictError } from './process.ts'
import {
  getContextStore,
  resetContextDirectory,
  takeFirstSnapshot,
  type CloneContext,
  type SnapshotContext,
} from './snapshot-store.ts'
import { diffTrees, exportFiles, isPresent, listChangedFiles, packChange, type TreePair } from './trees.ts'

/** `objectDirectory` has the objects of the change. */
type RecordedChange = TreePair & { taskId: string; objectDirectory: string }

interface MergeInput {
  context: SnapshotContext
  /** Together they hold the objects of `changes`. */
  objectDirectories: string[]
}

/** The store also reads the objects of the snapshots of `contexts`, which need not exist yet. */
export function createMergeStore(
  anyTree: string,
  objectDirectories: string[],
  context: SnapshotContext,
  ...otherContexts: SnapshotContext[]
) {
  const snapshotObjects = [context, ...otherContexts].map((snapshotContext) =>
    join(getContextStore(snapshotContext), 'objects'),
  )
  const directory = join(context.contextDirectory, 'merge')
  return new MergeStore(directory, getObjectFormat(anyTree), [...snapshotObjects, ...objectDirectories])
}

/** Adds a pack for each of `changes` to `targetDirectory`. */
export async function packChanges(
  input: MergeInput & { changes: TreePair[]; targetDirectory: string },
): Promise<void> {
  const { context, changes, objectDirectories, targetDirectory } = input
  await resetContextDirectory(context)
  const { git } = createMergeStore(changes[0]?.before ?? '', objectDirectories, context)
  for (const change of changes) await packChange(git, change, targetDirectory)
  await removePath(context.contextDirectory)
}

/** A snapshot for a merge must include these paths even if they are ignored, so that none is overwritten. */
async function listTouchedPaths({ git }: MergeStore, changes: TreePair[]): Promise<string[]> {
  const files = await Promise.all(changes.map((change) => diffTrees(git, change)))
  return files.flat().map(({ path }) => path)
}

/**
 * Replays `changes` on `tree`. A file whose change conflicts also gets what `setup` wrote in it, because the task
 * may have edited those lines, as in a lockfile.
 */
async function replayWithSetup(
  store: MergeStore,
  tree: string,
  changes: TreePair[],
  setupChanges: TreePair[],
) {
  const result = await store.replay(tree, changes)
  if (result.conflicts.length === 0 || setupChanges.length === 0) return result
  const conflicts = new Set(result.conflicts)
  for (const change of setupChanges) {
    const after = await store.applyFiles(change, (path) => conflicts.has(path))
    tree = (await store.replay(tree, [{ ...change, after }], { preferredSide: 'ours' })).tree
  }
  return store.replay(tree, changes)
}

/** Merges `changes` into the current content of the context's directory. Throws a `ConflictError` if that fails. */
export async function planMerge(
  input: MergeInput & {
    changes: RecordedChange[]
    /** Globs that select a part of `changes`. */
    paths?: string[]
    /** Globs that select what earlier merges have applied. */
    appliedPaths?: string[]
    /** What `setup` wrote in the clone of `changes`. */
    setupChanges?: TreePair[]
    /** For a revert. It receives a copy of each file that the merge deletes or overwrites. */
    backupDirectory?: string
    /** If the directory's work tree has other content, nothing is merged and the result is null. */
    expectedTree?: string
  },
) {
  const { context, objectDirectories, paths, backupDirectory } = input
  const wholeChanges = joinChanges(input.changes)
  const anyTree = wholeChanges[0]?.before ?? ''
  await resetContextDirectory(context)
  const store = createMergeStore(anyTree, objectDirectories, context)
  const changes = paths
    ? await store.selectPaths(wholeChanges, paths, { allowsUnusedPatterns: Boolean(backupDirectory) })
    : wholeChanges
  const forcedPaths = await listTouchedPaths(store, changes)
  const { tree: before, topTree } = await takeFirstSnapshot(context, {
    format: getObjectFormat(anyTree),
    forcedPaths,
    isWholeTree: Boolean(input.expectedTree),
  })
  if (input.expectedTree && input.expectedTree !== topTree) return null
  const { tree: after, conflicts } = backupDirectory
    ? await store.replay(before, changes, { ignoresAttributes: true })
    : await replayWithSetup(store, before, changes, input.setupChanges ?? [])
  if (conflicts.length > 0) throw new ConflictError(conflicts.map(decodePath))

  const files = backupDirectory ? await diffTrees(store.git, { before, after }) : []
  const replacedFiles = files.map((file) => file.before).filter(isPresent)
  if (backupDirectory && replacedFiles.length > 0) {
    createPrivateDirectory(dirname(backupDirectory))
    await exportFiles(store.git, replacedFiles, backupDirectory)
  }
  if (context.clone)
    await packChange(store.git, { before: context.clone.tip, after }, join(context.clone.store, 'objects'))
  const coveredChanges =
    paths && input.appliedPaths?.length
      ? await store.selectPaths(wholeChanges, [...paths, ...input.appliedPaths], {
          allowsUnusedPatterns: true,
        })
      : changes
  return {
    checkout: { store: store.directory, before, after },
    files: (await listChangedFiles(store.git, { before, after })).map(toChangedFile),
    appliedTrees: paths || backupDirectory ? {} : await recordSteps(store, { before, after }, input.changes),
    isComplete: coveredChanges.every((change, index) => change.after === wholeChanges[index]?.after),
  }
}

/**
 * Stores what each of `changes` contributes to `merge`, so that a revert keeps an identical edit that was there
 * before. Omits a change whose own trees say the same, and all of them if they merge only when they are joined.
 */
async function recordSteps(store: MergeStore, merge: TreePair, changes: RecordedChange[]) {
  const steps: RecordedChange[] = []
  let tree = merge.before
  for (const change of changes) {
    const result =
      changes.length > 1 ? await store.replay(tree, [change]) : { tree: merge.after, conflicts: [] }
    if (result.conflicts.length > 0) return {}
    if (tree !== change.before) steps.push({ ...change, before: tree, after: result.tree })
    tree = result.tree
  }
  if (tree !== merge.after) return {}
  for (const step of steps) await packChange(store.git, step, step.objectDirectory)
  return Object.fromEntries(steps.map(({ taskId, before, after }) => [taskId, { before, after }]))
}

/** Returns what each of `changes` contributes when it is replayed on `tree`, up to the first that conflicts. */
async function replayUntilConflict(
  store: MergeStore,
  tree: string,
  changes: TreePair[],
): Promise<TreePair[]> {
  const steps: TreePair[] = []
  for (const change of changes) {
    const before = steps.at(-1)?.after ?? tree
    const { tree: after, conflicts } = await store.replay(before, [change])
    if (conflicts.length > 0) break
    steps.push({ before, after })
  }
  return steps
}

/**
 * Rebases a clone onto the current state of its origin, which is the context's directory. `changes` are the clone's
 * unapplied changes. A conflicted file gets conflict markers.
 */
export async function planUpdate(
  input: MergeInput & {
    changes: TreePair[]
    /** These come first. Each stays a change of its own, up to the first that conflicts. */
    inheritedChanges: TreePair[]
    clone: ClonePaths
    cloneContext: CloneContext
    /** What `setup` wrote. It stays in the clone, and is not part of the resulting change. */
    setupChanges: TreePair[]
    /** The origin's commit at the last update. */
    base: string | null
    trustedTree: string
    /** Those that still have conflict markers remain conflicts. */
    previousConflicts: string[]
    /** Receives the objects of the resulting change. */
    objectDirectory: string
  },
) {
  const { context, clone, cloneContext } = input
  const { tip } = cloneContext.clone
  await resetContextDirectory(context)
  const store = createMergeStore(tip, input.objectDirectories, context, cloneContext)
  const forcedPaths = await listTouchedPaths(store, [...input.inheritedChanges, ...input.changes])
  const [origin, current] = await Promise.all([
    takeFirstSnapshot(context, { format: getObjectFormat(tip), forcedPaths, isWholeTree: true }),
    takeFirstSnapshot(cloneContext),
  ])
  const { tree: setupTree } = await store.replay(origin.tree, input.setupChanges, { preferredSide: 'ours' })
  const inheritedChanges = await replayUntilConflict(store, setupTree, input.inheritedChanges)
  const before = inheritedChanges.at(-1)?.after ?? setupTree
  const changes = [...input.inheritedChanges.slice(inheritedChanges.length), ...input.changes]
  const { tree: after, conflicts } = await store.replay(before, [
    ...changes,
    { before: tip, after: current.tree },
  ])

  // Outside the working directory, which is all that an apply covers, the clone gets the origin's files.
  const isSameLayout = origin.prefix === current.prefix
  const outerTree = isSameLayout ? origin : current
  const ownFiles = await diffTrees(store.git, { before: outerTree.tree, after })
  const topTree = await store.editTree(
    outerTree.topTree,
    ownFiles.map((file) => ({ ...file.after, path: current.prefix + file.path })),
  )
  const trusted =
    input.trustedTree === current.tree
      ? { tree: after, conflicts }
      : await store.replay(before, [...changes, { before: tip, after: input.trustedTree }])

  const head =
    input.base !== null && isSameLayout && origin.repository ? (origin.repository.head ?? '') : input.base
  if (topTree !== current.topTree || head !== input.base)
    await copyRepositories(origin, clone, context.storageRoot)
  await packChange(store.git, { before, after }, input.objectDirectory)
  // The clone's store must hold every recorded tree in full.
  for (const change of [{ before: tip, after: origin.tree }, ...inheritedChanges, { before, after }])
    await packChange(store.git, change, join(clone.store, 'objects'))
  for (const directory of [origin.store, current.store, store.directory])
    linkObjects(join(directory, 'objects'), join(clone.store, 'objects'))
  return {
    checkout: { store: store.directory, before: current.topTree, after: topTree },
    changedPaths: (await diffTrees(store.git, { before: current.topTree, after: topTree })).map(({ path }) =>
      decodePath(path),
    ),
    change: { before, after },
    inheritedChanges,
    setupTree,
    conflicts: [
      ...new Set([
        ...conflicts.map(decodePath),
        ...listUnresolvedFiles(cloneContext.directory, input.previousConflicts),
      ]),
    ],
    originTree: origin.tree,
    originTopTree: origin.topTree,
    trustedTree: trusted.tree,
    trustedConflicts: trusted.conflicts.map(decodePath),
    head,
  }
}
