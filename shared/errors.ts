import { z } from 'zod'

/** Error codes of calls. They are public and stable: docs/errors.md is generated from these tables. */
export const CALL_ERRORS = {
  invalid_input: 'An argument or setting is not valid.',
  not_found: 'The resource does not exist, or this token cannot see it.',
  forbidden: "The token's scopes, roots or sandbox limit do not allow the call.",
  conflict: 'The call conflicts with the current state of a task, session or directory.',
  limit_exceeded: 'A configured limit is reached. The message names its key.',
  session_busy: 'The session is running a turn or a compaction.',
  session_idle: 'The call needs a running turn, and the session has none.',
  unavailable: 'The daemon or a service that it needs is not available. The call can be repeated later.',
  dsh_unavailable: 'dsh is not connected. The call can be repeated later.',
  dsh_unsupported: 'This dsh version or profile lacks a service that the call needs.',
  disk_full: "dsh's disk is full. The call can be repeated when there is space.",
  operation_failed: 'dsh, git or the operating system reported an error, which the message quotes.',
  internal_error: "A bug in the sidecar. The daemon's log has the cause.",
}

/** Error codes of tasks with the status `error`. A task can also fail with a code of `CALL_ERRORS`. */
export const TASK_ERRORS = {
  dependency_failed: 'A task in `dependsOn` failed or was cancelled, or its work was discarded or reverted.',
  clone_failed: 'The clone of an isolated task could not be created.',
  session_open_failed: 'dsh could not open the session. The task can be submitted again in a new session.',
  setup_failed: 'The `setup` command failed, so the agent did not start.',
  verify_failed:
    'The `verify` command still failed after the last retry, or a protected path was still changed.',
  merge_failed: 'The origin could not be merged into the clone, or `autoApply` could not apply the result.',
  sandbox_failed: 'The sandbox could not start, or exited unexpectedly.',
  resource_limit_exceeded: 'The task exceeded `maxTaskMemoryBytes` or `maxTaskProcesses`.',
  timed_out: 'The task exceeded `maxDurationMs` or `taskTimeoutMs`.',
  stalled: 'The agent made no progress for `stallTimeoutMs`.',
  token_budget_exceeded: 'The task exceeded `maxTokens`.',
  interrupted: 'dsh stopped during the task, and `maxResumes` or `resumeWindowMs` did not allow a resume.',
  model_auth_failed: 'dsh had no valid API key for the model provider for `providerRetryWindowMs`.',
  model_quota_exceeded: "The model provider's account had no credit for `providerRetryWindowMs`.",
  model_unavailable:
    'The model provider was failing, rate-limited or unreachable for `providerRetryWindowMs`.',
  output_invalid: 'The final answer still did not match `outputSchema` after the last retry.',
  empty_answer: 'The turn completed without any text.',
  turn_failed: 'The turn ended with another error, or was aborted in dsh.',
}

const DESCRIPTIONS = { ...CALL_ERRORS, ...TASK_ERRORS }

export const ErrorCode = z.enum(Object.keys(DESCRIPTIONS) as (keyof typeof DESCRIPTIONS)[])
export type ErrorCode = z.infer<typeof ErrorCode>

/** The wire format of an `AppError` on the bridge. */
export const SerializedError = z.object({ code: ErrorCode, message: z.string() })
export type SerializedError = z.infer<typeof SerializedError>

/**
 * Literal text, or text that the CLI presents in its own way: the name of a tool or argument, which it replaces
 * with a command or flag, or the fix for the error, which `doctor` prints separately.
 */
export type MessagePart = string | { kind: 'apiName' | 'fix'; text: string }
export type Message = string | MessagePart[]

/** The `_meta` key under which a tool error gives the CLI its `messageParts`. */
export const MESSAGE_PARTS_KEY = 'dsh-sidecar/messageParts'

export function apiName(name: string): Message {
  return [{ kind: 'apiName', text: name }]
}

export function appendFix(cause: string, fix: string): Message {
  return [`${cause} `, { kind: 'fix', text: fix }]
}

/** A template tag for a message that contains an `apiName`. */
export function buildMessage(literals: TemplateStringsArray, ...values: (Message | number)[]): MessagePart[] {
  return literals.flatMap((literal, index) => {
    const value = values[index] ?? []
    return [literal, ...(Array.isArray(value) ? value : [String(value)])]
  })
}

export function renderMessage(parts: MessagePart[], renderName = (name: string) => name): string {
  const renderPart = (part: MessagePart) => {
    if (typeof part === 'string') return part
    return part.kind === 'apiName' ? renderName(part.text) : part.text
  }
  return parts.map(renderPart).join('')
}

/**
 * An expected failure. Code branches on `code`, never on `message`, which names the cause and the next step
 * and is shown to the caller unchanged. Any other error is a bug, and is logged and masked.
 */
export class AppError extends Error {
  readonly code: ErrorCode
  /** Fields of a tool result in addition to `error` and `errorCode`. */
  readonly details: object
  readonly messageParts: MessagePart[]

  constructor(code: ErrorCode, message: Message, details: object = {}) {
    const messageParts = [message].flat()
    super(renderMessage(messageParts))
    this.messageParts = messageParts
    this.code = code
    this.details = details
  }
}

/** The JSON of an error in a tool's response, in the `data` of a JSON-RPC error, and in the CLI's `--json`. */
export function getErrorFields({ details, message, code }: AppError) {
  return { ...details, error: message, errorCode: code }
}

export function hasErrorCode(error: unknown, ...codes: ErrorCode[]): error is AppError {
  return error instanceof AppError && codes.includes(error.code)
}

export function getErrorMessage(error: unknown): string {
  return error instanceof Error ? error.message : String(error)
}

/** Returns the `code` of a system error, such as `ENOENT`. */
export function getErrno(error: unknown): string | undefined {
  return error instanceof Error ? (error as { code?: string }).code : undefined
}
