import { AsyncLocalStorage } from 'node:async_hooks'
import { spawn } from 'node:child_process'
import { once } from 'node:events'

const MAX_STDERR_CHARS = 1500

/** Aborts the processes of the current request. */
export const requestSignal = new AsyncLocalStorage<AbortSignal>()

/** Nothing was changed, because `paths` cannot be merged or written. */
export class ConflictError extends Error {
  readonly paths: string[]

  constructor(paths: string[]) {
    super('there are conflicts')
    this.paths = paths
  }
}

export interface ProcessOptions {
  cwd?: string
  env?: NodeJS.ProcessEnv
  /** A string is encoded as latin1, like the output of `Git.run`. */
  input?: string | Buffer
  /** Exit codes other than 0 that are not a failure. */
  allowedExitCodes?: number[]
  /** Above this output size, the process is killed and a `RangeError` is thrown. */
  maxBytes?: number
}

/** Resolves to the standard output. Rejects with the standard error as its message. */
export async function runProcess(executable: string, args: string[], options: ProcessOptions = {}) {
  const { cwd = '/', env, input, allowedExitCodes = [], maxBytes = Infinity } = options
  const signal = requestSignal.getStore()
  signal?.throwIfAborted()
  const child = spawn(executable, args, { cwd, env, detached: true })
  const killProcessGroup = () => {
    try {
      process.kill(-Number(child.pid), 'SIGKILL')
    } catch {
      // It has exited already.
    }
  }
  const chunks: Buffer[] = []
  let byteCount = 0
  let stderr = ''
  child.stdout.on('data', (chunk: Buffer) =>
    (byteCount += chunk.length) > maxBytes ? killProcessGroup() : chunks.push(chunk),
  )
  child.stderr
    .setEncoding('utf8')
    .on('data', (text: string) => (stderr = (stderr + text).slice(-MAX_STDERR_CHARS)))
  child.stdin.on('error', () => {}).end(typeof input === 'string' ? Buffer.from(input, 'latin1') : input)
  signal?.addEventListener('abort', killProcessGroup)
  const [exitCode] = (await once(child, 'close').finally(() =>
    signal?.removeEventListener('abort', killProcessGroup),
  )) as [number]
  signal?.throwIfAborted()
  if (byteCount > maxBytes) throw new RangeError(`its output exceeds ${maxBytes} bytes`)
  if (exitCode !== 0 && !allowedExitCodes.includes(exitCode))
    throw new Error(stderr.trim() || `${executable} exited with ${exitCode ?? child.signalCode}`)
  return Buffer.concat(chunks)
}

/** Runs `operation`, whose processes are killed when `signal` or the current request aborts. */
export function runWithSignal<Value>(signal: AbortSignal, operation: () => Value): Value {
  return requestSignal.run(AbortSignal.any([signal, requestSignal.getStore() ?? signal]), operation)
}

export async function runWithTimeout<Value>(timeoutMs: number, operation: () => Promise<Value>) {
  const controller = new AbortController()
  using _timer = setTimeout(
    () => controller.abort(new Error(`it timed out after ${timeoutMs / 1000} s`)),
    timeoutMs,
  )
  return await runWithSignal(controller.signal, operation)
}
