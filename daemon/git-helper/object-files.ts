// Git's object files never change, so stores share them as hard links. No agent can write a store.
import {
  constants,
  existsSync,
  linkSync,
  mkdirSync,
  realpathSync,
  renameSync,
  rmSync,
  utimesSync,
} from 'node:fs'
import { copyFile } from 'node:fs/promises'
import { randomUUID } from 'node:crypto'
import { dirname, join, resolve } from 'node:path'
import { readSmallFile, tryListDirectory } from '../../shared/files.ts'
import { isInside } from '../../shared/paths.ts'
import { requestSignal } from './process.ts'

/** Packs, loose objects, and the objects of Git LFS. */
const OBJECT_FILE = /^(pack\/[\w-]+\.(pack|idx|rev|promisor|mtimes)|(\w\w\/)+[0-9a-f]{38,64})$/
const MAX_COPY_ATTEMPTS = 3

function listObjectFiles(directory: string, prefix = ''): string[] {
  return tryListDirectory(join(directory, prefix)).flatMap((entry) => {
    const path = prefix + entry.name
    if (entry.isDirectory()) return listObjectFiles(directory, `${path}/`)
    return entry.isFile() && OBJECT_FILE.test(path) ? path : []
  })
}

function linkFile(source: string, target: string): void {
  if (existsSync(target)) return
  mkdirSync(dirname(target), { recursive: true })
  linkSync(source, target)
}

/** Both directories must be in the storage root: a hard link cannot cross a mount. */
export function linkObjects(source: string, target: string): void {
  for (const path of listObjectFiles(source)) linkFile(join(source, path), join(target, path))
}

/**
 * Whether `path` exists outside the storage root. An agent can point a repository's symlinks and alternates at
 * the storage root, which has the data of other tokens.
 */
export function isUserPath(path: string, storageRoot: string): boolean {
  return existsSync(path) && !isInside(realpathSync.native(path), storageRoot)
}

/** Adds `directory` and the object directories that it borrows from to `found`. */
function findAlternates(directory: string, storageRoot: string, found = new Set<string>()): Set<string> {
  if (!isUserPath(directory, storageRoot) || found.has(realpathSync.native(directory))) return found
  found.add(realpathSync.native(directory))
  for (const line of readSmallFile(join(directory, 'info/alternates'))?.match(/^[^#\n].*/gm) ?? [])
    findAlternates(resolve(directory, line), storageRoot, found)
  return found
}

/**
 * Gives `target` its own links to the objects of a user's repository, so that they survive `git gc` there.
 * `mirror` caches the copies: a later call copies only new files.
 */
export async function copyObjects(source: string, target: string, mirror: string, storageRoot: string) {
  mkdirSync(target, { recursive: true })
  for (let attempt = 1; ; attempt++) {
    const sourcePaths = new Map(
      [...findAlternates(source, storageRoot)].flatMap((directory) =>
        listObjectFiles(directory).map((path) => [path, join(directory, path)] as const),
      ),
    )
    try {
      for (const [path, sourcePath] of sourcePaths) {
        await copyMissingFile(sourcePath, join(mirror, path))
        linkFile(join(mirror, path), join(target, path))
      }
    } catch (error) {
      // git has repacked the source, or another request has trimmed the mirror.
      if ((error as NodeJS.ErrnoException).code === 'ENOENT' && attempt < MAX_COPY_ATTEMPTS) continue
      throw error
    }
    for (const path of listObjectFiles(mirror))
      if (!sourcePaths.has(path)) rmSync(join(mirror, path), { force: true })
    return
  }
}

const pendingCopies = new Map<string, Promise<void>>()

async function copyMissingFile(source: string, target: string): Promise<void> {
  requestSignal.getStore()?.throwIfAborted()
  if (existsSync(target)) return
  const copyAtomically = async () => {
    const temporaryPath = `${target}.${randomUUID()}`
    mkdirSync(dirname(target), { recursive: true })
    await copyFile(source, temporaryPath, constants.COPYFILE_FICLONE)
    renameSync(temporaryPath, target)
  }
  if (!pendingCopies.has(target))
    pendingCopies.set(
      target,
      copyAtomically().finally(() => pendingCopies.delete(target)),
    )
  await pendingCopies.get(target)
}

/** Updates the time by which a cache entry is evicted. */
export function markUsed(directory: string): void {
  if (existsSync(directory)) utimesSync(directory, new Date(), new Date())
}
