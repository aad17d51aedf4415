import { z } from 'zod'
import { SerializedError } from './errors.ts'
import { SandboxPolicy } from './sandbox.ts'
import { Sandbox } from './sessions.ts'

/** A shell script that runs in a sandbox of its own, with no approval and no log event. */
export const Command = z.object({
  /** A repeated `id` joins the first run or returns its result. Each dsh process caches the last 512 results. */
  id: z.string(),
  /** The first `turn.stop` of one of this task's messages cancels it. A repeated stop does not. */
  taskId: z.string().optional(),
  script: z.string(),
  /**
   * Makes `script` a long-lived process, which commands with the same script, environment and sandbox share.
   * This line is sent to it, and the result's `stdout` is its response. `plugin/worker.ts` has the protocol.
   */
  workerRequest: z.string().optional(),
  workdir: z.string(),
  sandbox: Sandbox,
  /** Without `policy`, the one directory that dsh's own sandbox lets `workspace-write` write. */
  writableRoot: z.string(),
  policy: SandboxPolicy.optional(),
  env: z.record(z.string(), z.string()).optional(),
  /** dsh's maximum is 600,000. */
  timeoutMs: z.number(),
})
export type Command = z.infer<typeof Command>

export const CommandResult = z.object({
  /** Null if a signal, the timeout or a cancellation ended the command. */
  exitCode: z.number().nullable(),
  timedOut: z.boolean(),
  stdout: z.string(),
  stderr: z.string(),
  /** Set if the sandbox did not start, or killed the command at a resource limit. */
  sandboxError: SerializedError.optional(),
  /** The accesses that the sandbox denied or reverted, each with the setting that would allow it. */
  sandboxHints: z.array(z.string()).optional(),
})
export type CommandResult = z.infer<typeof CommandResult>
