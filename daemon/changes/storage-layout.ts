import { createHash } from 'node:crypto'
import { existsSync, mkdirSync, realpathSync } from 'node:fs'
import { join } from 'node:path'
import { isInside } from '../../shared/paths.ts'

const TMP_ROOT = '/tmp'

/** Ids and paths are hashed before they are used as path components. */
export function getPathKey(text: string): string {
  return createHash('sha256').update(text).digest('hex').slice(0, 16)
}

/** Whether `path` exists and none of its components is a symlink. */
export function isUnchangedRealPath(path: string): boolean {
  return existsSync(path) && realpathSync(path) === path
}

/**
 * The paths of snapshots, clones and patches. In dsh's own sandbox, a command can write one directory and
 * cannot access the rest of /tmp, so data derived from a directory in /tmp is stored in /tmp. Agents can write
 * there, so the daemon reads and deletes those files only through sandboxed commands.
 */
export class StorageLayout {
  readonly #patchesDirectory: string
  readonly #homeStorageRoot: string
  readonly #tmpStorageRoot: string

  constructor(home: string) {
    const realHome = realpathSync(home)
    this.#patchesDirectory = join(realHome, 'patches')
    this.#homeStorageRoot = join(realHome, 'workspace')
    this.#tmpStorageRoot = isInside(realHome, TMP_ROOT)
      ? this.#homeStorageRoot
      : join(TMP_ROOT, `dsh-sidecar-${getPathKey(realHome)}`)
  }

  /** Call before each sandboxed command, whose writable root must exist. It can be deleted at any time. */
  ensureHomeStorageRoot(): void {
    mkdirSync(this.#homeStorageRoot, { recursive: true, mode: 0o700 })
  }

  /** dsh's own sandbox exposes either all of /tmp or none of it, and the helper always reads the storage root. */
  getWritableRoot(writable: string): string {
    return isInside(writable, TMP_ROOT) ? TMP_ROOT : writable
  }

  getStorageRoot(directory: string): string {
    return isInside(directory, TMP_ROOT) ? this.#tmpStorageRoot : this.#homeStorageRoot
  }

  /** The temporary directory of a context of the git helper. A task's snapshots are named by its id. */
  getContextDirectory(name: string, directory: string): string {
    return join(this.getStorageRoot(directory), 'snapshots', getPathKey(name))
  }

  getCachedStore(directory: string): string {
    return join(this.getStorageRoot(directory), 'cache', `store-${getPathKey(directory)}`)
  }

  /** Caches the git objects of the repository at `top`. */
  getMirror(top: string): string {
    return join(this.getStorageRoot(top), 'cache', `mirror-${getPathKey(top)}`)
  }

  /** Has the git objects of a task's change. */
  getObjectDirectory(taskId: string, directory: string): string {
    return join(this.getStorageRoot(directory), 'changes', getPathKey(taskId))
  }

  /** Has the files that a revert replaced. The sidecar never deletes it. */
  getBackupDirectory(name: string, directory: string): string {
    return join(this.getStorageRoot(directory), 'kept', name)
  }

  getSetupCacheEntry(key: string, directory: string): string {
    return join(this.getStorageRoot(directory), 'dependencies', key)
  }

  getCloneDirectory(sessionId: string, origin: string): string {
    return join(this.getStorageRoot(origin), 'clones', getPathKey(sessionId))
  }

  /** Only the daemon writes this directory. No sandboxed command can access it. */
  getPatchDirectory(taskId: string): string {
    return join(this.#patchesDirectory, getPathKey(taskId))
  }
}
