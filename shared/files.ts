import { execFile } from 'node:child_process'
import { closeSync, constants, fstatSync, openSync, readdirSync, readFileSync } from 'node:fs'
import { rm } from 'node:fs/promises'
import { promisify } from 'node:util'

const MAX_SMALL_FILE_BYTES = 1024 * 1024

/**
 * Reads a configuration or procfs file. Returns undefined if it is missing, unreadable, larger than 1 MiB or
 * not a regular file: an agent can put a FIFO in place of any file in its working directory.
 */
export function readSmallFile(path: string): string | undefined {
  let descriptor: number | undefined
  try {
    descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK)
    const stats = fstatSync(descriptor)
    return stats.isFile() && stats.size <= MAX_SMALL_FILE_BYTES ? readFileSync(descriptor, 'utf8') : undefined
  } catch {
    return undefined
  } finally {
    if (descriptor !== undefined) closeSync(descriptor)
  }
}

/** Returns no entries if `directory` cannot be read. */
export function tryListDirectory(directory: string) {
  try {
    return readdirSync(directory, { withFileTypes: true })
  } catch {
    return []
  }
}

/** Deletes a directory tree that has no writers. Toolchains such as Go create read-only directories. */
export async function removeTree(path: string): Promise<void> {
  const removeRecursively = () => rm(path, { recursive: true, force: true })
  await removeRecursively().catch(async () => {
    await promisify(execFile)('/bin/chmod', ['-R', 'u+rwX', '--', path])
    await removeRecursively()
  })
}
