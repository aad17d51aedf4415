import { randomUUID } from 'node:crypto'
import { mkdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { parseListing, type PatchEntry } from '../changes/patch-format.ts'
import { tryListDirectory } from '../../shared/files.ts'
import { decodePath, tryStat } from './files.ts'
import type { Git } from './git.ts'

const ABSENT_MODE = '000000'

/** A change, as the ids of two trees. */
export interface TreePair {
  before: string
  after: string
}

export interface FileVersion {
  path: string
  mode: string
  objectId: string
}

export interface FileChange {
  path: string
  before: FileVersion
  after: FileVersion
}

export const isPresent = ({ mode }: FileVersion) => mode !== ABSENT_MODE

/** Lists the files that differ, without rename detection. */
export async function diffTrees(git: Git, { before, after }: TreePair): Promise<FileChange[]> {
  if (before === after) return []
  return parseChanges(await git.run(['diff-tree', '-r', '-z', before, after]))
}

function parseChanges(output: string): FileChange[] {
  return [...output.matchAll(/:(\d+) (\d+) (\w+) (\w+) \w\0([^\0]+)\0/g)].map(
    ([, oldMode = '', mode = '', oldId = '', objectId = '', path = '']) => ({
      path,
      before: { path, mode: oldMode, objectId: oldId },
      after: { path, mode, objectId },
    }),
  )
}

/** Lists the files that differ, with renames and line counts. */
export async function listChangedFiles(git: Git, { before, after }: TreePair): Promise<PatchEntry[]> {
  if (before === after) return []
  return parseListing(
    await git.readBytes(['diff-tree', '-r', '-z', '--find-renames', '--raw', '--numstat', before, after]),
  )
}

export function listTreePaths(git: Git, tree: string): Promise<string[]> {
  return git.readRecords(['ls-tree', '-r', '-z', '--name-only', tree])
}

/** Returns a function that lists the decoded paths of a tree, and reads each tree once. */
export function createPathLister(git: Git) {
  const listings = new Map<string, Promise<string[]>>()
  return (tree: string): Promise<string[]> => {
    const listing = listings.get(tree) ?? listTreePaths(git, tree).then((paths) => paths.map(decodePath))
    listings.set(tree, listing)
    return listing
  }
}

/** Returns the empty tree if `tree` has no such directory. */
export async function findSubtree(git: Git, tree: string, subdirectory: string): Promise<string> {
  if (!subdirectory) return tree
  const subtree = await git.run(['rev-parse', '-q', '--verify', `${tree}:${subdirectory}`], {
    allowedExitCodes: [1],
  })
  return subtree || git.run(['mktree'])
}

/** Adds `versions` to the index of `git`, and removes those that are absent. */
export function writeIndexEntries(git: Git, versions: FileVersion[]): Promise<void> {
  const records = versions.map(({ mode, objectId, path }) => `${mode} ${objectId}\t${path}`)
  return git.writeRecords(['update-index', '-z', '--index-info'], records)
}

/** Runs `operation` with an empty temporary index in `scratchDirectory`. */
export async function withIndex<Value>(
  git: Git,
  scratchDirectory: string,
  operation: (git: Git) => Promise<Value>,
) {
  const index = join(scratchDirectory, `index-${randomUUID()}`)
  return operation(git.extend({ GIT_INDEX_FILE: index })).finally(() => rmSync(index, { force: true }))
}

/** Writes the files of `versions` below `directory`, which is created. Uses a temporary index beside it. */
export async function exportFiles(git: Git, versions: FileVersion[], directory: string): Promise<void> {
  mkdirSync(directory, { recursive: true })
  if (versions.length === 0) return
  await withIndex(git.extend({ GIT_WORK_TREE: directory }), join(directory, '..'), async (indexGit) => {
    await writeIndexEntries(indexGit, versions)
    await indexGit.run(['checkout-index', '--all', '--force'])
  })
}

/**
 * Adds a pack to `objectDirectory` with all that a merge needs of a change: the listings of both trees, and
 * both versions of each changed file. Returns the size of that directory's packs.
 */
export async function packChange(git: Git, change: TreePair, objectDirectory: string): Promise<number> {
  const [oldTrees, differences] = await Promise.all([
    git.readRecords(['ls-tree', '-r', '-d', '-z', change.before]),
    git.run(['diff-tree', '-r', '-t', '-z', change.before, change.after]),
  ])
  const objectIds = [
    [change.before, change.after],
    oldTrees.map((record) => record.split(/\s/, 3)[2]),
    parseChanges(differences).flatMap(({ before, after }) =>
      [before, after].filter(isPresent).map(({ objectId }) => objectId),
    ),
  ]
  const input = `${[...new Set(objectIds.flat())].join('\n')}\n`
  const packDirectory = join(objectDirectory, 'pack')
  mkdirSync(packDirectory, { recursive: true })
  await git.run(['pack-objects', '-q', '--window=0', join(packDirectory, 'pack')], { input })
  return tryListDirectory(packDirectory).reduce(
    (sum, { name }) => sum + (tryStat(join(packDirectory, name))?.size ?? 0),
    0,
  )
}
