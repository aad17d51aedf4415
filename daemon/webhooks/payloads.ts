// A payload has a truncated summary, and the ids for reading the full data.
import { truncateEnd } from '../utils/text.ts'
import type { WebhookEvent } from '../config/schema.ts'
import type { Task, PendingPrompt } from '../tasks/task.ts'
import type { OutageReport } from '../tasks/provider-health.ts'
import type { TaskRecord } from '../tasks/documents.ts'

const MAX_TEXT_CHARS = 1000
const MAX_ITEMS = 20

export function buildFinishedBody(
  task: Task,
  { summary, files, verify, warnings = [] }: TaskRecord = {},
): string {
  return serializeEvent('task.finished', task.finishedAt ?? Date.now(), task, {
    status: task.status,
    error: task.error ?? undefined,
    errorCode: task.errorCode ?? undefined,
    ...summary,
    fileCount: files?.length,
    files,
    verify: verify && { passed: verify.passed, exitCode: verify.exitCode },
    warnings,
  })
}

export function buildPromptBody(task: Task, prompt: PendingPrompt): string {
  const { id: promptId, askedAt, deadline, ...details } = prompt
  return serializeEvent('task.needs_answer', askedAt, task, {
    promptId,
    deadline: deadline && new Date(deadline).toISOString(),
    ...details,
  })
}

export function buildProviderBody(
  type: WebhookEvent,
  { provider, errorCode, error, since }: OutageReport,
): string {
  const data = { provider, errorCode, error, since: new Date(since).toISOString() }
  return JSON.stringify({ type, timestamp: new Date().toISOString(), data })
}

function serializeEvent(type: WebhookEvent, time: number, task: Task, details: object): string {
  const { id: taskId, sessionId, title, cwd, caller } = task
  const data = { taskId, sessionId, title, cwd, caller, ...details }
  return JSON.stringify({ type, timestamp: new Date(time).toISOString(), data }, (_key, value: unknown) => {
    if (typeof value === 'string') return truncateEnd(value, MAX_TEXT_CHARS)
    return Array.isArray(value) ? value.slice(0, MAX_ITEMS) : value
  })
}
