import { truncateEnd } from '../utils/text.ts'
import type { Verification } from './documents.ts'
import { describeCommandFailure, type Interruption } from './outcomes.ts'

const MAX_TITLE_CHARS = 60
const MAX_CONFLICT_LIST_CHARS = 20_000

const SUMMARY_INSTRUCTION = `When you are done, end your last message with one line of JSON, not in a code fence:
{"changes":"what you changed","verification":"how you checked it","leftovers":"what remains"}
The caller reads that line and not the transcript, so name the files and commands. Leave a value empty if there is nothing to report.`

export function buildTaskMessage(task: string, context: string | undefined): string {
  const background = context === undefined ? [] : [`Background from the caller:\n${context}`, 'The task:']
  return [...background, task, SUMMARY_INSTRUCTION].join('\n\n')
}

/** Returns the part of a task's message that its caller wrote. */
export const getRequestText = (message: string) => message.replace(`\n\n${SUMMARY_INSTRUCTION}`, '')

const INTERRUPTION_DESCRIPTIONS: Record<Interruption, string> = {
  'restart of dsh': 'dsh was restarted',
  'a full disk': "dsh's disk was full for a time",
}

export const buildResumeMessage = (
  interruption: Interruption,
) => `${INTERRUPTION_DESCRIPTIONS[interruption]} while you were working on the task above, and your turn was cut off.
Your commands, background commands and subagents were all ended; none of them will report back.
A tool call without a result may or may not have taken effect, so look at the current state before you repeat it.
Continue the task from where it stands.

${SUMMARY_INSTRUCTION}`

const MERGE_NOTICE = 'Other changes to this project have been merged into your working directory.'

export function buildVerifyFailureMessage(
  { command, exitCode, outputTail, problem }: Verification,
  isAfterMerge = false,
): string {
  const failure =
    problem === undefined
      ? `The caller checks your work with the command below, and it ${describeCommandFailure(exitCode)}.

Command:
${command}

The end of its output:
${outputTail}`
      : `The caller's check of your work failed: ${problem}.`
  const instruction = 'Fix the cause, without weakening the check. It runs again when you finish.'
  return [...(isAfterMerge ? [MERGE_NOTICE] : []), failure, instruction, SUMMARY_INSTRUCTION].join('\n\n')
}

export function buildOutputFailureMessage(errors: string[]): string {
  return `Your result was rejected:\n${errors.join('\n')}\n\nWrite it again, corrected.\n\n${SUMMARY_INSTRUCTION}`
}

export function buildConflictMessage(conflicts: string[]): string {
  return `${MERGE_NOTICE} They conflict with your work in these files:

${truncateEnd(conflicts.join('\n'), MAX_CONFLICT_LIST_CHARS)}

In a text file, their version follows "<<<<<<< HEAD", and yours follows "=======". A file without markers is binary, or one side has deleted or moved it.
Resolve each conflict so that the purpose of both sides is kept, and remove the markers. Edit the files only: no git merge is in progress.

${SUMMARY_INSTRUCTION}`
}

/** Returns the first sentence of `task` on one line. A period is not a delimiter, since file names contain periods. */
export function getTaskTitle(task: string): string {
  const line = task
    .trimStart()
    .slice(0, 2000)
    .replace(/[\p{Cc}\s]+/gu, ' ')
    .trim()
  const sentence = line.split(/[。！？!?]/).find((part) => part.trim())
  return truncateEnd(sentence?.trim() ?? line, MAX_TITLE_CHARS)
}
