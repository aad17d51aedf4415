// Completes a task's message with what is known only when it is sent, or applies to every message.
import { truncateEnd, truncateStart } from '../utils/text.ts'
import type { TaskRecord, TaskRequest } from './documents.ts'
import type { TaskEvents } from './events.ts'
import type { Task } from './task.ts'

/** Shared equally among the dependencies. */
const MAX_BRIEFING_CHARS = 400_000
const MAX_SUMMARY_CHARS = 4000
const MAX_PREDECESSORS = 20

export const UNATTENDED_INSTRUCTION =
  'No one can answer questions during this task. Where something is unclear, decide for yourself, and list each assumption that you made under "leftovers".'

function describeResult(title: string, { summary, answerTail = '', output }: TaskRecord): string {
  return [
    `## ${title}`,
    summary
      ? truncateEnd(JSON.stringify(summary), MAX_SUMMARY_CHARS)
      : truncateStart(answerTail, MAX_SUMMARY_CHARS),
    ...(output ? [`Output: ${JSON.stringify(output.value)}`] : []),
  ].join('\n')
}

/** Returns the task `id` and those that started before it in its session, oldest first. */
function listSessionUpTo(events: TaskEvents, id: string): Task[] {
  const tasks: Task[] = []
  for (
    let task = events.find(id);
    task && tasks.length < MAX_PREDECESSORS;
    task = events.repository.findLatestStarted(task.sessionId, task.seq)
  )
    tasks.unshift(task)
  return tasks
}

/** The result depends only on committed, final data, so a repeated delivery has the same text. */
export function composeMessage(
  events: TaskEvents,
  task: Task,
  { questions, outputSchema, placement }: TaskRequest,
): string {
  const { repository } = events
  // The agent of a replaced session has not seen the earlier tasks.
  const predecessorIds = placement?.previousSessionIds.length ? placement.predecessorIds : []
  const predecessors = predecessorIds.flatMap((id) => listSessionUpTo(events, id)).slice(-MAX_PREDECESSORS)
  const dependencies = task.attempt === 0 ? [...predecessors, ...events.listDependencies(task.id)] : []
  const results = dependencies
    .filter(({ candidateOf }) => candidateOf !== task.id)
    .map(({ id, title }) => describeResult(title, repository.readText(id, 'record') ?? {}))
    .map((text) => truncateEnd(text, MAX_BRIEFING_CHARS / dependencies.length))
  const conflicts =
    task.attempt === 0 ? (repository.readText(task.id, 'record')?.inheritedConflicts ?? []) : []
  return [
    results.length > 0 &&
      `This task follows others, whose agents reported this:\n\n${results.join('\n\n')}\n\n---`,
    conflicts.length > 0 &&
      `Their work is merged into your working directory, with conflicts in these files. Resolve them first, keeping the purpose of both sides, and remove the markers:\n${truncateEnd(conflicts.join('\n'), MAX_SUMMARY_CHARS)}`,
    repository.readText(task.id, 'message'),
    questions === 'never' && UNATTENDED_INSTRUCTION,
    outputSchema &&
      `A program reads your result. In your last message, directly before that last line, write one JSON value that matches this JSON Schema:\n${JSON.stringify(outputSchema)}`,
  ]
    .filter(Boolean)
    .join('\n\n')
}
