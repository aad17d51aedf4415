import pLimit from 'p-limit'
import { catchHelperError } from './helper-client.ts'
import type { ChangeDependencies } from './types.ts'

const BATCH_SIZE = 500

/** Deletes unused snapshots and clones. Agents can write to them, so the git helper deletes them in a sandbox. */
export class DeletionQueue {
  readonly #dependencies: ChangeDependencies
  readonly #flushQueue = pLimit(1)

  constructor(dependencies: ChangeDependencies) {
    this.#dependencies = dependencies
  }

  /** Call inside `Store.write`. */
  add(path: string): void {
    this.#dependencies.store.run('INSERT OR IGNORE INTO trash (path) VALUES (:path)', { path })
  }

  /** Moves a queued `path` and resolves. Its files, which can take seconds to delete, are deleted in the background. */
  async removeNow(path: string): Promise<void> {
    // If this fails, `flush` retries and logs the error.
    await this.#removePaths(this.#dependencies.layout.getStorageRoot(path), [path], true).catch(() => {})
    void this.flush()
  }

  /** Never rejects: the next call retries the remaining paths. Calls run sequentially. */
  flush(): Promise<void> {
    return this.#flushQueue(() =>
      this.#deleteAll().catch((err: unknown) =>
        this.#dependencies.log.debug({ err }, 'deletion was interrupted'),
      ),
    )
  }

  #removePaths(storageRoot: string, paths: string[], isDeferred = false): Promise<void> {
    return this.#dependencies.helper.call(
      'removeDirectories',
      { paths, isDeferred },
      { location: { cwd: storageRoot, roots: [] } },
    )
  }

  async #deleteAll(): Promise<void> {
    const { store, layout, log } = this.#dependencies
    const paths = store.all<{ path: string }>('SELECT path FROM trash').map(({ path }) => path)
    for (const [storageRoot, group] of Map.groupBy(paths, (path) => layout.getStorageRoot(path))) {
      while (group.length > 0) {
        const batch = group.splice(0, BATCH_SIZE)
        const error = await this.#removePaths(storageRoot, batch).catch(catchHelperError)
        if (error) log.warn(`could not delete old snapshots or clones: ${error.reason}`)
        else
          await store.write(() =>
            batch.forEach((path) => store.run('DELETE FROM trash WHERE path = :path', { path })),
          )
      }
    }
  }
}
