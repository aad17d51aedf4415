import { setTimeout as sleep } from 'node:timers/promises'
import { removeDirectory, waitUntil } from '../system.ts'
import { SoakAgent } from './agent.ts'
import { SoakClient, type Outcome } from './client.ts'
import { FAULTS } from './faults.ts'
import { findViolations, type Violation } from './invariants.ts'
import { planTasks } from './plan.ts'
import { Random } from './random.ts'
import { SoakFixture } from './fixture.ts'
import { readLineCounts, listProcesses, listTaskProcesses, readStores } from './observations.ts'

/** Tasks in flight: twice the daemon's `maxConcurrent`, so that some are always queued. */
const CONCURRENCY = 16
const IN_RECOVERY_PERCENT = 35
/** The soak aborts if no task finishes within this time. */
const STALL_TIMEOUT_MS = 90_000
/** The daemon's cleanup commands may still run after the last result. */
const CLEANUP_TIMEOUT_MS = 10_000

export interface SoakOptions {
  seed: number
  taskCount: number
  faultCount: number
  onFault?: (faultCount: number, finishedCount: number) => void
}

export interface SoakReport {
  outcomes: Outcome[]
  faults: { name: string; isInRecovery: boolean }[]
  violations: Violation[]
  retryCount: number
  deduplicated: number
  seconds: number
  /** Contains the home, working directories and logs. Set only if there is a violation. */
  artifactDirectory?: string
}

/** The seed determines the tasks, the faults and their order; timing determines what each fault interrupts. */
export async function runSoak(options: SoakOptions): Promise<SoakReport> {
  const fixture = await SoakFixture.create()
  const startedAt = performance.now()
  const plans = planTasks(options.seed, options.taskCount)
  const agent = new SoakAgent(plans)
  fixture.model.fallback = agent.createReply
  const results = await new SoakRunner(fixture, options).run(
    plans.map((plan) => ({ plan, dshExitCount: 0, processes: [], relatedTaskIds: [] })),
  )

  const { integrityErrors, statusById } = readStores(fixture)
  const { outcomes, orphans } = results
  const knownIds = new Set(outcomes.flatMap(({ taskId, relatedTaskIds }) => [taskId, ...relatedTaskIds]))
  const duplicateIds = knownIds.has(undefined) ? [] : [...statusById.keys()].filter((id) => !knownIds.has(id))
  const toViolations = (check: Violation['check'], details: string[]) =>
    details.map((detail) => ({ check, detail }))
  const violations = [
    ...outcomes.flatMap((outcome) =>
      findViolations(outcome, {
        received: agent.received.get(outcome.plan.index),
        lineCounts: readLineCounts(fixture, outcome.plan),
        storedStatus: statusById.get(outcome.taskId ?? ''),
      }),
    ),
    ...toViolations(
      'delivered twice',
      duplicateIds.map((id) => `task ${id} is stored, but no submission returned its id`),
    ),
    ...toViolations('orphans', orphans),
    ...toViolations('integrity_check', integrityErrors),
    ...toViolations('crashes', fixture.crashes),
  ]
  if (violations.length === 0) removeDirectory(fixture.base)
  const artifactDirectory = violations.length > 0 ? fixture.base : undefined
  return { ...results, violations, artifactDirectory, seconds: (performance.now() - startedAt) / 1000 }
}

/** Synchronizes tasks and faults, so that every fault occurs with tasks in flight at any machine speed. */
class SoakRunner {
  readonly #fixture: SoakFixture
  readonly #options: SoakOptions
  readonly #faults: SoakReport['faults'] = []
  readonly #controller = new AbortController()
  #startedCount = 0
  #finishedCount = 0

  constructor(fixture: SoakFixture, options: SoakOptions) {
    this.#fixture = fixture
    this.#options = options
  }

  async run(outcomes: Outcome[]) {
    const fixture = this.#fixture
    const stallTimer = setTimeout(() => this.#controller.abort(), STALL_TIMEOUT_MS)
    await using disposables = new AsyncDisposableStack()
    disposables.defer(() => fixture.stop())
    disposables.defer(() => clearTimeout(stallTimer))
    const mcp = disposables.adopt(await fixture.start(), (connection) => connection.close())
    const client = new SoakClient(fixture, mcp, this.#controller.signal)

    const queue = outcomes.values()
    const runWorker = async () => {
      for (const outcome of queue) {
        await this.#waitUntil(
          () => outcome.plan.index < this.#getThreshold(this.#faults.length) + CONCURRENCY,
        )
        if (this.#controller.signal.aborted) return
        this.#startedCount++
        await client.runTask(outcome)
        this.#finishedCount++
        stallTimer.refresh()
      }
    }
    await Promise.all([this.#injectFaults(), ...Array.from({ length: CONCURRENCY }, runWorker)])
    const findOrphans = (list: typeof listProcesses) =>
      waitUntil(() => list(fixture).length === 0, 'process exits', CLEANUP_TIMEOUT_MS).then(
        (): string[] => [],
        () => list(fixture),
      )
    const orphans = await findOrphans(listTaskProcesses)
    await fixture.stopDsh()
    orphans.push(...(await findOrphans(listProcesses)))
    const { retryCount, deduplicated } = client
    const startedOutcomes = outcomes.slice(0, this.#startedCount)
    return { outcomes: startedOutcomes, faults: this.#faults, orphans, retryCount, deduplicated }
  }

  async #injectFaults(): Promise<void> {
    const { seed, faultCount, onFault } = this.#options
    const random = new Random(seed, 'faults')
    const faults = random.generateShuffled(Object.entries(FAULTS))
    while (this.#faults.length < faultCount) {
      const faultIndex = this.#faults.length
      const isInRecovery = random.nextBoolean(IN_RECOVERY_PERCENT) && faultIndex > 0
      if (!isInRecovery) await this.#waitUntil(() => this.#finishedCount >= this.#getThreshold(faultIndex))
      // Half of the faults during recovery occur at process startup, and half just after the handshake.
      if (!isInRecovery || random.nextBoolean(50)) await this.#waitUntil(() => this.#fixture.isReady())
      await sleep(random.nextInt(300))
      if (this.#controller.signal.aborted) return
      const [name, injectFault] = faults.next().value
      await injectFault(this.#fixture, random)
      this.#faults.push({ name, isInRecovery })
      onFault?.(faultIndex + 1, this.#finishedCount)
    }
  }

  /** Returns the number of finished tasks at which fault `faultIndex` is injected. */
  #getThreshold(faultIndex: number): number {
    const { taskCount, faultCount } = this.#options
    return Math.floor((Math.max(taskCount - CONCURRENCY, 0) * (faultIndex + 1)) / (faultCount + 1))
  }

  async #waitUntil(predicate: () => boolean | Promise<boolean>): Promise<void> {
    await waitUntil(() => this.#controller.signal.aborted || predicate(), 'the soak', Infinity)
  }
}
