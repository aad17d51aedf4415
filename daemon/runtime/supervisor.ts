import { spawn, type ChildProcess } from 'node:child_process'
import { once } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import { getErrorMessage } from '../../shared/errors.ts'
import type { Launch } from './launch.ts'
import { printNotice } from '../cli/output.ts'

/** A process that ran at least this long is restarted without backoff. */
const STABLE_UPTIME_MS = 5000
const INITIAL_DELAY_MS = 100
const MAX_DELAY_MS = 10_000
const STOP_GRACE_MS = 15_000
/** An agent can cause a restart, and send SIGUSR1 before the new process installs its handler. */
const DISABLE_INSPECTOR_FLAG = '--disable-sigusr1'

interface SupervisorOptions {
  name: string
  /** Called before each spawn. If it throws, the error is printed and the call is retried. */
  prepareLaunch: (stopSignal: AbortSignal) => Launch | Promise<Launch>
  onMessage?: (message: unknown) => void
  /** Returns true if an exit with `code` must not be followed by a restart. */
  isFinal?: (code: number) => boolean
}

/**
 * Restarts one Node process whenever it exits. Never kills a slow or unresponsive process, because it may be
 * running a task.
 */
export function createSupervisor({ name, prepareLaunch, onMessage, isFinal }: SupervisorOptions) {
  const stopController = new AbortController()
  const stopSignal = stopController.signal
  let child: ChildProcess | undefined
  let restartLoop: Promise<number | undefined> | undefined

  async function runRestartLoop(): Promise<number | undefined> {
    for (let delay = 0; !stopSignal.aborted;) {
      const startedAt = performance.now()
      let message: string
      try {
        const { command, args, cwd, env } = await prepareLaunch(stopSignal)
        stopSignal.throwIfAborted()
        // A separate process group makes Ctrl-C reach only the parent, which controls the shutdown order.
        child = spawn(command, [DISABLE_INSPECTOR_FLAG, ...args], {
          cwd,
          env,
          detached: true,
          stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
        })
        if (onMessage) child.on('message', onMessage)
        const [code, signal] = await once(child, 'exit')
        if (!signal && isFinal?.(code)) return code
        message = `${name} ${signal ? `was terminated by ${signal}` : `exited with code ${code}`}.`
      } catch (error) {
        message = getErrorMessage(error)
      }
      if (stopSignal.aborted) break
      const isStable = performance.now() - startedAt > STABLE_UPTIME_MS
      delay = isStable ? 0 : Math.min(delay * 2 || INITIAL_DELAY_MS, MAX_DELAY_MS)
      printNotice(`${message} Starting again${delay < 1000 ? '' : ` in ${Math.round(delay / 1000)} s`}.`)
      await sleep(delay, undefined, { signal: stopSignal }).catch(() => {})
    }
    return undefined
  }

  return {
    /** Resolves after `stop`, or with the first exit code that `isFinal` accepts. */
    start: () => (restartLoop = runRestartLoop()),
    sendSignal: (signal: NodeJS.Signals) => void child?.kill(signal),
    /** Resolves when the child process has exited. */
    async stop(): Promise<void> {
      stopController.abort()
      child?.kill('SIGTERM')
      child?.kill('SIGCONT')
      const killTimer = setTimeout(() => child?.kill('SIGKILL'), STOP_GRACE_MS)
      await restartLoop
      clearTimeout(killTimer)
    },
  }
}
