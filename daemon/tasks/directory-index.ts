import { listAncestors } from '../../shared/paths.ts'
import type { Task } from './task.ts'
import { createTaskQueue, type TaskQueue } from './task-queue.ts'

/** Finds the tasks whose working directories overlap a given one, in logarithmic time. */
export class DirectoryIndex {
  readonly #inDirectory = new Map<string, TaskQueue>()
  readonly #belowDirectory = new Map<string, TaskQueue>()

  add(task: Task): void {
    for (const [queues, directory] of this.#listEntries(task)) {
      const queue = queues.get(directory) ?? createTaskQueue()
      queues.set(directory, queue)
      queue.set(task.seq, task)
    }
  }

  remove(task: Task): void {
    if (!this.#inDirectory.get(task.workdir)?.has(task.seq)) return
    for (const [queues, directory] of this.#listEntries(task)) {
      const queue = queues.get(directory)
      if (queue?.delete(task.seq) && queue.size === 0) queues.delete(directory)
    }
  }

  /** Returns the latest task that was submitted before `task`, and whose directory overlaps its own. */
  findPredecessor({ seq, workdir }: Task): Task | undefined {
    return [workdir, ...listAncestors(workdir)]
      .map((directory) => this.#inDirectory.get(directory))
      .concat(this.#belowDirectory.get(workdir))
      .flatMap((queue) => queue?.nextLowerPair(seq)?.[1] ?? [])
      .sort((a, b) => b.seq - a.seq)[0]
  }

  #listEntries({ workdir }: Task) {
    return [
      [this.#inDirectory, workdir] as const,
      ...listAncestors(workdir).map((ancestor) => [this.#belowDirectory, ancestor] as const),
    ]
  }
}
