// What the task layer needs of a cluster. `daemon/cluster` implements it.
import type { TurnStatus } from '../../shared/turns.ts'
import type { Caller } from '../auth/caller.ts'
import type { Submission, SubmitKind } from './documents.ts'
import type { OutageReport } from './provider-health.ts'
import type { Task } from './task.ts'

/** The state of a running task that only its own node observes. */
export interface LiveStatus {
  phase: Task['phase']
  isHostUp: boolean
  turn?: TurnStatus
  outage?: OutageReport
}

export interface SubmitRequest extends Pick<Task, 'kind'> {
  submission: Submission
  submitKind: SubmitKind
  retryOf: string | null
}

export interface SubmitResult {
  task: Task
  /** True if `idempotencyKey` matched an existing task. */
  deduplicated: boolean
}

export interface TaskCluster {
  readonly nodeName: string
  /** Whether the cluster's database can be used. */
  readonly isAvailable: boolean
  /** Throws `unavailable` while the cluster's database is unreachable. */
  requireAvailable(): void
  /**
   * Commits a transition of shared tasks to the cluster's database, and then to the store. `transition` sees the
   * current rows of all nodes. Only the tasks that it returns are kept; its other writes are rolled back.
   */
  commitShared(transition: () => Task[]): Promise<Task[]>
  /** Runs `commitTasks`, which commits to the store, while no other node can add a task. */
  runExclusively(commitTasks: () => Promise<Task[]>): Promise<Task[]>
  /** Call before the transition that finishes a shared task. Waits for the database, and uploads its changes. Returns warnings. */
  uploadResult(task: Task): Promise<string[]>
  /** Downloads the changes of the session of `task`, unless this node has its clone. */
  downloadChanges(task: Task): Promise<void>
  /** Returns the shared task that this node would take next. */
  findNextTask(canStart: (provider: string | null) => boolean): Task | undefined
  /** Takes one shared task, which is emitted as `claimed`. Never rejects. `load` is the share of slots in use. */
  claimTask(canStart: (provider: string | null) => boolean, load: number): Promise<void>
  /** Resolves to undefined if this node must accept the request itself. */
  forwardSubmission(caller: Caller, request: SubmitRequest): Promise<SubmitResult | undefined>
  forwardCancellation(caller: Caller, task: Task): Promise<void>
  /** Returns the session that replaces `sessionId`, or that id itself. */
  resolveSessionId(sessionId: string): string
  /** Returns undefined unless another node that responds is running `task`. */
  findLiveStatus(task: Task): LiveStatus | undefined
  /** Returns undefined unless the database or a node keeps `task` from continuing. */
  describeBlocker(task: Task): string | undefined
}
