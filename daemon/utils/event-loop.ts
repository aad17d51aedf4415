import { setImmediate as waitForNextIteration } from 'node:timers/promises'
import pLimit from 'p-limit'

const TIME_SLICE_MS = 10

const queue = pLimit(1)
/** Undefined until the first call in an iteration of the event loop. */
let sliceStartedAt: number | undefined

/**
 * Await before synchronous work that many callers can start at once. Resolves in call order: immediately until
 * the callers have used `TIME_SLICE_MS`, and then after the event loop has processed I/O.
 */
export function yieldIfBusy(): Promise<void> {
  return queue(async () => {
    if (performance.now() - (sliceStartedAt ?? Infinity) > TIME_SLICE_MS) await waitForNextIteration()
    if (sliceStartedAt !== undefined) return
    sliceStartedAt = performance.now()
    setImmediate(() => (sliceStartedAt = undefined))
  })
}
