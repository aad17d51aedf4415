// Records a directory as a git tree.
import { accessSync, closeSync, constants, existsSync, openSync, readFileSync } from 'node:fs'
import { join, relative } from 'node:path'
import { decodePath, encodePath, isCoveredPath, listParents, resolvePath, tryStat } from './files.ts'
import { Git, openStore, splitRecords } from './git.ts'
import { runProcess, runWithSignal, runWithTimeout } from './process.ts'
import { findSubtree } from './trees.ts'

const MIB = 1024 * 1024
export const MAX_SNAPSHOT_BYTES = 1024 * MIB
/** git reads a nested repository's files only if the index has an entry below it. */
export const PLACEHOLDER_NAME = '.dsh-sidecar-placeholder'
const FIFO_CHECK_DELAY_MS = 2000

export interface SnapshotOptions {
  /** An index file to use in place of the store's own. */
  index?: string
  /** Relative to the work tree. These stay out of the snapshot, whatever the ignore rules now say. */
  excludedPaths?: string[]
  /** Relative to the directory. These are recorded even if they are ignored. */
  forcedPaths?: string[]
  /** Records the whole work tree, and not only the directory. */
  isWholeTree?: boolean
}

export type Snapshot = Awaited<ReturnType<typeof recordDirectory>>

/** Decodes a path of the work tree, and makes it relative to the snapshot's directory. */
export const toRelativePath = ({ prefix }: Pick<Snapshot, 'prefix'>, path: string) =>
  decodePath(relative(`/${prefix}`, `/${path}`))

interface Target {
  directory: string
  maxFiles: number
  timeoutMs: number
}

export async function takeSnapshot(store: string, target: Target, options: SnapshotOptions = {}) {
  const top = readFileSync(join(store, 'top'), 'utf8')
  const controller = new AbortController()
  using _timer = setTimeout(() => void abortOnBlockedFifo(top, controller), FIFO_CHECK_DELAY_MS)
  return await runWithSignal(controller.signal, () =>
    runWithTimeout(target.timeoutMs, () => recordDirectory(store, top, target, options)),
  ).finally(() => controller.abort())
}

/** git blocks when it opens a rule file that is a FIFO. Opening that for writing succeeds only then. */
async function abortOnBlockedFifo(top: string, controller: AbortController): Promise<void> {
  const args = [
    top,
    '-type',
    'p',
    '(',
    '-name',
    '.gitignore',
    '-o',
    '-name',
    '.gitattributes',
    ')',
    '-print0',
  ]
  const output = await runWithSignal(controller.signal, () =>
    runProcess('find', args, { allowedExitCodes: [1] }),
  ).catch(() => '')
  for (const path of splitRecords(output.toString())) {
    try {
      closeSync(openSync(path, constants.O_WRONLY | constants.O_NONBLOCK))
      controller.abort(new Error(`${path} is a FIFO, which git cannot read`))
    } catch {
      // git is not reading this one.
    }
  }
}

/** The lists of paths in the result are relative to `top`. */
async function recordDirectory(store: string, top: string, target: Target, options: SnapshotOptions) {
  const git = openStore(store).extend({
    GIT_WORK_TREE: top,
    GIT_INDEX_FILE: options.index ?? join(store, 'index'),
  })
  const subdirectory = relative(top, target.directory)
  const prefix = subdirectory && `${encodePath(subdirectory)}/`
  const excludedPaths = new Set(options.excludedPaths?.map((path) => path.replace(/\/$/, '')))
  const isExcluded = (path: string) => isCoveredPath(path, excludedPaths)
  const trackIncluded = (paths: string[]) =>
    trackPaths(
      git,
      top,
      paths.filter((path) => !isExcluded(path)),
    )
  const scanFiles = () => scanWorkTree(git, top, options.isWholeTree ? '' : subdirectory, isExcluded)

  await trackIncluded(options.forcedPaths?.map((path) => prefix + path) ?? [])
  const visitedRepositories = new Set<string>()
  let status = await scanFiles()
  for (; ; status = await scanFiles()) {
    // A nested repository has its own index and ignore rules, so its files may be ignored here by mistake.
    const repositories = [...new Set(status.ignored.flatMap(listParents))].filter(
      (path) => !visitedRepositories.has(path) && existsSync(resolvePath(top, `${path}/.git`)),
    )
    // With the slash, a directory is distinct from the index entry of a file that it has replaced.
    const paths = status.directories.map((path) => `${path}/`)
    for (const path of repositories) {
      visitedRepositories.add(path)
      for (const file of await listRepositoryFiles(store, top, path)) paths.push(file)
    }
    if (!(await trackIncluded(paths))) break
  }

  if (status.changed.length > target.maxFiles)
    throw new Error(`it has more new or modified files than maxSnapshotFiles (${target.maxFiles})`)
  if (status.changedBytes > MAX_SNAPSHOT_BYTES)
    throw new Error(`its new and modified files exceed ${MAX_SNAPSHOT_BYTES / MIB} MiB`)
  await git.writeRecords(['update-index', '--force-remove', '-z', '--stdin'], status.deleted)
  // This threshold writes one pack, which is much faster than loose objects.
  const addFiles = [
    '-c',
    'core.bigFileThreshold=0',
    'update-index',
    '--add',
    '--remove',
    '--replace',
    '-z',
    '--stdin',
  ]
  await git.writeRecords(addFiles, status.changed)
  const topTree = await git.run(['write-tree', '--missing-ok'])
  const { ignored, unreadable, invalid, deleted } = status
  const placeholders = deleted.filter((path) => path.endsWith(`/${PLACEHOLDER_NAME}`))
  const tree = await findSubtree(git, topTree, subdirectory)
  return { git, top, prefix, tree, topTree, ignored, unreadable, invalid, placeholders }
}

/** Classifies the paths that differ from the index. */
async function scanWorkTree(
  git: Git,
  top: string,
  subdirectory: string,
  isExcluded: (path: string) => boolean,
) {
  const flags = ['--porcelain', '-z', '--no-renames', '--untracked-files=all', '--ignored=matching']
  const records = await git.readRecords([
    '--literal-pathspecs',
    'status',
    ...flags,
    '--',
    subdirectory || '.',
  ])
  const createList = (): string[] => []
  const [changed, deleted, directories] = [createList(), createList(), createList()]
  const [ignored, unreadable, invalid] = [createList(), createList(), createList()]
  let changedBytes = 0
  for (const record of records.filter((candidate) => candidate[1] !== ' ')) {
    const path = record.slice(3).replace(/\/$/, '')
    if (record.startsWith('!!')) ignored.push(record.slice(3))
    if (record.startsWith('!!') || isExcluded(path)) continue
    const stats = tryStat(resolvePath(top, path))
    if (!isValidPath(path, stats?.isSymbolicLink())) invalid.push(path)
    else if (stats?.isDirectory() && !path.endsWith(PLACEHOLDER_NAME)) directories.push(path)
    else if (record[1] === 'D' || !(stats?.isFile() || stats?.isSymbolicLink())) deleted.push(path)
    else if (stats.isFile() && !isReadable(resolvePath(top, path))) unreadable.push(path)
    else {
      changed.push(path)
      changedBytes += stats.size
    }
  }
  return { changed, changedBytes, deleted, directories, ignored, unreadable, invalid }
}

/** git stores no path with a `.git` component in any letter case, and no `.gitmodules` symlink. */
function isValidPath(path: string, isSymlink = false): boolean {
  return !/(^|\/)\.git(\/|$)/i.test(path) && !(isSymlink && /(^|\/)\.gitmodules(\/|$)/i.test(path))
}

function isReadable(path: Buffer): boolean {
  try {
    accessSync(path, constants.R_OK)
    return true
  } catch {
    return false
  }
}

/** Adds an entry for each file or directory that the index lacks, so that git reads it. Returns false if it added none. */
async function trackPaths(git: Git, top: string, paths: string[]): Promise<boolean> {
  if (paths.length === 0) return false
  const indexedPaths = await git.readRecords(['ls-files', '-z']).then((records) => new Set(records))
  const entries = paths.flatMap((path) => {
    const stats = indexedPaths.has(path) ? undefined : tryStat(resolvePath(top, path))
    if (!stats || !isValidPath(path)) return []
    if (stats.isDirectory()) return join(path, PLACEHOLDER_NAME)
    return stats.isSymbolicLink() || (stats.isFile() && isReadable(resolvePath(top, path))) ? path : []
  })
  const missingEntries = entries.filter((path) => !indexedPaths.has(path))
  if (missingEntries.length === 0) return false
  const emptyBlob = await git.run(['hash-object', '-w', '--stdin'])
  await git.writeRecords(
    ['update-index', '-z', '--index-info'],
    missingEntries.map((path) => `100644 ${emptyBlob}\t${path}`),
  )
  return true
}

/** Lists the files that the nested repository at `path` tracks or would add: none, if git cannot read it. */
async function listRepositoryFiles(store: string, top: string, path: string): Promise<string[]> {
  const git = new Git(join(top, decodePath(path)), { GIT_DIR: '.git', GIT_WORK_TREE: '.' })
  const rules = [`--exclude-from=${join(store, 'user-exclude')}`, '--exclude-standard']
  const names = await git.readRecords(['ls-files', '-z', '--cached', '--others', ...rules]).catch(() => [])
  return names.map((name) => `${path}/${name.replace(/\/$/, '')}`)
}

/** Lists the directories of `tree` that are repositories. One without files has only its placeholder. */
export async function listNestedRepositories(
  { git, top, placeholders }: Snapshot,
  tree: string,
  prefix = '',
) {
  const directories = await git.readRecords(['ls-tree', '-r', '-d', '-z', '--name-only', tree])
  const paths = [...directories.map((path) => prefix + path), ...placeholders.flatMap(listParents)]
  return [...new Set(paths)].filter(
    (path) => `${path}/`.length > prefix.length && existsSync(resolvePath(top, `${path}/.git`)),
  )
}
