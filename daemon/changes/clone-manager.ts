import { existsSync } from 'node:fs'
import { homedir } from 'node:os'
import { dirname, join, relative } from 'node:path'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { isInside } from '../../shared/paths.ts'
import { resolveRealPath } from '../auth/directory-resolver.ts'
import type { ClonePaths } from '../git-helper/git-directory.ts'
import type { CloneContext } from '../git-helper/snapshot-store.ts'
import { getCloneRoot, type Clone, type CloneRepository, type CloneTrees } from './clone-repository.ts'
import type { DeletionQueue } from './deletion-queue.ts'
import { catchHelperError, formatCommandId } from './helper-client.ts'
import { isUnchangedRealPath } from './storage-layout.ts'
import type { AuthorizedLocation, ChangeDependencies } from './types.ts'

export type CreatedClone = Clone & { trees: CloneTrees }

/** The fraction of `maxClones` that a token may have even if other tokens have reached the limit. */
const RESERVED_CLONE_SHARE = 0.1

const NEW_TASK_HINT = buildMessage`Start a new task with ${apiName('isolate')}, and no ${apiName('sessionId')}.`

export function getClonePaths(clone: Clone) {
  const isRepository = clone.base !== null
  return {
    cloneDirectory: clone.cloneDirectory,
    /** The clone's work tree, and the directory that it is a copy of. */
    top: isRepository ? getCloneRoot(clone) : clone.workdir,
    originTop: isRepository ? clone.source : clone.origin,
    store: join(clone.cloneDirectory, '.store'),
    /** The installation prefix for the `setup` command. */
    setupPrefix: join(clone.cloneDirectory, 'setup-prefix'),
  }
}

/** Ignores a repository whose working tree contains the user's home directory, such as one for dotfiles. */
function findRepositoryRoot(directory: string): string | undefined {
  if (isInside(resolveRealPath(homedir()), directory)) return undefined
  return existsSync(join(directory, '.git')) ? directory : findRepositoryRoot(dirname(directory))
}

/** Creates and deletes the clones in which isolated tasks run. */
export class CloneManager {
  readonly repository: CloneRepository
  readonly #dependencies: ChangeDependencies
  readonly #deletionQueue: DeletionQueue

  constructor(dependencies: ChangeDependencies, repository: CloneRepository, deletionQueue: DeletionQueue) {
    this.#dependencies = dependencies
    this.repository = repository
    this.#deletionQueue = deletionQueue
  }

  /**
   * Call inside the submission's `Store.write`. Returns the `workdir` that the clone will have. A deferred
   * clone counts against `maxClones` only from its creation, so that a plan can have more steps than that.
   */
  reserve(
    sessionId: string,
    origin: string,
    { owner, isDeferred }: { owner: string; isDeferred: boolean },
  ): string {
    const { layout } = this.#dependencies
    const source = findRepositoryRoot(origin) ?? origin
    const cloneDirectory = layout.getCloneDirectory(sessionId, origin)
    const workdir = join(getCloneRoot({ cloneDirectory, source }), relative(source, origin))
    if (this.repository.find(workdir)) return workdir

    if (!isDeferred) this.#ensureCapacity(owner)
    this.repository.insert({
      workdir,
      sessionId,
      origin,
      source,
      cloneDirectory,
      deferred: Number(isDeferred),
      shared: 0,
    })
    return workdir
  }

  /** Returns the paths that the clone of a shared session has on this node. `origin` need not exist yet. */
  getSharedLocation(sessionId: string, origin: string) {
    const cloneDirectory = this.#dependencies.layout.getCloneDirectory(sessionId, origin)
    return {
      sessionId,
      origin,
      source: origin,
      cloneDirectory,
      workdir: getCloneRoot({ cloneDirectory, source: origin }),
    }
  }

  /** Call inside `Store.write`. Does nothing if the session has a clone. */
  reserveShared(sessionId: string, origin: string): void {
    const location = this.getSharedLocation(sessionId, origin)
    if (!this.repository.find(location.workdir))
      this.repository.insert({ ...location, deferred: 1, shared: 1 })
  }

  /** Returns the entries of `copyFiles` that matched no file. */
  async create(clone: Clone, task: AuthorizedLocation, copyFiles: string[]): Promise<string[]> {
    const { store, helper } = this.#dependencies
    const { workdir, origin, source, cloneDirectory } = clone
    if (clone.deferred)
      await store.write(() => {
        // The node has accepted a shared task already, so that one may exceed the limit.
        if (clone.shared) this.#evictClones()
        else this.#ensureCapacity(this.repository.findOwner(workdir), { countsBusyClones: false })
        this.repository.markCounted(workdir)
      })
    const input = {
      context: { ...helper.createSnapshotContext(task.id, origin), contextDirectory: cloneDirectory },
      clone: { ...this.getHelperPaths(clone), top: getCloneRoot(clone) },
      source,
      workdir,
      copyFiles,
      roots: task.roots,
    }
    const { tree, base, unmatchedPatterns } = await helper
      .call('createClone', input, { location: task, id: formatCommandId(task, 'clone'), taskId: task.id })
      .catch(async (error: unknown) => {
        const { reason } = catchHelperError(error)
        await helper
          .call('removeDirectories', { paths: [cloneDirectory] }, { location: task })
          .catch(catchHelperError)
        throw new AppError(
          'clone_failed',
          `${origin} could not be cloned: ${reason}. Fix that, or run without isolate.`,
        )
      })
    await store.write(() => {
      this.repository.markCreated(workdir, base)
      this.repository.updateTrees(workdir, {
        start: tree,
        tip: tree,
        trusted: tree,
        setupChanges: [],
        firstTaskId: task.id,
      })
    })
    void this.#deletionQueue.flush()
    return unmatchedPatterns
  }

  /** Throws if the clone was deleted, or if `workdir` is missing or was replaced by a symlink. */
  require(workdir: string): Clone {
    const clone = this.repository.find(workdir)
    if (!clone)
      throw new AppError(
        'not_found',
        buildMessage`This session's isolated clone was discarded, or has expired. ${NEW_TASK_HINT}`,
      )
    if (clone.archived)
      throw new AppError(
        'conflict',
        buildMessage`This needs the session's clone, which was on a node that is unavailable, or was deleted for maxClones. Its work is stored: ${apiName('task_apply')} pushes it, and a task with its ${apiName('sessionId')} continues it.`,
      )
    if (!isUnchangedRealPath(workdir)) {
      throw new AppError(
        'not_found',
        buildMessage`The isolated clone at ${workdir} was removed or replaced from outside the sidecar, or state.db was restored without it. Try ${apiName('task_apply')} for the work of its finished tasks. ${NEW_TASK_HINT}`,
      )
    }
    return clone
  }

  /** Returns undefined unless the clone has a store. Its work tree may be missing. */
  findCreated(workdir: string): CreatedClone | undefined {
    const clone = this.repository.find(workdir)
    return clone?.trees && !clone.archived && existsSync(getClonePaths(clone).store)
      ? { ...clone, trees: clone.trees }
      : undefined
  }

  requireCreated(workdir: string): CreatedClone {
    const clone = this.findCreated(this.require(workdir).workdir)
    if (clone) return clone
    throw new AppError(
      'not_found',
      buildMessage`The isolated clone at ${workdir} is incomplete. ${NEW_TASK_HINT}`,
    )
  }

  /** As `requireCreated`, but accepts a shared clone of which this node has only the recorded changes. */
  requireRecorded(workdir: string): CreatedClone {
    const clone = this.repository.find(workdir)
    return clone?.archived && clone.trees ? { ...clone, trees: clone.trees } : this.requireCreated(workdir)
  }

  getHelperPaths(clone: Clone): ClonePaths {
    const { layout, config } = this.#dependencies
    const { top, store } = getClonePaths(clone)
    // dsh's own sandbox hides all of /tmp but the working directory.
    const isStoreVisible = config().sandboxBackend !== 'dsh' || !isInside(store, '/tmp')
    return { top, store, mirror: layout.getMirror(clone.source), isStoreVisible }
  }

  /** `name` identifies the context's temporary directory. */
  createSnapshotContext(name: string, clone: CreatedClone): CloneContext {
    const { store, top } = getClonePaths(clone)
    return {
      ...this.#dependencies.helper.createSnapshotContext(name, clone.workdir),
      clone: { store, top, tip: clone.trees.tip, addedIgnoredPaths: clone.trees.addedIgnoredPaths },
    }
  }

  /** Call inside `Store.write`. */
  drop({ workdir, cloneDirectory, sessionId, shared }: Clone): void {
    this.repository.remove(workdir)
    this.#deletionQueue.add(cloneDirectory)
    if (shared) this.#deletionQueue.add(this.#dependencies.layout.getObjectDirectory(sessionId, workdir))
  }

  /** Call inside `Store.write`. Deletes the directory of a shared clone, and keeps its changes. */
  archive({ workdir, cloneDirectory }: Clone): void {
    this.repository.markArchived(workdir)
    this.#deletionQueue.add(cloneDirectory)
  }

  /** Returns whether another clone then fits within `maxClones`. */
  #evictClones(): boolean {
    const { maxClones } = this.#dependencies.config()
    for (let cloneCount = this.repository.countActive(); cloneCount >= maxClones; cloneCount--) {
      const evictable = this.repository.findEvictable()
      if (!evictable) return false
      if (evictable.shared) this.archive(evictable)
      else this.drop(evictable)
    }
    return true
  }

  /** A task that is starting cannot wait for a busy clone to be applied, so it may exceed the limit by those. */
  #ensureCapacity(owner: string, { countsBusyClones = true } = {}): void {
    const { maxClones } = this.#dependencies.config()
    if (this.#evictClones() || (!countsBusyClones && this.repository.countIdle() < maxClones)) return
    if (this.repository.countActive(owner) < maxClones * RESERVED_CLONE_SHARE) return
    throw new AppError(
      'limit_exceeded',
      buildMessage`There are ${this.repository.countActive()} isolated clones with work in them, and maxClones is ${maxClones}. Free one with ${apiName('task_apply')} or ${apiName('task_discard')}, or run without ${apiName('isolate')}.`,
    )
  }
}
