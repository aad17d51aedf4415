import { existsSync, globSync, mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join, relative, resolve } from 'node:path'
import { isInside, isInsideAny, isRealPath } from '../../shared/paths.ts'
import { copyPaths, decodePath, isCoveredPath } from './files.ts'
import { copyRepositories, type ClonePaths } from './git-directory.ts'
import { linkObjects } from './object-files.ts'
import { findRepository } from './repository.ts'
import {
  COPIED_PATHS_FILE,
  releaseSnapshotContext,
  resetContextDirectory,
  takeFirstSnapshot,
  type CloneContext,
  type SnapshotContext,
} from './snapshot-store.ts'
import { diffTrees, withIndex, writeIndexEntries } from './trees.ts'

interface CloneInput {
  /** Its `directory` is the origin. Its `contextDirectory` will contain the clone. */
  context: SnapshotContext
  /** The top of the origin's repository, if it has one. */
  source: string
  /** `top` is for a clone of `source`. A directory that git does not track is copied to `workdir`. */
  clone: ClonePaths
  workdir: string
  copyFiles: string[]
  roots: string[]
}

/** Copies the origin's work tree, with its uncommitted changes and its repositories. */
export async function createClone({ context, source, workdir, ...input }: CloneInput) {
  await resetContextDirectory(context)
  const isRepository = (await findRepository(context.directory))?.top === source
  const origin = await takeFirstSnapshot(context, { isWholeTree: true, ignoresRepository: !isRepository })
  const clone = { ...input.clone, top: isRepository ? input.clone.top : workdir }
  const git = origin.git.extend({ GIT_WORK_TREE: clone.top })
  mkdirSync(workdir, { recursive: true })
  await git.run(['read-tree', origin.topTree])
  await git.run(['-c', 'checkout.workers=0', 'checkout-index', '--all', '-u'])
  await copyRepositories(origin, clone, context.storageRoot)
  rmSync(join(clone.store, 'objects/info/alternates'), { force: true })
  if (isRepository) {
    // With the store's config, so that no filter of the repository runs.
    const index = join(clone.top, '.git/index')
    if (existsSync(index))
      await git
        .extend({ GIT_INDEX_FILE: index })
        .run(['update-index', '-q', '--unmerged', '--ignore-missing', '--ignore-submodules', '--refresh'])
  }

  const matches = input.copyFiles.map((pattern) =>
    findFiles(pattern, context.directory, origin.top, input.roots),
  )
  const copiedPaths = selectIgnoredPaths(new Set(matches.flat()), origin.ignored)
  await copyPaths(origin.top, copiedPaths, clone.top, '--no-clobber')
  writeFileSync(join(clone.store, COPIED_PATHS_FILE), JSON.stringify(copiedPaths))
  return {
    tree: origin.tree,
    /** Empty before the first commit, and null for a directory that git does not track. */
    base: isRepository ? (origin.repository?.head ?? '') : null,
    unmatchedPatterns: input.copyFiles.filter((_, index) => matches[index]?.length === 0),
  }
}

/** Returns the topmost ignored paths at or below `matches`. The clone already has every other file. */
function selectIgnoredPaths(matches: Set<string>, ignoredEntries: string[]): string[] {
  const ignored = new Set(ignoredEntries.map((path) => decodePath(path).replace(/\/$/, '')))
  const selected = new Set(
    [...matches, ...ignored].filter((path) => isCoveredPath(path, matches) && isCoveredPath(path, ignored)),
  )
  return [...selected].filter((path) => !isCoveredPath(dirname(path), selected))
}

/** Returns paths relative to `top`. A path through a symlink is omitted: its copy could leave the clone. */
function findFiles(pattern: string, directory: string, top: string, roots: string[]): string[] {
  return globSync(pattern, {
    cwd: directory,
    exclude: (path) => /(^|\/)(\.git|node_modules)$/.test(path) && pattern.includes('**'),
  })
    .map((path) => resolve(directory, path))
    .filter((path) => isInside(dirname(path), top) && isInsideAny(path, roots))
    .filter((path) => isRealPath(dirname(path)))
    .map((path) => relative(top, path))
    .filter((path) => !/(^|\/)\.git(\/|$)/.test(path))
}

/**
 * Records the current state of a clone in its store, and returns the tree. With `selection`, that tree has the
 * current version of only `paths`, and every other file of `baseTree`.
 */
export async function snapshotClone(input: {
  context: CloneContext
  selection?: { baseTree: string; paths: string[] }
}): Promise<string> {
  const { context, selection } = input
  await resetContextDirectory(context)
  const { store, git, tree } = await takeFirstSnapshot(context)
  const selectedTree =
    selection &&
    (await withIndex(git, store, async (indexGit) => {
      const changes = await diffTrees(git, { before: selection.baseTree, after: tree })
      const selected = changes.filter(({ path }) => selection.paths.includes(decodePath(path)))
      await indexGit.run(['read-tree', selection.baseTree])
      await writeIndexEntries(
        indexGit,
        selected.map(({ after }) => after),
      )
      return indexGit.run(['write-tree', '--missing-ok'])
    }))
  linkObjects(join(store, 'objects'), join(context.clone.store, 'objects'))
  await releaseSnapshotContext(context)
  return selectedTree ?? tree
}
