// Changes the files of a directory from one tree to another, all or nothing.
//
// The staging directory is inside that directory, so that each step is a rename. It has the `new` files until
// they are moved out, and receives the `old` ones. A journal exists from the first rename until the last.
import {
  chmodSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmdirSync,
  rmSync,
  unlinkSync,
  writeFileSync,
} from 'node:fs'
import { join } from 'node:path'
import {
  createPrivateDirectory,
  decodePath,
  listParents,
  requireRealDirectory,
  resolvePath,
  tryStat,
} from './files.ts'
import { openStore, type Git } from './git.ts'
import { ConflictError } from './process.ts'
import {
  diffTrees,
  exportFiles,
  isPresent,
  withIndex,
  writeIndexEntries,
  type FileVersion,
  type TreePair,
} from './trees.ts'

interface Location {
  directory: string
  stagingDirectory: string
}

export interface Checkout extends TreePair {
  /** The git directory that has both trees. */
  store: string
}

async function listVersions(checkout: Checkout) {
  const git = openStore(checkout.store)
  const files = await diffTrees(git, checkout)
  const oldFiles = files.map(({ before }) => before).filter(isPresent)
  return { git, oldFiles, newFiles: files.map(({ after }) => after).filter(isPresent) }
}

/** After a failure, call `rollBackCheckout`. */
export async function checkOutTree({ directory, stagingDirectory, ...checkout }: Location & Checkout) {
  requireRealDirectory(directory)
  createPrivateDirectory(stagingDirectory)
  const [oldDirectory, newDirectory] = [join(stagingDirectory, 'old'), join(stagingDirectory, 'new')]
  const { git, oldFiles, newFiles } = await listVersions(checkout)
  await exportFiles(git, newFiles, newDirectory)
  const renamedPaths = await listRenames(git, checkout)
  for (const { path } of newFiles)
    copyPermissions(resolvePath(directory, renamedPaths.get(path) ?? path), resolvePath(newDirectory, path))
  mkdirSync(oldDirectory)
  writeFileSync(join(stagingDirectory, 'journal.new'), JSON.stringify(checkout))
  renameSync(join(stagingDirectory, 'journal.new'), join(stagingDirectory, 'journal'))

  // The files are compared after the move, when no editor can save to them.
  for (const { path } of oldFiles)
    if (tryStat(resolvePath(directory, path))) moveFile(path, directory, oldDirectory)
  const editedPaths = await listEditedFiles(git, oldFiles, oldDirectory, stagingDirectory)
  if (editedPaths.size > 0) throw new Error(`${decodePath([...editedPaths][0] ?? '')} is being edited`)
  const blockedPaths = newFiles
    .map(({ path }) => path)
    .filter((path) => !moveFile(path, newDirectory, directory))
  if (blockedPaths.length > 0) throw new ConflictError(blockedPaths.map(decodePath))
  renameSync(join(stagingDirectory, 'journal'), join(stagingDirectory, 'finished'))
  removeEmptyParents(directory, oldFiles)
}

/** Undoes a checkout that failed or was interrupted, except in files that have been edited since. */
export async function rollBackCheckout({ directory, stagingDirectory }: Location) {
  const journalPath = join(stagingDirectory, 'journal')
  if (!existsSync(journalPath)) return { isFinished: existsSync(join(stagingDirectory, 'finished')) }
  const [oldDirectory, newDirectory] = [join(stagingDirectory, 'old'), join(stagingDirectory, 'new')]
  const journal = readFileSync(journalPath, 'utf8')
  const checkout = journal.startsWith('{')
    ? (JSON.parse(journal) as Checkout)
    : await convertSchema4Journal(journal, stagingDirectory)
  const { git, oldFiles, newFiles } = await listVersions(checkout)
  const movedFiles = newFiles.filter(({ path }) => !tryStat(resolvePath(newDirectory, path)))
  const editedPaths = await listEditedFiles(git, movedFiles, directory, stagingDirectory)
  for (const { path } of movedFiles) if (!editedPaths.has(path)) unlinkSync(resolvePath(directory, path))
  for (const { path } of oldFiles)
    if (tryStat(resolvePath(oldDirectory, path))) moveFile(path, oldDirectory, directory)
  removeEmptyParents(directory, movedFiles)
  unlinkSync(journalPath)
  return { isFinished: false }
}

/** In schema 4, the staging directory is a git directory, and the journal has the ids of two trees. */
async function convertSchema4Journal(journal: string, store: string): Promise<Checkout> {
  const [before = '', after = ''] = journal.trim().split(' ')
  const { git, oldFiles } = await listVersions({ store, before, after })
  await exportFiles(git, oldFiles, join(store, 'old'))
  for (const { path } of oldFiles)
    copyPermissions(resolvePath(join(store, '..'), path), resolvePath(join(store, 'old'), path))
  return { store, before, after }
}

/** Maps the new path of each renamed file to its old path. */
async function listRenames(git: Git, { before, after }: TreePair): Promise<Map<string, string>> {
  const output = await git.run([
    'diff-tree',
    '-r',
    '-z',
    '--name-status',
    '-M',
    '--diff-filter=R',
    before,
    after,
  ])
  return new Map(
    [...output.matchAll(/R\d+\0([^\0]+)\0([^\0]+)\0/g)].map(([, from = '', to = '']) => [to, from]),
  )
}

/** git stores only the executable bit, and would make a private file public. */
function copyPermissions(oldPath: Buffer, newPath: Buffer): void {
  const oldStats = tryStat(oldPath)
  const newStats = oldStats?.isFile() ? tryStat(newPath) : undefined
  if (!oldStats || !newStats?.isFile()) return
  const mode = oldStats.mode & 0o777
  const isExecutable = Boolean(newStats.mode & 0o100)
  if (isExecutable === Boolean(mode & 0o100)) chmodSync(newPath, mode)
  else chmodSync(newPath, isExecutable ? mode | ((mode & 0o444) >> 2) : mode & ~0o111)
}

/** Lists the paths of `versions` that are missing in `directory`, or have other content. */
async function listEditedFiles(
  git: Git,
  versions: FileVersion[],
  directory: string,
  scratchDirectory: string,
) {
  if (versions.length === 0) return new Set<string>()
  return withIndex(git.extend({ GIT_WORK_TREE: directory }), scratchDirectory, async (indexGit) => {
    await writeIndexEntries(indexGit, versions)
    return new Set(await indexGit.readRecords(['ls-files', '-z', '--modified']))
  })
}

/** Returns false, without following a symlink or overwriting a file, if `path` is not free in `target`. */
function moveFile(path: string, source: string, target: string): boolean {
  for (const parent of listParents(path).reverse()) {
    const stats = tryStat(resolvePath(target, parent))
    if (!stats) mkdirSync(resolvePath(target, parent))
    else if (!stats.isDirectory()) return false
  }
  const targetPath = resolvePath(target, path)
  if (tryStat(targetPath)) {
    if (containsFile(target, path)) return false
    rmSync(targetPath, { recursive: true })
  }
  renameSync(resolvePath(source, path), targetPath)
  return true
}

function containsFile(directory: string, path: string): boolean {
  const absolutePath = resolvePath(directory, path)
  if (!tryStat(absolutePath)?.isDirectory()) return true
  return readdirSync(absolutePath, 'latin1').some((name) => containsFile(directory, `${path}/${name}`))
}

function removeEmptyParents(directory: string, files: FileVersion[]): void {
  const parents = new Set(files.flatMap(({ path }) => listParents(path)))
  for (const parent of [...parents].sort((a, b) => b.length - a.length)) {
    try {
      rmdirSync(resolvePath(directory, parent))
    } catch {
      // It is not empty.
    }
  }
}
