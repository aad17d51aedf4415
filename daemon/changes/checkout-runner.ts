import { randomUUID } from 'node:crypto'
import { join } from 'node:path'
import { AppError } from '../../shared/errors.ts'
import { isOverlapping } from '../../shared/paths.ts'
import type { Checkout } from '../git-helper/checkout.ts'
import type { TreePair } from '../git-helper/trees.ts'
import type { ChangeRepository, ChangeState, InheritedChange } from './change-repository.ts'
import type { CloneRepository, CloneTrees } from './clone-repository.ts'
import { catchHelperError, HelperError, type HelperAccess } from './helper-client.ts'
import { isUnchangedRealPath } from './storage-layout.ts'
import type { AuthorizedLocation, ChangeDependencies } from './types.ts'

/** What to store when a checkout has finished. It is saved first, so that a restarted daemon can store it. */
export interface CheckoutEffects {
  task?: AuthorizedLocation
  taskIds: string[]
  state?: ChangeState
  /** Replaces the globs by which each of `taskIds` is partly applied. */
  appliedPaths?: string[][]
  /** What the checkout changes, by task id. */
  appliedTrees?: Record<string, TreePair>
  cloneTrees?: Partial<CloneTrees>
  /** For an update: the change of `task`, which includes those of `taskIds`, and the origin's commit. */
  update?: { change: TreePair; base: string | null; inherited?: InheritedChange[] }
}

interface Operation {
  id: string
  directory: string
  effects: CheckoutEffects
}

const getLocation = ({ directory, id }: Operation) => ({
  directory,
  stagingDirectory: join(directory, `.dsh-sidecar-${id}`),
})

/** Changes a directory from one tree to another atomically, even if the daemon or dsh crashes. */
export class CheckoutRunner {
  readonly #dependencies: ChangeDependencies
  readonly #changes: ChangeRepository
  readonly #clones: CloneRepository
  /** The operations that this process is running or recovering. */
  readonly #active = new Map<string, Promise<unknown>>()

  constructor(dependencies: ChangeDependencies, changes: ChangeRepository, clones: CloneRepository) {
    this.#dependencies = dependencies
    this.#changes = changes
    this.#clones = clones
  }

  /** Throws a `HelperError` if nothing was changed. Calls for overlapping directories must not overlap. */
  async runCheckout(directory: string, checkout: Checkout, effects: CheckoutEffects): Promise<void> {
    const { store } = this.#dependencies
    if (checkout.before === checkout.after) return store.write(() => this.#applyEffects(effects))
    const operation = { id: randomUUID(), directory, effects }
    await this.#trackOperation(operation, () => this.#checkOut(operation, checkout))
  }

  /** Completes or rolls back each interrupted operation in a directory that overlaps one of `directories`. */
  async recover(directories = ['/']): Promise<void> {
    const recoverOperation = async (operation: Operation) => {
      // The command can still be running after a daemon restart.
      await this.#dependencies.helper.cancel(operation.id)
      await this.#rollBack(operation)
    }
    await Promise.all(
      this.#listOperations()
        .filter((operation) => directories.some((directory) => isOverlapping(directory, operation.directory)))
        .map(
          (operation) =>
            this.#active.get(operation.id)?.catch(() => {}) ??
            this.#trackOperation(operation, () => recoverOperation(operation)),
        ),
    )
  }

  findInterrupted(directory: string): Operation | undefined {
    return this.#listOperations().find(
      (other) => !this.#active.has(other.id) && isOverlapping(other.directory, directory),
    )
  }

  /** Throws if a rollback has failed in `directory`. */
  requireRecovered(directory: string): void {
    const operation = this.findInterrupted(directory)
    if (operation) throw createRollbackError(operation)
  }

  #trackOperation({ id }: Operation, run: () => Promise<void>): Promise<void> {
    const completion = run().finally(() => this.#active.delete(id))
    this.#active.set(id, completion)
    return completion
  }

  #listOperations(): Operation[] {
    return this.#dependencies.store
      .all<Record<keyof Operation, string>>('SELECT id, directory, effects FROM patchings')
      .map((row) => ({ ...row, effects: JSON.parse(row.effects) as CheckoutEffects }))
  }

  /** A clone is in the storage root, which the helper can write by default. */
  #getAccess({ directory, effects: { task } }: Operation): HelperAccess {
    const isOrigin = directory === (task?.cwd ?? directory)
    return { location: task ?? { cwd: directory, roots: [] }, writable: isOrigin ? directory : undefined }
  }

  async #checkOut(operation: Operation, checkout: Checkout): Promise<void> {
    const { store, helper } = this.#dependencies
    const { id, directory, effects } = operation
    const sql = 'INSERT INTO patchings (id, directory, effects) VALUES (:id, :directory, :effects)'
    await store.write(() => store.run(sql, { id, directory, effects: JSON.stringify(effects) }))
    const error = await helper
      .call('checkOutTree', { ...getLocation(operation), ...checkout }, { ...this.#getAccess(operation), id })
      .catch(catchHelperError)
    if (!error) return this.#closeOperation(operation, true)
    const outcome = await this.#rollBack(operation)
    if (outcome === 'failed') throw createRollbackError(operation)
    if (outcome === 'rolled_back') throw error
  }

  async #rollBack(operation: Operation): Promise<'finished' | 'rolled_back' | 'failed'> {
    const { helper, log } = this.#dependencies
    const location = getLocation(operation)
    const result = isUnchangedRealPath(location.stagingDirectory)
      ? await helper.call('rollBackCheckout', location, this.#getAccess(operation)).catch(catchHelperError)
      : { isFinished: false }
    if (result instanceof HelperError) {
      log.error(
        { directory: operation.directory },
        `could not roll back an apply or revert: ${result.reason}`,
      )
      return 'failed'
    }
    await this.#closeOperation(operation, result.isFinished)
    return result.isFinished ? 'finished' : 'rolled_back'
  }

  /** The staging directory records completion, so it is deleted only after the effects are committed. */
  async #closeOperation(operation: Operation, isFinished: boolean): Promise<void> {
    const { store, helper } = this.#dependencies
    const { stagingDirectory } = getLocation(operation)
    if (isFinished) await store.write(() => this.#applyEffects(operation.effects))
    if (isUnchangedRealPath(stagingDirectory))
      await helper
        .call('removeDirectories', { paths: [stagingDirectory] }, this.#getAccess(operation))
        .catch(catchHelperError)
    await store.write(() => store.run('DELETE FROM patchings WHERE id = :id', { id: operation.id }))
  }

  /** Idempotent. */
  #applyEffects({
    task,
    taskIds,
    state,
    appliedPaths,
    appliedTrees = {},
    cloneTrees,
    update,
  }: CheckoutEffects): void {
    if (state) this.#changes.setState(taskIds, state)
    for (const [index, taskId] of taskIds.entries())
      if (appliedPaths) this.#changes.setAppliedPaths(taskId, appliedPaths[index] ?? [])
    for (const [taskId, trees] of Object.entries(appliedTrees)) this.#changes.setAppliedTrees(taskId, trees)
    if (task && cloneTrees) this.#clones.updateTrees(task.workdir, cloneTrees)
    if (!task || !update) return
    this.#clones.markCreated(task.workdir, update.base)
    this.#changes.replaceInherited(task, update.inherited ?? [])
    if (taskIds.length > 0 || update.change.before !== update.change.after)
      this.#changes.record(task, update.change, 'The task has not been measured.')
    this.#changes.markMerged(taskIds, task.id)
  }
}

function createRollbackError(operation: Operation): AppError {
  return new AppError(
    'operation_failed',
    `An apply or revert in ${operation.directory} was interrupted and could not be rolled back; the sidecar's log says why. ` +
      `Fix that and try again, or delete ${getLocation(operation).stagingDirectory} to accept the files as they are.`,
  )
}
