import type { HeldRequest } from '../../shared/model-requests.ts'

const INITIAL_BACKOFF_MS = 500
const MAX_BACKOFF_MS = 60_000
/** The longest interval between probes of a bad key or an empty account. */
const MAX_ACCOUNT_BACKOFF_MS = 20_000
/** A probe that has neither failed nor finished after this long is followed by another. */
const PROBE_TIMEOUT_MS = 20_000
/**
 * Any failure can be specific to a request or a model, so a queued task is admitted at each of these intervals.
 * The shorter one applies to a server error that fewer than `CONFIRMING_TASK_COUNT` tasks have.
 */
const ADMISSION_INTERVAL_MS = { unconfirmed: 60_000, confirmed: 300_000 }
const CONFIRMING_TASK_COUNT = 3

export interface TrackedRequest extends HeldRequest {
  taskId: string
  /** The time of the task's first failed request since its last response. */
  heldSince: number
}

export interface Outage {
  since: number
  lastFailure: HeldRequest
  probeCount: number
  nextProbeAt: number
  /** Whether a probe has been sent, or is due, since `lastFailure`. */
  isProbing: boolean
}

/** Whether only the operator can end an outage of this kind. */
export const isAccountFailure = ({ kind }: Pick<HeldRequest, 'kind'>) => kind === 'auth' || kind === 'quota'

function getBackoffMs(request: HeldRequest, retryCount: number): number {
  const maxMs = isAccountFailure(request) ? MAX_ACCOUNT_BACKOFF_MS : MAX_BACKOFF_MS
  return Math.min(INITIAL_BACKOFF_MS * 2 ** retryCount, maxMs)
}

function getRetryAfterTime(request: HeldRequest): number {
  return request.failedAt + (isAccountFailure(request) ? 0 : (request.retryAfterMs ?? 0))
}

/**
 * Decides when the held requests of one provider are sent again, and whether its queued tasks start. A failure
 * opens it, and a response to a later request closes it. It has no I/O and no timers.
 */
export class CircuitBreaker {
  /** Defined while the breaker is open. */
  outage: Outage | undefined
  /** By request id. `retryAt` applies while the breaker is closed. */
  readonly #holds = new Map<string, TrackedRequest & { retryAt: number }>()
  #lastSuccessAt = -Infinity
  #openedAt = 0
  #retryAfterTime = 0
  #lastAdmissionAt = 0
  #admitsQueuedTask = false

  get isIdle(): boolean {
    return !this.outage && this.#holds.size === 0
  }

  addHold(hold: TrackedRequest): void {
    const retryAfterTime = getRetryAfterTime(hold)
    const retryAt = Math.max(hold.failedAt + getBackoffMs(hold, hold.failureCount - 1), retryAfterTime)
    this.#holds.set(hold.id, { ...hold, retryAt })
    // The provider has served another request since this task began to fail.
    const isRequestSpecific = hold.heldSince < this.#lastSuccessAt
    if (!this.outage && isRequestSpecific) return
    if (!this.outage) this.#openedAt = this.#lastAdmissionAt = hold.failedAt
    const { since = hold.heldSince, probeCount = 0 } = this.outage ?? {}
    this.#retryAfterTime = Math.max(this.#retryAfterTime, retryAfterTime)
    const nextProbeAt = Math.max(hold.failedAt + getBackoffMs(hold, probeCount), this.#retryAfterTime)
    this.outage = { since, lastFailure: hold, probeCount, nextProbeAt, isProbing: false }
    this.#admitsQueuedTask = false
  }

  removeHold(requestId: string): void {
    this.#holds.delete(requestId)
  }

  recordSuccess(requestedAt: number): void {
    this.#lastSuccessAt = Math.max(this.#lastSuccessAt, requestedAt)
    if (!this.outage || requestedAt < this.#openedAt) return
    this.outage = undefined
    for (const hold of this.#holds.values()) hold.retryAt = getRetryAfterTime(hold)
  }

  /** Makes the next probe due, if the operator may have fixed the account since `failedBefore`. */
  expediteProbe(failedBefore: number): void {
    const { outage } = this
    if (outage?.isProbing !== false || !isAccountFailure(outage.lastFailure)) return
    if (outage.lastFailure.failedAt < failedBefore) outage.nextProbeAt = 0
  }

  /** Whether a queued task may start. While the breaker is open, that task is a probe. */
  get admitsTask(): boolean {
    return !this.outage || this.#admitsQueuedTask
  }

  recordAdmission(now: number): void {
    if (!this.outage) return
    this.#admitsQueuedTask = false
    this.#lastAdmissionAt = now
    this.outage.nextProbeAt = now + PROBE_TIMEOUT_MS
  }

  /** Removes and returns the requests that are due. `wakeAt` is the time of the next call. */
  advance(now: number, windowMs: number) {
    const takeHolds = (holds: TrackedRequest[]) => holds.filter(({ id }) => this.#holds.delete(id))
    const overdue = takeHolds([...this.#holds.values()].filter((hold) => hold.heldSince + windowMs <= now))
    // A request gets a last attempt, since the machine may have been suspended since its failure.
    const hasExpired = (hold: TrackedRequest) =>
      hold.failedAt >= hold.heldSince + windowMs || getRetryAfterTime(hold) > now
    const due = this.outage
      ? this.#selectProbe(this.outage, now)
      : [...this.#holds.values()].filter(({ retryAt }) => retryAt <= now)
    const expired = overdue.filter(hasExpired)
    const retried = [...overdue.filter((hold) => !hasExpired(hold)), ...takeHolds(due)]
    const wakeAt = Math.min(
      this.outage?.nextProbeAt ?? Infinity,
      ...this.#holds
        .values()
        .map(({ heldSince, retryAt }) => Math.min(heldSince + windowMs, this.outage ? Infinity : retryAt)),
    )
    return { expired, retried, wakeAt }
  }

  #selectProbe(outage: Outage, now: number): TrackedRequest[] {
    if (now < outage.nextProbeAt) return []
    const holds = [...this.#holds.values()]
    if (holds.length === 0 && this.#admitsQueuedTask && outage.isProbing) {
      // No task needs this provider, so its state is unknown.
      this.outage = undefined
      return []
    }
    const isUnconfirmed =
      outage.lastFailure.kind === 'unavailable' &&
      new Set(holds.map(({ taskId }) => taskId)).size < CONFIRMING_TASK_COUNT
    const intervalMs = ADMISSION_INTERVAL_MS[isUnconfirmed ? 'unconfirmed' : 'confirmed']
    this.#admitsQueuedTask = holds.length === 0 || now - this.#lastAdmissionAt >= intervalMs
    outage.probeCount++
    outage.isProbing = true
    outage.nextProbeAt = now + PROBE_TIMEOUT_MS
    // The least recently tried, so that the requests take turns.
    return holds.slice(0, 1)
  }
}
