import { hash, randomUUID } from 'node:crypto'
import { statSync } from 'node:fs'
import { LRUCache } from 'lru-cache'
import type { Command, CommandResult } from '../shared/commands.ts'
import type { Worker } from './worker.ts'

const MAX_IDLE_WORKERS = 6
const IDLE_TIMEOUT_MS = 60_000

interface Entry {
  worker: Promise<Worker>
  requestCount: number
}

/** A sandbox keeps the inodes that it has mounted, so a worker cannot serve a path that has been replaced. */
function getWorkerKey({ script, env, sandbox, writableRoot, policy }: Command): string {
  const mountedPaths = policy?.mounts.flatMap((mount) =>
    'source' in mount ? mount.source : mount.kind === 'hidden' ? mount.target : [],
  )
  // A worker creates a missing directory, which can have been deleted again by the next command.
  const createsDirectory = policy?.mounts.some(
    (mount) => 'create' in mount && mount.create && !getFileId(mount.source),
  )
  if (createsDirectory) return randomUUID()
  const fileIds = (mountedPaths ?? [writableRoot]).map(getFileId)
  return hash('sha1', JSON.stringify([script, env, sandbox, writableRoot, policy, fileIds]))
}

/** Includes the creation time, because a new file can reuse the inode number of a deleted one. */
function getFileId(path: string): string | undefined {
  try {
    const stats = statSync(path, { throwIfNoEntry: false })
    return stats && `${stats.ino}:${stats.birthtimeMs}`
  } catch {
    return undefined
  }
}

/** Shares one worker among the commands that have the same script, environment and sandbox. */
export class WorkerPool {
  readonly #startWorker: (command: Command) => Promise<Worker>
  readonly #entries = new Map<string, Entry>()
  readonly #idleEntries = new LRUCache<string, Entry>({
    max: MAX_IDLE_WORKERS,
    ttl: IDLE_TIMEOUT_MS,
    ttlAutopurge: true,
    dispose: (entry, key) => {
      if (entry.requestCount > 0) return
      this.#removeEntry(key, entry)
      entry.worker.then(
        (worker) => worker.kill(),
        () => {},
      )
    },
  })

  constructor(startWorker: (command: Command) => Promise<Worker>) {
    this.#startWorker = startWorker
  }

  /** Starts the worker for `command` if it is not running. */
  async prepare(command: Command): Promise<void> {
    await this.#useWorker(command, async () => {})
  }

  run(command: Command, signal: AbortSignal): Promise<CommandResult> {
    const timeout = AbortSignal.timeout(command.timeoutMs)
    return this.#useWorker(command, async (worker) => {
      const response = await worker.request(command.workerRequest ?? '', AbortSignal.any([signal, timeout]))
      return { ...response, timedOut: timeout.aborted }
    })
  }

  async #useWorker<Value>(command: Command, operation: (worker: Worker) => Promise<Value>): Promise<Value> {
    const key = getWorkerKey(command)
    const entry = this.#entries.get(key) ?? this.#addEntry(key, command)
    entry.requestCount++
    this.#idleEntries.delete(key)
    try {
      return await operation(await entry.worker)
    } finally {
      if (--entry.requestCount === 0 && this.#entries.get(key) === entry) this.#idleEntries.set(key, entry)
    }
  }

  #addEntry(key: string, command: Command): Entry {
    const entry = { worker: this.#startWorker(command), requestCount: 0 }
    this.#entries.set(key, entry)
    const removeEntry = () => this.#removeEntry(key, entry)
    entry.worker.then(({ exited }) => exited).then(removeEntry, removeEntry)
    return entry
  }

  #removeEntry(key: string, entry: Entry): void {
    if (this.#entries.get(key) === entry) this.#entries.delete(key)
  }
}
