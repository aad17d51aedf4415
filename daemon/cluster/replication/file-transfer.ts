import { randomUUID } from 'node:crypto'
import { createReadStream, existsSync } from 'node:fs'
import { mkdir, rename, rm, writeFile } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { tryListDirectory } from '../../../shared/files.ts'
import type { StorageLayout } from '../../changes/storage-layout.ts'
import type { TaskLocation } from '../../changes/types.ts'
import type { ClusterLink } from '../link.ts'
import type { ClusterDatabase } from '../postgres/database.ts'

const CHUNK_BYTES = 4 * 2 ** 20
/** Downloaded last, so that its presence shows that a task's files are complete. */
const PATCH_INDEX = 'index.json'

type Area = 'patch' | 'pack'

interface Dependencies {
  database: ClusterDatabase
  link: ClusterLink
  layout: StorageLayout
}

/**
 * The `files` table: the patch and the git objects of each change. Transfers run outside the write lock. An `id`
 * is that of a task, or that of its session for the objects of `packClone`.
 */
export class FileTransfer {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  uploadPatch(task: TaskLocation): Promise<void> {
    return this.#uploadArea(task, 'patch')
  }

  async uploadObjects(task: TaskLocation): Promise<void> {
    await this.#uploadArea(task, 'pack')
    await this.#uploadArea({ ...task, id: task.sessionId }, 'pack')
  }

  /** Downloads the files that are missing here. */
  async download(location: TaskLocation): Promise<void> {
    const { database, link } = this.#dependencies
    if (existsSync(join(this.#getDirectory(location, 'patch'), PATCH_INDEX))) return
    link.requireAvailable()
    const files = await database.pool.query<{ path: string; chunkCount: number }>(
      `SELECT path, count(*)::integer AS "chunkCount" FROM dsh_sidecar.files WHERE owner_id = $1 AND session_id = $2
        GROUP BY path ORDER BY path = 'patch/${PATCH_INDEX}', path LIKE '%.idx'`,
      [location.id, location.sessionId],
    )
    for (const { path, chunkCount } of files) {
      const directory = this.#getDirectory(location, path.startsWith('patch/') ? 'patch' : 'pack')
      const [target, temporaryPath] = [
        join(directory, basename(path)),
        join(directory, `tmp_${randomUUID()}`),
      ]
      if (existsSync(target)) continue
      await mkdir(directory, { recursive: true, mode: 0o700 })
      try {
        await writeFile(temporaryPath, this.#readChunks(location, path, chunkCount), {
          mode: 0o600,
          flag: 'wx',
          flush: true,
        })
        await rename(temporaryPath, target)
      } finally {
        await rm(temporaryPath, { force: true })
      }
    }
  }

  async remove(id: string): Promise<void> {
    await this.#dependencies.database.pool.query('DELETE FROM dsh_sidecar.files WHERE owner_id = $1', [id])
  }

  /** Repeating it completes an interrupted upload. A pack's name is a hash of its content, but a patch can change. */
  async #uploadArea(location: TaskLocation, area: Area): Promise<void> {
    const { database } = this.#dependencies
    const directory = this.#getDirectory(location, area)
    const entries = tryListDirectory(directory).filter(
      (entry) => entry.isFile() && !entry.name.startsWith('tmp_'),
    )
    for (const { name } of entries) {
      const key = [location.id, location.sessionId, `${area}/${name}`]
      let chunkIndex = 0
      for await (const chunk of createReadStream(join(directory, name), { highWaterMark: CHUNK_BYTES }))
        await database.pool.query(
          `WITH stale AS (
             DELETE FROM dsh_sidecar.files WHERE $6 AND (owner_id, session_id, path) = ($1, $2, $3) AND chunk_index > $4)
           INSERT INTO dsh_sidecar.files VALUES ($1, $2, $3, $4, $5)
           ON CONFLICT (owner_id, session_id, path, chunk_index) DO UPDATE SET content = excluded.content WHERE $6`,
          [...key, chunkIndex++, database.encodeBytes(chunk as Buffer), area === 'patch'],
        )
    }
  }

  async *#readChunks(
    { id, sessionId }: TaskLocation,
    path: string,
    chunkCount: number,
  ): AsyncGenerator<Buffer> {
    const { database } = this.#dependencies
    for (let chunkIndex = 0; chunkIndex < chunkCount; chunkIndex++) {
      const rows = await database.pool.query<{ content: Buffer }>(
        'SELECT content FROM dsh_sidecar.files WHERE (owner_id, session_id, path, chunk_index) = ($1, $2, $3, $4)',
        [id, sessionId, path, chunkIndex],
      )
      yield* rows.map(({ content }) => database.decodeBytes(content))
    }
  }

  #getDirectory({ id, workdir }: TaskLocation, area: Area): string {
    const { layout } = this.#dependencies
    return area === 'patch'
      ? layout.getPatchDirectory(id)
      : join(layout.getObjectDirectory(id, workdir), 'pack')
  }
}
