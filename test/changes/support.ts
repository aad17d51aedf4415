import { bash, say } from '../../scripts/harness/steps.ts'
import { runTask } from '../support/tasks.ts'

/** Runs a task whose agent executes one of `commands` after each message. Returns the full result. */
export async function runCommands(stack, args, ...commands: string[]) {
  const task = stack.model.task(...commands.flatMap((command) => [bash(command), say('Done.')]))
  const result = await runTask(args.client ?? stack, { ...args, client: undefined, task }, 'full')
  return { ...result, task, output: stack.model.requestsFor(task)[1]?.toolResults.join('') }
}

/** The last message that the sidecar sent to the agent of `task`. */
export const getLastMessage = (stack, task) =>
  stack.model
    .requestsFor(task)
    .at(-1)
    .messages.findLast(({ role, content }) => role === 'user' && content.includes('"leftovers"')).content

export const createLines = (count: number) =>
  Array.from({ length: count }, (_, index) => `${index + 1}\n`).join('')
