import { closeSync, constants, fstatSync, mkdirSync, openSync, readlinkSync } from 'node:fs'
import { basename, dirname } from 'node:path'

/** Missing from `fs.constants`. The value is the same on every Linux architecture that Node supports. */
const O_PATH = 0o10000000

/**
 * A file descriptor for a path that was verified to contain no symlink. An agent can swap a directory for a
 * symlink at any moment, so dsh's process accesses an agent's files only through such a descriptor.
 */
export class PathHandle implements Disposable {
  readonly descriptor: number

  private constructor(descriptor: number) {
    this.descriptor = descriptor
  }

  /** Returns undefined if `realPath` cannot be opened, or if any of its components is a symlink. */
  static open(realPath: string): PathHandle | undefined {
    let handle: PathHandle
    try {
      handle = new PathHandle(openSync(realPath, O_PATH | constants.O_NOFOLLOW))
    } catch {
      return undefined
    }
    if (readlinkSync(handle.path) === realPath && !handle.getStats().isSymbolicLink()) return handle
    closeSync(handle.descriptor)
    return undefined
  }

  /** Opens a directory, and creates it and its parents if they are missing. */
  static createDirectory(realPath: string, mode?: number): PathHandle {
    const existing = PathHandle.open(realPath)
    if (existing) return existing
    using parent = PathHandle.createDirectory(dirname(realPath), mode)
    try {
      mkdirSync(`${parent.path}/${basename(realPath)}`, { mode })
    } catch (error) {
      const { code } = error as NodeJS.ErrnoException
      if (code !== 'EEXIST') throw new Error(`Cannot create the directory ${realPath} (${code}).`)
    }
    const created = PathHandle.open(realPath)
    if (!created) throw new Error(`Cannot create the directory ${realPath}: it is a symlink.`)
    return created
  }

  /** Refers to the opened inode, whatever has happened to its name. */
  get path(): string {
    return `/proc/self/fd/${this.descriptor}`
  }

  getStats() {
    return fstatSync(this.descriptor)
  }

  [Symbol.dispose](): void {
    closeSync(this.descriptor)
  }
}
