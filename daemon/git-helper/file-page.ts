// Reads a page of a file as a finished task left it.
import { isUtf8 } from 'node:buffer'
import { createHash } from 'node:crypto'
import { closeSync, constants, fstatSync, mkdtempSync, mkdirSync, openSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { isRealPath, tryReadSymlink } from '../../shared/paths.ts'
import { createPrivateDirectory, removePath, tryStat } from './files.ts'
import { createStore, getObjectFormat } from './git.ts'
import { isUserPath } from './object-files.ts'
import { findRepository } from './repository.ts'
import type { SnapshotContext } from './snapshot-store.ts'

export const MAX_FILE_BYTES = 100 * 1024 * 1024

export type FileProblem = 'missing' | 'changed' | 'directory' | 'symlink' | 'too_large'

interface FileInput {
  /** Its `directory` is the task's working directory, which may no longer exist. */
  context: SnapshotContext
  path: string
  /** The task's last snapshot, if it has one, and the directories that have its objects. */
  snapshot?: { tree: string; objectDirectories: string[] }
  /** In epoch ms. */
  finishedAt: number
  offset: number
  limit: number
}

/** A text page ends at a character boundary. Every page of a file has the same `encoding`. */
export async function readFilePage(input: FileInput) {
  const stored = input.snapshot && (await readStoredFile(input, input.snapshot))
  const bytes = stored?.result ?? readUnchangedFile(input, stored?.objectId)
  if (typeof bytes === 'string') return { problem: bytes }
  const encoding = isUtf8(bytes) && !bytes.includes(0) ? ('utf8' as const) : ('base64' as const)
  const findBoundary = (index: number): number =>
    encoding === 'utf8' && (bytes[index] ?? 0) >> 6 === 0b10 ? findBoundary(index - 1) : index
  const start = findBoundary(input.offset)
  // With a multiple of 3 bytes, base64 pages can be joined before they are decoded.
  const end = findBoundary(start + input.limit - (encoding === 'base64' ? input.limit % 3 : 0))
  return {
    content: bytes.toString(encoding, start, end),
    encoding,
    totalBytes: bytes.length,
    ...(end < bytes.length && { nextOffset: end }),
  }
}

/** A change stores the id of every file, but the content of changed files only. */
async function readStoredFile(
  { context, path }: FileInput,
  { tree, objectDirectories }: NonNullable<FileInput['snapshot']>,
): Promise<{ result?: Buffer | FileProblem; objectId?: string }> {
  const repository = await findRepository(context.directory).catch(() => undefined)
  const repositoryObjects = (repository ? [join(repository.commonDirectory, 'objects')] : []).filter(
    (directory) => isUserPath(directory, context.storageRoot),
  )
  createPrivateDirectory(context.storageRoot)
  mkdirSync(context.contextDirectory, { recursive: true })
  const store = mkdtempSync(join(context.contextDirectory, 'read-'))
  try {
    const git = createStore(store, getObjectFormat(tree), [...objectDirectories, ...repositoryObjects])
    const entry = await git.run(['--literal-pathspecs', 'ls-tree', tree, '--', path]).catch(() => '')
    const [mode, type, objectId] = entry.split(/\s/)
    if (!objectId) return {}
    if (type !== 'blob') return { result: 'directory' }
    if (mode === '120000') return { result: 'symlink' }
    const result = await git
      .readBytes(['cat-file', 'blob', objectId], { maxBytes: MAX_FILE_BYTES })
      .catch((error: unknown) => (error instanceof RangeError ? ('too_large' as const) : undefined))
    return { result, objectId }
  } finally {
    await removePath(store)
  }
}

/** Reads the file from the working directory, if it has the content `objectId` or is unchanged since the task. */
function readUnchangedFile(
  { context, path, finishedAt }: FileInput,
  objectId?: string,
): Buffer | FileProblem {
  const absolutePath = join(context.directory, path)
  if (!isRealPath(absolutePath)) return 'symlink'
  if (!tryStat(absolutePath)) return objectId ? 'changed' : 'missing'
  const descriptor = openSync(absolutePath, constants.O_RDONLY | constants.O_NONBLOCK | constants.O_NOFOLLOW)
  try {
    // A running agent can replace a parent with a symlink to the storage root, which this process can read.
    if ((tryReadSymlink(`/proc/self/fd/${descriptor}`) ?? absolutePath) !== absolutePath) return 'symlink'
    const stats = fstatSync(descriptor)
    if (!stats.isFile()) return stats.isDirectory() ? 'directory' : 'missing'
    if (stats.size > MAX_FILE_BYTES) return 'too_large'
    const bytes = readFileSync(descriptor)
    const isUnchanged = objectId
      ? createHash(getObjectFormat(objectId)).update(`blob ${bytes.length}\0`).update(bytes).digest('hex') ===
        objectId
      : Math.floor(fstatSync(descriptor).ctimeMs) <= finishedAt
    return isUnchanged ? bytes : 'changed'
  } finally {
    closeSync(descriptor)
  }
}
