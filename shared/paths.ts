import { lstatSync, readlinkSync } from 'node:fs'
import { dirname, join } from 'node:path'

/** The kernel's limit for one path lookup. */
const MAX_SYMLINK_COUNT = 40

/** Whether `path` equals `directory` or is a descendant of it. Both must be absolute and normalised. */
export function isInside(path: string, directory: string): boolean {
  return (
    path.startsWith(directory) &&
    (path.length === directory.length || directory === '/' || path[directory.length] === '/')
  )
}

export function isInsideAny(path: string, directories: string[]): boolean {
  return directories.some((directory) => isInside(path, directory))
}

export function isOverlapping(a: string, b: string): boolean {
  return isInside(a, b) || isInside(b, a)
}

/** The ancestors of an absolute path, nearest first, ending with `/`. */
export function listAncestors(path: string): string[] {
  const parent = dirname(path)
  return parent === path ? [] : [parent, ...listAncestors(parent)]
}

/** Returns the content of a symlink, or undefined if `path` is not a readable symlink. */
export function tryReadSymlink(path: string): string | undefined {
  try {
    // An exception for each path that is not a symlink would cost far more than the extra call.
    return lstatSync(path, { throwIfNoEntry: false })?.isSymbolicLink() ? readlinkSync(path) : undefined
  } catch {
    return undefined
  }
}

export interface ResolvedPath {
  /** Contains no symlink. It does not have to exist. */
  realPath: string
  /** Each symlink that the lookup followed. */
  symlinks: { path: string; content: string }[]
}

/** Resolves an absolute path one component at a time. Returns undefined for a symlink loop. */
export function resolveSymlinks(path: string, readSymlink = tryReadSymlink): ResolvedPath | undefined {
  const symlinks: ResolvedPath['symlinks'] = []
  const components = path.split('/')
  let realPath = '/'
  for (let component; (component = components.shift()) !== undefined;) {
    const candidate = join(realPath, component)
    const content = candidate === realPath ? undefined : readSymlink(candidate)
    if (content === undefined) {
      realPath = candidate
      continue
    }
    if (symlinks.push({ path: candidate, content }) > MAX_SYMLINK_COUNT) return undefined
    if (content.startsWith('/')) realPath = '/'
    components.unshift(...content.split('/'))
  }
  return { realPath, symlinks }
}

/** Whether the normalised `path` contains no symlink. It does not have to exist. */
export function isRealPath(path: string): boolean {
  return resolveSymlinks(path)?.realPath === path
}
