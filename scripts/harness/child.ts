import { spawn, type ChildProcess } from 'node:child_process'
import type { Launch } from '../../daemon/runtime/launch.ts'
import { followStream } from './output.ts'
import { waitUntil } from './system.ts'

const MAX_LOG_LENGTH = 1 << 20

/** A restartable child process with captured output. */
export class ManagedProcess {
  /** Resolves with the exit code or signal of the current process. */
  exited: Promise<number | string | null> = Promise.resolve(null)
  #process: ChildProcess | undefined
  #log = ''
  readonly #flushCallbacks: (() => void)[] = []
  readonly name: string

  constructor(name: string) {
    this.name = name
  }

  /** The last MAX_LOG_LENGTH characters of output across restarts, including data still in the pipes. */
  get log(): string {
    for (const flush of this.#flushCallbacks) flush()
    return this.#log
  }

  set log(text: string) {
    for (const flush of this.#flushCallbacks) flush()
    this.#log = text
  }

  get pid(): number | undefined {
    return this.#process?.pid
  }

  get isRunning(): boolean {
    return this.#process?.exitCode === null && this.#process.signalCode === null
  }

  spawn({ command, args, cwd, env }: Launch): ChildProcess {
    if (this.isRunning) throw new Error(`${this.name} is already running`)
    // The child exits when the IPC channel closes, so a killed test run leaves no orphans.
    const child = spawn(command, args, { cwd, env, stdio: ['ignore', 'pipe', 'pipe', 'ipc'] })
    for (const pipe of [child.stdout, child.stderr]) {
      if (pipe)
        this.#flushCallbacks.push(
          followStream(pipe, (text) => (this.#log = (this.#log + text).slice(-MAX_LOG_LENGTH))),
        )
    }
    this.exited = new Promise((resolve) => child.once('exit', (code, signal) => resolve(code ?? signal)))
    return (this.#process = child)
  }

  /** Rejects with the captured output on timeout, or if the process exits first. */
  async waitUntil<T>(predicate: () => T | Promise<T>, description: string) {
    try {
      return await waitUntil(() => {
        if (!this.isRunning) throw new Error(`${this.name} exited before ${description}`)
        return predicate()
      }, description)
    } catch (error) {
      throw new Error(`${(error as Error).message}. Output of ${this.name}:\n${this.log}`)
    }
  }

  /** Sends `signal` without waiting for an exit. */
  sendSignal(signal: NodeJS.Signals): void {
    this.#process?.kill(signal)
  }

  /** Sends `signal` and waits for the exit. */
  kill(signal: NodeJS.Signals = 'SIGKILL') {
    this.sendSignal(signal)
    this.sendSignal('SIGCONT')
    return this.exited
  }

  /** Sends SIGTERM, then SIGKILL after 8 s. */
  async stop(): Promise<void> {
    const killTimer = setTimeout(() => this.sendSignal('SIGKILL'), 8000)
    await this.kill('SIGTERM')
    clearTimeout(killTimer)
  }
}
