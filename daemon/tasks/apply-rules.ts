// What a task's outcome means for applying its changes.
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import type { CommitDetails } from '../changes/change-repository.ts'
import type { TaskRepository } from './repository.ts'
import type { Task } from './task.ts'

/** How many of a session's latest tasks are searched for one that passed verification. */
const MAX_SEARCHED_TASKS = 200

/**
 * Throws if `task` is not done, or if a task in `includedIds` is not done and no later one, up to `lastTask`,
 * passed its verify command. With `force`, returns a warning instead.
 */
export function requireVerifiedWork(
  repository: TaskRepository,
  task: Task,
  includedIds: string[],
  {
    lastTask,
    force,
    isReverted,
  }: { lastTask?: Task; force?: boolean; isReverted: (taskId: string) => boolean },
): string | undefined {
  const hasPassed = ({ id, status }: Task) =>
    status === 'done' && !isReverted(id) && Boolean(repository.readText(id, 'record')?.verify?.command)
  const findLastVerified = (sessionId: string) =>
    repository
      .listPage(
        { owner: null, sessionId },
        (lastTask?.seq ?? Number.MAX_SAFE_INTEGER - 1) + 1,
        MAX_SEARCHED_TASKS,
      )
      .find(hasPassed)
  const lastFailed = includedIds
    .flatMap((id) => repository.get(id) ?? [])
    .findLast(({ status }) => status !== 'done')
  const isSuperseded = lastFailed && (findLastVerified(lastFailed.sessionId)?.seq ?? 0) > lastFailed.seq
  const failed = task.status === 'done' ? (isSuperseded ? undefined : lastFailed) : task
  if (!failed) return undefined
  const subject = failed === task ? 'This task' : `This includes the work of task ${failed.id}, which`
  if (force) return `${subject} ended as ${failed.status}, so the work may be unfinished or failing.`
  throw new AppError(
    'conflict',
    buildMessage`Nothing was changed. ${subject} ended as ${failed.status}. Continue the session until a task passes ${apiName('verify')}, or pass ${apiName('force: true')} to apply it anyway.`,
  )
}

/** The message has the task's title, the agent's summary, and the subjects of the agent's own commits. */
export function describeCommit(repository: TaskRepository, taskId: string): CommitDetails {
  const task = repository.get(taskId)
  const { summary, git } = repository.readText(taskId, 'record') ?? {}
  const subjects = git?.commits?.map(({ subject }) => `- ${subject}`).reverse()
  const paragraphs = [
    task?.title ?? 'Earlier work of the session',
    summary?.changes,
    subjects?.join('\n'),
    `Task: ${taskId}`,
  ]
  return {
    message: paragraphs.filter(Boolean).join('\n\n').replaceAll('\0', ''),
    time: task?.finishedAt ?? Date.now(),
  }
}
