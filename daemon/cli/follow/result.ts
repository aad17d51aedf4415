import type { ErrorCode } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { formatCount } from '../../utils/text.ts'
import type { ChangedFile, GitEvidence } from '../../changes/types.ts'
import type { Verification } from '../../tasks/documents.ts'
import type { ToolResults, TaskResult } from '../client/tool-results.ts'
import type { CandidateView } from '../../tools/tasks/schemas.ts'
import type { OutageReport } from '../../tasks/provider-health.ts'
import { describeOutage, describeOutageFix } from '../outages.ts'
import { formatDuration, shortenId } from '../format.ts'
import { indentText, printLine, applyStyle, type Text } from '../output.ts'
import { formatTable } from '../table.ts'

/** Exit code 1 is reserved for errors of the command itself. */
export const EXIT_CODES: Record<string, number> = { done: 0, error: 2, cancelled: 3, held: 4 }

export const STATUS_STYLES = {
  queued: 'dim',
  running: 'cyan',
  done: 'green',
  error: 'red',
  cancelled: 'yellow',
} as const

const OUTCOME_LABELS: Record<string, Text> = {
  done: applyStyle('green', '✓ Done'),
  cancelled: applyStyle('yellow', '✗ Cancelled'),
}

type UnfinishedTask = Partial<Pick<ToolResults['task_inbox'], 'phase' | 'waitingFor' | 'cancelRequested'>> & {
  status: string
}

export function describeState(task: UnfinishedTask): string {
  if (task.cancelRequested) return 'stopping'
  if (task.phase === 'interrupted') return `interrupted, waiting for ${task.waitingFor ?? 'dsh'}`
  if (task.phase === 'waiting_input') return 'waiting for an answer'
  return task.waitingFor ? `waiting for ${task.waitingFor}` : (task.phase ?? task.status)
}

export function printFiles(files: ChangedFile[], fileCount: number): void {
  if (fileCount === 0) return printLine('No file changed.')
  const formatRow = ({ status, path, from, added, removed }: ChangedFile): Text[] => [
    '',
    status,
    applyStyle('green', added === null ? 'binary' : `+${added}`),
    applyStyle('red', removed === null ? '' : `-${removed}`),
    from === undefined ? path : `${from} → ${path}`,
  ]
  console.log(formatTable(files.map(formatRow)))
  const sumLines = (key: 'added' | 'removed') => files.reduce((sum, file) => sum + (file[key] ?? 0), 0)
  const summary =
    fileCount > files.length
      ? `${fileCount - files.length} of them not listed`
      : `+${sumLines('added')} -${sumLines('removed')}`
  printLine(`${formatCount(fileCount, 'file')} changed, ${summary}`)
}

function printCommandOutcome(label: string, result: Omit<Verification, 'attempts'>): void {
  const { command, exitCode, passed, outputTail, problem, changedFiles } = result
  if (problem) return printLine(applyStyle('red', `${label} failed:`), indentText(problem).slice(1))
  const outcome = passed ? 'passed' : `failed (exit code ${exitCode ?? 'none'})`
  printLine(applyStyle(passed ? 'green' : 'red', `${label} ${outcome}:`), indentText(command).slice(1))
  if (!passed && outputTail.trim()) printLine(applyStyle('dim', indentText(outputTail, '│ ')))
  if (changedFiles) printLine(`${label} changed:`, indentText(changedFiles.join(', ')).slice(1))
}

function printGitEvidence({ head, commits = [], branches = [], stashes = [] }: GitEvidence): void {
  const formatRef = (branch: string | null, commit: string | null) =>
    `${branch ?? 'detached'} at ${commit?.slice(0, 8) ?? 'no commit'}`
  const lines = [
    ...(head
      ? [`HEAD moved from ${formatRef(head.fromBranch, head.from)} to ${formatRef(head.toBranch, head.to)}`]
      : []),
    ...commits.map(({ commit, subject }) => `commit ${commit.slice(0, 8)} ${subject}`),
    ...branches.map(
      ({ name, from, to }) =>
        `branch ${name} ${from === null ? 'created' : to === null ? 'deleted' : 'moved'}`,
    ),
    ...stashes.map(({ status, subject }) => `stash ${status}: ${subject}`),
  ]
  for (const line of lines) printLine('Git:', indentText(line).slice(1))
}

function printEvidence(result: TaskResult): void {
  if (!result.evidence) return
  const { files, moreFiles = 0, setup, verify, git, warnings } = result.evidence
  // Strip the trailing JSON summary, whose fields are printed separately.
  const message = result.assistantText?.replace(/\s*\{"changes".*\}\s*$/, '')
  const claims = Object.entries({
    Changes: result.changes,
    Checked: result.verification,
    Left: result.leftovers,
  })
  const reportLines = [message, ...claims.map(([label, text]) => text && `${label}: ${text}`)].filter(Boolean)
  if (reportLines.length > 0)
    printLine(applyStyle('bold', 'The agent says\n'), indentText(reportLines.join('\n'), '│ '), '\n')

  printLine(applyStyle('bold', 'Measured'))
  if (files) printFiles(files, files.length + moreFiles)
  if (git) printGitEvidence(git)
  if (setup) printCommandOutcome('Setup', { ...setup, passed: false })
  if (verify) printCommandOutcome('Verify', verify)
  for (const warning of warnings) printWarning(warning)
}

function printCandidates(candidates: CandidateView[]): void {
  printLine(applyStyle('bold', 'Candidates'))
  const formatRow = ({ taskId, status, diffLines, tampering, best }: CandidateView): Text[] => [
    '',
    shortenId(taskId),
    applyStyle(STATUS_STYLES[status], status),
    diffLines === null ? '' : formatCount(diffLines, 'line'),
    [best && 'best', tampering && 'tampering warning'].filter(Boolean).join(', '),
  ]
  console.log(formatTable(candidates.map(formatRow)))
}

export function printWarning(warning: string): void {
  printLine(applyStyle('yellow', 'Warning:'), indentText(warning).slice(1))
}

export function printOutage(outage: OutageReport): void {
  printLine(applyStyle('red', describeOutage(outage)))
  printLine(applyStyle('yellow', 'Fix: '), describeOutageFix(outage))
}

/** Returns the next step for a failed task, in terms of CLI flags. */
function getTaskFix({ errorCode }: { status: string; errorCode?: ErrorCode }): string | undefined {
  const fixes: Partial<Record<ErrorCode, string>> = {
    clone_failed: 'Correct the cause, or run the task without --isolate.',
    session_open_failed: 'Run the task again without --session.',
    timed_out: 'Raise --timeout, or taskTimeoutMs in config.yml. The lower one applies.',
    token_budget_exceeded: 'Raise --max-tokens.',
    model_auth_failed: describeOutageFix({ errorCode: 'model_auth_failed' }),
  }
  return errorCode && fixes[errorCode]
}

export function formatApplyCommand({ taskId, status, repository }: TaskResult): string {
  const flags = [repository && '--branch NAME --push', status !== 'done' && '--force'].filter(Boolean)
  return `\`${formatCliCommand(['apply', shortenId(taskId), ...flags].join(' '))}\``
}

/** Prints the agent's report, then the measured evidence, then the outcome. */
export function printResult(result: TaskResult): void {
  const id = shortenId(result.taskId)
  printEvidence(result)
  if ('output' in result && result.output !== undefined)
    printLine(applyStyle('bold', 'Output\n'), indentText(JSON.stringify(result.output, null, 2), '│ '))
  if ('candidates' in result && result.candidates) printCandidates(result.candidates)
  const formatCommand = (name: string) => `\`${formatCliCommand(`${name} ${id}`)}\``
  const hints = {
    pending: `The changes are in a clone. See ${formatCommand('diff')}, then ${formatApplyCommand(result)}.`,
    applied: result.repository
      ? 'The changes were pushed.'
      : `The changes are applied. See ${formatCommand('diff')}; ${formatCommand('revert')} undoes them.`,
    reverted: 'The changes were reverted.',
    discarded: 'The changes were discarded.',
  }
  if (result.changesState) printLine(applyStyle('dim', hints[result.changesState]))
  const fix = getTaskFix(result)
  if (fix) printLine(applyStyle('yellow', 'Fix: '), fix)
  if (result.status === 'error')
    printLine(
      applyStyle(
        'dim',
        result.retriedAs
          ? `It was retried as ${shortenId(result.retriedAs)}.`
          : `${formatCommand('retry')} submits it again.`,
      ),
    )
  const details = [
    `task ${id}`,
    result.usage &&
      `${formatDuration(result.durationMs ?? 0)}, ${result.usage.totalTokens.toLocaleString('en')} tokens`,
    result.resumed && `resumed ${formatCount(result.resumed, 'time')}`,
  ]
  printLine(
    OUTCOME_LABELS[result.status] ?? applyStyle('red', '✗ Failed'),
    result.error ? `:${indentText(result.error).slice(1)}` : '',
    applyStyle('dim', ` (${details.filter(Boolean).join(', ')})`),
  )
}
