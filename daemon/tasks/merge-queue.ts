import { once } from 'node:events'
import { hasErrorCode } from '../../shared/errors.ts'
import type { ChangeService } from '../changes/change-service.ts'
import { getClonePaths } from '../changes/clone-manager.ts'
import { OriginChangedError } from '../changes/merge-operations.ts'
import type { AuthorizedLocation } from '../changes/types.ts'
import { DirectoryQueue } from '../utils/directory-queue.ts'

/**
 * Lets one `autoApply` task at a time merge an origin, verify the result and apply it. The locks are not durable:
 * a task that has lost its lock merges again.
 */
export class MergeQueue {
  readonly #changes: ChangeService
  readonly #origins = new DirectoryQueue()
  readonly #locksByTaskId = new Map<string, Disposable>()

  constructor(changes: ChangeService) {
    this.#changes = changes
  }

  /** Resolves when the task has its origin's lock, and no other task is writing there. */
  async acquireLock(task: AuthorizedLocation, signal: AbortSignal): Promise<void> {
    const { originTop } = getClonePaths(this.#changes.clones.require(task.workdir))
    if (!this.#locksByTaskId.has(task.id))
      this.#locksByTaskId.set(task.id, await this.#origins.acquire(originTop, { signal }))
    const { locks } = this.#changes
    while (locks.listOverlapping(task.cwd).length > 0)
      await once(locks, 'released', { signal }).catch(() => signal.throwIfAborted())
  }

  releaseLock(taskId: string): void {
    this.#locksByTaskId.get(taskId)?.[Symbol.dispose]()
    this.#locksByTaskId.delete(taskId)
  }

  /** Applies the task's work if its origin still has the files of `originTree`. */
  async applyChanges(
    task: AuthorizedLocation,
    originTree: string | undefined,
    signal: AbortSignal,
  ): Promise<'applied' | 'origin_changed' | 'stopped'> {
    if (signal.aborted) return 'stopped'
    if (!this.#locksByTaskId.has(task.id)) return 'origin_changed'
    try {
      await this.#changes.applyChanges(task, { expectedTree: originTree })
      return 'applied'
    } catch (error) {
      const isBusy = hasErrorCode(error, 'conflict') && !('conflicts' in error.details)
      if (isBusy || error instanceof OriginChangedError) return 'origin_changed'
      throw error
    }
  }
}
