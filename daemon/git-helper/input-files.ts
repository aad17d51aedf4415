// Writes the `files` argument of a task.
import { linkSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { listParents, requireRealDirectory, tryStat } from './files.ts'
import { ConflictError } from './process.ts'

export interface InputFile {
  /** Normalised, and relative to the working directory. */
  path: string
  base64: string
}

/** Writes nothing if a path has other content or passes through a symlink. A repeated call completes an interrupted one. */
export function writeInputFiles(input: {
  directory: string
  files: InputFile[]
  temporaryName: string
}): void {
  const { directory } = input
  requireRealDirectory(directory)
  const files = input.files.map(({ path, base64 }) => ({ path, content: Buffer.from(base64, 'base64') }))
  const blockedFiles = files.filter(({ path, content }) => isBlocked(directory, path, content))
  if (blockedFiles.length > 0) throw new ConflictError(blockedFiles.map(({ path }) => path))

  for (const { path, content } of files) {
    const target = join(directory, path)
    const temporaryPath = join(dirname(target), input.temporaryName)
    rmSync(temporaryPath, { force: true })
    if (tryStat(target)) continue
    mkdirSync(dirname(target), { recursive: true })
    try {
      writeFileSync(temporaryPath, content, { flag: 'wx', flush: true })
      // Unlike a rename, a link fails if the target exists.
      linkSync(temporaryPath, target)
    } finally {
      rmSync(temporaryPath, { force: true })
    }
  }
}

function isBlocked(directory: string, path: string, content: Buffer): boolean {
  if (listParents(path).some((parent) => tryStat(join(directory, parent))?.isDirectory() === false))
    return true
  const stats = tryStat(join(directory, path))
  if (!stats) return false
  return (
    !stats.isFile() || stats.size !== content.length || !readFileSync(join(directory, path)).equals(content)
  )
}
