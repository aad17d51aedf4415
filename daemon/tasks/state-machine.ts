import type { SerializedError } from '../../shared/errors.ts'
import type { TurnReport, TurnStatus } from '../../shared/turns.ts'
import type { Measurement } from '../changes/snapshot-manager.ts'
import type { Config } from '../config/schema.ts'
import type { Task, StopReason } from './task.ts'
import {
  canRetryMerge,
  canRetryVerification,
  getResumeFailure,
  MAX_MERGE_COUNT,
  MAX_OUTPUT_RETRIES,
} from './retries.ts'
import {
  buildConflictMessage,
  buildOutputFailureMessage,
  buildResumeMessage,
  buildVerifyFailureMessage,
} from './messages.ts'
import {
  countTokens,
  createFailure,
  getInterruption,
  getSetupFailure,
  getStopOutcome,
  getTurnFailure,
  getVerifyFailure,
  hasRemainingWork,
} from './outcomes.ts'
import type { CommandOutcome, TaskRecord, TaskRequest, TaskOutcome, Verification } from './documents.ts'

const DONE: TaskOutcome = { status: 'done' }
const REVIEW_WARNING =
  'Not applied automatically, because the other warnings make the verification unreliable. Review the diff first.'
const UNMEASURED_WARNING = 'Not applied automatically, because the changes could not be measured.'

/** Each effect is safe to repeat after a crash, and all but `start_turn` give an `EffectResult`. */
export type Effect =
  | { type: 'prepare_clone' }
  | { type: 'start_turn' }
  | { type: 'collect_turn'; turn: TurnStatus }
  | { type: 'abort_turn' }
  | { type: 'query_turn' }
  | { type: 'run_verify' }
  | { type: 'cancel_commands' }
  | { type: 'measure_changes' }
  | { type: 'merge_origin' }
  | { type: 'apply_changes'; measurement: Measurement }
  | { type: 'compact_session' }

export type EffectResult =
  | { type: 'clone_prepared'; setup?: CommandOutcome }
  | { type: 'turn_collected'; turn: TurnStatus; report: TurnReport }
  /** `report` is absent if dsh could not give one. */
  | { type: 'turn_aborted'; report?: TurnReport }
  | { type: 'turn_queried'; turn: TurnStatus }
  | { type: 'verify_finished'; verification: Verification; sandboxError?: SerializedError }
  | { type: 'commands_cancelled' }
  | { type: 'changes_measured'; measurement: Measurement }
  /** `tree` is the clone's content after the merge. */
  | { type: 'origin_merged'; tree: string; conflicts: string[] }
  | {
      type: 'apply_finished'
      measurement: Measurement
      outcome: 'applied' | 'origin_changed' | 'stopped' | SerializedError
    }
  | { type: 'session_compacted'; busyMessage?: string }

/** Each transition is one guarded write to the task's row. */
export type Transition =
  | { type: 'request_stop'; reason: StopReason }
  | { type: 'enter_phase'; phase: 'working' | 'verifying' | 'merging' }
  | { type: 'enter_measuring'; outcome: TaskOutcome }
  | { type: 'send_message'; message: string; isResume: boolean }
  | { type: 'finish'; outcome: TaskOutcome; measurement: Measurement }

type Action = Effect | Transition | { type: 'wait' }

interface Observation {
  request: TaskRequest
  /** Includes the results of the effects since the last transition. */
  record: TaskRecord
  config: Config
  now: number
  /** dsh's last status of the current message. Undefined while dsh is disconnected, and between messages. */
  turn?: TurnStatus
  /** Whether dsh may have received a message of this task. */
  isMessageSent: boolean
  /** The result of the last effect since the last transition. */
  result?: EffectResult
  /** Set if an effect has failed and a retry cannot help. */
  error?: SerializedError
}

/**
 * Decides the next step of a running task. Recovery needs no code of its own: after a restart there is no
 * `result`, so the stored phase selects its effect again.
 */
export function decideNextAction(task: Task, observation: Observation): Action {
  const { error, result } = observation
  if (error) return decideAfterError(task, observation, error)
  return result ? decideAfterEffect(task, observation, result) : decideForPhase(task, observation)
}

function decideForPhase(task: Task, { turn, request }: Observation): Action {
  if (task.phase === 'measuring') return { type: 'measure_changes' }
  if (task.stop) return { type: hasTurn(task) ? 'abort_turn' : 'cancel_commands' }
  if (task.kind === 'compaction') return { type: 'compact_session' }
  if (task.phase === 'preparing') return { type: 'prepare_clone' }
  if (task.phase === 'verifying') return { type: 'run_verify' }
  if (task.phase === 'merging') return { type: 'merge_origin' }
  if (!turn) return { type: 'start_turn' }
  if (turn.lost || !hasRemainingWork(turn)) return { type: 'collect_turn', turn }
  const isOverBudget = task.tokens + countTokens(turn.usage) >= (request.maxTokens ?? Infinity)
  return isOverBudget ? { type: 'request_stop', reason: 'tokens' } : { type: 'wait' }
}

function decideAfterEffect(task: Task, observation: Observation, result: EffectResult): Action {
  const { request, record, config, now, turn } = observation
  const concludeWithOutcome = (outcome: TaskOutcome) => concludeTask(task, record, outcome)
  const concludeStopped = () => concludeWithOutcome(getStopOutcome(task.stop ?? 'cancel', request, config))
  const verifyOrConclude = (): Action =>
    needsVerification(task, request, record)
      ? { type: 'enter_phase', phase: 'verifying' }
      : concludeWithOutcome(DONE)
  switch (result.type) {
    case 'clone_prepared':
      return result.setup && result.setup.exitCode !== 0
        ? concludeWithOutcome(getSetupFailure(result.setup))
        : { type: 'enter_phase', phase: request.isUpdate ? 'merging' : 'working' }

    case 'turn_collected': {
      const interruption = getInterruption(result.turn)
      const failure = interruption
        ? getResumeFailure(task, record, interruption, config, now)
        : getTurnFailure(result.report)
      if (failure) return concludeWithOutcome(failure)
      if (interruption)
        return { type: 'send_message', message: buildResumeMessage(interruption), isResume: true }
      if (!request.outputSchema || record.output) return verifyOrConclude()
      const { errors = [], count = 0 } = record.outputFailure ?? {}
      return count <= MAX_OUTPUT_RETRIES
        ? { type: 'send_message', message: buildOutputFailureMessage(errors), isResume: false }
        : concludeWithOutcome(
            createFailure('output_invalid', `the answer does not match outputSchema: ${errors.join('; ')}`),
          )
    }

    case 'verify_finished': {
      const { verification, sandboxError } = result
      if (verification.passed) return concludeWithOutcome(DONE)
      const message = buildVerifyFailureMessage(verification, hasMergedSinceLastMessage(task, record))
      return !sandboxError && canRetryVerification(task, request, record, verification.attempts)
        ? { type: 'send_message', message, isResume: false }
        : concludeWithOutcome(getVerifyFailure(verification, sandboxError, record.merge !== undefined))
    }

    // A stop that arrived after the work was complete does not change the outcome.
    case 'turn_aborted': {
      const { report } = result
      const isIncomplete =
        !report ||
        getTurnFailure(report) !== undefined ||
        report.stopped.length > 0 ||
        needsVerification(task, request, record) ||
        request.outputSchema !== undefined ||
        (turn?.state === 'ended' && hasRemainingWork(turn))
      // Only the final status includes subagents that were lost with an earlier dsh.
      return isIncomplete ? concludeStopped() : { type: 'query_turn' }
    }

    case 'turn_queried':
      return hasRemainingWork(result.turn) ? concludeStopped() : concludeWithOutcome(DONE)

    case 'commands_cancelled':
      return concludeStopped()

    case 'session_compacted':
      return result.busyMessage === undefined
        ? concludeWithOutcome(DONE)
        : concludeWithOutcome(createFailure('session_busy', `compact failed (busy): ${result.busyMessage}`))

    case 'origin_merged': {
      const { tree, conflicts } = result
      if (conflicts.length === 0)
        return tree === record.verifiedTree ? concludeWithOutcome(DONE) : verifyOrConclude()
      return canRetryMerge(task, record)
        ? { type: 'send_message', message: buildConflictMessage(conflicts), isResume: false }
        : concludeWithOutcome(
            createFailure(
              'merge_failed',
              `its work still conflicts with the origin in ${conflicts.slice(0, 10).join(', ')}`,
            ),
          )
    }

    case 'changes_measured':
      return decideAfterMeasurement(task, observation, result.measurement)

    case 'apply_finished': {
      const { outcome, measurement } = result
      if (outcome === 'applied') return { type: 'finish', outcome: DONE, measurement }
      if (
        outcome === 'stopped' ||
        (outcome === 'origin_changed' && (record.merge?.count ?? 0) < MAX_MERGE_COUNT)
      )
        return { type: 'enter_phase', phase: 'merging' }
      const reason =
        outcome === 'origin_changed'
          ? `its origin changed during each of ${MAX_MERGE_COUNT} verifications`
          : outcome.message
      return {
        type: 'finish',
        outcome: createFailure('merge_failed', `its work was not applied: ${reason}`),
        measurement,
      }
    }
  }
}

/** With `autoApply`, verified work is merged with the origin, verified again if that changed it, and then applied. */
function decideAfterMeasurement(
  task: Task,
  { request, record, config }: Observation,
  measurement: Measurement,
): Action {
  const outcome = record.verdict ?? createFailure('internal_error', 'its outcome was not recorded')
  const finishWithOutcome = (finalOutcome: TaskOutcome, ...warnings: string[]): Action => ({
    type: 'finish',
    outcome: finalOutcome,
    measurement: { ...measurement, warnings: [...warnings, ...measurement.warnings] },
  })
  if (!request.autoApply || outcome.status !== 'done') return finishWithOutcome(outcome)
  if (measurement.files === null) return finishWithOutcome(outcome, UNMEASURED_WARNING)
  if (measurement.pendingWork === undefined) return finishWithOutcome(outcome)
  // The measurement of a selector does not repeat its candidate's warnings about ignored files.
  if (measurement.pendingWork === 'needs_review' || record.tampering === 'likely')
    return finishWithOutcome(outcome, REVIEW_WARNING)
  if (task.stop) return finishWithOutcome(getStopOutcome(task.stop, request, config))
  return hasMergedSinceLastMessage(task, record)
    ? { type: 'apply_changes', measurement }
    : { type: 'enter_phase', phase: 'merging' }
}

/** Whether the origin has been merged since the agent's last message. */
function hasMergedSinceLastMessage({ attempt }: Task, { merge }: TaskRecord): boolean {
  return merge?.attempt === attempt
}

/** After a merge, the files are checked for conflict markers. */
function needsVerification(
  task: Task,
  { verify, protectedPaths = [] }: TaskRequest,
  { merge, inheritedConflicts = [] }: TaskRecord,
): boolean {
  return (
    verify !== undefined ||
    merge !== undefined ||
    inheritedConflicts.length > 0 ||
    (protectedPaths.length > 0 && task.locking !== 'none')
  )
}

/** Ends a task that cannot continue, after stopping its turn. */
function decideAfterError(task: Task, observation: Observation, error: SerializedError): Action {
  const { request, record, config, result, isMessageSent } = observation
  const failure = createFailure(error.code, error.message)
  if (task.phase === 'measuring') {
    const measurement = { files: null, warnings: [`Files were not measured: ${error.message}`] }
    return { type: 'finish', outcome: record.verdict ?? failure, measurement }
  }
  if (hasTurn(task) && isMessageSent && !result) return { type: 'abort_turn' }
  const outcome = task.stop ? getStopOutcome(task.stop, request, config) : failure
  const isReportMissing = result?.type === 'turn_aborted' && !result.report
  return concludeTask(task, record, outcome, isReportMissing)
}

function hasTurn({ phase, kind }: Task): boolean {
  return phase === 'working' && kind === 'task'
}

/** A task that cannot have written anything finishes immediately. Any other is measured first. */
function concludeTask(
  task: Task,
  record: TaskRecord,
  outcome: TaskOutcome,
  isReportMissing = false,
): Transition {
  const canHaveUsedTools = isReportMissing || (record.report?.toolCallCount ?? 0) > 0
  const hasRunOtherWrites =
    task.phase === 'merging' ||
    (record.merge ?? record.verify ?? record.inheritedConflicts ?? record.hasInputFiles) !== undefined
  return task.locking !== 'none' && (canHaveUsedTools || hasRunOtherWrites)
    ? { type: 'enter_measuring', outcome }
    : { type: 'finish', outcome, measurement: { files: [], warnings: [] } }
}
