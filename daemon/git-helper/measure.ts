// Compares a task's directory with its baseline snapshot.
import { cpSync, existsSync, mkdtempSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { gzip } from 'node:zlib'
import { toChangedFile } from '../changes/patch-format.ts'
import { createPathMatcher } from '../utils/globs.ts'
import { decodePath, requireRealDirectory } from './files.ts'
import { joinRecords, splitRecords, type Git } from './git.ts'
import { compareIgnoredFiles, listIgnoredFiles, type IgnoredFiles } from './ignored-files.ts'
import { listUnresolvedFiles } from './merge.ts'
import { linkObjects } from './object-files.ts'
import { requestSignal } from './process.ts'
import { compareGitState, readGitState, type GitState } from './repository.ts'
import {
  getContextStore,
  resetContextDirectory,
  takeFirstSnapshot,
  type SnapshotContext,
} from './snapshot-store.ts'
import { listNestedRepositories, takeSnapshot, toRelativePath } from './snapshot.ts'
import {
  createPathLister,
  diffTrees,
  isPresent,
  listChangedFiles,
  packChange,
  type TreePair,
} from './trees.ts'
import { findVerifyDefinitionChanges } from './verify-definition.ts'

/** The state before a task, other than its tree. */
interface Baseline {
  directoryId?: string
  topTree?: string
  ignoredFiles?: IgnoredFiles
  gitState?: GitState
  /** The files of a clone that its last recorded tree lacks, such as the task's `files`. */
  inputPaths?: string[]
}

/** A file system can reuse the inode number of a deleted directory immediately. */
function readDirectoryId(directory: string): string {
  const { ino, birthtimeMs, ctimeMs } = statSync(directory)
  // Without a creation time, Node reports `ctime` instead.
  return birthtimeMs === ctimeMs ? `${ino}` : `${ino}:${birthtimeMs}`
}

/** Success and failure are both final, because the agent starts after either. An interrupted call is repeated. */
export async function takeBaseline({ context }: { context: SnapshotContext }): Promise<void> {
  const getPath = (name: string) => join(context.contextDirectory, name)
  if (existsSync(getPath('tree')) || existsSync(getPath('failed'))) return
  await resetContextDirectory(context)
  try {
    const snapshot = await takeFirstSnapshot(context)
    const { store, tree, topTree, prefix, top } = snapshot
    const [ignoredFiles, gitState] = await Promise.all([
      listNestedRepositories(snapshot, tree, prefix).then((paths) => listIgnoredFiles(snapshot, paths)),
      existsSync(join(top, '.git')) ? readGitState(top) : undefined,
    ])
    const unrecordedChanges = await diffTrees(snapshot.git, {
      before: context.clone?.tip ?? tree,
      after: tree,
    })
    const inputPaths = unrecordedChanges
      .filter(({ before }) => !isPresent(before))
      .map(({ path }) => decodePath(path))
    const baseline: Baseline = {
      directoryId: readDirectoryId(context.directory),
      topTree,
      ignoredFiles,
      gitState,
      inputPaths,
    }
    writeFileSync(getPath('baseline.json'), JSON.stringify(baseline))
    for (const name of ['ignored', 'unreadable'] as const)
      writeFileSync(join(store, name), joinRecords(snapshot[name]), 'latin1')
    if (context.clone && (prefix || inputPaths.length > 0))
      linkObjects(join(store, 'objects'), join(context.clone.store, 'objects'))
    writeFileSync(getPath('tree'), tree)
  } catch (error) {
    if (!requestSignal.getStore()?.aborted) writeFileSync(getPath('failed'), (error as Error).message)
  }
}

/** Takes a snapshot in a directory of its own: one that a crashed daemon requested may still be running. */
async function takeLaterSnapshot(context: SnapshotContext) {
  const readContextFile = (name: string) => {
    const path = join(context.contextDirectory, name)
    return existsSync(path) ? readFileSync(path, name.startsWith('.store/') ? 'latin1' : 'utf8') : ''
  }
  const baselineTree = readContextFile('tree')
  // A clone is compared with its last recorded tree, so it needs no baseline.
  if (!baselineTree && !context.clone)
    throw new Error(readContextFile('failed') || 'no snapshot was taken before the first tool call')
  const baseline = JSON.parse(readContextFile('baseline.json') || '{}') as Baseline
  requireRealDirectory(context.directory)
  const [oldInode, oldTime] = baseline.directoryId?.split(':') ?? []
  const [inode, time] = readDirectoryId(context.directory).split(':')
  if (!context.clone && oldInode && (oldInode !== inode || (oldTime && time && oldTime !== time)))
    throw new Error('it was replaced by another directory while the task ran')

  if (!existsSync(context.contextDirectory)) await resetContextDirectory(context)
  const scratchDirectory = mkdtempSync(join(context.contextDirectory, 'measure-'))
  // What the baseline omitted stays omitted. Otherwise it would count as added, and a revert would delete it.
  const [ignored = [], unreadable = []] = ['ignored', 'unreadable'].map((name) =>
    splitRecords(readContextFile(`.store/${name}`)),
  )
  const excludedPaths = [...ignored, ...unreadable]
  const [baselineIndex, index] = [join(getContextStore(context), 'index'), join(scratchDirectory, 'index')]
  if (!context.clone && existsSync(baselineIndex)) cpSync(baselineIndex, index, { preserveTimestamps: true })
  const snapshot = context.clone
    ? await takeFirstSnapshot({ ...context, contextDirectory: scratchDirectory }, { excludedPaths })
    : await takeSnapshot(getContextStore(context), context, { index, excludedPaths })
  if (context.clone)
    linkObjects(
      join(getContextStore({ contextDirectory: scratchDirectory }), 'objects'),
      join(context.clone.store, 'objects'),
    )
  const ignoredChanges = baseline.ignoredFiles
    ? await compareIgnoredFiles(snapshot, baseline.ignoredFiles, context.clone?.addedIgnoredPaths)
    : []
  return {
    ...snapshot,
    unreadable: [...unreadable, ...snapshot.unreadable],
    baseline,
    baselineTree,
    ignoredChanges,
  }
}

async function listChangedPaths(git: Git, change: TreePair): Promise<string[]> {
  return (await diffTrees(git, change)).map(({ path }) => decodePath(path))
}

/** Lists the changed paths before or after a verify command. */
export async function inspectChanges(input: {
  context: SnapshotContext
  /** The tree that `paths` is relative to. Defaults to the baseline. */
  trustedTree?: string
  /** The tree that `recentPaths` is relative to. */
  previousTree?: string
  /** The files that a merge left with conflicts. */
  conflicts: string[]
}) {
  const { context, trustedTree, previousTree, conflicts } = input
  const { git, tree, topTree, baselineTree, ignoredChanges } = await takeLaterSnapshot(context)
  const paths = await listChangedPaths(git, { before: trustedTree ?? baselineTree, after: tree })
  return {
    tree,
    topTree,
    paths,
    ignoredChanges,
    recentPaths: await listChangedPaths(git, { before: previousTree ?? tree, after: tree }),
    unresolvedPaths: listUnresolvedFiles(context.directory, conflicts),
  }
}

export async function measureChanges(input: {
  context: SnapshotContext
  /** Defaults to the baseline. */
  before?: string
  /** The tree before the session's earlier unapplied changes, if there are any. */
  pendingBase?: string
  /** The clone's whole work tree that files outside the directory are compared with. Defaults to the baseline. */
  outerBase?: string
  verify?: string
  protectedPaths?: string[]
  /** The files that a merge left with conflicts. */
  conflicts?: string[]
  /** Receives the objects that a merge needs. */
  objectDirectory: string
  maxPatchBytes: number
}) {
  const { context, pendingBase, verify, protectedPaths = [] } = input
  const snapshot = await takeLaterSnapshot(context)
  const { git, tree: after, baseline, ignoredChanges } = snapshot
  const change = { before: input.before ?? snapshot.baselineTree, after }
  const isChanged = change.before !== after
  const reviewChange = async (before = after, isReviewed = (_path: string) => true) => {
    const pair = { before, after }
    const [entries, definitionPaths] = await Promise.all([
      listChangedFiles(git, pair),
      verify && before !== after ? findVerifyDefinitionChanges(git, pair, verify, listPaths) : [],
    ])
    const files = entries.map(toChangedFile).filter(({ path, from }) => isReviewed(from ?? path))
    return { entries, files, definitionPaths: definitionPaths.filter(isReviewed) }
  }
  const listPaths = createPathLister(git)
  const inputPaths = new Set(baseline.inputPaths)
  const [patch, objectBytes, gitEvidence, ownReview, ...otherReviews] = await Promise.all([
    isChanged ? createPatch(git, change, input.maxPatchBytes) : '',
    isChanged ? packChange(git, change, input.objectDirectory) : 0,
    baseline.gitState && compareGitState(snapshot.top, baseline.gitState),
    reviewChange(change.before),
    reviewChange(pendingBase),
    // In the change itself, an input file counts as added even if the agent has edited it.
    reviewChange(inputPaths.size > 0 ? snapshot.baselineTree : undefined, (path) => inputPaths.has(path)),
  ])
  const outerBase = context.clone && snapshot.prefix ? (input.outerBase ?? baseline.topTree) : undefined
  const topChanges = await diffTrees(git, { before: outerBase ?? snapshot.topTree, after: snapshot.topTree })
  const toRelativePaths = (paths: string[]) =>
    [...new Set(paths)].map((path) => toRelativePath(snapshot, path))
  return {
    change,
    entries: ownReview.entries,
    /** The changes since `pendingBase`, and those to the task's input files. */
    pendingFiles: otherReviews.flatMap(({ files }) => files),
    patch,
    objectBytes,
    gitEvidence,
    ignoredChanges,
    verifyDefinitionPaths: [
      ...new Set([ownReview, ...otherReviews].flatMap(({ definitionPaths }) => definitionPaths)),
    ],
    unmatchedPatterns:
      protectedPaths.length > 0
        ? listUnmatchedPatterns([...(await listPaths(change.before)), ...inputPaths], protectedPaths)
        : [],
    hasConflictMarkers: listUnresolvedFiles(context.directory, input.conflicts ?? []).length > 0,
    unreadablePaths: toRelativePaths(snapshot.unreadable),
    invalidPaths: toRelativePaths(snapshot.invalid),
    /** The changed files of a clone that are outside the directory. */
    outerPaths: toRelativePaths(
      topChanges.map(({ path }) => path).filter((path) => !path.startsWith(snapshot.prefix)),
    ),
  }
}

function listUnmatchedPatterns(paths: string[], patterns: string[]): string[] {
  // A pattern without a slash is given twice, the second time with `**/`.
  const groups = Map.groupBy(patterns, (pattern) => pattern.replace(/^\*\*\//, ''))
  return [...groups.values()].flatMap((group) =>
    paths.some(createPathMatcher(group)) ? [] : group.slice(0, 1),
  )
}

/** Returns the gzipped patch in base64, or null if the patch exceeds `maxBytes`. */
async function createPatch(git: Git, { before, after }: TreePair, maxBytes: number): Promise<string | null> {
  const args = ['diff-tree', '-r', '--find-renames', '--patch', '--binary', '--full-index', before, after]
  const patch = await git.readBytes(args, { maxBytes }).catch((error: unknown) => {
    if (error instanceof RangeError) return null
    throw error
  })
  if (!patch) return null
  // `git apply` cannot read the header for a directory whose name ends in a space, unless it is quoted.
  const text = patch
    .toString('latin1')
    .replace(/(?<=^|\n)diff --git a\/([^\n]* \/[^\n]*) b\/\1(?=\n)/g, 'diff --git "a/$1" "b/$1"')
  return (await promisify(gzip)(Buffer.from(text, 'latin1'), { level: 1 })).toString('base64')
}
