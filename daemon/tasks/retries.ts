// Decides whether a task is returned to its agent: after an interruption, a failed verification or a conflict.
import type { Config } from '../config/schema.ts'
import type { TaskOutcome, TaskRecord, TaskRequest } from './documents.ts'
import { createFailure, type Interruption } from './outcomes.ts'
import type { Task } from './task.ts'

/** The delay before the daemon repeats a step of its own that failed, such as a write to a full disk. */
export const STEP_RETRY_DELAY_MS = 1000
const DEFAULT_VERIFY_RETRIES = 1
export const MAX_OUTPUT_RETRIES = 2
const MAX_MERGE_RETRIES = 3
/** Bounds the merges of a task whose origin changes during each verification. */
export const MAX_MERGE_COUNT = 10

/** The number of messages after the first, other than resumes. */
export const countMessages = ({ attempt, resumed }: Task) => attempt - resumed

/** The number of times that a task has gone back to its agent since its first merge. */
export function countMergeRetries(task: Task, { merge }: TaskRecord): number {
  return merge ? countMessages(task) - merge.earlierMessageCount : 0
}

export function canRetryMerge(task: Task, record: TaskRecord): boolean {
  return countMergeRetries(task, record) < MAX_MERGE_RETRIES
}

/** In the merge queue, conflicts and failures share one limit, because the agent did not cause them. */
export function canRetryVerification(
  task: Task,
  request: TaskRequest,
  record: TaskRecord,
  attempts: number,
): boolean {
  if (request.autoApply && record.merge) return canRetryMerge(task, record)
  return attempts <= (request.verifyRetries ?? DEFAULT_VERIFY_RETRIES)
}

/** Returns undefined if an interrupted task may be resumed. */
export function getResumeFailure(
  task: Task,
  { outageResumeCount = 0 }: TaskRecord,
  interruption: Interruption,
  { maxResumes, resumeWindowMs }: Config,
  now: number,
): TaskOutcome | undefined {
  const createError = (reason: string) =>
    createFailure('interrupted', `interrupted by ${interruption}, ${reason}`)
  // The operator restarts dsh to give it a new key, and `providerRetryWindowMs` limits the wait.
  if (task.heldSince !== null) return undefined
  const resumeCount = task.resumed - outageResumeCount
  if (resumeCount >= maxResumes)
    return createError(`after ${resumeCount} of ${maxResumes} resumes (maxResumes)`)
  if (now - (task.seenAt ?? now) > resumeWindowMs)
    return createError(`too long ago to continue (resumeWindowMs is ${resumeWindowMs})`)
  return undefined
}
