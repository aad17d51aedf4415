import { existsSync } from 'node:fs'
import { aborted } from 'node:util'
import { getClonePaths, type CloneManager, type CreatedClone } from './clone-manager.ts'
import { catchHelperError, HelperError } from './helper-client.ts'
import type { AuthorizedLocation, ChangeDependencies } from './types.ts'

export interface SetupRequest<Outcome> {
  command: string
  /** False after a restart, when an earlier run of the command may be in progress. */
  usesCache: boolean
  /** Globs for the files on which the command's result depends. */
  keyPatterns?: string[]
  /** Describes everything else on which it depends, including the token. */
  context: string
  runCommand: () => Promise<Outcome>
  signal: AbortSignal
}

/** Runs the `setup` commands of clones through the dependency cache. */
export class SetupRunner {
  readonly #dependencies: ChangeDependencies & { clones: CloneManager }
  /** The running installs by key. Other tasks with that key wait, and run their own only if it stores nothing. */
  readonly #installs = new Map<string, Promise<unknown>>()

  constructor(dependencies: ChangeDependencies & { clones: CloneManager }) {
    this.#dependencies = dependencies
  }

  /** Returns undefined if the result was restored from the cache. What `setup` writes is not part of any change. */
  async runSetup<Outcome extends { exitCode: number | null }>(
    task: AuthorizedLocation,
    request: SetupRequest<Outcome>,
  ) {
    const { clones, store } = this.#dependencies
    const clone = clones.requireCreated(task.workdir)
    const { tip, trusted, setupChanges, firstTaskId } = clone.trees
    const isFirstTask = firstTaskId === task.id
    const before = isFirstTask ? tip : await this.#snapshotClone(task, clone)
    const outcome = await (isFirstTask && request.usesCache
      ? this.#runWithCache(task, clone, request)
      : request.runCommand())
    // If the clone had unrecorded work, the next change includes both that and the output of setup.
    const after = before === tip ? await this.#snapshotClone(task, clone) : undefined
    if (after !== undefined && after !== tip) {
      const trees = {
        tip: after,
        trusted: trusted === tip ? after : trusted,
        setupChanges: [...setupChanges, { before: tip, after }],
      }
      await store.write(() => clones.repository.updateTrees(task.workdir, trees))
    }
    return outcome
  }

  async repeatIfStale(
    workdir: string,
    runCommand: () => Promise<{ exitCode: number | null }>,
  ): Promise<void> {
    const { clones, store } = this.#dependencies
    if (clones.findCreated(workdir)?.trees.isSetupStale && (await runCommand()).exitCode === 0)
      await store.write(() => clones.repository.updateTrees(workdir, { isSetupStale: false }))
  }

  async #snapshotClone(task: AuthorizedLocation, clone: CreatedClone): Promise<string | undefined> {
    const { helper, clones } = this.#dependencies
    const context = clones.createSnapshotContext(`merge:${task.id}`, clone)
    const tree = await helper.call('snapshotClone', { context }, { location: task }).catch(catchHelperError)
    return tree instanceof HelperError ? undefined : tree
  }

  async #runWithCache<Outcome extends { exitCode: number | null }>(
    task: AuthorizedLocation,
    createdClone: CreatedClone,
    request: SetupRequest<Outcome>,
  ): Promise<Outcome | undefined> {
    const { helper, layout, config, log } = this.#dependencies
    const { command, keyPatterns: patterns, context, signal } = request
    const clone = getClonePaths(createdClone)
    const access = { location: task, taskId: task.id }
    const logFailure = (error: unknown) =>
      log.warn(`the dependency cache failed: ${catchHelperError(error).reason}`)
    const maxBytes = config().maxSetupCacheBytes
    const keyInput = { clone, workdir: task.workdir, command, patterns, context }
    const key = maxBytes > 0 && (await helper.call('computeSetupKey', keyInput, access).catch(logFailure))
    if (!key) return request.runCommand()

    const entry = layout.getSetupCacheEntry(key, task.cwd)
    const prefetchSetup = () =>
      void helper.call('prefetchSetup', { entry }, { location: task }).catch(() => {})
    const installAndSave = async () => {
      const outcome = await request.runCommand()
      if (outcome.exitCode === 0)
        await helper.call('saveSetup', { clone, entry, maxBytes }, access).then(prefetchSetup, logFailure)
      return outcome
    }
    const runningInstall = this.#installs.get(key)
    if (runningInstall) await Promise.race([Promise.allSettled([runningInstall]), aborted(signal, this)])
    else if (!existsSync(entry)) {
      const install = installAndSave().finally(() => this.#installs.delete(key))
      this.#installs.set(key, install)
      return install
    }
    signal.throwIfAborted()
    const isRestored = await helper.call('restoreSetup', { clone, entry }, access).catch(logFailure)
    if (!isRestored) return request.runCommand()
    prefetchSetup()
    return undefined
  }
}
