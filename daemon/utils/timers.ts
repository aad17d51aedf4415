import { addAbortListener } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'

export interface WaitOptions {
  timeoutMs: number
  /** An abort has the same effect as a timeout. */
  signal?: AbortSignal
  /** Calls `listener` whenever the condition may have changed. Returns a function that unsubscribes. */
  subscribe: (listener: () => void) => () => void
}

/** Resolves to true when `isSatisfied()` returns true, and to false on timeout or abort. */
export async function waitUntil(
  isSatisfied: () => boolean,
  { timeoutMs, signal, subscribe }: WaitOptions,
): Promise<boolean> {
  if (isSatisfied()) return true
  if (timeoutMs <= 0 || signal?.aborted) return false
  const { promise, resolve, reject } = Promise.withResolvers<boolean>()
  const stopWaiting = () => resolve(false)
  using _timer = setTimeout(stopWaiting, timeoutMs)
  using _abortListener = signal && addAbortListener(signal, stopWaiting)
  const unsubscribe = subscribe(() => {
    try {
      if (isSatisfied()) resolve(true)
    } catch (error) {
      reject(error)
    }
  })
  return await promise.finally(unsubscribe)
}

/** Resolves to whether `promise` resolves within `timeoutMs`, and rethrows an earlier rejection. Does not cancel it. */
export function waitWithTimeout(promise: Promise<unknown>, timeoutMs: number): Promise<boolean> {
  const timeout = Promise.withResolvers<boolean>()
  const timer = setTimeout(timeout.resolve, Math.max(timeoutMs, 0), false)
  return Promise.race([promise.then(() => true), timeout.promise]).finally(() => clearTimeout(timer))
}

/** `setTimeout` fires immediately for a longer delay. */
export const MAX_TIMER_MS = 2 ** 31 - 1

/** Runs `action` at `time` (epoch ms, unbounded) on an unreferenced timer. Returns a function that cancels it. */
export function scheduleAt(time: number, action: () => void): () => void {
  let timer: NodeJS.Timeout
  const startTimer = () => {
    timer = setTimeout(
      () => (Date.now() >= time ? action() : startTimer()),
      Math.min(Math.max(time - Date.now(), 0), MAX_TIMER_MS),
    ).unref()
  }
  startTimer()
  return () => clearTimeout(timer)
}

/**
 * Returns a function that schedules `action`. Calls during a run or its delay coalesce into one more run.
 * `action` must not throw, and returns the delay before the next run, in ms.
 */
export function createThrottle(action: () => number | Promise<number>, isStopped: () => boolean) {
  let isRunning = false
  let isPending = false
  const runWhilePending = async () => {
    isRunning = true
    await sleep(0, undefined, { ref: false })
    while (isPending && !isStopped()) {
      isPending = false
      await sleep(await action(), undefined, { ref: false })
    }
    isRunning = false
  }
  return (): void => {
    isPending = true
    if (!isRunning) void runWhilePending()
  }
}
