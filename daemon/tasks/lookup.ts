import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { canSee, type Caller } from '../auth/caller.ts'
import { quoteValue } from '../utils/parse.ts'
import type { TaskEvents } from './events.ts'
import { isFinished, type Task } from './task.ts'

const MIN_PREFIX_LENGTH = 4

/** Accepts an id or a unique prefix. Another token's task that `caller` cannot see is treated as unknown. */
export function requireTask(events: TaskEvents, caller: Caller, input: string): Task {
  const id = input.toLowerCase()
  const exactMatch = events.find(id)
  const listByPrefix = () => (id.length < MIN_PREFIX_LENGTH ? [] : events.repository.listByIdPrefix(id))
  const [task, otherTask] = (exactMatch ? [exactMatch] : listByPrefix()).filter(
    (match) => match.owner === caller.identity || canSee(caller, match),
  )
  // Another node may have the task.
  if (!task) events.cluster?.requireAvailable()
  if (!task)
    throw new AppError(
      'not_found',
      buildMessage`task not found: ${quoteValue(input)}. Pass a taskId or at least its first ${MIN_PREFIX_LENGTH} characters, not a ${apiName('sessionId')}; ${apiName('task_list')} has those that have not expired.`,
    )
  if (otherTask)
    throw new AppError(
      'invalid_input',
      `${quoteValue(input)} matches more than one task. Use a longer prefix.`,
    )
  if (canSee(caller, task)) return task
  throw new AppError(
    'forbidden',
    `The directory of task ${task.id}, ${task.cwd}, is no longer in this token's roots (workspaceRoots), so the task cannot run or be read. ` +
      `Its status is ${task.stop && !isFinished(task) ? 'stopping' : task.status}. Ask the operator to restore that root.`,
  )
}
