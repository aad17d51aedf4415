import { REPORT_LIMITS, type TurnReport, type Usage } from '../../shared/turns.ts'
import { parseSummary } from '../utils/summary.ts'
import { truncateEnd, formatCount, truncateStart } from '../utils/text.ts'
import type { Task } from './task.ts'
import type { Placement, TaskRecord } from './documents.ts'

const ANSWER_TAIL_CHARS = 8000
/** Matches a summary field that states that there is nothing to report. */
const EMPTY_CLAIM_PATTERN = /^((none|nothing|no|n\/a|not|did not|didn.t)\b|无|没有|未)/i

/** Returns `record` with one more turn report. `answer` is the task's full output, including that report's `text`. */
export function addReport(record: TaskRecord, { text, ...report }: TurnReport, answer: string): TaskRecord {
  return {
    ...record,
    report: record.report ? mergeReports(record.report, report) : report,
    summary: parseSummary(text) ?? record.summary,
    answerTail: truncateStart(answer, ANSWER_TAIL_CHARS),
    answerChars: answer.length,
  }
}

type Report = NonNullable<TaskRecord['report']>

export function addUsage(a: Usage, b: Usage): Usage {
  return {
    inputTokens: a.inputTokens + b.inputTokens,
    outputTokens: a.outputTokens + b.outputTokens,
    cacheReadTokens: a.cacheReadTokens + b.cacheReadTokens,
  }
}

export function mergeReports(a: Report, b: Report): Report {
  return {
    ending: b.ending,
    toolCallCount: a.toolCallCount + b.toolCallCount,
    toolResultCount: a.toolResultCount + b.toolResultCount,
    toolNames: [...new Set([...a.toolNames, ...b.toolNames])],
    toolCalls: [...a.toolCalls, ...b.toolCalls].slice(0, REPORT_LIMITS.toolCalls),
    toolResults: [...a.toolResults, ...b.toolResults].slice(0, REPORT_LIMITS.toolResults),
    commands: [...a.commands, ...b.commands].slice(-REPORT_LIMITS.commands),
    commandCount: a.commandCount + b.commandCount,
    usage: addUsage(a.usage, b.usage),
    sandboxDenials: a.sandboxDenials + b.sandboxDenials,
    sandboxHints: [...new Set([a, b].flatMap(({ sandboxHints = [] }) => sandboxHints))].slice(
      -REPORT_LIMITS.sandboxHints,
    ),
    refusedApprovals: a.refusedApprovals + b.refusedApprovals,
    grantedApprovals: a.grantedApprovals + b.grantedApprovals,
    stopped: [...a.stopped, ...b.stopped],
  }
}

export function describeRestarts(placement: Placement | undefined): string[] {
  if (!placement) return []
  const { lostNodes, previousSessionIds, predecessorIds } = placement
  return [
    lostNodes.length > 0 &&
      `Started again after the loss of node ${lostNodes.join(', then ')}. An earlier run may have had effects outside its clone.`,
    previousSessionIds.length > 0 &&
      predecessorIds.length > 0 &&
      "Continued in a new session, because the earlier one's clone was unavailable. The agent had its files and summaries, but not its conversation.",
  ].filter((warning) => warning !== false)
}

/** Lists mismatches between the summary and the measurements, and sandbox, approval and concurrency warnings. */
export function collectWarnings(
  task: Pick<Task, 'overlapped'>,
  { summary, report, files, verify, late }: TaskRecord,
  expiredQuestionCount = 0,
): string[] {
  if (!report) return []
  const isClaim = (text = '') =>
    /[\p{L}\p{N}]/u.test(text) && !EMPTY_CLAIM_PATTERN.test(text.replace(/^[^\p{L}\p{N}]+/u, ''))
  const hasToolCalls = report.toolCallCount > 0
  return [
    isClaim(summary?.changes) &&
      files?.every(({ path }) => verify?.changedFiles?.includes(path)) === true &&
      'The summary claims changes, but none were measured.',
    isClaim(summary?.verification) &&
      !hasToolCalls &&
      !verify &&
      'The summary claims verification, but the agent used no tool.',
    report.sandboxDenials > 0 && `The sandbox denied ${formatCount(report.sandboxDenials, 'write')}.`,
    ...(report.sandboxHints ?? []).map((hint) => `Sandbox: ${hint}.`),
    expiredQuestionCount > 0 &&
      `The agent continued without an answer to ${formatCount(expiredQuestionCount, 'question')}, after promptTimeoutMs.`,
    report.refusedApprovals > 0 && `Rejected: ${formatCount(report.refusedApprovals, 'approval')}.`,
    report.grantedApprovals > 0 &&
      `Approved: ${formatCount(report.grantedApprovals, 'call')}. Writes outside this directory are not measured.`,
    report.stopped.length > 0 &&
      `Still running at the end, and stopped: ${truncateEnd(report.stopped.join('; '), 400)}`,
    task.overlapped &&
      hasToolCalls &&
      'Another task was writing this directory at the same time, so files may include its changes.',
    late &&
      hasToolCalls &&
      'Measured late, after an outage, so files may include changes made since by others.',
  ].filter((warning) => typeof warning === 'string')
}
