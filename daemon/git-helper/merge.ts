// The three-way merge behind apply, revert, update and branch.
import { mkdirSync, mkdtempSync } from 'node:fs'
import { join } from 'node:path'
import { readSmallFile } from '../../shared/files.ts'
import { getEntryPaths } from '../changes/patch-format.ts'
import { createPathMatcher } from '../utils/globs.ts'
import { decodePath, isCoveredPath, resolvePath, tryStat } from './files.ts'
import { createStore, getObjectFormat, type Git, type ObjectFormat } from './git.ts'
import {
  diffTrees,
  listChangedFiles,
  withIndex,
  writeIndexEntries,
  type FileVersion,
  type TreePair,
} from './trees.ts'

/** When a file conflicts with a directory or a symlink, git moves one side to a path with this suffix. */
const MOVED_SUFFIX = /~(HEAD|\w+ \(task\))(_\d+)?$/

interface MergeOptions {
  /** The side whose version a conflicted file gets. By default it gets conflict markers. */
  preferredSide?: 'ours' | 'theirs'
  /** A `merge=union` attribute would keep the lines that a revert has to remove. */
  ignoresAttributes?: boolean
  ignoresDirectoryRenames?: boolean
}

/** Returns those of `paths` that still have the conflict markers of a merge. */
export function listUnresolvedFiles(directory: string, paths: string[]): string[] {
  return paths.filter((path) =>
    /^<{7,} HEAD\b|^>{7,} \w+ \(task\)/m.test(readSmallFile(join(directory, path)) ?? ''),
  )
}

/** Joins consecutive changes, so that a conflict in a state between them does not count. */
export function joinChanges(changes: TreePair[]): TreePair[] {
  const joined: TreePair[] = []
  for (const { before, after } of changes) {
    const previous = joined.at(-1)
    if (previous?.after === before) previous.after = after
    else joined.push({ before, after })
  }
  return joined
}

/** A temporary object store for merges. It reads the objects of other stores and of stored changes. */
export class MergeStore {
  readonly git: Git
  readonly directory: string

  constructor(directory: string, format: ObjectFormat, objectDirectories: string[]) {
    this.directory = directory
    this.git = createStore(directory, format, objectDirectories)
  }

  /** Applies `changes` to `tree` in order. */
  async replay(tree: string, changes: TreePair[], options: MergeOptions = {}) {
    const conflicts = new Set<string>()
    for (const change of joinChanges(changes)) {
      const result = await this.#cherryPick(tree, change, options)
      for (const path of result.conflicts) conflicts.add(path)
      tree = result.tree
    }
    return { tree, conflicts: [...conflicts].sort() }
  }

  /** Returns `tree` with `versions` in place of its own. */
  async editTree(tree: string, versions: FileVersion[]): Promise<string> {
    if (versions.length === 0) return tree
    return withIndex(this.git, this.directory, async (git) => {
      await git.run(['read-tree', tree])
      await writeIndexEntries(git, versions)
      return git.run(['write-tree', '--missing-ok'])
    })
  }

  /** Limits each of `changes` to the files that match `patterns`. A rename is kept whole. */
  async selectPaths(
    changes: TreePair[],
    patterns: string[],
    { allowsUnusedPatterns = false } = {},
  ): Promise<TreePair[]> {
    const fileLists = await Promise.all(
      changes.map(async (change) => (await listChangedFiles(this.git, change)).map(getEntryPaths)),
    )
    const changedPaths = fileLists.flat(2).map(decodePath)
    // A path such as `pages/[id].ts` is a glob only if no changed file has it.
    const createMatcher = (pattern: string) => {
      const matchesLiterally = (path: string) => `${path}/`.startsWith(`${pattern}/`)
      return changedPaths.some(matchesLiterally) ? matchesLiterally : createPathMatcher([pattern])
    }
    const matchers = new Map(patterns.map((pattern) => [pattern, createMatcher(pattern)]))
    const unusedPatterns = new Set(patterns)
    const isMatch = (path: string) => {
      const matching = [...matchers].filter(([, matches]) => matches(decodePath(path)))
      for (const [pattern] of matching) unusedPatterns.delete(pattern)
      return matching.length > 0
    }
    const selected: TreePair[] = []
    for (const [index, change] of changes.entries()) {
      const files = fileLists[index] ?? []
      const paths = new Set(files.filter((filePaths) => filePaths.filter(isMatch).length > 0).flat())
      selected.push({
        before: change.before,
        after: await this.applyFiles(change, (path) => paths.has(path)),
      })
    }
    if (unusedPatterns.size > 0 && !allowsUnusedPatterns)
      throw new Error(`no changed file matches ${[...unusedPatterns].join(', ')} in paths`)
    return selected
  }

  /** Returns `change.before` with the selected files of `change.after`. */
  async applyFiles(change: TreePair, isSelected: (path: string) => boolean): Promise<string> {
    const files = (await diffTrees(this.git, change)).filter(({ path }) => isSelected(path))
    return this.editTree(
      change.before,
      files.map(({ after }) => after),
    )
  }

  /**
   * `git cherry-pick` uses the strategy of `git merge`, with an explicit base, in every supported version.
   * It runs in an empty work tree, where it writes only the files that change.
   */
  async #cherryPick(
    ours: string,
    change: TreePair,
    options: MergeOptions,
  ): Promise<{ tree: string; conflicts: string[] }> {
    const { before, after } = change
    if (ours === before) return { tree: after, conflicts: [] }
    if (ours === after || before === after) return { tree: ours, conflicts: [] }
    const gitDirectory = mkdtempSync(join(this.directory, 'merge-'))
    const workTree = join(gitDirectory, 'tree')
    mkdirSync(workTree)
    const git = createStore(gitDirectory, getObjectFormat(ours)).extend({
      GIT_OBJECT_DIRECTORY: join(this.directory, 'objects'),
      GIT_WORK_TREE: workTree,
    })
    const createCommit = async () =>
      git.run([
        'commit-tree',
        '-m',
        'task',
        '-p',
        await git.run(['commit-tree', '-m', 'base', before]),
        after,
      ])
    const createIndex = async () => {
      await git.run(['read-tree', ours])
      if (options.ignoresAttributes) return
      const attributeFiles = await git.readRecords(['ls-files', '-z', ':(glob)**/.gitattributes'])
      await git.writeRecords(['checkout-index', '-u', '-z', '--stdin'], attributeFiles)
    }
    const [commit] = await Promise.all([createCommit(), createIndex()])
    const flags = options.ignoresDirectoryRenames ? ['-c', 'merge.directoryRenames=false'] : []
    const error = await git.run([...flags, 'cherry-pick', '--no-commit', commit]).then(
      () => undefined,
      (cause: Error) => cause,
    )
    const unmergedEntries = error ? await git.readRecords(['ls-files', '-z', '--unmerged']) : []
    if (error && unmergedEntries.length === 0) {
      if (options.ignoresDirectoryRenames) throw error
      // A directory was split, or finding where it moved needs a blob that the origin's history no longer has.
      return this.#cherryPick(ours, change, { ...options, ignoresDirectoryRenames: true })
    }

    const unmergedPaths = [...new Set(unmergedEntries.map((entry) => entry.slice(entry.indexOf('\t') + 1)))]
    await git.writeRecords(['update-index', '--add', '--remove', '--replace', '-z', '--stdin'], unmergedPaths)
    // git does not write a conflicted file that keeps our version (stage 2), such as a binary one.
    const unwrittenEntries = unmergedEntries.flatMap((entry) => {
      const [, version, path] = /^(\d+ \w+) 2\t(.+)/s.exec(entry) ?? []
      return path && !tryStat(resolvePath(workTree, path)) ? `${version}\t${path}` : []
    })
    await git.writeRecords(['update-index', '-z', '--index-info'], unwrittenEntries)
    const tree = await git.run(['write-tree', '--missing-ok'])
    const conflicts = unmergedPaths.map((path) => path.replace(MOVED_SUFFIX, ''))
    if (!options.preferredSide || conflicts.length === 0) return { tree, conflicts }
    const affectedPaths = new Set([...unmergedPaths, ...conflicts])
    const isAffected = (path: string) => isCoveredPath(path, affectedPaths)
    const preferredTree = options.preferredSide === 'ours' ? ours : after
    return { tree: await this.applyFiles({ before: tree, after: preferredTree }, isAffected), conflicts }
  }
}
