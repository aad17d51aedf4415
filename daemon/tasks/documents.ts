import { z } from 'zod'
import type { Result } from '../../shared/bridge.ts'
import { SerializedError, type ErrorCode } from '../../shared/errors.ts'
import type { ModelChoice, SessionMode } from '../../shared/sessions.ts'
import type { TurnReport } from '../../shared/turns.ts'
import type { Grant } from '../auth/caller.ts'
import type { Summary } from '../utils/summary.ts'
import type { InputFile } from '../git-helper/input-files.ts'
import type { VerifyOutputs } from '../changes/change-warnings.ts'
import type { Measurement } from '../changes/snapshot-manager.ts'
import type { ChangedFile, GitEvidence } from '../changes/types.ts'
import type { ProjectRequest } from '../project/resolver.ts'
import type { ModelRequest } from '../sessions/models.ts'
import type { FileArgument } from './input-files.ts'
import type { ModeRequest } from './modes.ts'
import type { JsonSchema } from './output-schema.ts'

/** The arguments that decide which session a task runs in. */
export interface SessionRequest extends ModelRequest, ModeRequest, ProjectRequest {
  sessionId?: string
  newSession?: boolean
  dependsOn?: string[]
}

/**
 * `task` reuses the directory's session with the same model and mode. `message` reuses the directory's latest
 * session, unless the request specifies a mode.
 */
export type SubmitKind = 'task' | 'message'

export interface Submission
  extends
    SessionRequest,
    Omit<TaskRequest, 'grant' | 'switchModel' | 'sessionSetup' | 'isSelector' | 'placement'> {
  task: string
  context?: string
  title?: string
  idempotencyKey?: string
  files?: FileArgument[]
  candidates?: number
  node?: string
}

/** Where a shared task runs, and what its clone starts from. */
export interface Placement {
  preferredNode?: string
  /** The commit of the task's `ref` at its submission. */
  originCommit?: string
  /** The tasks of the sessions that the task's session replaces, oldest first. Its clone inherits their work. */
  predecessorIds: string[]
  /** The sessions that it replaces. */
  previousSessionIds: string[]
  /** The nodes that were lost while they had the task. */
  lostNodes: string[]
}

/** The parameters of a task. They do not change while it runs. */
export interface TaskRequest {
  /** The caller's permissions, which are validated again at dispatch. */
  grant: Grant
  /** The model that an existing session switches to when the task starts. */
  switchModel?: Partial<ModelChoice>
  verify?: string
  verifyRetries?: number
  /** Normalised globs. */
  protectedPaths?: string[]
  setup?: string
  setupCacheKey?: string[]
  /** The last `setup` of the session, which runs again when a merge changes the dependencies. */
  sessionSetup?: { command: string; cacheKey?: string[] }
  copyFiles?: string[]
  autoApply?: boolean
  /** Set by `task_update`: the task starts with a merge, and sends a message only if that needs the agent. */
  isUpdate?: boolean
  /** Set for a task with `candidates`, which is an update of the best one. */
  isSelector?: boolean
  outputSchema?: JsonSchema
  questions?: 'ask' | 'never'
  maxTokens?: number
  maxDurationMs?: number
  /** Set for a shared task. */
  placement?: Placement
}

export const Verification = z.object({
  /** Empty if the task has only `protectedPaths` or conflicts to check. */
  command: z.string(),
  exitCode: z.number().nullable(),
  passed: z.boolean(),
  attempts: z.number(),
  outputTail: z.string(),
  /** Set if the files failed a check, whatever the command does. It follows "verify failed:". */
  problem: z.string().optional(),
  /** The files that the command changed, and the agent did not. */
  changedFiles: z.array(z.string()).optional(),
})
export type Verification = z.infer<typeof Verification>

/** The last merge of the origin into a task's clone. */
export interface MergeRecord {
  /** The number of the task's merges. */
  count: number
  /** The task's `attempt` at that time. */
  attempt: number
  /** The number of messages, other than resumes, before the task's first merge. */
  earlierMessageCount: number
  originTree: string
}

export const CommandOutcome = Verification.pick({ command: true, exitCode: true, outputTail: true }).extend({
  sandboxError: SerializedError.optional(),
})
export type CommandOutcome = z.infer<typeof CommandOutcome>

export interface TaskOutcome {
  status: 'done' | 'error' | 'cancelled'
  error?: string
  errorCode?: ErrorCode
}

/** The accumulated results of a task's messages. Final once the task has finished. */
export interface TaskRecord {
  model?: ModelChoice
  mode?: SessionMode
  report?: Omit<TurnReport, 'text'>
  summary?: Summary
  /** The end of the answer, so that formatting a result does not read the full text. */
  answerTail?: string
  answerChars?: number
  /** Set only if `setup` failed. */
  setup?: CommandOutcome
  verify?: Verification
  /** The files that the last verification passed on. */
  verifiedTree?: string
  verifyOutputs?: VerifyOutputs
  merge?: MergeRecord
  /** The resumes that followed a restart of dsh during a provider outage. They do not count against `maxResumes`. */
  outageResumeCount?: number
  git?: GitEvidence
  tampering?: Measurement['tampering']
  /** Set once the work of the task's dependencies is in its clone. */
  inheritedConflicts?: string[]
  /** Set if `files` were written into the task's clone, where they are part of its changes. */
  hasInputFiles?: boolean
  /** The selected candidate. */
  bestId?: string
  output?: { value: unknown }
  /** The last answer that did not match `outputSchema`, and the number of such answers. */
  outputFailure?: { errors: string[]; count: number }
  /** The outcome, stored before the `measuring` phase so that a later event cannot change it. */
  verdict?: TaskOutcome
  /** Set if the daemon or dsh was unavailable between the end of the turn and the measurement. */
  late?: boolean
  /** Null if the measurement failed. */
  files?: ChangedFile[] | null
  warnings?: string[]
  compaction?: Result<'session.compact'>
}

/** The rows of `job_texts`, which are encrypted with `queuePersistKey`. */
export interface TaskDocuments {
  request: TaskRequest
  /** Absent for a candidate, and for a task of schema 6 or earlier. */
  submission: { arguments: Submission; submitKind: SubmitKind }
  /** The message of the current attempt. */
  message: string
  /** The `files` that remain to be written before the first message. */
  inputFiles: InputFile[]
  record: TaskRecord
  /** The agent's full output text. */
  answer: string
  /** The number of the agent's questions that no one answered within `promptTimeoutMs`. */
  expiredQuestionCount: number
}
