// Best of N. Each candidate is an ordinary isolated task. The submitted task depends on all of them, then moves
// into the session of the best, where it runs as an update: it merges the origin and verifies again if needed.
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import type { Submission, TaskRecord, TaskRequest } from './documents.ts'
import type { TaskEvents } from './events.ts'
import { createFailure } from './outcomes.ts'
import { addUsage, mergeReports } from './record.ts'
import type { Task } from './task.ts'

export interface Candidate {
  task: Task
  record: TaskRecord
  /** The number of added and removed lines. Null if the changes were not measured. */
  diffLines: number | null
}

export function requireCandidateOptions({ sessionId, isolate }: Submission): void {
  if (sessionId === undefined && isolate !== false) return
  throw new AppError(
    'invalid_input',
    buildMessage`${apiName('candidates')} runs each attempt in a new clone. Leave out ${apiName(isolate === false ? 'isolate: false' : 'sessionId')}.`,
  )
}

/** Rejects a follow-up to `previousTask` while it is not known whether its session is that of the best candidate. */
export function requireSelectedSession(events: TaskEvents, previousTask: Task): void {
  const selector = events.find(previousTask.candidateOf ?? previousTask.id)
  if (selector?.status !== 'queued' || events.repository.listCandidates(selector.id).length === 0) return
  throw new AppError(
    'conflict',
    buildMessage`Task ${selector.id} has not selected a candidate yet. Wait for its result, which has the session to continue, or pass ${apiName('dependsOn')} without ${apiName('sessionId')}.`,
  )
}

/** Candidates share the budget equally, and only the selected one is applied. */
export function createCandidateRequest(request: TaskRequest, count: number): TaskRequest {
  const maxTokens = request.maxTokens && Math.max(Math.floor(request.maxTokens / count), 1)
  return { ...request, autoApply: undefined, maxTokens }
}

export function createSelectorRequest(request: TaskRequest): TaskRequest {
  return { ...request, setup: undefined, setupCacheKey: undefined, isUpdate: true, isSelector: true }
}

/** Returns the task's request. The `maxTokens` of a selector is what its candidates have left. */
export function readRemainingRequest({ repository }: TaskEvents, { id }: Task): TaskRequest {
  const request = repository.readText(id, 'request') as TaskRequest
  if (!request.isSelector || !request.maxTokens) return request
  const usedTokens = repository.listCandidates(id).reduce((sum, { tokens }) => sum + tokens, 0)
  return { ...request, maxTokens: Math.max(request.maxTokens - usedTokens, 1) }
}

/** Returns the time from which the task's `maxDurationMs` runs. Candidates share that of the first to start. */
export function getBudgetStart({ repository }: TaskEvents, task: Task): number {
  const tasks = task.candidateOf === null ? [task] : repository.listCandidates(task.candidateOf)
  return Math.min(...tasks.map(({ startedAt }) => startedAt ?? Infinity))
}

/** In submission order. */
export function listCandidates({ repository }: TaskEvents, taskId: string): Candidate[] {
  return repository.listCandidates(taskId).map((task) => {
    const record = repository.readText(task.id, 'record') ?? {}
    // A file counts as at least one line, although it may be binary, empty or only renamed.
    const diffLines = record.files?.reduce(
      (sum, { added, removed }) => sum + Math.max((added ?? 0) + (removed ?? 0), 1),
      0,
    )
    return { task, record, diffLines: diffLines ?? null }
  })
}

/** Lower is better. An attempt that gave up can pass a verify command that passed before. */
function getRank({ record: { tampering }, diffLines }: Candidate): number {
  if (diffLines === null || tampering === 'likely') return 3
  if (diffLines === 0) return 2
  return tampering === 'possible' ? 1 : 0
}

/** Among those that passed: the best rank, then the smallest diff, then the first. */
export function selectBestCandidate(candidates: Candidate[]): Candidate | undefined {
  return candidates
    .filter(({ task }) => task.status === 'done')
    .sort((a, b) => getRank(a) - getRank(b) || (a.diffLines ?? 0) - (b.diffLines ?? 0))[0]
}

/** Call inside a transaction, when every candidate has finished. Fails the task if none passed. */
export function adoptBestCandidate(events: TaskEvents, taskId: string): Task | undefined {
  const { repository } = events
  const candidates = listCandidates(events, taskId)
  const best = selectBestCandidate(candidates)
  if (!best) {
    const failed = candidates.find(({ task }) => task.status === 'error')?.task
    const message = `no candidate passed: ${failed?.error ?? 'all were cancelled'}`
    return repository.failQueued(taskId, createFailure(failed?.errorCode ?? 'dependency_failed', message))
  }
  const task = repository.moveToSession(taskId, best.task)
  const { verify, verifiedTree, verifyOutputs, output, tampering, model, mode } = best.record
  const record = { verify, verifiedTree, verifyOutputs, output, tampering, model, mode, bestId: best.task.id }
  if (task) repository.writeTexts(taskId, { record })
  return task
}

/** Returns the record and answer of a finishing task, combined with those of its best candidate. */
export function addBestResult(
  events: TaskEvents,
  taskId: string,
  record: TaskRecord,
  answer: string | undefined,
) {
  const candidates = listCandidates(events, taskId)
  const best = candidates.find(({ task }) => task.id === record.bestId)
  if (!best?.record.report) return { record, answer }
  const { report, summary, answerTail, answerChars, git, warnings = [] } = best.record
  const usages = [record, ...candidates.map((candidate) => candidate.record)].flatMap(
    (entry) => entry.report?.usage ?? [],
  )
  return {
    answer: record.report ? answer : events.repository.readText(best.task.id, 'answer'),
    record: {
      answerTail,
      answerChars,
      ...record,
      summary: summary ?? record.summary,
      git: record.git ?? git,
      report: {
        ...(record.report ? mergeReports(report, record.report) : report),
        usage: usages.reduce(addUsage),
      },
      warnings: [...new Set([...(record.warnings ?? []), ...warnings])],
    },
  }
}
