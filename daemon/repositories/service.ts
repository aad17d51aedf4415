import { existsSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { apiName, AppError, buildMessage, hasErrorCode } from '../../shared/errors.ts'
import { removeTree } from '../../shared/files.ts'
import { isInside } from '../../shared/paths.ts'
import type { Caller } from '../auth/caller.ts'
import type { Config } from '../config/schema.ts'
import type { Store } from '../database/store.ts'
import { DirectoryQueue } from '../utils/directory-queue.ts'
import { quoteValue } from '../utils/parse.ts'
import { isValidRefName } from '../utils/ref-names.ts'
import { waitWithTimeout } from '../utils/timers.ts'
import {
  getMirrorDirectory,
  getOriginDirectory,
  getRepositoriesDirectory,
  getRepositoryRoot,
} from './layout.ts'
import { Mirror } from './mirror.ts'
import { OriginRepository, type RemoteOrigin } from './origin-repository.ts'
import { matchesAnyGlob, parseRepositoryUrl, type RepositoryUrl } from './url.ts'

/** Below the request timeout of clients. */
const FETCH_WAIT_MS = 40_000
/** Protects an origin between its fetch and the commit of its task. */
const MIN_RETENTION_MS = 10 * 60_000

export type OriginSource = Pick<RemoteOrigin, 'directory' | 'address' | 'ref'>

interface Dependencies {
  home: string
  config: () => Config
  store: Store
  /** Waits for the clones, updates and applies of an origin, and excludes new ones. */
  lockOrigin: (directory: string) => Promise<Disposable>
}

const openMirror = ({ directory, address }: OriginSource) =>
  new Mirror(getMirrorDirectory(directory), address)

/** Adds the cause and the next step to a failure of git. */
const createGitErrorHandler =
  (cause: string, fix: string, code: AppError['code'] = 'operation_failed') =>
  (error: unknown): never => {
    if (!hasErrorCode(error, 'operation_failed')) throw error
    throw new AppError(code, `${cause}: ${error.message.replace(/\.$/, '')}. ${fix}`)
  }

/** Maintains the origins of tasks that have a `repository`. The rest of the daemon treats one as any other `cwd`. */
export class RepositoryService {
  readonly #dependencies: Dependencies
  readonly #directory: string
  readonly #origins: OriginRepository
  readonly #mirrorQueue = new DirectoryQueue()
  /** The fetches that have not started, by origin. A later submission shares one, but never one that is running. */
  readonly #waitingFetches = new Map<string, Promise<void>>()

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
    this.#directory = getRepositoriesDirectory(dependencies.home)
    this.#origins = new OriginRepository(dependencies.store)
  }

  /** Returns undefined if `cwd` is not the origin of a `repository`. */
  findOrigin(cwd: string): RemoteOrigin | undefined {
    return isInside(cwd, this.#directory) ? this.#origins.find(cwd) : undefined
  }

  /** Validates and authorises the arguments of a submission. Does not connect to the remote. */
  resolveOrigin(caller: Caller, repository: string, ref = 'HEAD'): OriginSource {
    const url = parseRepositoryUrl(repository)
    this.#requireAllowed(caller, url)
    if (!isValidRefName(ref))
      throw new AppError(
        'invalid_input',
        buildMessage`${apiName('ref')} must be the name of a branch or tag, or a commit id: ${quoteValue(ref)}.`,
      )
    return {
      directory: getOriginDirectory(this.getRoot(caller.identity), url.id, ref),
      address: url.address,
      ref,
    }
  }

  /** Returns the directory that contains the origins of a token. */
  getRoot(identity: string): string {
    return getRepositoryRoot(this.#directory, identity)
  }

  /** Call inside `Store.write`. Returns the directory on this node of an origin that another node has authorised. */
  registerOrigin(identity: string, { address, ref }: Omit<OriginSource, 'directory'>): string {
    const directory = getOriginDirectory(this.getRoot(identity), parseRepositoryUrl(address).id, ref)
    this.#origins.upsert({ directory, address, ref })
    return directory
  }

  /** Fetches an origin, unless its last fetch gave `commit`. */
  async ensureFetched(directory: string, commit?: string): Promise<void> {
    const origin = this.findOrigin(directory)
    if (origin && origin.fetchedCommit !== commit) await this.#shareFetch(origin)
  }

  /** Moves the origin to the remote's current `ref`. After a timeout, that continues in the background. */
  async refreshOrigin(caller: Caller, origin: OriginSource): Promise<void> {
    this.#requireAllowed(caller, parseRepositoryUrl(origin.address))
    const { directory, address } = origin
    if (
      await waitWithTimeout(
        this.#shareFetch(origin).then(() => this.ensureCheckout(directory)),
        FETCH_WAIT_MS,
      )
    )
      return
    throw new AppError(
      'unavailable',
      `No task was started, because ${address} is still being fetched. The fetch continues, so repeat the call.`,
    )
  }

  /** Checks out the last fetched commit, also after an interrupted checkout. Does nothing for another directory. */
  async ensureCheckout(directory: string): Promise<void> {
    const { store, lockOrigin } = this.#dependencies
    const hasWorkTree = () => existsSync(join(directory, '.git'))
    const findOutdated = () => {
      const origin = this.findOrigin(directory)
      return origin?.checkedOutCommit === origin?.fetchedCommit && hasWorkTree() ? undefined : origin
    }
    if (!findOutdated()) return
    using _lock = await lockOrigin(directory)
    const origin = findOutdated()
    if (!origin?.fetchedCommit) return
    const { fetchedCommit, checkedOutCommit, address } = origin
    await store.write(() => this.#origins.setCheckedOutCommit(directory, null))
    await (
      checkedOutCommit && hasWorkTree()
        ? openMirror(origin).updateWorkTree(directory, fetchedCommit)
        : openMirror(origin).createWorkTree(directory, fetchedCommit)
    ).catch(createGitErrorHandler(`${address} could not be checked out`, 'Fix that, then try again.'))
    await store.write(() => this.#origins.setCheckedOutCommit(directory, fetchedCommit))
  }

  /** Reads a file of the origin's last fetched commit. */
  async readFile(directory: string, path: string): Promise<Buffer | undefined> {
    const origin = this.findOrigin(directory)
    return origin?.fetchedCommit ? openMirror(origin).readFile(origin.fetchedCommit, path) : undefined
  }

  /** Returns a function that pushes a branch of the origin's mirror, and removes it there. */
  createPusher(caller: Caller, origin: RemoteOrigin) {
    this.#requireAllowed(caller, parseRepositoryUrl(origin.address))
    return async (name: string, commit: string, base: string): Promise<boolean> => {
      const mirror = openMirror(origin)
      try {
        return await mirror
          .pushBranch(name, commit, base)
          .catch(
            createGitErrorHandler(`The push to ${origin.address} failed`, 'Fix that, then repeat the call.'),
          )
      } finally {
        // The same changes give the same commits again, so the name need not stay reserved.
        using _lock = await this.#mirrorQueue.acquire(getMirrorDirectory(origin.directory))
        await mirror.deleteBranch(name)
      }
    }
  }

  /** Deletes the origins whose tasks have all expired, and each mirror with its last origin. */
  async removeUnreferenced(usedBefore = Date.now() - MIN_RETENTION_MS): Promise<void> {
    const { store } = this.#dependencies
    for (const directory of this.#origins.listUnreferenced(usedBefore)) {
      const mirrorDirectory = getMirrorDirectory(directory)
      using _lock = await this.#mirrorQueue.acquire(mirrorDirectory)
      if (!this.#origins.listUnreferenced(usedBefore).includes(directory)) continue
      await store.write(() => this.#origins.setCheckedOutCommit(directory, null))
      await removeTree(
        dirname(this.#origins.hasSibling(directory, dirname(mirrorDirectory)) ? directory : mirrorDirectory),
      )
      await store.write(() => this.#origins.remove(directory))
    }
  }

  #shareFetch(origin: OriginSource): Promise<void> {
    const fetch = this.#waitingFetches.get(origin.directory) ?? this.#fetchOrigin(origin)
    this.#waitingFetches.set(origin.directory, fetch)
    return fetch
  }

  async #fetchOrigin(origin: OriginSource): Promise<void> {
    const { store } = this.#dependencies
    const { directory, address, ref } = origin
    using _lock = await this.#mirrorQueue.acquire(getMirrorDirectory(directory))
    this.#waitingFetches.delete(directory)
    // Stored first, so that `removeUnreferenced` finds the mirror of a failed fetch.
    await store.write(() => this.#origins.upsert(origin))
    const commit = await openMirror(origin)
      .fetchCommit(ref)
      .catch(
        createGitErrorHandler(
          `${address} could not be fetched`,
          "Check the URL, and the git credentials of the daemon's user.",
        ),
      )
    if (commit === undefined)
      throw new AppError(
        'not_found',
        buildMessage`${address} has no ${ref === 'HEAD' ? 'default branch' : `branch, tag or commit ${quoteValue(ref)}`}. Pass one that exists as ${apiName('ref')}.`,
      )
    await store.write(() => this.#origins.upsert(origin, commit))
  }

  #requireAllowed({ grant }: Caller, url: RepositoryUrl): void {
    if (!matchesAnyGlob(url, this.#dependencies.config().allowedRepositories))
      throw new AppError(
        'forbidden',
        `${quoteValue(url.id)} matches no entry of allowedRepositories. Ask the operator to add it to config.yml, and to reload (SIGHUP) or restart the daemon.`,
      )
    if ((grant.roots ?? grant.repositories) && !matchesAnyGlob(url, grant.repositories ?? []))
      throw new AppError(
        'forbidden',
        `The token "${grant.name}" may not use ${quoteValue(url.id)}. Ask the operator for a token created with --repository.`,
      )
  }
}
