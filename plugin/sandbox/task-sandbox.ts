import { join } from 'node:path'
import type { SerializedError } from '../../shared/errors.ts'
import type { Hints } from './denial-hints.ts'
import { Sandbox, type ConfinedMode, type SandboxOptions, type StopReport } from './sandbox.ts'

type TaskSandboxOptions = Pick<SandboxOptions, 'policy' | 'stateDirectory' | 'spillDirectory'>

/**
 * The sandbox that a task's agent and subagents share. A second one exists only if the mode changes during
 * the task, as when a `read-only` agent gets an approval for `workspace-write`.
 */
export class TaskSandbox {
  /** Why the task cannot continue: its sandbox did not start, exceeded a limit or died. */
  error: SerializedError | undefined
  /** True once a command has run with full access, so that `stop` may not reach all of the task's processes. */
  hasUnconfinedProcess = false
  readonly hints: Hints = new Map()
  readonly #sandboxes = new Map<ConfinedMode, Sandbox>()
  readonly #options: TaskSandboxOptions
  readonly #onError: () => void
  #isStopped = false

  constructor(options: TaskSandboxOptions, onError: () => void) {
    this.#options = options
    this.#onError = onError
  }

  getSandbox(mode: ConfinedMode): Sandbox {
    const sandbox =
      this.#sandboxes.get(mode) ??
      new Sandbox({
        ...this.#options,
        mode,
        stateDirectory: join(this.#options.stateDirectory, mode),
        taskDirectory: this.#options.stateDirectory,
        onError: (error) => {
          this.error ??= error
          this.#onError()
        },
      })
    this.#sandboxes.set(mode, sandbox)
    if (this.#isStopped) void sandbox.stop()
    return sandbox
  }

  /** Kills all processes. The warnings include the hints that tool calls have given. */
  async stop(): Promise<StopReport> {
    this.#isStopped = true
    const reports = await Promise.all([...this.#sandboxes.values()].map((sandbox) => sandbox.stop()))
    return {
      commandLines: [...new Set(reports.flatMap(({ commandLines }) => commandLines))],
      warnings: [...reports.flatMap(({ warnings }) => warnings), ...this.hints.values()],
    }
  }
}
