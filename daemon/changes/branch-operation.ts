import { homedir } from 'node:os'
import { relative } from 'node:path'
import { AppError } from '../../shared/errors.ts'
import { isInsideAny } from '../../shared/paths.ts'
import { findRepository } from '../sandbox/repositories.ts'
import { quoteValue } from '../utils/parse.ts'
import { isValidBranchName } from '../utils/ref-names.ts'
import { getTaskIds, isPending, type CommitDetails } from './change-repository.ts'
import { catchHelperError } from './helper-client.ts'
import { requireApplicable } from './merge-operations.ts'
import {
  beginOperation,
  listObjectDirectories,
  loadChanges,
  lockDirectory,
  type OperationDependencies,
} from './session-operations.ts'
import type { AuthorizedLocation } from './types.ts'

export interface BranchRequest {
  name: string
  /** Replaces the message of the task's own commit, or of the last one if the task changed nothing. */
  message?: string
  paths?: string[]
  /** Returns the default message and time for the commit of a task. */
  describeCommit: (taskId: string) => CommitDetails
  /** Set if the origin is a mirror's work tree. The changes then count as applied only after `push`. */
  mirror?: { push?: (name: string, commit: string, base: string) => Promise<boolean> }
}

/** Writes each change of an isolated task's session, except reverted ones, as a commit on a branch of its origin. */
export async function applyToBranch(
  dependencies: OperationDependencies,
  task: AuthorizedLocation,
  request: BranchRequest,
) {
  const { changes, clones, helper, store } = dependencies
  const { name, message, paths, describeCommit, mirror } = request
  const createBranchError = (reason: string) =>
    new AppError(
      'conflict',
      `The branch ${quoteValue(name)} was not written: ${reason}. ${mirror ? 'Fix that, then try again.' : 'Leave out branch to apply to the working tree instead.'}`,
    )
  if (!isValidBranchName(name))
    throw new AppError(
      'invalid_input',
      `git does not allow ${quoteValue(name)} as a branch name. Choose another.`,
    )
  using _operation = await beginOperation(dependencies, task)
  using _lock = lockDirectory(dependencies, task.workdir)
  requireApplicable(dependencies, task)
  const clone = clones.requireRecorded(task.workdir)
  if (clone.base === null) throw createBranchError(`git does not track ${clone.origin}`)
  const gitDirectory = findRepository(clone.origin, task.roots, homedir())?.commonDirectory
  if (gitDirectory === undefined || !(mirror || isInsideAny(gitDirectory, task.roots)))
    throw createBranchError(
      `${clone.origin} is not in a git repository, or its git directory is outside this token's roots`,
    )

  const { start: startTree, setupChanges, lastUpdate } = clone.trees
  // A change that could not be measured is included in a later one.
  const candidates = changes
    .listInClone(task.workdir)
    .filter(({ state, after, mergedInto }) => state !== 'reverted' && (after !== null || mergedInto === null))
  const loaded = await loadChanges(dependencies, task, candidates).catch((error: unknown) => {
    throw createBranchError(catchHelperError(error).reason)
  })
  const messageTaskId = (loaded.find(({ taskId }) => taskId === task.id) ?? loaded.at(-1))?.taskId
  const commits = loaded.map(({ taskId, sourceId, before, after }) => ({
    taskId,
    before,
    after,
    isMerged: lastUpdate?.mergedTaskIds.includes(taskId) ?? false,
    ...(changes.readCommitDetails(taskId) ?? describeCommit(sourceId ?? taskId)),
    ...(message !== undefined && taskId === messageTaskId && { message }),
  }))
  const input = {
    gitDirectory,
    subdirectory: relative(clone.source, clone.origin),
    name,
    // With `paths`, moving the branch would remove what an earlier call committed.
    previousTip: clone.branch === name && !paths ? clone.tip : null,
    base: clone.base,
    startTree,
    update: loaded.find(({ taskId }) => taskId === lastUpdate?.taskId),
    commits,
    setupChanges,
    paths,
    objectDirectories: listObjectDirectories(dependencies, task.workdir, loaded),
  }
  const { commit, isChanged } = await helper
    .call('writeBranch', input, { location: task, writable: gitDirectory })
    .catch((error: unknown) => {
      throw createBranchError(catchHelperError(error).reason)
    })
  const markBranched = () => {
    if (!paths) changes.setState(getTaskIds(loaded.filter(isPending)), 'branched')
  }
  await store.write(() => {
    clones.repository.recordBranch(task.workdir, name, commit)
    for (const { taskId, ...details } of commits)
      changes.setCommitDetails(taskId, { message: details.message, time: details.time })
    if (!mirror) markBranched()
  })
  if (!mirror?.push) return { commit, changed: isChanged }
  const isPushed = await mirror.push(name, commit, clone.base)
  await store.write(markBranched)
  return { commit, changed: isPushed }
}
