import { existsSync } from 'node:fs'
import { AppError } from '../../shared/errors.ts'
import type { InputFile } from '../git-helper/input-files.ts'
import type { Host } from '../host/host.ts'
import type { SandboxPolicies } from '../sandbox/policies.ts'
import { TaskRepository } from '../tasks/repository.ts'
import { DirectoryLocks } from '../utils/directory-locks.ts'
import { DirectoryQueue } from '../utils/directory-queue.ts'
import { isIsolated } from '../utils/paths.ts'
import { applyToBranch, type BranchRequest } from './branch-operation.ts'
import { ChangeRepository, getSourceId, isPending, isPendingStep } from './change-repository.ts'
import { CheckoutRunner } from './checkout-runner.ts'
import { CloneManager, getClonePaths } from './clone-manager.ts'
import { CloneRepository } from './clone-repository.ts'
import { DeletionQueue } from './deletion-queue.ts'
import { discardClone } from './discard-operation.ts'
import { readFilePage, writeInputFiles, type FilePageRequest } from './file-operations.ts'
import { HelperClient } from './helper-client.ts'
import { applyChanges, revertChanges, type ApplyOptions } from './merge-operations.ts'
import { PatchStore, type DiffPage } from './patch-store.ts'
import { beginOperation, type OperationDependencies } from './session-operations.ts'
import { abandonRun, packClone, removeAbandonedClone } from './shared-clones.ts'
import { SetupRunner } from './setup-runner.ts'
import { SnapshotManager, type Measurement, type MeasureOptions } from './snapshot-manager.ts'
import { StorageLayout } from './storage-layout.ts'
import type { AuthorizedLocation, ChangeDependencies, TaskLocation } from './types.ts'
import { updateClone, type UpdateOptions } from './update-operation.ts'

/** Work that is on a branch counts as applied. */
const PUBLIC_STATES = {
  unapplied: 'pending',
  applied: 'applied',
  branched: 'applied',
  reverted: 'reverted',
  discarded: 'discarded',
} as const

interface Dependencies extends Pick<ChangeDependencies, 'store' | 'config' | 'log'> {
  home: string
  host: Host
  sandboxPolicies: SandboxPolicies
}

/** The API for snapshots, changes and clones. */
export class ChangeService {
  readonly locks = new DirectoryLocks()
  readonly snapshots: SnapshotManager
  readonly clones: CloneManager
  readonly setup: SetupRunner
  readonly repository: ChangeRepository
  readonly layout: StorageLayout
  readonly #dependencies: OperationDependencies

  constructor({ home, host, sandboxPolicies, store, config, log }: Dependencies) {
    const layout = (this.layout = new StorageLayout(home))
    const helper = new HelperClient({ host, layout, sandboxPolicies, config })
    const base = { layout, helper, store, config, log }
    const [changes, patches, deletionQueue] = [
      (this.repository = new ChangeRepository(store)),
      new PatchStore(layout),
      new DeletionQueue(base),
    ]
    const clones = (this.clones = new CloneManager(base, new CloneRepository(store), deletionQueue))
    const components = { ...base, changes, patches, clones, deletionQueue }
    this.snapshots = new SnapshotManager(components)
    this.setup = new SetupRunner(components)
    this.#dependencies = {
      ...components,
      locks: this.locks,
      operationQueue: new DirectoryQueue(),
      snapshots: this.snapshots,
      checkouts: new CheckoutRunner(base, changes, clones.repository),
    }
  }

  /** Undefined if the task changed nothing. */
  getChangesState(taskId: string) {
    const state = this.#dependencies.changes.find(taskId)?.state
    return state && PUBLIC_STATES[state]
  }

  /** Returns the later task whose unapplied change includes that of `taskId`, if there is one. */
  findMergedTaskId(taskId: string): string | undefined {
    const change = this.#dependencies.changes.find(taskId)
    return (change && isPending(change) && change.mergedInto) || undefined
  }

  /** Lists the other tasks whose changes `applyChanges(task)` includes, and the diff of `task` does not show. */
  listEarlierUnapplied(task: TaskLocation): string[] {
    const changes = isIsolated(task) ? this.#dependencies.changes.listInClone(task.workdir, task.id) : []
    return changes
      .filter(isPendingStep)
      .map(getSourceId)
      .filter((id) => id !== task.id)
  }

  /** Lists the tasks of a clone whose work is not in its origin's working tree, up to `lastTaskId` if given. */
  listPendingTaskIds(workdir: string, lastTaskId?: string): string[] {
    return this.#dependencies.changes.listInClone(workdir, lastTaskId).filter(isPending).map(getSourceId)
  }

  hasUnappliedWork(sessionId: string): boolean {
    return this.#dependencies.changes.hasUnapplied(sessionId)
  }

  /** Works while dsh is disconnected. */
  async readDiffPage(
    task: TaskLocation,
    path: string | undefined,
    offset: number,
    pageBytes?: number,
  ): Promise<DiffPage> {
    const change = this.#dependencies.changes.find(task.id)
    if (change?.problem)
      throw new AppError('operation_failed', `${change.problem} The files themselves are in ${task.workdir}.`)
    if (!change || (change.before !== null && change.before === change.after))
      return { fileCount: 0, totalBytes: 0, diff: '' }
    return this.#dependencies.patches.readPage(task.id, path, offset, pageBytes)
  }

  readFilePage(task: AuthorizedLocation, request: FilePageRequest) {
    return readFilePage(this.#dependencies, task, request)
  }

  writeInputFiles(task: AuthorizedLocation, files: InputFile[]): Promise<void> {
    return writeInputFiles(this.#dependencies, task, files)
  }

  /** Waits for the operations on an origin and its clones. Later ones wait until the result is disposed. */
  lockOrigin(directory: string): Promise<Disposable> {
    return this.#dependencies.operationQueue.acquire(directory)
  }

  /** Creates the task's clone if it does not exist. Returns the entries of `copyFiles` that matched no file. */
  async ensureClone(
    task: AuthorizedLocation,
    copyFiles: string[] = [],
    signal?: AbortSignal,
  ): Promise<string[]> {
    await this.#dependencies.checkouts.recover([task.workdir])
    const clone = this.clones.repository.find(task.workdir)
    if (!clone || clone.made) this.clones.require(task.workdir)
    if (!clone || clone.trees) return []
    const directory = clone.made ? getClonePaths(clone).originTop : clone.source
    using _operation = await beginOperation(this.#dependencies, task, {
      directory,
      isShared: !clone.made,
      signal,
    })
    return clone.made ? [] : await this.clones.create(clone, task, copyFiles)
  }

  async measureChanges(task: AuthorizedLocation, options?: MeasureOptions): Promise<Measurement> {
    if (isIsolated(task)) {
      await this.#dependencies.checkouts.recover([task.workdir])
      if (this.clones.repository.find(task.workdir)?.trees === null) await this.ensureClone(task)
    }
    return this.snapshots.measureChanges(task, options)
  }

  applyChanges(task: AuthorizedLocation, options?: ApplyOptions) {
    return applyChanges(this.#dependencies, task, options)
  }

  applyToBranch(task: AuthorizedLocation, request: BranchRequest) {
    return applyToBranch(this.#dependencies, task, request)
  }

  revertChanges(task: AuthorizedLocation) {
    return revertChanges(this.#dependencies, task)
  }

  updateClone(task: AuthorizedLocation, options: UpdateOptions) {
    return updateClone(this.#dependencies, task, options)
  }

  discardClone(task: TaskLocation): Promise<boolean> {
    return discardClone(this.#dependencies, task)
  }

  packClone(task: AuthorizedLocation): Promise<void> {
    return packClone(this.#dependencies, task)
  }

  abandonRun(task: TaskLocation): void {
    abandonRun(this.#dependencies, task)
  }

  removeAbandonedClone(task: TaskLocation): Promise<void> {
    return removeAbandonedClone(this.#dependencies, task)
  }

  /** Completes or rolls back each interrupted checkout. No task may start before it resolves. */
  async recover(): Promise<void> {
    await this.#dependencies.checkouts.recover()
    this.expire([]).catch((err: unknown) =>
      this.#dependencies.log.warn({ err }, 'cleanup of expired changes failed'),
    )
  }

  /** Deletes the snapshots of deleted `tasks`, and the changes, clones and stores that no task needs. */
  async expire(tasks: TaskLocation[]): Promise<void> {
    const { store, layout, changes, patches, deletionQueue } = this.#dependencies
    const taskRepository = new TaskRepository(store)
    const contextDirectories = tasks.flatMap(({ id, workdir }) =>
      [id, `merge:${id}`, `clone-merge:${id}`, `file:${id}`].map((name) =>
        layout.getContextDirectory(name, workdir),
      ),
    )
    const cachedStores = [...new Set(tasks.map(({ workdir }) => workdir))]
      .filter(
        (workdir) =>
          existsSync(layout.getCachedStore(workdir)) && !taskRepository.hasTaskInDirectory(workdir),
      )
      .map((workdir) => layout.getCachedStore(workdir))
    await store.write(() =>
      this.clones.repository.listUnreferenced().forEach((clone) => this.clones.drop(clone)),
    )
    const expiredChanges = changes.listExpired()
    for (const { taskId } of expiredChanges) await patches.remove(taskId)
    const objectDirectories = expiredChanges.map(({ taskId, workdir }) =>
      layout.getObjectDirectory(taskId, workdir),
    )
    await store.write(() => {
      for (const { taskId } of expiredChanges) changes.remove(taskId)
      for (const path of [...contextDirectories, ...cachedStores, ...objectDirectories].filter(existsSync))
        deletionQueue.add(path)
    })
    await deletionQueue.flush()
  }
}
