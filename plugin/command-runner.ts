import { existsSync } from 'node:fs'
import { join } from 'node:path'
import type { Command, CommandResult } from '../shared/commands.ts'
import { removeTree, tryListDirectory } from '../shared/files.ts'
import { getTaskStateDirectory } from '../shared/sandbox.ts'
import { logWarning, requireService } from './dsh/access.ts'
import type { Context } from './dsh/api.ts'
import { runShell } from './dsh/versions.ts'
import { RequestDeduplicator } from './request-deduplicator.ts'
import type { ProcessTracker } from './process-tracker.ts'
import { findDenialHints } from './sandbox/denial-hints.ts'
import { runInScope } from './sandbox/process-confinement.ts'
import { Sandbox, type SandboxOptions } from './sandbox/sandbox.ts'
import { Worker } from './worker.ts'
import { WorkerPool } from './worker-pool.ts'

const CANCELLED_RESULT: CommandResult = {
  exitCode: null,
  timedOut: false,
  stdout: '',
  stderr: '',
}

/** Runs the daemon's commands, each in a separate sandbox or in that of its worker. */
export class CommandRunner {
  readonly #ctx: Context
  readonly #processes: ProcessTracker
  readonly #results = new RequestDeduplicator<CommandResult>()
  readonly #running = new Map<string, { taskId?: string; abort: AbortController }>()
  readonly #home: string
  readonly #stateRoot: string
  readonly #workers = new WorkerPool((command) => this.#startWorker(command))
  #sandboxCount = 0

  constructor(ctx: Context, processes: ProcessTracker, home: string) {
    this.#home = home
    this.#stateRoot = join(home, 'sandboxes', 'commands')
    this.#ctx = ctx
    this.#processes = processes
  }

  run(command: Command): Promise<CommandResult> {
    return this.#results.run(command.id, () => this.#execute(command))
  }

  /** Starts the worker of `command` in the background, if it needs one. A later `run` reports a failure. */
  prepare(command: Command): void {
    if (command.workerRequest !== undefined) this.#workers.prepare(command).catch(() => {})
  }

  async cancel(id: string): Promise<void> {
    this.#running.get(id)?.abort.abort()
    await Promise.allSettled([this.#results.run(id, () => Promise.resolve(CANCELLED_RESULT))])
  }

  async cancelByTask(taskId: string): Promise<void> {
    const ids = [...this.#running].filter(([, command]) => command.taskId === taskId).map(([id]) => id)
    await Promise.all(ids.map((id) => this.cancel(id)))
  }

  /** Asynchronously deletes the command state directories of earlier dsh processes. */
  removeStaleState(): void {
    for (const { name } of tryListDirectory(this.#stateRoot))
      if (!name.startsWith(this.#processes.bootId)) removeTree(join(this.#stateRoot, name)).catch(logWarning)
  }

  async #execute(command: Command): Promise<CommandResult> {
    // dsh would report a missing directory as a missing sandbox executable.
    const writableRoots = command.sandbox === 'workspace-write' ? [command.writableRoot] : []
    const missingDirectory = [command.workdir, ...writableRoots].find((directory) => !existsSync(directory))
    if (missingDirectory !== undefined)
      throw new Error(`Working directory does not exist: ${missingDirectory}`)
    const abort = new AbortController()
    this.#running.set(command.id, { taskId: command.taskId, abort })
    try {
      const { policy, sandbox: mode } = command
      if (command.workerRequest !== undefined) return await this.#workers.run(command, abort.signal)
      return await (policy && mode !== 'danger-full-access'
        ? this.#runInSandbox(command, { policy, mode }, abort.signal)
        : this.#runWithProcessCleanup(command, abort.signal))
    } catch (error) {
      if (abort.signal.aborted) return CANCELLED_RESULT
      throw error
    } finally {
      this.#running.delete(command.id)
    }
  }

  /** Returns the paths of a new state directory, which is created on first use. */
  #allocateState() {
    const stateDirectory = join(this.#stateRoot, `${this.#processes.bootId}-${++this.#sandboxCount}`)
    const removeState = () => void removeTree(stateDirectory).catch(logWarning)
    return { stateDirectory, spillDirectory: join(stateDirectory, 'spill'), removeState }
  }

  #createSandbox(
    options: Pick<SandboxOptions, 'policy' | 'mode'>,
    taskId: string | undefined,
    onError: SandboxOptions['onError'],
  ) {
    const { stateDirectory, spillDirectory, removeState } = this.#allocateState()
    const taskDirectory = taskId ? getTaskStateDirectory(this.#home, taskId) : stateDirectory
    const sandbox = new Sandbox({ ...options, stateDirectory, spillDirectory, taskDirectory, onError })
    return { sandbox, spillDirectory, stopSandbox: () => sandbox.stop().finally(removeState) }
  }

  async #startWorker({ script, env, policy, writableRoot }: Command): Promise<Worker> {
    const argv = ['bash', '--norc', '-c', script]
    const mode = 'workspace-write'
    if (!policy) {
      const owner = `worker/${++this.#sandboxCount}`
      const confined = await runInScope({}, () =>
        requireService(this.#ctx, 'sandbox').confine(argv, { mode, workspaceRoot: writableRoot }),
      )
      const worker = new Worker(confined.argv, { ...env, ...this.#processes.getMarkerEnvironment(owner) })
      worker.exited.then(() => this.#processes.killByOwner(owner)).catch(logWarning)
      return worker
    }
    const { sandbox, stopSandbox } = this.#createSandbox({ policy, mode }, undefined, ({ message }) =>
      logWarning(message),
    )
    try {
      await sandbox.start()
      const worker = new Worker(sandbox.wrapCommand(argv, '/'), { ...policy.environment, ...env })
      worker.exited.then(stopSandbox).catch(logWarning)
      return worker
    } catch (error) {
      await stopSandbox()
      throw error
    }
  }

  async #runInSandbox(
    command: Command,
    options: Pick<SandboxOptions, 'policy' | 'mode'>,
    signal: AbortSignal,
  ): Promise<CommandResult> {
    let sandboxError: CommandResult['sandboxError']
    const { sandbox, spillDirectory, stopSandbox } = this.#createSandbox(
      options,
      command.taskId,
      (error) => (sandboxError = error),
    )
    const runCommand = async () => {
      await sandbox.start()
      return runInScope({ sandbox, spillDirectory, getSandbox: () => sandbox }, () =>
        this.#runShell(command, signal),
      )
    }
    const [outcome] = await Promise.allSettled([runCommand()])
    const { warnings } = await stopSandbox()
    if (outcome.status === 'rejected' && !sandboxError) throw outcome.reason
    const result = outcome.status === 'fulfilled' ? outcome.value : CANCELLED_RESULT
    if (sandboxError) return { ...result, exitCode: null, sandboxError, sandboxHints: warnings }
    const errors = result.exitCode === 0 ? '' : `${result.stdout}\n${result.stderr}`
    return { ...result, sandboxHints: [...warnings, ...findDenialHints(sandbox, errors).values()] }
  }

  /** dsh's sandbox has no PID namespace, so orphan processes are found by an environment marker. */
  async #runWithProcessCleanup(command: Command, signal: AbortSignal): Promise<CommandResult> {
    const owner = `command/${command.id}`
    const { spillDirectory, removeState } = this.#allocateState()
    try {
      return await runInScope({ spillDirectory }, () =>
        this.#runShell(command, signal, this.#processes.getMarkerEnvironment(owner)),
      )
    } finally {
      await this.#processes.killByOwner(owner).finally(removeState)
    }
  }

  async #runShell(command: Command, signal: AbortSignal, dshEnv?: object): Promise<CommandResult> {
    const { exitCode, timedOut, aborted, stdout, stderr } = await runShell(this.#ctx, {
      command: command.script,
      workdir: command.workdir,
      sandboxPolicy: { mode: command.sandbox, workspaceRoot: command.writableRoot },
      // dsh sets NO_COLOR, which fails the tests of projects that format terminal output. TERM=dumb remains.
      env: { NO_COLOR: undefined, ...command.env },
      dshEnv,
      timeoutMs: command.timeoutMs,
      signal,
    })
    return {
      // A script can trap the signal and exit with 0.
      exitCode: timedOut || aborted ? null : exitCode,
      timedOut,
      stdout: stdout.text,
      stderr: stderr.text,
    }
  }
}
