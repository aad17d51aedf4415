// Submits the steps of a plan, and reports each change of their status.
import { setTimeout as sleep } from 'node:timers/promises'
import { AppError } from '../../../shared/errors.ts'
import type { TaskStatus } from '../../tasks/task.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { quoteValue } from '../../utils/parse.ts'
import { formatCount } from '../../utils/text.ts'
import type { DaemonClient } from '../client/daemon-client.ts'
import type { TaskResult } from '../client/tool-results.ts'
import { EXIT_INTERRUPTED, pollUntilProbed } from '../follow/follow.ts'
import { createPrompter } from '../follow/interactive-prompter.ts'
import { ProgressRenderer } from '../follow/progress-renderer.ts'
import {
  describeState,
  EXIT_CODES,
  formatApplyCommand,
  printOutage,
  STATUS_STYLES,
} from '../follow/result.ts'
import { shortenId } from '../format.ts'
import { applyStyle, printJson, printLine, printNotice, toSingleLine } from '../output.ts'
import { printTable } from '../table.ts'
import type { Step } from './plan-file.ts'

/** Bounds the size of each poll. Later steps are polled when these have finished. */
const MAX_POLLED_STEPS = 50
/** A wait ends when a step finishes, but not when one starts. */
const POLL_INTERVAL_MS = 1000

export interface PlanOptions {
  key?: string
  detach?: boolean
  quiet?: boolean
  json?: boolean
}

interface SubmittedStep {
  name: string
  taskId: string
  status: TaskStatus
  result?: TaskResult
}

/** If a step is rejected, the earlier ones are cancelled, so that no part of a plan runs unnoticed. */
async function submitSteps(
  sidecar: DaemonClient,
  steps: Step[],
  key: string | undefined,
  signal: AbortSignal,
) {
  const submitted = new Map<string, SubmittedStep>()
  for (const { name, dependsOn, ...args } of steps) {
    if (signal.aborted) break
    try {
      const { taskId } = await sidecar.call('task_inbox', {
        ...args,
        newSession: args.sessionId === undefined || undefined,
        dependsOn: dependsOn?.map((dependency) => submitted.get(dependency)?.taskId ?? dependency),
        idempotencyKey: key && `${key}:${name}`,
      })
      submitted.set(name, { name, taskId, status: 'queued' })
    } catch (error) {
      if (!(error instanceof AppError)) throw error
      // With `key`, the earlier steps may be those of a previous run, and a corrected plan continues from them.
      if (!key) await cancelSteps(sidecar, [...submitted.values()])
      const note = submitted.size > 0 ? ` The steps before it ${key ? 'continue' : 'were cancelled'}.` : ''
      throw new AppError(error.code, `Step ${quoteValue(name)} was rejected: ${error.message}${note}`)
    }
  }
  return [...submitted.values()]
}

async function cancelSteps(sidecar: DaemonClient, steps: SubmittedStep[]): Promise<void> {
  for (const { taskId, result } of steps.toReversed())
    if (!result) await sidecar.call('task_cancel', { taskId })
}

/** Resolves when every step has a result, or to an outage that needs the operator. */
async function followSteps(sidecar: DaemonClient, steps: SubmittedStep[], quiet = false) {
  const renderer = new ProgressRenderer()
  const prompter = createPrompter(sidecar, renderer)
  const unfinishedSteps = new Map(steps.map((step) => [step.taskId, step]))
  const reportStatus = (step: SubmittedStep | undefined, status: TaskStatus, error?: string) => {
    if (!step || step.status === status) return
    step.status = status
    const line = renderer.truncateLine(
      toSingleLine(`${status.padEnd(9)} ${step.name}${error ? `: ${error}` : ''}`),
    )
    if (!quiet) renderer.printLines(applyStyle(STATUS_STYLES[status], line))
  }
  try {
    while (unfinishedSteps.size > 0) {
      const taskIds = [...unfinishedSteps.keys().take(MAX_POLLED_STEPS)]
      const { reply, outage } = await pollUntilProbed(
        sidecar,
        { taskIds, detail: 'summary' },
        POLL_INTERVAL_MS,
      )
      if (outage) return outage
      for (const { taskId, status, candidates = [] } of reply.unfinished) {
        const isRunning = candidates.some((candidate) => candidate.status !== 'queued')
        reportStatus(unfinishedSteps.get(taskId), isRunning ? 'running' : status)
      }
      for (const result of reply.results) {
        const step = unfinishedSteps.get(result.taskId) as SubmittedStep
        unfinishedSteps.delete(result.taskId)
        if (result.retriedAs) unfinishedSteps.set((step.taskId = result.retriedAs), step)
        else reportStatus(step, (step.result = result).status, result.error)
      }
      const obstacle = reply.unfinished.find((task) => task.outage ?? task.phase === 'interrupted')
      const progress = `${steps.length - unfinishedSteps.size} of ${steps.length} steps finished`
      if (!quiet) renderer.setStatusLine(obstacle ? `${progress}; ${describeState(obstacle)}` : progress)
      prompter.setPrompts(reply.prompts ?? [])
      // A wait returns at once while a prompt is pending.
      if (reply.prompts) await sleep(POLL_INTERVAL_MS)
    }
    return undefined
  } finally {
    prompter.close()
    renderer.close()
  }
}

function printSteps(steps: SubmittedStep[]): void {
  printTable(
    ['STEP', 'TASK', 'STATUS', 'CHANGES', 'RESULT'],
    steps.map(({ name, taskId, status, result }) => [
      name,
      shortenId(taskId),
      applyStyle(STATUS_STYLES[status], status),
      result?.changesState ?? '-',
      result?.error ?? (result && 'changes' in result ? (result.changes ?? '') : ''),
    ]),
  )
  for (const { name, result } of steps)
    for (const warning of (result && 'evidence' in result && result.evidence?.warnings) || [])
      printLine(applyStyle('yellow', `Warning in ${toSingleLine(name)}: `), toSingleLine(warning))
  const failed = steps.find(
    ({ status, result }) => status !== 'done' && result?.errorCode !== 'dependency_failed',
  )
  const pending = steps.findLast(({ result }) => result?.changesState === 'pending')?.result
  if (failed?.result)
    printLine(
      `\`${formatCliCommand(`retry ${shortenId(failed.taskId)}`)}\` runs ${toSingleLine(failed.name)} and its dependents again.`,
    )
  else if (pending)
    printLine(`${formatApplyCommand(pending)} applies the last unapplied step, with its dependencies.`)
}

export function runPlan(sidecar: DaemonClient, plan: Step[], options: PlanOptions): Promise<void> {
  return runSteps(sidecar, (signal) => submitSteps(sidecar, plan, options.key, signal), options)
}

export function followRetry(sidecar: DaemonClient, failedId: string, options: PlanOptions): Promise<void> {
  const resubmitSteps = async () => {
    const { taskIds } = await sidecar.call('task_retry', { taskId: failedId })
    const steps = new Map<string, SubmittedStep>()
    for (const taskId of new Set(Object.values(taskIds))) {
      const result = await sidecar.call('task_result', { taskId, detail: 'status' })
      const title = 'title' in result ? result.title : undefined
      const name = title === undefined || steps.has(title) ? shortenId(taskId) : title
      steps.set(name, { name, taskId, status: 'queued' })
    }
    return [...steps.values()]
  }
  return runSteps(sidecar, resubmitSteps, options)
}

async function runSteps(
  sidecar: DaemonClient,
  submit: (signal: AbortSignal) => Promise<SubmittedStep[]>,
  { detach, quiet, json }: PlanOptions,
): Promise<void> {
  const interrupt = new AbortController()
  const submission = submit(interrupt.signal)
  const cancelPlan = () => {
    if (interrupt.signal.aborted) return
    interrupt.abort()
    printNotice('Cancelling the unfinished steps.')
    void submission.then((steps) => cancelSteps(sidecar, steps)).finally(() => process.exit(EXIT_INTERRUPTED))
  }
  process.on('SIGINT', cancelPlan)
  const steps = await submission
  if (!quiet)
    printNotice(`${formatCount(steps.length, 'step')} accepted. They continue if this command is killed.`)
  const outage = detach && !interrupt.signal.aborted ? undefined : await followSteps(sidecar, steps, quiet)
  process.off('SIGINT', cancelPlan)

  if (json)
    printJson({
      steps: Object.fromEntries(steps.map(({ name, result, ...step }) => [name, result ?? step])),
      outage,
    })
  else printSteps(steps)
  if (outage && !json) printOutage(outage)
  if (outage) process.exitCode = EXIT_CODES.held
  else if (!detach && steps.some(({ status }) => status !== 'done')) process.exitCode = EXIT_CODES.error
}
