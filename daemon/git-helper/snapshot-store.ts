// Prepares the git directory that holds the snapshots of a task, or of one merge.
import { hash } from 'node:crypto'
import { cpSync, existsSync, mkdirSync, readFileSync, renameSync, writeFileSync } from 'node:fs'
import { basename, dirname, join, resolve } from 'node:path'
import { readSmallFile, tryListDirectory } from '../../shared/files.ts'
import { isInside } from '../../shared/paths.ts'
import {
  createPrivateDirectory,
  decodePath,
  encodePath,
  recreateDirectory,
  removePath,
  requireRealDirectory,
  tryRename,
  tryStat,
} from './files.ts'
import {
  createStore,
  getObjectFormat,
  Git,
  joinRecords,
  openStore,
  splitRecords,
  type ObjectFormat,
} from './git.ts'
import { isUserPath } from './object-files.ts'
import { findRepository, type Repository } from './repository.ts'
import { MAX_SNAPSHOT_BYTES, PLACEHOLDER_NAME, takeSnapshot, type SnapshotOptions } from './snapshot.ts'
import { listTreePaths } from './trees.ts'

/** For each kind of cache entry: cached stores, validated indexes and object mirrors. */
const MAX_CACHE_ENTRIES = 8
const MAX_CACHE_AGE_MS = 7 * 24 * 3600_000
/** Each snapshot that contains a change adds one pack. */
const MAX_CACHED_PACKS = 20

/** What one task or merge needs to take snapshots of a directory. */
export interface SnapshotContext {
  /** The storage root, which contains every other path that the helper writes. */
  storageRoot: string
  contextDirectory: string
  /** The directory to record. */
  directory: string
  /** Where the store of a directory outside any repository is kept between contexts. */
  cachedStore: string
  maxFiles: number
  timeoutMs: number
  /** Set if `directory` is in a clone. Its snapshots then trust nothing in the clone's `.git`. */
  clone?: {
    store: string
    top: string
    tip: string
    /** The ignored files that earlier tasks added, relative to `directory`. */
    addedIgnoredPaths?: string[]
  }
}

/** In a clone's store: the JSON list of the paths that `copyFiles` added, relative to the work tree. */
export const COPIED_PATHS_FILE = 'copied.json'

export const readCopiedPaths = (store: string) =>
  JSON.parse(readFileSync(join(store, COPIED_PATHS_FILE), 'utf8')) as string[]

export type CloneContext = SnapshotContext & Required<Pick<SnapshotContext, 'clone'>>
export type FirstSnapshot = Awaited<ReturnType<typeof takeFirstSnapshot>>

export const getContextStore = ({ contextDirectory }: Pick<SnapshotContext, 'contextDirectory'>) =>
  join(contextDirectory, '.store')

export async function resetContextDirectory(context: SnapshotContext): Promise<void> {
  createPrivateDirectory(context.storageRoot)
  await recreateDirectory(context.contextDirectory)
}

interface StoreOptions {
  /** The format that the object ids must have. */
  format?: ObjectFormat
  /** Records the directory as if no repository contained it. */
  ignoresRepository?: boolean
}

/** Creates the context's store, and records its directory. */
export async function takeFirstSnapshot(
  context: SnapshotContext,
  options: SnapshotOptions & StoreOptions = {},
) {
  requireRealDirectory(context.directory)
  const store = getContextStore(context)
  const { clone } = context
  const repository = clone ? undefined : await prepareStore(store, context, options)
  const cloneOptions = clone && {
    isWholeTree: true,
    forcedPaths: (await initStoreFromClone(store, clone)).concat(options.forcedPaths ?? []),
    // Whatever the ignore rules now say, a copied file such as `.env` must reach no diff or branch.
    excludedPaths: readCopiedPaths(clone.store)
      .map(encodePath)
      .concat(options.excludedPaths ?? []),
  }
  return { store, repository, ...(await takeSnapshot(store, context, { ...options, ...cloneOptions })) }
}

function copyIndex(gitDirectory: string, store: string): void {
  for (const entry of tryListDirectory(gitDirectory)) {
    // git compares the time of the index with that of each file, to find entries that it cannot trust.
    if (entry.isFile() && /^(index|sharedindex\..*)$/.test(entry.name))
      cpSync(join(gitDirectory, entry.name), join(store, entry.name), { preserveTimestamps: true })
  }
}

/** Returns the paths of the clone's last recorded tree, which stay recorded even if an ignore rule matches. */
async function initStoreFromClone(
  store: string,
  clone: NonNullable<SnapshotContext['clone']>,
): Promise<string[]> {
  const git = createStore(store, getObjectFormat(clone.tip), [join(clone.store, 'objects')])
  copyIndex(clone.store, store)
  for (const name of ['HEAD', 'user-exclude', 'info/exclude'])
    cpSync(join(clone.store, name), join(store, name))
  writeFileSync(join(store, 'top'), clone.top)
  return listTreePaths(git, clone.tip)
}

async function prepareStore(
  store: string,
  context: SnapshotContext,
  { format, ignoresRepository }: StoreOptions,
): Promise<Repository | undefined> {
  const [found, excludesFile] = await Promise.all([
    findRepository(context.directory).catch(() => undefined),
    new Git(context.directory).run(['config', '--path', 'core.excludesFile']).catch(() => ''),
  ])
  // A clone of schema 4 is itself in the storage root.
  const isReadable = (path: string) =>
    isInside(context.directory, context.storageRoot) || isUserPath(path, context.storageRoot)
  const readRules = (path: string) => (isReadable(path) && readSmallFile(path)) || ''
  const isUsable =
    found &&
    !ignoresRepository &&
    (format ?? found.format) === found.format &&
    [found.gitDirectory, join(found.commonDirectory, 'objects')].every(isReadable)
  const repository = isUsable ? found : undefined
  const top = repository?.top ?? context.directory
  if (!repository && format !== 'sha256') tryRename(context.cachedStore, store)
  const alternates = repository ? [join(repository.commonDirectory, 'objects')] : []
  const git = createStore(store, repository?.format ?? format ?? 'sha1', alternates).extend({
    GIT_WORK_TREE: top,
  })

  // The user's own ignore rules are also stored separately, because they apply to nested repositories too.
  const configHome = process.env.XDG_CONFIG_HOME || `${process.env.HOME}/.config`
  const userRules = readRules(resolve(top, decodePath(excludesFile) || `${configHome}/git/ignore`))
  const localRules = repository && readRules(join(repository.commonDirectory, 'info/exclude'))
  writeFileSync(join(store, 'user-exclude'), userRules)
  writeFileSync(join(store, 'info/exclude'), `${userRules}\n${localRules ?? ''}`)
  writeFileSync(join(store, 'top'), top)

  if (repository) {
    // Only for speed: `git status` lists every file that HEAD lacks.
    if (repository.head) writeFileSync(join(store, 'HEAD'), `${repository.head}\n`)
    copyIndex(repository.gitDirectory, store)
  }
  if (existsSync(join(store, 'index')))
    await (repository
      ? resetUntrustedEntries(git, store, dirname(context.cachedStore))
      : removeIgnoredEntries(git))
  return repository
}

/** The index of an earlier context may have files that are now ignored. */
async function removeIgnoredEntries(git: Git): Promise<void> {
  const paths = await git.readRecords(['ls-files', '-z', '--cached', '--ignored', '--exclude-standard'])
  await git.writeRecords(['update-index', '--force-remove', '-z', '--stdin'], paths)
}

/**
 * Borrowing the repository's index avoids reading unchanged files. Adding an entry again makes git read its
 * file. The list of such entries is cached until that index changes.
 */
async function resetUntrustedEntries(git: Git, store: string, cacheDirectory: string): Promise<void> {
  const cachePath = join(cacheDirectory, `index-${hash('sha1', readFileSync(join(store, 'index')))}`)
  const isCached = existsSync(cachePath)
  const entries = isCached ? splitRecords(readFileSync(cachePath, 'latin1')) : await listUntrustedEntries(git)
  if (!isCached) {
    writeFileSync(join(store, 'untrusted'), joinRecords(entries), 'latin1')
    mkdirSync(cacheDirectory, { recursive: true })
    renameSync(join(store, 'untrusted'), cachePath)
  }
  await git.writeRecords(['update-index', '-z', '--index-info'], entries)
}

/** Lists, as input for `--index-info`, the entries whose blob may differ from the bytes on disk. */
async function listUntrustedEntries(git: Git): Promise<string[]> {
  const [listing, filteredPaths, emptyBlob] = await Promise.all([
    git.run(['ls-files', '-z', '--stage', '--debug']),
    git.readRecords(['ls-files', '-z', ':(exclude,attr:!filter)']).then((paths) => new Set(paths)),
    git.run(['hash-object', '--stdin']),
  ])
  const entries = [...listing.matchAll(/(\d{6}) (\w+) \d\t([^\0]+)\0[^]*?size: (\d+)\tflags: (\w+)/g)]
  const input = entries.map(([, , objectId]) => `${objectId}\n`).join('')
  const blobSizes = (await git.run(['cat-file', '--buffer', '--batch-check=%(objectsize)'], { input })).split(
    '\n',
  )
  return entries.flatMap(([, mode, objectId, path = '', fileSize, flags], index) => {
    // A submodule is read like any nested repository. An entry below it would not replace the stages of a conflict.
    if (mode === '160000')
      return [`0 ${objectId}\t${path}`, `100644 ${emptyBlob}\t${path}/${PLACEHOLDER_NAME}`]
    // Flags mark conflicts, assume-unchanged and skip-worktree. Another size means converted line endings.
    if (flags === '0' && fileSize === blobSizes[index] && !filteredPaths.has(path)) return []
    return `${mode} ${blobSizes[index]?.endsWith('missing') ? emptyBlob : objectId}\t${path}`
  })
}

/**
 * Deletes a context's directory, and old cache entries. A store that borrows no objects has a copy of its whole
 * directory, so it is kept for the next context there, until it has grown too large.
 */
export async function releaseSnapshotContext(
  context: Pick<SnapshotContext, 'storageRoot' | 'contextDirectory' | 'cachedStore'>,
): Promise<void> {
  const { contextDirectory, cachedStore } = context
  createPrivateDirectory(context.storageRoot)
  // Another context may take a cache entry at any time, so one is moved away before it is deleted.
  const evictEntry = (path: string) => tryRename(path, join(contextDirectory, basename(path)))
  const store = getContextStore(context)
  if (await isReusableStore(store)) {
    mkdirSync(dirname(cachedStore), { recursive: true })
    evictEntry(cachedStore)
    tryRename(store, cachedStore)
  }
  const entries = tryListDirectory(dirname(cachedStore))
    .map(({ name, parentPath }) => join(parentPath, name))
    .map((path) => ({ path, usedAt: tryStat(path)?.mtimeMs ?? 0 }))
    .sort((a, b) => b.usedAt - a.usedAt)
  for (const group of Map.groupBy(entries, ({ path }) => basename(path).split('-')[0]).values())
    for (const [index, { path, usedAt }] of group.entries())
      if (index >= MAX_CACHE_ENTRIES || Date.now() - usedAt > MAX_CACHE_AGE_MS) evictEntry(path)
  await removePath(contextDirectory)
}

async function isReusableStore(store: string): Promise<boolean> {
  const hasFile = (name: string) => existsSync(join(store, name))
  if (!hasFile('index') || hasFile('index.lock') || hasFile('objects/info/alternates')) return false
  if (!readSmallFile(join(store, 'config'))?.includes('sha1')) return false
  const statistics = await openStore(store).run(['count-objects', '-v'])
  const readCount = (name: string) => Number(new RegExp(`^${name}: (\\d+)`, 'm').exec(statistics)?.[1])
  const byteCount = (readCount('size') + readCount('size-pack')) * 1024
  return readCount('packs') <= MAX_CACHED_PACKS && byteCount <= MAX_SNAPSHOT_BYTES
}
