import { execFile } from 'node:child_process'
import { existsSync, mkdirSync, realpathSync } from 'node:fs'
import { join } from 'node:path'
import pLimit from 'p-limit'
import { removeTree, tryListDirectory } from '../../shared/files.ts'
import { hashSecret } from '../../shared/home.ts'
import { getTaskStateDirectory, getTaskStateRoot } from '../../shared/sandbox.ts'
import type { Task } from '../tasks/task.ts'
import type { Logger } from '../utils/log.ts'
import { scheduleAt } from '../utils/timers.ts'
import { CACHE_DIRECTORIES } from './private-home.ts'

type RunningTask = Pick<Task, 'id' | 'owner' | 'startedAt'>

/** Measuring a cache visits every file, so it is followed by a pause that is this many times as long. */
const TRIM_PAUSE_FACTOR = 20
const MIN_TRIM_PAUSE_MS = 2000

export interface StorageDependencies {
  home: string
  getMaxCacheBytes: () => number
  listRunningTasks: () => RunningTask[]
  log: Logger
}

/**
 * The disk space of sandboxes: each task's private directories, and each token's package cache.
 *
 * Deleting single files would corrupt a cache, so one that exceeds its limit is replaced as a whole. A cache's
 * generations are named by their creation time, and a task uses the newest one that is older than the task.
 */
export class SandboxStorage {
  readonly #dependencies: StorageDependencies
  readonly #home: string
  readonly #serialize = pLimit(1)
  readonly #pendingOwners = new Set<string>()
  #nextTrimAt = 0

  constructor(dependencies: StorageDependencies) {
    this.#dependencies = dependencies
    this.#home = realpathSync(dependencies.home)
  }

  /** Returns the package cache of a running task, and creates it if it is missing. */
  ensureCacheDirectory(task: RunningTask): string {
    const directory = join(this.#getCacheRoot(task.owner), String(this.#findGeneration(task)))
    const names = new Set(tryListDirectory(directory).map(({ name }) => name))
    for (const name of CACHE_DIRECTORIES)
      if (!names.has(name)) mkdirSync(join(directory, name), { recursive: true, mode: 0o700 })
    return directory
  }

  /** Frees the space of a finished task, in the background. */
  release({ id, owner }: RunningTask, hasRunCommands: boolean): Promise<void> {
    const removal = this.#schedule(() => removeTree(getTaskStateDirectory(this.#home, id)))
    if (!hasRunCommands || this.#pendingOwners.has(owner)) return removal
    this.#pendingOwners.add(owner)
    const trim = async () => {
      this.#pendingOwners.delete(owner)
      const startedAt = Date.now()
      await this.#trimCache(owner)
      this.#nextTrimAt =
        Date.now() + Math.max((Date.now() - startedAt) * TRIM_PAUSE_FACTOR, MIN_TRIM_PAUSE_MS)
    }
    scheduleAt(this.#nextTrimAt, () => void this.#schedule(trim))
    return removal
  }

  /** Deletes, in the background, the private directories that a crash of the daemon left. */
  removeOrphans(): void {
    const root = getTaskStateRoot(this.#home)
    const inUse = this.#dependencies.listRunningTasks().map(({ id }) => getTaskStateDirectory(this.#home, id))
    for (const { name } of tryListDirectory(root))
      if (!inUse.includes(join(root, name))) void this.#schedule(() => removeTree(join(root, name)))
  }

  #schedule(work: () => Promise<void>): Promise<void> {
    return this.#serialize(work).catch((err: unknown) =>
      this.#dependencies.log.warn({ err }, 'sandbox cleanup failed'),
    )
  }

  async #trimCache(owner: string): Promise<void> {
    const { getMaxCacheBytes, listRunningTasks } = this.#dependencies
    const getPath = (generation: number) => join(this.#getCacheRoot(owner), String(generation))
    const current = getPath(this.#listGenerations(owner)[0] ?? 0)
    if (existsSync(current) && (await measureDiskUsage(current)) > getMaxCacheBytes())
      mkdirSync(getPath(Date.now()), { mode: 0o700 })
    const tasks = listRunningTasks().filter((task) => task.owner === owner)
    const inUse = tasks.map((task) => this.#findGeneration(task))
    const obsolete = this.#listGenerations(owner).slice(1)
    for (const generation of obsolete) if (!inUse.includes(generation)) await removeTree(getPath(generation))
  }

  #getCacheRoot(owner: string): string {
    return join(this.#home, 'sandboxes', 'caches', hashSecret(owner).slice(0, 16))
  }

  /** Newest first. */
  #listGenerations(owner: string): number[] {
    return tryListDirectory(this.#getCacheRoot(owner))
      .map(({ name }) => Number(name))
      .filter(Number.isInteger)
      .sort((a, b) => b - a)
  }

  #findGeneration({ owner, startedAt }: RunningTask): number {
    return this.#listGenerations(owner).find((createdAt) => createdAt <= (startedAt ?? Infinity)) ?? 0
  }
}

/** `du` still prints the total when it exits with an error, as it does if a running task deletes a file. */
function measureDiskUsage(directory: string): Promise<number> {
  return new Promise((resolve) =>
    execFile('/usr/bin/du', ['-sk', '--', directory], (_error, stdout) => resolve(parseInt(stdout) * 1024)),
  )
}
