// Commits the changes of a session to a branch of its origin.
import { hash } from 'node:crypto'
import { copyFileSync, existsSync, mkdirSync } from 'node:fs'
import { join } from 'node:path'
import {
  decodePath,
  encodePath,
  listParents,
  recreateDirectory,
  removePath,
  requireRealDirectory,
} from './files.ts'
import { FALLBACK_IDENTITY, getObjectFormat, Git } from './git.ts'
import { MergeStore } from './merge.ts'
import { diffTrees, exportFiles, isPresent, type FileVersion, type TreePair } from './trees.ts'

export interface BranchCommit extends TreePair {
  message: string
  /** In epoch ms. With the same inputs, a later call creates the same commits. */
  time: number
  /** Whether `update` contains this change. Its commit then has the merged versions of its files. */
  isMerged: boolean
}

interface BranchInput {
  /** The origin's common git directory. */
  gitDirectory: string
  /** The working directory, relative to the top of the repository. */
  subdirectory: string
  name: string
  /** The commit at which an earlier call left the branch. Any other existing branch is not moved. */
  previousTip: string | null
  /** The origin's commit when it was cloned or last merged. Empty before its first commit. */
  base: string
  /** The origin's files at that time. */
  startTree: string
  /** The change that resulted from the last merge. */
  update?: TreePair
  commits: BranchCommit[]
  /** What `setup` wrote between the commits. */
  setupChanges: TreePair[]
  paths?: string[]
  objectDirectories: string[]
}

export async function writeBranch(input: BranchInput): Promise<{ commit: string; isChanged: boolean }> {
  const { gitDirectory, name, previousTip } = input
  requireRealDirectory(gitDirectory)
  const git = new Git(gitDirectory, { GIT_DIR: gitDirectory })
  const ref = `refs/heads/${name}`

  const scratchDirectory = join(
    gitDirectory,
    `dsh-sidecar-${hash('sha1', input.objectDirectories[0] ?? '').slice(0, 12)}`,
  )
  await recreateDirectory(scratchDirectory)
  try {
    const objectDirectories = [join(gitDirectory, 'objects'), ...input.objectDirectories]
    const store = new MergeStore(scratchDirectory, getObjectFormat(input.startTree), objectDirectories)
    if (existsSync(join(gitDirectory, 'shallow')))
      copyFileSync(join(gitDirectory, 'shallow'), join(scratchDirectory, 'shallow'))
    const scratchGit = git.extend({ GIT_OBJECT_DIRECTORY: join(scratchDirectory, 'objects') })
    const commit = await createCommits(scratchGit, store, input)
    const currentTip = await git.run(['rev-parse', '-q', '--verify', ref], { allowedExitCodes: [1] })
    if (currentTip === commit) return { commit, isChanged: false }
    if (currentTip && currentTip !== previousTip)
      throw new Error('a branch of that name exists with other commits, so choose another')
    if (
      (await git.run(['worktree', 'list', '--porcelain'])).split('\n').includes(`branch ${encodePath(ref)}`)
    )
      throw new Error('that branch is checked out, so choose another')

    // The origin may no longer have `base`, so the pack has everything that none of its refs reaches.
    const existingTips = await git.run(['for-each-ref', '--format=^%(objectname)'])
    const packPath = join(gitDirectory, 'objects/pack/pack')
    mkdirSync(join(packPath, '..'), { recursive: true })
    await store.git.run(['pack-objects', '-q', '--revs', '--non-empty', '--missing=allow-any', packPath], {
      input: `${commit}\n${existingTips}\n`,
    })
    await git.run(['update-ref', '-m', 'dsh-sidecar: task_apply', ref, commit, currentTip])
    return { commit, isChanged: true }
  } finally {
    await removePath(scratchDirectory)
  }
}

/** Lists the files of each commit, as the bytes that a work tree has. */
async function listCommitFiles(
  store: MergeStore,
  { startTree, update, commits, paths, setupChanges }: BranchInput,
) {
  let tree = startTree
  const pendingSetupChanges = [...setupChanges]
  const replayChange = async (change: TreePair) => {
    const precedingChanges = pendingSetupChanges.splice(
      0,
      pendingSetupChanges.findLastIndex(({ after }) => after === change.before) + 1,
    )
    const prepared = await store.replay(tree, precedingChanges, { preferredSide: 'theirs' })
    const result = await store.replay(prepared.tree, [change])
    if (result.conflicts.length > 0)
      throw new Error(
        `the changes to ${result.conflicts.slice(0, 10).map(decodePath).join(', ')} depend on work that was reverted`,
      )
    tree = result.tree
  }
  const changes = paths ? await store.selectPaths(commits, paths) : commits
  // Inherited changes precede the merged ones.
  const updateIndex = commits.findIndex(({ isMerged }) => isMerged)
  const fileLists: FileVersion[][] = []
  for (const [index, change] of changes.entries()) {
    const files = await diffTrees(store.git, change)
    if (update && index === updateIndex) await replayChange(update)
    if (!commits[index]?.isMerged) await replayChange(change)
    const versions = await readVersions(store, tree)
    fileLists.push(files.map(({ path, after }) => versions.get(path) ?? { ...after, mode: '000000' }))
  }
  return fileLists
}

async function readVersions({ git }: MergeStore, tree: string): Promise<Map<string, FileVersion>> {
  const entries = (await git.run(['ls-tree', '-r', '-z', tree])).matchAll(/(\d+) \w+ (\w+)\t([^\0]+)\0/g)
  return new Map(entries.map(([, mode = '', objectId = '', path = '']) => [path, { path, mode, objectId }]))
}

/** Adds files as `git add` does in the origin, so that its line ending rules and its filters, such as Git LFS, apply. */
async function createCommits(originGit: Git, store: MergeStore, input: BranchInput): Promise<string> {
  const prefix = input.subdirectory && `${encodePath(input.subdirectory)}/`
  const identity = await originGit.run(['var', 'GIT_COMMITTER_IDENT']).then(
    () => ({}),
    () => FALLBACK_IDENTITY,
  )
  const filterKeys = await originGit.run(
    ['config', '--name-only', '--get-regexp', String.raw`^filter\..*\.(clean|process)$`],
    { allowedExitCodes: [1] },
  )
  const settings = [
    // By default, git commits the unfiltered file if a filter fails.
    ...(filterKeys.match(/^filter\..*\./gm) ?? []).map((section) => `${section}required=true`),
    'core.bare=false',
    'core.sparseCheckout=false',
    'index.sparse=false',
    'core.splitIndex=false',
    'core.safecrlf=false',
  ]
  const indexGit = originGit.extend(
    { ...identity, GIT_INDEX_FILE: join(store.directory, 'branch-index') },
    ...settings,
  )
  const baseFiles = input.base ? await readVersions(store, input.base) : undefined
  let tip = input.base
  await indexGit.run(['read-tree', tip || '--empty'])
  let tipTree = await indexGit.run(['write-tree', '--missing-ok'])
  for (const [index, versions] of (await listCommitFiles(store, input)).entries()) {
    const files = versions.map((version) => ({ ...version, path: prefix + version.path }))
    const nestedFile = files.find(({ path }) =>
      listParents(path).some((parent) => baseFiles?.get(parent)?.mode === '160000'),
    )
    if (nestedFile) throw new Error(`${decodePath(nestedFile.path)} is in a submodule`)
    const workTree = join(store.directory, `files-${index}`)
    const { true: presentFiles = [], false: deletedFiles = [] } = Object.groupBy(
      files,
      (file) => `${isPresent(file)}`,
    )
    await exportFiles(store.git, presentFiles, workTree)
    const git = indexGit.extend({ GIT_WORK_TREE: workTree })
    await git.writeRecords(
      ['update-index', '--force-remove', '-z', '--stdin'],
      deletedFiles.map(({ path }) => path),
    )
    await git.writeRecords(
      ['update-index', '--add', '--replace', '-z', '--stdin'],
      presentFiles.map(({ path }) => path),
    )
    const tree = await git.run(['write-tree', '--missing-ok'])
    if (tree === tipTree) continue
    const { message, time } = input.commits[index] as BranchCommit
    const date = `@${Math.floor(time / 1000)} +0000`
    tip = await git
      .extend({ GIT_AUTHOR_DATE: date, GIT_COMMITTER_DATE: date })
      .run(['commit-tree', '--no-gpg-sign', ...(tip ? ['-p', tip] : []), tree], {
        input: Buffer.from(`${message.trim()}\n`),
      })
    tipTree = tree
  }
  if (!tip) throw new Error('there is nothing to commit')
  return tip
}
