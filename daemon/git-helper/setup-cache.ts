// Stores what a `setup` command added to a clone, and gives later clones a copy of it.
//
// An entry has a manifest, the `files`, and usually a `prefetched` copy, which a clone takes by renaming it.
import { createHash, randomUUID } from 'node:crypto'
import { existsSync, mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs'
import { basename, dirname, join, relative } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import { isInside } from '../../shared/paths.ts'
import { createPathMatcher } from '../utils/globs.ts'
import { INSTALL_INPUT_FILE, isCacheableInstall } from './install-commands.ts'
import { copyPaths, decodePath, isCoveredPath, listParents, removePath, tryRename, tryStat } from './files.ts'
import { openStore } from './git.ts'
import { markUsed } from './object-files.ts'
import { runProcess } from './process.ts'
import { COPIED_PATHS_FILE, readCopiedPaths } from './snapshot-store.ts'

interface SetupClone {
  /** The directory that contains `top` and `setupPrefix`. */
  cloneDirectory: string
  top: string
  store: string
  setupPrefix: string
}

interface Manifest {
  /** Relative to a clone's `cloneDirectory`. */
  paths: string[]
  byteCount: number
}

function openClone({ store, top }: SetupClone) {
  const git = openStore(store).extend({ GIT_WORK_TREE: top })
  return {
    listFiles: async (...flags: string[]) =>
      (await git.readRecords(['ls-files', '-z', ...flags])).map(decodePath),
    copiedPaths: readCopiedPaths(store),
  }
}

function readManifest(entry: string): Manifest | undefined {
  const path = join(entry, 'manifest.json')
  return existsSync(path) ? (JSON.parse(readFileSync(path, 'utf8')) as Manifest) : undefined
}

/** Returns a hash of `context` and of the files that `command` depends on, or null if those are not known. */
export async function computeSetupKey(input: {
  clone: SetupClone
  workdir: string
  command: string
  patterns?: string[]
  context: string
}) {
  const { clone, workdir, command, patterns } = input
  const { listFiles, copiedPaths } = openClone(clone)
  const paths = [...(await listFiles()), ...copiedPaths].map((path) => join(clone.top, path))
  const matchedPaths = patterns?.map((pattern) => {
    const matches = createPathMatcher([pattern])
    return paths.filter((path) => matches(relative(workdir, path)))
  })
  if (matchedPaths?.some(({ length }) => length === 0)) return null
  const keyPaths =
    matchedPaths?.flat() ?? paths.filter((path) => INSTALL_INPUT_FILE.test(relative(clone.top, path)))
  if (!patterns && !isCacheableInstall(command, workdir, keyPaths)) return null

  const keyHash = createHash('sha256').update(
    JSON.stringify([input.context, command, relative(clone.top, workdir)]),
  )
  for (const path of keyPaths) {
    const stats = tryStat(path)
    // The target of a symlink, or the content of a copied directory, is not part of the key.
    if (!stats?.isFile()) return null
    keyHash.update(`${relative(clone.top, path)}\0${stats.size}\0`).update(readFileSync(path))
  }
  return keyHash.digest('hex')
}

/** Returns false if the entry is missing. */
export async function restoreSetup({ clone, entry }: { clone: SetupClone; entry: string }): Promise<boolean> {
  const manifest = readManifest(entry)
  const isTracked = await openClone(clone)
    .listFiles()
    .then((paths) => createPathLookup(clone, paths))
  // A path that setup created in the cached clone can be a source file in this one.
  if (!manifest || manifest.paths.some(isTracked)) return false
  const copy = join(clone.cloneDirectory, 'restored')
  await removePath(copy)
  if (!tryRename(join(entry, 'prefetched'), copy) && !(await copyEntry(entry, copy))) return false
  for (const path of manifest.paths) {
    await removePath(join(clone.cloneDirectory, path))
    mkdirSync(dirname(join(clone.cloneDirectory, path)), { recursive: true })
    renameSync(join(copy, path), join(clone.cloneDirectory, path))
  }
  await removePath(copy)
  markUsed(entry)
  return true
}

/** Returns a test of whether a path, relative to `cloneDirectory`, overlaps a file that the clone started with. */
function createPathLookup(clone: SetupClone, trackedPaths: string[]): (path: string) => boolean {
  const prefix = relative(clone.cloneDirectory, clone.top)
  const paths = new Set([...trackedPaths, ...readCopiedPaths(clone.store)].map((path) => join(prefix, path)))
  const parents = new Set([...paths].flatMap(listParents))
  return (path) => parents.has(path) || isCoveredPath(path, paths)
}

/** Returns false if the entry was evicted during the copy. Eviction renames an entry before it deletes files. */
async function copyEntry(entry: string, target: string, ...commandPrefix: string[]): Promise<boolean> {
  const inode = tryStat(entry)?.ino
  const [executable, ...args] = [
    ...commandPrefix,
    'cp',
    '--archive',
    '--reflink=auto',
    '--',
    join(entry, 'files'),
    target,
  ]
  const isCopied = await runProcess(executable, args).then(
    () => true,
    () => false,
  )
  return isCopied && tryStat(entry)?.ino === inode
}

const entriesBeingCopied = new Set<string>()

export async function prefetchSetup({ entry }: { entry: string }): Promise<void> {
  if (existsSync(join(entry, 'prefetched')) || entriesBeingCopied.has(entry)) return
  entriesBeingCopied.add(entry)
  const copy = getTemporaryPath(entry)
  try {
    if (await copyEntry(entry, copy, 'nice')) tryRename(copy, join(entry, 'prefetched'))
    await removePath(copy)
  } finally {
    entriesBeingCopied.delete(entry)
  }
}

const getTemporaryPath = (entry: string) => join(dirname(entry), `temporary-${randomUUID()}`)

/** Whether a copied file or the git config has changed since the clone was created. An entry has neither. */
async function hasChangedUntrackedInputs({ top, store }: SetupClone): Promise<boolean> {
  const paths = [...readCopiedPaths(store), ...(existsSync(join(top, '.git')) ? ['.git/config'] : [])].map(
    (path) => join(top, path),
  )
  if (paths.length === 0) return false
  // `find` fails if a path is missing.
  return runProcess('find', [...paths, '-cnewer', join(store, COPIED_PATHS_FILE), '-print', '-quit']).then(
    ({ length }) => length > 0,
    () => true,
  )
}

/** Stores nothing if a copy could differ from a new run, or would exceed `maxBytes`. */
export async function saveSetup({
  clone,
  entry,
  maxBytes,
}: {
  clone: SetupClone
  entry: string
  maxBytes: number
}) {
  const { cloneDirectory, top, setupPrefix } = clone
  const { listFiles, copiedPaths } = openClone(clone)
  if ((await listFiles('--modified')).length > 0 || (await hasChangedUntrackedInputs(clone))) return
  const newPaths = (await listFiles('--others', '--directory')).map((path) =>
    join(top, path.replace(/\/$/, '')),
  )
  const outputs = newPaths.filter((path) => !copiedPaths.includes(relative(top, path)))
  if (copiedPaths.some((copied) => outputs.some((path) => isInside(join(top, copied), path)))) return
  const paths = [...outputs, ...[setupPrefix].filter(existsSync)].map((path) =>
    relative(cloneDirectory, path),
  )

  const temporaryEntry = getTemporaryPath(entry)
  const files = join(temporaryEntry, 'files')
  mkdirSync(files, { recursive: true })
  try {
    await copyPaths(cloneDirectory, paths, files)
    const [usage, referringFiles, referringLinks] = await Promise.all([
      runProcess('du', ['-sk', files]),
      runProcess('grep', ['-rlF', '--devices=skip', '-e', cloneDirectory, files], { allowedExitCodes: [1] }),
      runProcess('find', [files, '-lname', `*${basename(cloneDirectory)}*`]),
    ])
    // The prefetched copy doubles the size.
    const manifest: Manifest = { paths, byteCount: 2 * 1024 * parseInt(String(usage)) }
    if (referringFiles.length + referringLinks.length > 0 || manifest.byteCount > maxBytes) return
    writeFileSync(join(temporaryEntry, 'manifest.json'), JSON.stringify(manifest))
    tryRename(temporaryEntry, entry)
  } finally {
    await removePath(temporaryEntry)
  }
  await evictEntries(dirname(entry), maxBytes)
}

/** Temporary directories older than this belong to an interrupted request. */
const MAX_TEMPORARY_AGE_MS = 3600_000

/** Deletes the least recently used entries above `maxBytes`. */
async function evictEntries(cacheDirectory: string, maxBytes: number): Promise<void> {
  const entries = tryListDirectory(cacheDirectory)
    .map(({ name }) => ({
      path: join(cacheDirectory, name),
      usedAt: tryStat(join(cacheDirectory, name))?.ctimeMs ?? 0,
    }))
    .sort((a, b) => b.usedAt - a.usedAt)
  let byteCount = 0
  for (const { path, usedAt } of entries) {
    const isTemporary = basename(path).startsWith('temporary-')
    if (!isTemporary) byteCount += readManifest(path)?.byteCount ?? 0
    const evictedPath = getTemporaryPath(path)
    const isExpired = isTemporary ? Date.now() - usedAt > MAX_TEMPORARY_AGE_MS : byteCount > maxBytes
    if (isExpired && tryRename(path, evictedPath)) await removePath(evictedPath)
  }
}
