import { EventEmitter } from 'node:events'
import { isOverlapping } from '../../shared/paths.ts'

export interface DirectoryLock {
  /** A task id, or the name of an operation such as an apply. */
  holder: string
  kind: 'task' | 'operation'
  directory: string
  /** Shared locks do not block each other. */
  shared?: boolean
}

/** Tracks the write locks on directories. A lock also covers ancestors and descendants. */
export class DirectoryLocks extends EventEmitter<{ released: [DirectoryLock] }> {
  readonly #locks = new Set<DirectoryLock>()

  listOverlapping(directory: string): DirectoryLock[] {
    return [...this.#locks].filter((lock) => isOverlapping(lock.directory, directory))
  }

  /** Does not check for conflicts: call `listOverlapping` in the same tick. Returns a function that releases `lock`. */
  acquire(lock: DirectoryLock): () => void {
    this.#locks.add(lock)
    return () => {
      if (this.#locks.delete(lock)) this.emit('released', lock)
    }
  }
}
