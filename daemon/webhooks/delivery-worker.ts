import { setTimeout as sleep } from 'node:timers/promises'
import type { Logger } from '../utils/log.ts'
import { waitUntil } from '../utils/timers.ts'
import type { Store } from '../database/store.ts'
import type { Delivery, Outbox } from './outbox.ts'
import { postSignedWebhook, type Failure } from './signed-request.ts'
import type { Receiver } from './receivers.ts'

const INITIAL_DELAY_MS = 500
const MAX_DELAY_MS = 60_000
const MAX_RETRY_AFTER_MS = 10 * 60_000
const DISABLED_MESSAGE =
  'A webhook receiver responded with HTTP 410, so it is disabled. Remove it from the config, or reload to enable it again.'

export type DeliveryOutcome = 'delivered' | 'failed' | 'dropped'

export type DeliveryWorker = ReturnType<typeof createDeliveryWorker>

interface DeliveryWorkerDeps {
  store: Store
  outbox: Outbox
  log: Logger
  recordOutcome: (receiver: string, outcome: DeliveryOutcome) => void
  /** Deletes deliveries older than webhookTtlMs. Must be called inside `Store.write`. */
  deleteExpired: () => void
}

/**
 * Sends the deliveries of one receiver, one request at a time. The backoff is per receiver, not per delivery,
 * so an outage costs one request per minute regardless of the backlog.
 */
export function createDeliveryWorker(receiver: Receiver, deps: DeliveryWorkerDeps) {
  const { store, outbox, log, recordOutcome, deleteExpired } = deps
  const { name } = receiver
  const controller = new AbortController()
  const { signal } = controller
  let loop: Promise<void> | undefined
  let failureCount = 0
  let onNotify: (() => void) | undefined

  async function drainOutbox(): Promise<void> {
    // Yield, so that the task's waiters get their responses first.
    await sleep(0)
    while (!signal.aborted) {
      try {
        const delivery = outbox.findNext(name)
        if (!delivery) break
        const failure = await sendDelivery(delivery)
        if (failure?.isGone) log.warn({ receiver: name }, DISABLED_MESSAGE)
        else if (failure) await waitBeforeRetry(recordFailure(failure), failure.isBodyRejected)
      } catch (err) {
        log.error({ err, receiver: name }, 'the webhook outbox could not be updated')
        await waitBeforeRetry(MAX_DELAY_MS)
      }
    }
    loop = undefined
  }

  /** Resolves to the failure, or to undefined if the delivery succeeded or was aborted. */
  async function sendDelivery(delivery: Delivery): Promise<Failure | undefined> {
    const failure = await postSignedWebhook(receiver, delivery, signal)
    if (failure && signal.aborted) return undefined
    await store.write(() => {
      if (failure) outbox.markFailed(delivery.id)
      else outbox.remove(delivery.id)
      if (failure?.isGone) outbox.disableReceiver(receiver)
      deleteExpired()
    })
    recordOutcome(name, failure ? 'failed' : 'delivered')
    if (failure) return failure
    if (failureCount > 0) log.info({ receiver: name }, 'A webhook receiver accepts deliveries again.')
    failureCount = 0
    return undefined
  }

  /** If `isBodyRejected`, only that delivery is affected, so an unattempted delivery ends the wait early. */
  async function waitBeforeRetry(timeoutMs: number, isBodyRejected = false): Promise<void> {
    await waitUntil(() => isBodyRejected && outbox.hasUnattempted(name), {
      timeoutMs,
      signal,
      subscribe: (listener) => {
        onNotify = listener
        return () => (onNotify = undefined)
      },
    })
  }

  /** Returns the retry delay in ms. */
  function recordFailure({ cause, fix, retryAfterMs = 0 }: Failure): number {
    if (failureCount === 0) {
      log.warn(
        { receiver: name },
        `A webhook was not delivered (${cause}). ${fix}. Events stay in the outbox and are retried.`,
      )
    }
    const delayMs = Math.min(INITIAL_DELAY_MS * 2 ** failureCount++, MAX_DELAY_MS)
    return Math.max(delayMs, Math.min(retryAfterMs, MAX_RETRY_AFTER_MS))
  }

  return {
    receiver,
    /** Call after a commit that may have added a delivery. */
    notify(): void {
      loop ??= drainOutbox()
      onNotify?.()
    },
    /** An aborted delivery stays in the outbox. */
    async stop(): Promise<void> {
      controller.abort()
      await loop
    },
  }
}
