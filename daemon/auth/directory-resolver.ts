import { realpathSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { expandPath } from '../../shared/home.ts'
import { AppError } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import { isInside, isInsideAny, isOverlapping } from '../../shared/paths.ts'
import { requireDirectory } from '../config/load.ts'
import { hasScope, type Caller } from './caller.ts'

/** Resolves and authorises the directories that a caller requests. */
export class DirectoryResolver {
  readonly #getPrivatePaths: () => string[]

  /** `getPrivatePaths` returns the real home and installation directories of the sidecar and dsh. */
  constructor(getPrivatePaths: () => string[]) {
    this.#getPrivatePaths = getPrivatePaths
  }

  /** Returns the real path of a directory in `caller.roots`. A relative `path` resolves from the first root. */
  resolve(caller: Caller, path = '.'): string {
    const absolutePath = expandPath(path, caller.roots[0])
    // Checks roots before existence, so that the error does not reveal which paths exist outside them.
    const realPath = resolveRealPath(absolutePath)
    if (!isInsideAny(realPath, caller.roots)) {
      const hint =
        hasScope(caller, 'admin') && !caller.grant.roots
          ? ' A root added to config.yml takes effect when the daemon is reloaded (SIGHUP) or restarted, unless it was given --root.'
          : ''
      throw new AppError(
        'forbidden',
        `cwd not allowed (outside workspaceRoots): ${quoteValue(absolutePath)}. Use a directory inside ${caller.roots.join(' or ')}.${hint}`,
      )
    }
    return requireDirectory(realPath, 'directory')
  }

  /** As `resolve`, but also rejects a directory that overlaps a private path. */
  resolveWritable(caller: Caller, path?: string): string {
    const realPath = this.resolve(caller, path)
    const overlappingPath = this.#getPrivatePaths().find((privatePath) =>
      isOverlapping(realPath, privatePath),
    )
    if (overlappingPath === undefined) return realPath
    throw new AppError(
      'forbidden',
      `cwd not allowed: ${quoteValue(realPath)} ${isInside(realPath, overlappingPath) ? 'is inside' : 'contains'} ${overlappingPath}, which belongs to the sidecar or to dsh. Use a project's own directory.`,
    )
  }
}

/** Resolves symlinks in the longest existing prefix of `path`. */
export function resolveRealPath(path: string): string {
  const missingComponents: string[] = []
  for (let ancestor = path; ; ancestor = dirname(ancestor)) {
    try {
      return join(realpathSync.native(ancestor), ...missingComponents)
    } catch {
      if (ancestor === dirname(ancestor)) return path
      missingComponents.unshift(basename(ancestor))
    }
  }
}
