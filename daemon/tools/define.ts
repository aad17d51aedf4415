import type { z } from 'zod'
import type { Caller, Scope } from '../auth/caller.ts'
import type { DaemonDependencies } from '../dependencies.ts'

export interface CallOptions {
  /** Aborts when the client disconnects. It ends a wait, never a task. */
  signal: AbortSignal
  /** Aborts only when the client cancels this pending call with `notifications/cancelled`. */
  cancelled?: AbortSignal
  /** Defined if the client requested progress notifications. */
  progress?: (message: string) => void
  /** Set for a call from another node of a cluster, which is not forwarded again. */
  isForwarded?: boolean
}

export interface ToolContext extends DaemonDependencies, CallOptions {
  caller: Caller
}

export interface Tool<Input extends z.ZodObject = z.ZodObject, Output extends object = object> {
  name: string
  title: string
  /**
   * A model's only documentation. Include limits and defaults, since some clients strip them from schemas.
   * Hermes lists only the first sentence, up to 60 characters.
   */
  description: string
  scope: Scope
  /** `reads`: no side effects. `repeatable`: idempotent. `destructive`: can overwrite or delete data. */
  effect: 'reads' | { repeatable: boolean; destructive: boolean }
  /** Listed under `toolset: core`. */
  core?: boolean
  /** Optional arguments that `toolset: core` does not list. They are still accepted. */
  advancedArguments?: string[]
  /** Not listed under `resourceFirst`. */
  replacedByResource?: boolean
  /** Records each successful call in the audit log. The task layer records submission and cancellation. */
  audit?: boolean
  /**
   * What a call needs in a cluster. By default, that is the node of its `sessionId`, if it has one. `rows` are on
   * every node. `prompt` and `clone` are on the task's node. Any node can download a task's `patch`, and, if a
   * shared task's node is down, the git `objects` of its session.
   */
  needs?: 'rows' | 'prompt' | 'patch' | 'clone' | 'objects'
  /** A flat `z.strictObject`. */
  input: Input
  /** The schema of the handler's result, which `tools/list` publishes. */
  output?: z.ZodType
  /** Throws an `AppError` if the call fails. A running or failed task is a normal result. */
  handler(args: z.output<Input>, context: ToolContext): Output | Promise<Output>
}

/** The handler's result type must conform to `output`. */
export function defineTool<
  Input extends z.ZodObject,
  Output extends z.output<Schema>,
  Schema extends z.ZodType<object> = z.ZodType<object>,
>(tool: Tool<Input, Output> & { output?: Schema }): Tool<Input, Output> {
  return tool
}

export function defineReadOnlyTool<
  Input extends z.ZodObject,
  Output extends z.output<Schema>,
  Schema extends z.ZodType<object> = z.ZodType<object>,
>(tool: Omit<Tool<Input, Output>, 'scope' | 'effect' | 'audit'> & { output?: Schema }): Tool<Input, Output> {
  return { ...tool, scope: 'read', effect: 'reads' }
}
