import { z } from 'zod'
import type { ErrorCode } from '../../shared/errors.ts'
import type { Prompt } from '../../shared/prompts.ts'

export const TaskStatus = z.enum(['queued', 'running', 'done', 'error', 'cancelled'])
export type TaskStatus = z.infer<typeof TaskStatus>

/** The phase of a running task. It is stored, so that the task can recover from a crash of the daemon or dsh. */
export type Phase = 'preparing' | 'working' | 'verifying' | 'measuring' | 'merging'

export type StopReason = 'cancel' | 'timeout' | 'stalled' | 'tokens' | 'forbidden'

/** The mode of a task's lock on its working directory. */
export type Locking = 'exclusive' | 'shared' | 'none'

/** The `node` of a shared task that no node has taken. */
export const UNASSIGNED = ''

/** A task's row. Its `TaskDocuments` are read separately. */
export interface Task {
  /** Submission order: a time in microseconds, which is greater than that of every earlier task. */
  seq: number
  id: string
  kind: 'task' | 'compaction'
  /** The identity of the token that submitted the task. */
  owner: string
  /** The name of that token. */
  caller: string
  sessionId: string
  /** The real path against which access is authorised. */
  cwd: string
  /** The real path of the agent's working directory: `cwd`, or a clone of it. */
  workdir: string
  locking: Locking
  /** Null for a task of this node. Otherwise the row is a replica, and this is its node's name or `UNASSIGNED`. */
  node: string | null
  /** Whether any node of a cluster can run the task. */
  isShared: boolean
  /** Null for a task that was accepted before dsh first connected, until it finishes. */
  provider: string | null
  model: string | null
  /** The task that selects among this one and its siblings. */
  candidateOf: string | null
  status: TaskStatus
  phase: Phase | null
  /** The message count: the first, plus one for each resume and each retry. */
  attempt: number
  resumed: number
  stop: StopReason | null
  /** The time of the first of its consecutive model requests that have failed because of the provider. */
  heldSince: number | null
  /** Whether another task wrote the same directory concurrently. */
  overlapped: boolean
  tokens: number
  title: string
  error: string | null
  errorCode: ErrorCode | null
  createdAt: number
  startedAt: number | null
  seenAt: number | null
  finishedAt: number | null
}

/** `claimed` is a shared task's arrival on this node. `rebound` is a queued task's move to another session. `prompt` and `progress` can originate from a dsh notification without a commit. The others follow a commit. */
export type TaskChange =
  | 'submitted'
  | 'claimed'
  | 'rebound'
  | 'started'
  | 'advanced'
  | 'held'
  | 'stopping'
  | 'finished'
  | 'prompt'
  | 'progress'

export type PendingPrompt = Prompt & { taskId: string; sessionId: string; deadline?: number }

export function isFinished({ status }: Pick<Task, 'status'>): boolean {
  return status !== 'queued' && status !== 'running'
}

export const isLocal = ({ node }: Pick<Task, 'node'>) => node === null
