import { cpSync, existsSync, mkdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { getResultText, type Json, type TestClient } from '../client.ts'
import { initRepo, writeFiles } from '../system.ts'
import { buildTaskText } from './agent.ts'
import { getEffectFile, getFixFile, getProcessTag, getStepFile, type Plan } from './plan.ts'
import type { SoakFixture } from './fixture.ts'
import { readLineCounts, listProcesses, type LineCounts } from './observations.ts'

const WAIT_TIMEOUT_MS = 2000
const RESPONSE_TIMEOUT_MS = 8000
const RETRY_DELAY_MS = 200
const TRANSIENT_ERROR_PATTERN = /dsh is down|sidecar is stopping/

/** The client's observations of one task. */
export interface Outcome {
  plan: Plan
  taskId?: string
  /** The task that `task_update` started, or a dependency and its candidates. */
  relatedTaskIds: string[]
  result?: Json
  /** A non-retryable tool error. */
  toolError?: string
  /** Number of dsh exits between submission and result. */
  dshExitCount: number
  /** The task's files and processes when its result arrived. */
  lineCounts?: LineCounts
  processes: string[]
  /** For an isolated task, the files in the origin repository after `task_apply`. */
  appliedCounts?: LineCounts
}

/** Runs tasks to completion, retrying each call that gets no response or a transient error. */
export class SoakClient {
  retryCount = 0
  deduplicated = 0
  readonly #fixture: SoakFixture
  readonly #mcp: TestClient
  readonly #signal: AbortSignal
  readonly #templateRepo: string

  constructor(fixture: SoakFixture, mcp: TestClient, signal: AbortSignal) {
    this.#fixture = fixture
    this.#mcp = mcp
    this.#signal = signal
    this.#templateRepo = initRepo(writeFiles(join(fixture.base, 'template'), { 'README.md': 'A project.\n' }))
  }

  /** Updates `outcome` after each step, so that it keeps partial results on failure. */
  async runTask(outcome: Outcome): Promise<void> {
    try {
      await this.#executePlan(outcome)
    } catch (error) {
      if (!this.#signal.aborted) outcome.toolError = String(error)
    }
  }

  async #executePlan(outcome: Outcome): Promise<void> {
    const { plan } = outcome
    const fixture = this.#fixture
    const initialExitCount = fixture.dshExitCount
    const taskId = (outcome.taskId = await this.#submitTask(outcome))
    if (plan.cancelAfterMs !== undefined) {
      await sleep(plan.cancelAfterMs)
      await this.#callWithRetry('task_cancel', { taskId })
    }
    outcome.result = await this.#waitForResult(taskId)
    outcome.dshExitCount = fixture.dshExitCount - initialExitCount
    outcome.lineCounts = readLineCounts(fixture, plan)
    outcome.processes = listProcesses(fixture, getProcessTag(plan))

    if (!['isolated', 'autoApply', 'dependent'].includes(plan.kind)) return
    const { status, changesState } = outcome.result
    if (plan.kind === 'isolated' && status === 'done') await this.#updateClone(outcome, taskId)
    if (changesState === 'pending' && (plan.kind === 'isolated' || status !== 'done')) {
      await this.#callWithRetry('task_apply', { taskId, force: status !== 'done' })
      outcome.appliedCounts = readLineCounts(fixture, plan)
    }
    await this.#callWithRetry('task_discard', { taskId })
    if (plan.kind === 'dependent') await this.#checkDependency(outcome)
  }

  /** Throws unless the work of the dependency's best candidate was applied once with that of a done task. */
  async #checkDependency({ plan, result, relatedTaskIds }: Outcome): Promise<void> {
    const { candidates, changesState } = await this.#waitForResult(relatedTaskIds[0] ?? '')
    for (const { taskId } of candidates as { taskId: string }[]) {
      relatedTaskIds.push(taskId)
      await this.#callWithRetry('task_discard', { taskId })
    }
    if (result?.status !== 'done') return
    const content = readFileSync(join(this.#fixture.root, plan.directory, getStepFile(plan)), 'utf8')
    if (content !== 'ran\n' || changesState !== 'applied')
      throw new Error(`its dependency is ${changesState}, and wrote ${JSON.stringify(content)}`)
  }

  async #waitForResult(taskId: string): Promise<Json> {
    for (;;) {
      const { results, timeout } = await this.#callWithRetry('task_wait', {
        taskId,
        timeoutMs: WAIT_TIMEOUT_MS,
      })
      if (results.length > 0) return results[0] as Json
      // A wait returns at once while the provider rejects the account.
      if (!timeout) await sleep(RETRY_DELAY_MS)
    }
  }

  /** Changes the origin, and throws unless `task_update` verifies the task's work together with that change. */
  async #updateClone(outcome: Outcome, taskId: string): Promise<void> {
    const { plan } = outcome
    writeFiles(join(this.#fixture.root, plan.directory), { 'README.md': 'An edited project.\n' })
    const update = await this.#callWithRetry('task_update', {
      taskId,
      idempotencyKey: `update-${plan.index}`,
    })
    outcome.relatedTaskIds.push(update.taskId as string)
    const { status, evidence } = await this.#waitForResult(update.taskId as string)
    const isMerged =
      evidence?.verify?.outputTail === 'An edited project.\nran' && evidence.files?.length === 1
    if (status !== 'done' || !isMerged)
      throw new Error(`task_update ended as ${status}, with ${JSON.stringify(evidence)}`)
  }

  async #submitTask({ plan, relatedTaskIds }: Outcome): Promise<string> {
    const cwd = join(this.#fixture.root, plan.directory)
    const isRepository = ['isolated', 'autoApply', 'dependent', 'verify'].includes(plan.kind)
    if (!isRepository) mkdirSync(cwd, { recursive: true })
    else if (!existsSync(cwd)) cpSync(this.#templateRepo, cwd, { recursive: true })
    const sleepCommand = `(exec -a ${getProcessTag(plan)} sleep ${plan.seconds})`
    const verify = `${sleepCommand}; cat README.md ${getEffectFile(plan)}`
    if (plan.kind === 'dependent') {
      const step = {
        cwd,
        task: `Soak step ${plan.index}.`,
        idempotencyKey: `step-${plan.index}`,
        candidates: 2,
        verify: `cat ${getStepFile(plan)}`,
      }
      relatedTaskIds.push((await this.#callWithRetry('task_inbox', step)).taskId as string)
    }
    const args = {
      cwd,
      idempotencyKey: `task-${plan.index}`,
      ...(plan.kind === 'verify' && { verify: `${sleepCommand}; test -s ${getFixFile(plan)}` }),
      ...(plan.kind === 'isolated' && { isolate: true, setup: sleepCommand, verify }),
      ...(plan.kind === 'autoApply' && { isolate: true, autoApply: true, verify }),
      ...(plan.kind === 'dependent' && {
        isolate: true,
        autoApply: true,
        verify: `${verify} ${getStepFile(plan)}`,
        dependsOn: relatedTaskIds,
      }),
    }
    const response = await (plan.kind === 'shared' && plan.index % 2 === 0
      ? this.#callWithRetry('session_send', { ...args, message: buildTaskText(plan) })
      : this.#callWithRetry('task_inbox', { ...args, task: buildTaskText(plan) }))
    if (response.deduplicated) this.deduplicated++
    return response.taskId as string
  }

  async #callWithRetry(name: string, args: Json): Promise<Json> {
    for (; ; this.retryCount++) {
      this.#signal.throwIfAborted()
      const result = await this.#mcp
        .callRaw(name, args, { timeout: RESPONSE_TIMEOUT_MS })
        .catch(() => undefined)
      if (result && !result.isError)
        return result.structuredContent ?? (JSON.parse(getResultText(result)) as Json)
      if (result && !TRANSIENT_ERROR_PATTERN.test(getResultText(result)))
        throw new Error(`${name}: ${getResultText(result)}`)
      await sleep(RETRY_DELAY_MS)
    }
  }
}
