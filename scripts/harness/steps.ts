// Steps of the scripted model. Each step answers one request.

export interface Message {
  role: 'system' | 'user' | 'assistant' | 'tool'
  content: string
  tool_calls?: { function: { name: string; arguments: string } }[]
}

export interface ModelRequest {
  kind: 'turn' | 'title' | 'compaction'
  sessionId: string
  model: string
  /** Names of the available tools. */
  tools: string[]
  messages: Message[]
  /** Every message's text, joined. */
  text: string
  /** Tool results of the previous step. */
  toolResults: string[]
  /** The marker of the selected script; `step` is the index of its current step. */
  marker: string | undefined
  step: number
  body: Record<string, unknown>
  headers: Record<string, string | string[] | undefined>
}

export interface Reply {
  text?: string
  reasoning?: string
  calls?: { name: string; args: object }[]
  stream?: { tokens: number; perSecond: number }
  /** Keeps the response open after its streamed tokens. */
  openUntil?: Promise<unknown>
  error?: { status: number; message: string; retryAfterSeconds?: number }
  /** `reset` destroys the connection before the response. `close` ends the stream after its text. */
  disconnect?: 'reset' | 'close'
  /** `input` excludes cached tokens, as in dsh's reports. */
  usage?: { input: number; output: number; cached?: number; reasoning?: number }
  /** The API's `finish_reason`, such as `length`. */
  finish?: string
}

export type Step = Reply | ((request: ModelRequest) => Reply | Promise<Reply>)

export const say = (text: string): Reply => ({ text })

/** A final answer that ends in the summary line. */
export function summary(
  fields: { changes?: unknown; verification?: unknown; leftovers?: unknown } = {},
  text = 'Done.',
): Reply {
  return say(`${text}\n${JSON.stringify({ changes: '', verification: '', leftovers: '', ...fields })}`)
}

export const tool = (name: string, args: object): Reply => ({ calls: [{ name, args }] })

/** Several tool calls in one step. */
export const combineToolCalls = (...steps: Reply[]): Reply => ({
  calls: steps.flatMap((step) => step.calls ?? []),
})

export const bash = (command: string, extraArgs: object = {}) =>
  tool('bash', { command, description: 'Run a command', ...extraArgs })

/** A command that asks for approval to leave the sandbox. */
export const escalate = (command: string, mode = 'danger-full-access') =>
  bash(command, { sandbox_permissions: mode, justification: 'The task needs it.' })

export const read = (path: string) => tool('read', { file_path: path })

export const write = (path: string, content: string) => tool('write', { file_path: path, content })

/** dsh rejects an edit to a file that the agent has not read. */
export const edit = (path: string, oldText: string, newText: string) =>
  tool('edit', { file_path: path, old_string: oldText, new_string: newText })

/** One question, with the id `q1`. */
export const ask = (question: string, ...labels: string[]) =>
  tool('ask_user_question', {
    questions: [
      { id: 'q1', question, ...(labels.length > 0 && { options: labels.map((label) => ({ label })) }) },
    ],
  })

/** `prompt` is another `model.task(...)`. It runs in the background, unless `run_in_background` is false. */
export const subagent = (prompt: string, extraArgs: object = {}) =>
  tool('subagent', { description: 'Part of the task', prompt, ...extraArgs })

export const stream = (tokens: number, perSecond = Infinity): Reply => ({ stream: { tokens, perSecond } })

export const createEmptyReply = (): Reply => ({})

/** Repeats for as long as the request is retried, since a failed request adds nothing to the conversation. */
export const createHttpError = (status: number, message = 'Scripted failure'): Reply => ({
  error: { status, message },
})

/** One reply for each way in which a provider can be unavailable. */
export const PROVIDER_FAULTS = {
  unauthorized: createHttpError(401, 'Authentication Fails'),
  'empty account': createHttpError(402, 'Insufficient Balance'),
  'rate limit': { error: { status: 429, message: 'Rate limit reached', retryAfterSeconds: 1 } },
  'server error': createHttpError(503, 'Server overloaded'),
  'network error': { disconnect: 'reset' },
  'cut stream': { text: 'The first half', disconnect: 'close' },
  'insufficient resources': { text: 'The first half', finish: 'insufficient_system_resource' },
} satisfies Record<string, Reply>

/** A barrier between two steps of a script: blocks the next step until `release()`. */
export class Barrier {
  readonly #reached = Promise.withResolvers<ModelRequest>()
  readonly #released = Promise.withResolvers<void>()
  /** Resolves with the first request that reaches the barrier. */
  readonly reached = this.#reached.promise
  /** Number of requests that have reached the barrier. */
  requestCount = 0
  readonly release = () => this.#released.resolve()

  waitForRelease(request: ModelRequest): Promise<void> {
    this.requestCount++
    this.#reached.resolve(request)
    return this.#released.promise
  }
}

export const hold = () => new Barrier()
