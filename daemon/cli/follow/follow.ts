import { AppError, hasErrorCode } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import type { TaskResult, ToolResults } from '../client/tool-results.ts'
import { readTask } from '../client/ids.ts'
import type { DaemonClient } from '../client/daemon-client.ts'
import { shortenId } from '../format.ts'
import { printJson, applyStyle, printNotice, type Text } from '../output.ts'
import { createPrompter } from './interactive-prompter.ts'
import { getLogUri, describeEvent, createLogReader } from './events.ts'
import { EXIT_CODES, printOutage, printResult, describeState } from './result.ts'
import { ProgressRenderer } from './progress-renderer.ts'

export const EXIT_INTERRUPTED = 130
/** Under npm, one Ctrl-C delivers SIGINT several times. */
const SIGINT_DEBOUNCE_MS = 500
const BACKLOG_EVENTS = 50
const PROBE_WAIT_MS = 10_000

export interface FollowOptions {
  json?: boolean
  quiet?: boolean
  /** Whether the first Ctrl-C cancels the task. Otherwise it leaves the task running. */
  isCancellable?: boolean
  /** Whether SIGINT was already received while the task was being submitted. */
  isInterrupted?: boolean
}

/** Polls tasks. `outage` is set if one needs the operator, and a new probe has confirmed that. */
export async function pollUntilProbed(sidecar: DaemonClient, args: object, timeoutMs = 0) {
  const findOutage = ({ unfinished }: ToolResults['task_wait']) =>
    unfinished.find(({ outage }) => outage?.needsOperator)?.outage
  const firstReply = await sidecar.call('task_wait', { ...args, timeoutMs })
  const isHeld = firstReply.timeout && findOutage(firstReply)
  const reply = isHeld ? await sidecar.call('task_wait', { ...args, timeoutMs: PROBE_WAIT_MS }) : firstReply
  return { reply, outage: reply.timeout || reply.results.length > 0 ? undefined : findOutage(reply) }
}

/** The log is on the task's node, and its result is on every node of a cluster. */
function ignoreUnavailableNode(error: unknown): [] {
  if (hasErrorCode(error, 'unavailable')) return []
  throw error
}

/** Prints a task's progress and then its result, and sets the exit code. */
export async function followTask(
  sidecar: DaemonClient,
  taskId: string,
  { json, quiet, isCancellable, isInterrupted }: FollowOptions,
): Promise<void> {
  const renderer = new ProgressRenderer()
  const prompter = createPrompter(sidecar, renderer)
  const followHint = `The task is still running. Follow it with \`${formatCliCommand(`wait ${shortenId(taskId)}`)}\`.`
  const detached = Promise.withResolvers<undefined>()
  let interruptedAt: number | undefined
  const sessionId = readTask(taskId)?.sessionId ?? ''
  const readEvents = createLogReader(sidecar, sessionId, BACKLOG_EVENTS)
  let pendingMessage: Text | undefined

  /** Skips events of the session's other tasks, and defers the final message for the result. */
  const printProgress = async () => {
    const events = await readEvents().catch(ignoreUnavailableNode)
    const { startedAt, finishedAt } = readTask(taskId) ?? {}
    for (const event of events) {
      if (event.time < (startedAt ?? Infinity) || event.time > (finishedAt ?? Infinity)) continue
      const message = describeEvent(event, renderer.truncateLine)
      if (event.type === 'assistant/message') pendingMessage = message
      if (!event.type.startsWith('tool/')) continue
      if (pendingMessage) renderer.printLines(pendingMessage)
      pendingMessage = undefined
      renderer.printLines(message)
    }
  }
  const waitForResult = async () => {
    const uris = [`dsh://queue/${taskId}`, ...(quiet ? [] : [getLogUri(sessionId)])]
    for await (const _ of sidecar.watchResources(uris)) {
      const { reply, outage } = await pollUntilProbed(sidecar, { taskId, detail: 'full' })
      const { results, unfinished, prompts = [] } = reply
      const [task] = unfinished
      if (task && outage) return { ...task, outage }
      // Progress output must not overwrite an open prompt.
      if (!quiet && (!prompter.isPrompting() || !task)) await printProgress()
      if (!task) return results[0]
      if (!quiet) renderer.setStatusLine(describeState(task))
      prompter.setPrompts(prompts)
    }
    return undefined
  }
  const handleInterrupt = () => {
    if (interruptedAt !== undefined && Date.now() - interruptedAt < SIGINT_DEBOUNCE_MS) return
    if (interruptedAt !== undefined || !isCancellable) return detached.resolve(undefined)
    interruptedAt = Date.now()
    prompter.close()
    renderer.printLines(
      applyStyle('yellow', 'Cancelling the task. Press Ctrl-C again to exit without waiting for it to stop.'),
    )
    sidecar.call('task_cancel', { taskId }).catch(detached.reject)
  }
  const reportDisconnect = () =>
    renderer.printLines(
      applyStyle('yellow', 'The daemon disconnected. Waiting to reconnect; the task is not lost.'),
    )
  process.on('SIGINT', handleInterrupt)
  sidecar.connection.on('disconnect', reportDisconnect)
  if (isInterrupted) handleInterrupt()

  let result: Awaited<ReturnType<typeof waitForResult>>
  try {
    result = await Promise.race([waitForResult(), detached.promise])
  } catch (error) {
    throw error instanceof AppError
      ? new AppError(error.code, `${error.message} ${followHint}`, { taskId })
      : error
  } finally {
    sidecar.connection.off('disconnect', reportDisconnect)
    prompter.close()
    renderer.close()
  }
  if (!result) {
    renderer.printLines(
      interruptedAt
        ? `Exited before the task stopped. Check with \`${formatCliCommand(`status ${shortenId(taskId)}`)}\`.`
        : followHint,
    )
    process.exitCode = EXIT_INTERRUPTED
    return
  }
  if (json) printJson(result)
  if ('outage' in result && result.outage) {
    if (!json) printOutage(result.outage)
    printNotice(
      `The task is saved, and continues when that is fixed. Follow it with \`${formatCliCommand(`wait ${shortenId(taskId)}`)}\`.`,
    )
    process.exitCode = EXIT_CODES.held
    return
  }
  if (!json) printResult(result as TaskResult)
  process.exitCode =
    interruptedAt && result.status === 'cancelled' ? EXIT_INTERRUPTED : EXIT_CODES[result.status]
}

export type StartTool = 'task_inbox' | 'task_update'

/** Submits a task. It may be stored before the response arrives, so SIGINT waits for the id to cancel. */
export async function submitTask(sidecar: DaemonClient, tool: StartTool, args: object) {
  let interruptedAt: number | undefined
  const handleInterrupt = () => {
    if (interruptedAt === undefined) {
      interruptedAt = Date.now()
      printNotice('The task will be cancelled once the daemon responds. Press Ctrl-C again to exit now.')
    } else if (Date.now() - interruptedAt >= SIGINT_DEBOUNCE_MS) {
      printNotice(
        `Exited before the daemon responded, so the task may run. Check with \`${formatCliCommand('tasks')}\`.`,
      )
      process.exit(EXIT_INTERRUPTED)
    }
  }
  const reportDisconnect = () => printNotice('The daemon disconnected. Waiting to reconnect.')
  process.on('SIGINT', handleInterrupt)
  sidecar.connection.on('disconnect', reportDisconnect)
  try {
    const accepted = await sidecar.call(tool, args)
    return { accepted, isInterrupted: interruptedAt !== undefined }
  } finally {
    process.off('SIGINT', handleInterrupt)
    sidecar.connection.off('disconnect', reportDisconnect)
  }
}
