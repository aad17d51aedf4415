import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { createInterface } from 'node:readline'
import type { CommandResult } from '../shared/commands.ts'

/** How long a worker may take to respond to a cancellation before it is killed. */
const CANCEL_TIMEOUT_MS = 30_000
const MAX_STDERR_CHARS = 2000

type Response = Pick<CommandResult, 'exitCode' | 'stdout' | 'stderr'>

/**
 * A process that handles concurrent requests. It reads the lines `ID PAYLOAD`, and `ID` alone to cancel one.
 * It writes one line `ID PAYLOAD` for each request, cancelled or not.
 */
export class Worker {
  readonly exited: Promise<void>
  readonly #child
  readonly #pending = new Map<string, (response: Response) => void>()
  #requestCount = 0
  #exit: Response | undefined

  constructor([executable = '', ...args]: string[], env: Record<string, string>) {
    const child = (this.#child = spawn(executable, args, { env, cwd: '/', detached: true }))
    let stderr = ''
    child.stderr
      .setEncoding('utf8')
      .on('data', (text: string) => (stderr = (stderr + text).slice(-MAX_STDERR_CHARS)))
    child.stdin.on('error', () => {})
    createInterface({ input: child.stdout }).on('line', (line) => {
      const [id = ''] = line.split(' ', 1)
      this.#pending.get(id)?.({ exitCode: 0, stdout: line.slice(id.length + 1), stderr: '' })
    })
    this.exited = once(child, 'close')
      .catch((error: Error) => (stderr = error.message))
      .then(() => {
        this.#exit = { exitCode: null, stdout: '', stderr }
        for (const resolve of this.#pending.values()) resolve(this.#exit)
      })
  }

  async request(payload: string, signal: AbortSignal): Promise<Response> {
    signal.throwIfAborted()
    if (this.#exit) return this.#exit
    const id = String(++this.#requestCount)
    let killTimer: NodeJS.Timeout | undefined
    const cancelRequest = () => {
      this.#child.stdin.write(`${id}\n`)
      killTimer = setTimeout(() => this.kill(), CANCEL_TIMEOUT_MS)
    }
    signal.addEventListener('abort', cancelRequest)
    this.#child.stdin.write(`${id} ${payload}\n`)
    const response = await new Promise<Response>((resolve) => this.#pending.set(id, resolve))
    signal.removeEventListener('abort', cancelRequest)
    clearTimeout(killTimer)
    this.#pending.delete(id)
    return response
  }

  kill(): void {
    try {
      if (!this.#exit) process.kill(-Number(this.#child.pid), 'SIGKILL')
    } catch {
      // It has exited already.
    }
  }
}
