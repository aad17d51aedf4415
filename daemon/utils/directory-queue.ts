import { aborted } from 'node:util'
import { isOverlapping } from '../../shared/paths.ts'

interface Entry {
  directory: string
  isShared: boolean
  released: Promise<void>
}

/** Grants access to directories in request order. Requests wait only for those whose directories overlap. */
export class DirectoryQueue {
  readonly #entries = new Set<Entry>()

  /** Shared requests do not wait for each other. Rejects if `signal` aborts first. */
  async acquire(
    directory: string,
    options: { isShared?: boolean; signal?: AbortSignal } = {},
  ): Promise<Disposable> {
    const { isShared = false, signal } = options
    const blockers = [...this.#entries].filter(
      (other) => isOverlapping(other.directory, directory) && !(isShared && other.isShared),
    )
    const { promise, resolve } = Promise.withResolvers<void>()
    const entry = { directory, isShared, released: promise }
    this.#entries.add(entry)
    const release = () => {
      this.#entries.delete(entry)
      resolve()
    }
    await Promise.race([
      Promise.all(blockers.map(({ released }) => released)),
      ...(signal ? [aborted(signal, entry)] : []),
    ])
    if (signal?.aborted) release()
    signal?.throwIfAborted()
    return { [Symbol.dispose]: release }
  }
}
