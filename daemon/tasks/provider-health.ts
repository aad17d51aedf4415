import { EventEmitter } from 'node:events'
import { OUTAGE_ERROR_CODES, type HeldRequest } from '../../shared/model-requests.ts'
import type { TurnStatus } from '../../shared/turns.ts'
import type { Config } from '../config/schema.ts'
import type { Host } from '../host/host.ts'
import type { Logger } from '../utils/log.ts'
import { scheduleAt } from '../utils/timers.ts'
import { CircuitBreaker, isAccountFailure, type Outage } from './circuit-breaker.ts'
import type { Task } from './task.ts'

/** A wait reports a failure of the account that is at most this old, and otherwise probes first. */
const FRESH_FAILURE_MS = 2000
/** A shorter outage is not announced, unless it needs the operator. */
const ANNOUNCED_PROBE_COUNT = 2

export type OutageReport = ReturnType<typeof toReport>

interface Events {
  /** An outage has begun or ended, or has a new cause. */
  changed: [provider: string]
  /** Queued tasks may start. */
  admitting: []
  unavailable: [OutageReport]
  recovered: [OutageReport]
}

interface Dependencies {
  config: () => Config
  host: Host
  log: Logger
}

function toReport({
  lastFailure,
  since,
  nextProbeAt,
}: Pick<Outage, 'lastFailure' | 'since' | 'nextProbeAt'>) {
  return {
    provider: lastFailure.provider,
    errorCode: OUTAGE_ERROR_CODES[lastFailure.kind],
    error: lastFailure.message,
    since,
    nextProbeAt,
    needsOperator: isAccountFailure(lastFailure),
  }
}

/**
 * Runs a `CircuitBreaker` for each model provider. Its state is derived from the turn statuses that dsh
 * reports, so a restarted daemon rebuilds it.
 */
export class ProviderHealth extends EventEmitter<Events> {
  readonly #dependencies: Dependencies
  readonly #breakers = new Map<string, CircuitBreaker>()
  readonly #requestsByTask = new Map<string, HeldRequest[]>()
  readonly #announced = new Map<string, OutageReport>()
  readonly #cancelTimers = new Map<string, () => void>()

  constructor(dependencies: Dependencies) {
    super()
    this.setMaxListeners(0)
    this.#dependencies = dependencies
  }

  /** Call with each status of a task's turn, and without one when the turn is no longer observed. */
  observeTurn(taskId: string, turn?: TurnStatus, heldSince = Date.now()): void {
    const [previous, current] = [this.#requestsByTask.get(taskId) ?? [], turn?.heldRequests ?? []]
    if (current.length > 0) this.#requestsByTask.set(taskId, current)
    else this.#requestsByTask.delete(taskId)
    const omitKnown = (requests: HeldRequest[], known: HeldRequest[]) =>
      requests.filter(({ id }) => !known.some((request) => request.id === id))

    if (turn?.lastResponse) this.#recordSuccess(turn.lastResponse)
    for (const { id, provider } of omitKnown(previous, current))
      this.#updateBreaker(provider, (breaker) => breaker.removeHold(id))
    for (const request of omitKnown(current, previous))
      this.#updateBreaker(request.provider, (breaker) => breaker.addHold({ ...request, taskId, heldSince }))
  }

  listOutages(): OutageReport[] {
    return [...this.#breakers.values()].flatMap(({ outage }) => (outage ? toReport(outage) : []))
  }

  /** Returns the outage that holds `task`, if there is one. */
  findOutage(task: Task): OutageReport | undefined {
    if (task.status !== 'queued' && task.heldSince === null) return undefined
    const [request] = this.#requestsByTask.get(task.id) ?? []
    const outage = this.#findBreaker(request?.provider ?? task.provider)?.outage
    if (outage) return toReport(outage)
    return (
      request && toReport({ lastFailure: request, since: task.heldSince ?? request.failedAt, nextProbeAt: 0 })
    )
  }

  /** Whether `task` is held by a failure of the account that was confirmed shortly before `time`, or later. */
  needsOperator(task: Task, time: number): boolean {
    const report = this.findOutage(task)
    const failedAt = report && this.#breakers.get(report.provider)?.outage?.lastFailure.failedAt
    return report?.needsOperator === true && (failedAt ?? 0) >= time - FRESH_FAILURE_MS
  }

  /** Call when a wait starts, so that it does not report a key that has since been replaced. */
  refreshAccountFailures(time: number): void {
    for (const { provider } of this.listOutages())
      this.#updateBreaker(provider, (breaker) => breaker.expediteProbe(time - FRESH_FAILURE_MS))
  }

  admitsTask(provider: string | null): boolean {
    return this.#findBreaker(provider)?.admitsTask ?? true
  }

  recordStart({ provider }: Task): void {
    this.#findBreaker(provider)?.recordAdmission(Date.now())
  }

  /** A task that was accepted before dsh first connected has no provider yet, so any outage applies to it. */
  #findBreaker(provider: string | null): CircuitBreaker | undefined {
    return provider === null
      ? this.#breakers.values().find(({ outage }) => outage)
      : this.#breakers.get(provider)
  }

  #recordSuccess({ provider, requestedAt }: NonNullable<TurnStatus['lastResponse']>): void {
    const breaker = this.#getBreaker(provider)
    if (breaker.isIdle) breaker.recordSuccess(requestedAt)
    else this.#updateBreaker(provider, () => breaker.recordSuccess(requestedAt))
    const report = this.#announced.get(provider)
    if (!report || breaker.outage || requestedAt < report.since) return
    this.#announced.delete(provider)
    this.#dependencies.log.info({ provider }, 'the model provider has recovered')
    this.emit('recovered', report)
  }

  #getBreaker(provider: string): CircuitBreaker {
    const breaker = this.#breakers.get(provider) ?? new CircuitBreaker()
    this.#breakers.set(provider, breaker)
    return breaker
  }

  #updateBreaker(provider: string, update?: (breaker: CircuitBreaker) => void): void {
    const { config, host, log } = this.#dependencies
    const breaker = this.#getBreaker(provider)
    const previousFailure = breaker.outage?.lastFailure
    update?.(breaker)
    const { expired, retried, wakeAt } = breaker.advance(Date.now(), config().providerRetryWindowMs)
    for (const hold of [...expired, ...retried])
      host
        .call('model.resolve', { requestId: hold.id, retry: retried.includes(hold) })
        // After a disconnect, dsh reports the request again.
        .catch((err: unknown) => log.debug({ err, taskId: hold.taskId }, 'a held request was not resolved'))
    this.#cancelTimers.get(provider)?.()
    if (wakeAt < Infinity)
      this.#cancelTimers.set(
        provider,
        scheduleAt(wakeAt, () => this.#updateBreaker(provider)),
      )
    if (breaker.outage) this.#announceOutage(breaker.outage)
    if (breaker.outage?.lastFailure !== previousFailure) this.emit('changed', provider)
    if (breaker.admitsTask) this.emit('admitting')
  }

  #announceOutage(outage: Outage): void {
    const report = toReport(outage)
    const isConfirmed =
      report.needsOperator ||
      (!outage.isProbing && (outage.probeCount >= ANNOUNCED_PROBE_COUNT || outage.lastFailure.retryAfterMs))
    if (!isConfirmed || this.#announced.get(report.provider)?.errorCode === report.errorCode) return
    this.#announced.set(report.provider, report)
    this.#dependencies.log.warn(report, 'the model provider is failing, so its tasks are held')
    this.emit('unavailable', report)
  }
}
