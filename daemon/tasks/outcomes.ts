// Classifies turn and command results, and builds the error of a failed task.
import type { ErrorCode, SerializedError } from '../../shared/errors.ts'
import { getOutageKind, OUTAGE_ERROR_CODES } from '../../shared/model-requests.ts'
import type { Ending } from '../../shared/sessions.ts'
import type { TurnReport, TurnStatus, Usage } from '../../shared/turns.ts'
import type { Config } from '../config/schema.ts'
import { parseSummary } from '../utils/summary.ts'
import { formatCount, truncateEnd, truncateStart } from '../utils/text.ts'
import type { StopReason, Task } from './task.ts'
import type { CommandOutcome, TaskRequest, TaskOutcome, Verification } from './documents.ts'

/** Fits the smallest error budget of a result. `evidence.setup` has more of the output. */
const SETUP_ERROR_CHARS = 220

const ENDING_DESCRIPTIONS: Record<string, string> = {
  aborted: 'the turn was aborted in dsh',
  blocked: 'the turn was blocked: a plugin in dsh rejected its step',
  'max-tokens': "the turn ended with max-tokens: the answer reached the model's output limit",
  discarded: "the message was discarded from the session's inbox before it ran",
  error: 'the turn failed',
}

export type Interruption = 'restart of dsh' | 'a full disk'

export function createFailure(errorCode: ErrorCode, error: string): TaskOutcome {
  return { status: 'error', errorCode, error }
}

export function countTokens({ inputTokens, outputTokens, cacheReadTokens }: Usage): number {
  return inputTokens + outputTokens + cacheReadTokens
}

export function getTimeLimitMs(request: TaskRequest, config: Config): number {
  return Math.min(request.maxDurationMs ?? Infinity, config.taskTimeoutMs || Infinity)
}

/** A task waits for its subagents and goal rounds, and for background commands until the agent's summary. */
export function hasRemainingWork({ state, ending, unfinished, tail: answerTail }: TurnStatus): boolean {
  if (state !== 'ended') return true
  if (ending?.kind !== 'completed') return false
  return unfinished.subagents > 0 || unfinished.goal || (unfinished.commands > 0 && !parseSummary(answerTail))
}

/** Returns the external cause that ended a turn early, if there was one. */
export function getInterruption(turn: TurnStatus): Interruption | undefined {
  const { ending, lost } = turn
  if (ending?.kind === 'interrupted' || (lost && hasRemainingWork(turn))) return 'restart of dsh'
  return ending?.errorCode === 'disk_full' ? 'a full disk' : undefined
}

/** Returns undefined if the turn completed with an answer. */
export function getTurnFailure({
  ending,
  text,
}: Pick<TurnReport, 'ending' | 'text'>): TaskOutcome | undefined {
  if (ending.kind === 'completed')
    return text.trim() === ''
      ? createFailure('empty_answer', 'the turn completed with an empty answer')
      : undefined
  const outageKind = getOutageKind(ending)
  const errorCode = ending.errorCode ?? (outageKind ? OUTAGE_ERROR_CODES[outageKind] : 'turn_failed')
  return createFailure(errorCode, describeEnding(ending))
}

/** Along a chain of skipped tasks, each error names its own dependency and ends with the first cause. */
export function getDependencyFailure({ id, status, error, errorCode }: Task): TaskOutcome {
  const outcome =
    status === 'cancelled'
      ? 'was cancelled'
      : errorCode === 'dependency_failed'
        ? 'was skipped after a failure'
        : 'failed'
  const cause = errorCode === 'dependency_failed' ? error?.slice(error.indexOf(': ') + 2) : error
  return createFailure(
    'dependency_failed',
    `it did not run, because its dependency ${id} ${outcome}: ${truncateEnd(cause ?? 'a task was cancelled', 300)}`,
  )
}

export function getSetupFailure({ exitCode, outputTail, sandboxError }: CommandOutcome): TaskOutcome {
  const cause = sandboxError?.message ?? truncateStart(outputTail, SETUP_ERROR_CHARS)
  const message = `setup ${describeCommandFailure(exitCode)}, so the agent did not start: ${cause}`
  return createFailure(sandboxError?.code ?? 'setup_failed', message)
}

export function getVerifyFailure(
  { exitCode, attempts, problem }: Verification,
  sandboxError?: SerializedError,
  isMerged = false,
): TaskOutcome {
  if (sandboxError) return createFailure(sandboxError.code, `verify failed: ${sandboxError.message}`)
  if (problem) return createFailure('verify_failed', `verify failed: ${problem}`)
  return createFailure(
    'verify_failed',
    `verify ${describeCommandFailure(exitCode)}${isMerged ? ' on the merge with the origin' : ''}, after ${formatCount(attempts, 'attempt')}`,
  )
}

export function getStopOutcome(reason: StopReason, request: TaskRequest, config: Config): TaskOutcome {
  switch (reason) {
    case 'cancel':
      return { status: 'cancelled' }
    case 'timeout': {
      const limitMs = getTimeLimitMs(request, config)
      const setting = limitMs === request.maxDurationMs ? 'maxDurationMs' : 'taskTimeoutMs'
      return createFailure('timed_out', `timed out after ${limitMs}ms (${setting})`)
    }
    case 'forbidden':
      return createFailure(
        'forbidden',
        "stopped, because the sidecar's config no longer allows this token its directory (workspaceRoots, allowedRepositories) or its mode (maxSandbox, confinedPresets)",
      )
    case 'stalled':
      return createFailure(
        'stalled',
        `stalled: no progress, running tool or prompt for ${config.stallTimeoutMs}ms (stallTimeoutMs)`,
      )
    case 'tokens':
      return createFailure(
        'token_budget_exceeded',
        `stopped at its budget of ${request.maxTokens} tokens (maxTokens)`,
      )
  }
}

export function describeCommandFailure(exitCode: number | null): string {
  return exitCode === null ? 'was ended before it finished' : `failed with exit code ${exitCode}`
}

function describeEnding({ kind, code, message }: Ending): string {
  if (kind === 'sandbox' && message) return message
  const description = ENDING_DESCRIPTIONS[kind] ?? `the turn ended with "${kind}"`
  const text = `${description}${code ? ` (${code})` : ''}${message ? `: ${message}` : ''}`
  return code === 'TRANSPORT' || code === 'TIMEOUT'
    ? `${text.replace(/\.$/, '')}. Check that dsh can reach the model's server: the network, any proxy, and DEEPSEEK_BASE_URL where dsh starts`
    : text
}
