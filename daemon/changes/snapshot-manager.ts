import { existsSync } from 'node:fs'
import type { Command } from '../../shared/commands.ts'
import { getErrorMessage } from '../../shared/errors.ts'
import type { Output } from '../git-helper/operations.ts'
import type { SnapshotContext } from '../git-helper/snapshot-store.ts'
import { isIsolated } from '../utils/paths.ts'
import { getTaskIds, isPendingStep, type ChangeRepository } from './change-repository.ts'
import {
  listIrreversibleChanges,
  omitVerifyOutputs,
  reviewMeasurement,
  type VerifyOutputs,
} from './change-warnings.ts'
import type { CloneManager } from './clone-manager.ts'
import type { DeletionQueue } from './deletion-queue.ts'
import { catchHelperError, formatCommandId, HelperError } from './helper-client.ts'
import { toChangedFile } from './patch-format.ts'
import type { PatchStore } from './patch-store.ts'
import type { AuthorizedLocation, ChangedFile, ChangeDependencies, GitEvidence } from './types.ts'

const MAX_PATCH_MIB = 32
const MAX_STORED_PATHS = 1000
const EVICTED_MESSAGE = 'The stored changes were deleted to keep within maxPatchBytes.'

export interface Measurement {
  /** Null if the measurement failed. `warnings` then contains the reason. */
  files: ChangedFile[] | null
  warnings: string[]
  git?: GitEvidence
  /** Set if a warning casts doubt on the verification. `possible` is an edit of existing tests. */
  tampering?: 'possible' | 'likely'
  /** Set if the task's clone has unapplied changes that may be applied automatically, or only after a review. */
  pendingWork?: 'applicable' | 'needs_review'
}

export interface MeasureOptions {
  verify?: string
  protectedPaths?: string[]
  /** Whether the task is `done`, so that later tasks are checked against its result. */
  isTrusted?: boolean
  verifyOutputs?: VerifyOutputs
}

interface Components {
  changes: ChangeRepository
  patches: PatchStore
  clones: CloneManager
  deletionQueue: DeletionQueue
}

/** Measures a task's changes by comparing a snapshot before its first tool call with one after it ends. */
export class SnapshotManager {
  readonly #dependencies: ChangeDependencies & Components

  constructor(dependencies: ChangeDependencies & Components) {
    this.#dependencies = dependencies
  }

  createBaselineCommand(task: AuthorizedLocation): Command {
    const access = { location: task, id: formatCommandId(task, 'baseline') }
    return this.#dependencies.helper.createCommand(
      'takeBaseline',
      { context: this.#createSnapshotContext(task) },
      access,
    )
  }

  /** For a task whose agent has called no tool. Does nothing if the task has a baseline. */
  async takeBaseline(task: AuthorizedLocation): Promise<void> {
    const access = { location: task, taskId: task.id }
    await this.#dependencies.helper
      .call('takeBaseline', { context: this.#createSnapshotContext(task) }, access)
      .catch(catchHelperError)
  }

  /** Lists the paths that differ from the last trusted state. A repeated `commandId` returns its first result. */
  async inspectChanges(task: AuthorizedLocation, commandId: string, previousTree?: string) {
    const { helper, clones } = this.#dependencies
    const { trusted: trustedTree, lastUpdate } = clones.findCreated(task.workdir)?.trees ?? {}
    const conflicts = lastUpdate?.conflicts ?? []
    const result = await helper
      .call(
        'inspectChanges',
        { context: this.#createSnapshotContext(task), trustedTree, previousTree, conflicts },
        { location: task, id: commandId, taskId: task.id },
      )
      .catch(catchHelperError)
    if (result instanceof HelperError || lastUpdate?.taskId !== task.id) return result
    // The agent had to edit these.
    return { ...result, paths: result.paths.filter((path) => !lastUpdate.trustedConflicts.includes(path)) }
  }

  /** Records the task's change, and stores its diff. Idempotent until `releaseSnapshots`. */
  async measureChanges(
    task: AuthorizedLocation,
    { verify, protectedPaths, isTrusted, verifyOutputs }: MeasureOptions = {},
  ): Promise<Measurement> {
    const { helper, store, layout, config, changes, patches, clones, deletionQueue } = this.#dependencies
    const clone = clones.findCreated(task.workdir)
    const pendingChanges = clone ? changes.listInClone(task.workdir).filter(isPendingStep) : []
    const lastUpdate = clone?.trees.lastUpdate
    // This change includes earlier work that could not be measured, or that has conflict markers.
    const unresolved = pendingChanges.find(
      ({ taskId }) => taskId !== task.id && taskId === lastUpdate?.taskId && lastUpdate.hasConflictMarkers,
    )
    const included = pendingChanges.filter(
      (change) => change === unresolved || (change.before !== null && change.after === null),
    )
    const before = clone && (included[0]?.before ?? changes.find(task.id)?.before ?? clone.trees.tip)
    const pendingBase = pendingChanges[0]?.before ?? undefined
    const input = {
      context: this.#createSnapshotContext(task),
      before,
      pendingBase: pendingBase === before ? undefined : pendingBase,
      outerBase: lastUpdate?.taskId === task.id ? lastUpdate.topTree : undefined,
      conflicts: lastUpdate?.conflicts,
      protectedPaths,
      // In the sandbox, the origin's path leads to the clone.
      verify: verify?.replaceAll(`${task.cwd}/`, './'),
      objectDirectory: layout.getObjectDirectory(task.id, task.workdir),
      maxPatchBytes: MAX_PATCH_MIB * 1024 * 1024,
    }
    const output = await helper.call('measureChanges', input, { location: task }).catch(catchHelperError)
    if (changes.isSuperseded(task)) return { files: null, warnings: [] }
    if (output instanceof HelperError) {
      const problem = `The changes in this directory were not measured: ${output.reason}.`
      await store.write(() => changes.record(task, { before }, problem))
      return { files: null, warnings: [problem] }
    }

    const { change, entries } = output
    const { problem, bytes } = await this.#savePatch(task, output)
    const ignoredChanges = omitVerifyOutputs(output.ignoredChanges, verifyOutputs)
    const addedIgnoredPaths = ignoredChanges
      .filter(({ status }) => status === 'added')
      .map(({ path }) => path)
    const bringsInheritedWork =
      lastUpdate?.taskId === task.id && pendingChanges.some(({ sourceId }) => sourceId)
    const evicted = await store.write(() => {
      if (changes.isSuperseded(task)) return []
      changes.markMerged(getTaskIds(included), task.id)
      if (entries.length > 0 || changes.hasMergedChanges(task.id) || bringsInheritedWork)
        changes.record(task, change, problem, bytes + output.objectBytes)
      else changes.remove(task.id)
      if (clone)
        clones.repository.updateTrees(task.workdir, {
          tip: change.after,
          lastUpdate: lastUpdate && {
            ...lastUpdate,
            hasConflictMarkers: output.hasConflictMarkers,
            ...(unresolved && {
              taskId: task.id,
              attempt: null,
              mergedTaskIds: [...lastUpdate.mergedTaskIds, task.id],
            }),
          },
          ...(addedIgnoredPaths.length > 0 && {
            addedIgnoredPaths: addedIgnoredPaths.slice(0, MAX_STORED_PATHS),
          }),
          ...(isTrusted && { trusted: change.after }),
        })
      const dropped = entries.length > 0 ? changes.evictOldest(config().maxPatchBytes, EVICTED_MESSAGE) : []
      for (const { taskId, workdir } of dropped) deletionQueue.add(layout.getObjectDirectory(taskId, workdir))
      return dropped
    })
    for (const { taskId } of evicted) await patches.remove(taskId)
    if (evicted.length > 0) await deletionQueue.flush()

    const { warnings, requiresReview, editsTests } = reviewMeasurement(
      { ...output, ignoredChanges },
      isIsolated(task),
    )
    const hasPendingWork = clone && changes.listInClone(task.workdir).some(isPendingStep)
    return {
      files: entries.map(toChangedFile),
      warnings: problem === null ? warnings : [problem, ...warnings],
      ...((requiresReview || editsTests) && { tampering: requiresReview ? 'likely' : 'possible' }),
      ...(output.gitEvidence && { git: output.gitEvidence }),
      ...(hasPendingWork && { pendingWork: requiresReview ? 'needs_review' : 'applicable' }),
    }
  }

  /** Deletes the snapshots of a finished task. Never rejects: expiry deletes any that remain. */
  async releaseSnapshots(task: AuthorizedLocation): Promise<void> {
    const { helper, log } = this.#dependencies
    const context = helper.createSnapshotContext(task.id, task.workdir)
    if (!existsSync(context.contextDirectory)) return
    await helper
      .call('releaseSnapshotContext', context, { location: task })
      .catch((err: unknown) => log.debug({ err }, 'snapshots not released'))
  }

  #createSnapshotContext(task: AuthorizedLocation): SnapshotContext {
    const { helper, clones } = this.#dependencies
    const clone = isIsolated(task) ? clones.findCreated(task.workdir) : undefined
    return clone
      ? clones.createSnapshotContext(task.id, clone)
      : helper.createSnapshotContext(task.id, task.workdir)
  }

  /** Returns the stored size in `bytes`, or the reason for the failure in `problem`. */
  async #savePatch(task: AuthorizedLocation, { entries, patch, ignoredChanges }: Output<'measureChanges'>) {
    const { patches } = this.#dependencies
    try {
      if (patch === null) throw new Error(`it exceeds ${MAX_PATCH_MIB} MiB`)
      if (entries.length === 0) return await patches.remove(task.id).then(() => ({ problem: null, bytes: 0 }))
      const bytes = await patches.save(
        task.id,
        { entries, losses: listIrreversibleChanges(ignoredChanges) },
        Buffer.from(patch, 'base64'),
      )
      return { problem: null, bytes }
    } catch (error) {
      return { problem: `The diff was not stored: ${getErrorMessage(error)}.`, bytes: 0 }
    }
  }
}
