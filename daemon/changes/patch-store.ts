import { mkdir, open, readFile, rm, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { gunzip } from 'node:zlib'
import { AppError, getErrno } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import { isInside } from '../../shared/paths.ts'
import type { ObjectFormat } from '../git-helper/git.ts'
import type { StorageLayout } from './storage-layout.ts'
import {
  toChangedFile,
  getEntryPaths,
  getReadableParts,
  splitSections,
  type PatchEntry,
} from './patch-format.ts'

const PAGE_BYTES = 10_000

export interface MeasuredChanges {
  entries: PatchEntry[]
  /** The output of `listIrreversibleChanges`. For display only. */
  losses: string[]
}

interface PatchIndex extends MeasuredChanges {
  /** Only in a patch of store schema 4. */
  format?: ObjectFormat
  /** In diff order. `size` is the entry's byte length in the diff. */
  entries: (PatchEntry & { size: number })[]
}

export interface DiffPage {
  fileCount: number
  totalBytes: number
  diff: string
  nextOffset?: number
}

/** Stores each task's patch on disk: the exact patch, the display diff, and an index. */
export class PatchStore {
  readonly #layout: StorageLayout

  constructor(layout: StorageLayout) {
    this.#layout = layout
  }

  /** Resolves to the number of bytes written. */
  async save(taskId: string, { entries, losses }: MeasuredChanges, gzipped: Buffer): Promise<number> {
    const parts = getReadableParts(await promisify(gunzip)(gzipped), entries)
    const index: PatchIndex = {
      losses,
      entries: entries.map((entry, i) => ({ ...entry, size: parts[i]?.length ?? 0 })),
    }
    await mkdir(this.#layout.getPatchDirectory(taskId), { recursive: true, mode: 0o700 })
    const files = {
      'patch.gz': gzipped,
      diff: Buffer.from(parts.join(''), 'latin1'),
      'index.json': JSON.stringify(index),
    }
    await Promise.all(
      Object.entries(files).map(([name, content]) =>
        writeFile(this.#getFilePath(taskId, name), content, { mode: 0o600, flush: true }),
      ),
    )
    return Object.values(files).reduce((bytes, content) => bytes + Buffer.byteLength(content), 0)
  }

  async readIndex(taskId: string): Promise<PatchIndex> {
    return JSON.parse(String(await this.#readFile(taskId, 'index.json'))) as PatchIndex
  }

  /** Returns none if the task has no stored patch. */
  readLosses(taskId: string): Promise<string[]> {
    return this.readIndex(taskId).then(
      ({ losses }) => losses,
      () => [],
    )
  }

  async readSchema4Patch(taskId: string) {
    const { entries, format = 'sha1' } = await this.readIndex(taskId)
    const readBase64 = async (name: string) => (await this.#readFile(taskId, name)).toString('base64')
    return {
      format,
      paths: entries.flatMap(getEntryPaths),
      patch: await readBase64('patch.gz'),
      versions: await readBase64('versions.pack'),
    }
  }

  /** Returns the exact patch of the files at or below `path`, as input for `git apply`. */
  async readExact(taskId: string, path?: string): Promise<Buffer> {
    const { entries } = await this.readIndex(taskId)
    const patch = await promisify(gunzip)(await this.#readFile(taskId, 'patch.gz'))
    const sections = splitSections(patch, entries)
    const selected = entries.flatMap((entry, i) => (isEntryInside(entry, path) ? sections[i] : []))
    return Buffer.from(selected.join(''), 'latin1')
  }

  /** Reads one page of the diff of the files at or below `path`, without loading the rest. */
  async readPage(
    taskId: string,
    path: string | undefined,
    offset: number,
    pageBytes = PAGE_BYTES,
  ): Promise<DiffPage> {
    let position = 0
    const selected = (await this.readIndex(taskId)).entries
      .map((entry) => ({ entry, start: (position += entry.size) - entry.size }))
      .filter(({ entry }) => isEntryInside(entry, path))
    if (path && selected.length === 0) {
      throw new AppError(
        'not_found',
        `This task changed nothing at ${quoteValue(path)}. Leave out path to see all that it changed.`,
      )
    }
    const totalBytes = selected.reduce((sum, { entry }) => sum + entry.size, 0)
    if (offset > totalBytes) {
      throw new AppError(
        'invalid_input',
        `offset is past the end of this diff (${totalBytes} bytes). Start at 0, then pass each nextOffset.`,
      )
    }

    const buffer = Buffer.alloc(Math.min(pageBytes, totalBytes - offset))
    const file = await open(this.#getFilePath(taskId, 'diff')).catch(throwReadError)
    try {
      let skipBytes = offset
      let filledBytes = 0
      for (const { entry, start } of selected) {
        const length = Math.min(entry.size - skipBytes, buffer.length - filledBytes)
        if (length > 0)
          filledBytes += (await file.read(buffer, filledBytes, length, start + skipBytes)).bytesRead
        skipBytes = Math.max(skipBytes - entry.size, 0)
      }
    } finally {
      await file.close()
    }
    const isLastPage = offset + buffer.length === totalBytes
    const end = isLastPage ? buffer.length : findPageEnd(buffer)
    return {
      fileCount: selected.length,
      totalBytes,
      diff: buffer.toString('utf8', 0, end),
      ...(!isLastPage && { nextOffset: offset + end }),
    }
  }

  remove(taskId: string): Promise<void> {
    return rm(this.#layout.getPatchDirectory(taskId), { recursive: true, force: true })
  }

  #readFile(taskId: string, name: string): Promise<Buffer> {
    return readFile(this.#getFilePath(taskId, name)).catch(throwReadError)
  }

  #getFilePath(taskId: string, name: string): string {
    return join(this.#layout.getPatchDirectory(taskId), name)
  }
}

function throwReadError(error: NodeJS.ErrnoException): never {
  if (getErrno(error) !== 'ENOENT') throw error
  throw new AppError(
    'operation_failed',
    `This task's diff is missing: ${error.path} was deleted, or state.db was restored from a backup, which has no patches. The task's result still lists its files.`,
  )
}

function isEntryInside(entry: PatchEntry, path: string | undefined): boolean {
  return !path || getEntryPaths(toChangedFile(entry)).some((name) => isInside(name, path))
}

/** Returns the offset after the last complete line or, within a long line, before the last UTF-8 character. */
function findPageEnd(page: Buffer): number {
  const lineEnd = page.lastIndexOf('\n') + 1
  if (lineEnd > page.length / 2) return lineEnd
  const characterStart = page.findLastIndex((byte) => byte >> 6 !== 0b10)
  return characterStart > 0 ? characterStart : page.length
}
