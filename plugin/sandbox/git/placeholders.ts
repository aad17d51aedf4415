// Paths that exist in a user's repository only while a sandbox needs them as mount points.
import { renameSync, rmdirSync, unlinkSync, writeFileSync } from 'node:fs'
import { basename, dirname } from 'node:path'
import { readSmallFile } from '../../../shared/files.ts'
import { PathHandle } from '../path-handle.ts'

/** Names the git directory itself. */
const COMMONDIR_CONTENT = './\n'

/** Deleting a path removes its mounts in every sandbox, so the last one to use it deletes it. */
const useCounts = new Map<string, number>()

process.once('exit', () => [...useCounts.keys()].forEach(removePlaceholder))

/** Uses rename, because git exits with an error if it reads the file while that is empty. */
export function createCommondir(path: string): void {
  const temporaryPath = `${path}.${crypto.randomUUID()}`
  writeFileSync(temporaryPath, COMMONDIR_CONTENT, { flag: 'wx' })
  renameSync(temporaryPath, path)
}

/** For a `commondir` file or a `modules` directory. Returns a function that releases it. */
export function retainPlaceholder(path: string): () => void {
  useCounts.set(path, (useCounts.get(path) ?? 0) + 1)
  return () => {
    const useCount = (useCounts.get(path) ?? 1) - 1
    if (useCount > 0) useCounts.set(path, useCount)
    else if (useCounts.delete(path)) removePlaceholder(path)
  }
}

function removePlaceholder(path: string): void {
  using directory = PathHandle.open(dirname(path))
  if (!directory) return
  const entry = `${directory.path}/${basename(path)}`
  try {
    if (readSmallFile(entry) === COMMONDIR_CONTENT) unlinkSync(entry)
    else rmdirSync(entry)
  } catch {
    // It has content of the user's, so it is not a placeholder.
  }
}
