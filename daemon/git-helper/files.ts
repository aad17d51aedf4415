import {
  existsSync,
  lstatSync,
  mkdirSync,
  realpathSync,
  renameSync,
  writeFileSync,
  type PathLike,
} from 'node:fs'
import { dirname, join } from 'node:path'
import { runProcess } from './process.ts'

export const encodePath = (path: string) => Buffer.from(path).toString('latin1')
export const decodePath = (path: string) => Buffer.from(path, 'latin1').toString()

/** Joins a directory and a latin1 path from git. */
export const resolvePath = (directory: string, path: string) =>
  Buffer.from(`${encodePath(directory)}/${path}`, 'latin1')

/** The ancestors of a relative path, nearest first. */
export function listParents(path: string): string[] {
  const parent = dirname(path)
  return parent === '.' ? [] : [parent, ...listParents(parent)]
}

/** Whether `paths` has the relative `path` or one of its ancestors. */
export function isCoveredPath(path: string, paths: Set<string>): boolean {
  return paths.size > 0 && [path, ...listParents(path)].some((candidate) => paths.has(candidate))
}

/** Returns undefined if `path` is missing or inaccessible. */
export function tryStat(path: PathLike) {
  try {
    return lstatSync(path, { throwIfNoEntry: false })
  } catch {
    return undefined
  }
}

/** Returns false if `source` is missing, as when another request has moved it. */
export function tryRename(source: string, target: string): boolean {
  try {
    renameSync(source, target)
    return true
  } catch {
    return false
  }
}

export function requireRealDirectory(directory: string): void {
  if (!existsSync(directory)) throw new Error(`${directory} does not exist`)
  const realPath = realpathSync.native(directory)
  if (realPath !== directory) throw new Error(`${directory} now resolves to ${realPath}`)
}

/** Creates a private directory that git ignores. In /tmp, any user can create its path first. */
export function createPrivateDirectory(directory: string): void {
  mkdirSync(directory, { recursive: true, mode: 0o700 })
  const stats = lstatSync(directory)
  if (stats.uid !== process.getuid?.() || !stats.isDirectory())
    throw new Error(`${directory} is a link, or belongs to another user`)
  if (!existsSync(join(directory, '.gitignore'))) writeFileSync(join(directory, '.gitignore'), '*\n')
}

/** `rm` is several times faster than Node for a large tree. Toolchains such as Go create read-only directories. */
export async function removePath(path: string): Promise<void> {
  if (!tryStat(path)) return
  const remove = () => runProcess('rm', ['-rf', '--', path])
  await remove().catch(() => runProcess('chmod', ['-R', 'u+rwx', '--', path]).then(remove))
}

export async function recreateDirectory(directory: string): Promise<void> {
  await removePath(directory)
  mkdirSync(directory, { recursive: true })
}

/** Copies the relative `paths` with their parents, modes and times. */
export async function copyPaths(source: string, paths: string[], target: string, ...flags: string[]) {
  const input = Buffer.from(paths.map((path) => `${path}\0`).join(''))
  const command = ['cp', '--archive', '--reflink=auto', '--parents', ...flags, '-t', target, '--']
  if (paths.length > 0) await runProcess('xargs', ['-0', ...command], { cwd: source, input })
}

/**
 * Renames each path before it is deleted, so that no request reuses a partial directory. With `isDeferred`,
 * the renamed directory remains until the next call.
 */
export async function removeDirectories({ paths, isDeferred }: { paths: string[]; isDeferred?: boolean }) {
  const errors: unknown[] = []
  const removeDirectory = async (path: string) => {
    const renamedPath = `${path}.gone`
    if (!tryStat(path) && !tryStat(renamedPath)) return
    requireRealDirectory(dirname(path))
    await removePath(renamedPath)
    if (tryStat(path)) renameSync(path, renamedPath)
    if (!isDeferred) await removePath(renamedPath)
  }
  for (const path of paths) await removeDirectory(path).catch((error) => errors.push(error))
  if (errors.length > 0) throw errors[0]
}
