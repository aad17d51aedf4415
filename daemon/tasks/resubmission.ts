// `task_retry`: submits a failed task again, with the tasks that failed because of it.
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { requireSandbox } from '../auth/sandbox-limit.ts'
import { canSee, createCaller, type Caller } from '../auth/caller.ts'
import type { Config } from '../config/schema.ts'
import type { TaskEvents } from './events.ts'
import type { TaskSubmitter } from './submitter.ts'
import type { Task } from './task.ts'

interface Dependencies {
  config: () => Config
  events: TaskEvents
  submitter: TaskSubmitter
  listRevokedOwners: () => Set<string>
}

/** An admin can retry another token's task. It stays that token's, with its permissions. */
function getOwner({ config, events, listRevokedOwners }: Dependencies, caller: Caller, task: Task): Caller {
  const grant = events.repository.readText(task.id, 'request')?.grant
  if (task.owner === caller.identity || !grant) return caller
  if (listRevokedOwners().has(task.owner))
    throw new AppError(
      'forbidden',
      `The token of task ${task.id} was revoked. Submit its work as a new task.`,
    )
  const owner = createCaller(grant, config(), caller.signal)
  requireSandbox(caller, owner.maxSandbox, "Retrying this token's task")
  return owner
}

const hasFailed = ({ status }: Task) => status === 'error' || status === 'cancelled'
const wasSkipped = ({ errorCode }: Task) => errorCode === 'dependency_failed'

/** Returns `task`, the failed tasks that it was skipped for, and every task that was skipped for one of these. */
function listAffectedTasks(events: TaskEvents, task: Task): Task[] {
  const tasks = new Map([[task.id, task]])
  for (const current of tasks.values())
    for (const dependency of wasSkipped(current) ? events.listDependencies(current.id) : [])
      if (hasFailed(dependency)) tasks.set(dependency.id, dependency)
  for (const { id } of tasks.values())
    for (const dependent of events.dependencies
      .listDependentIds(id)
      .flatMap((other) => events.find(other) ?? []))
      // A queued one is about to be skipped.
      if (wasSkipped(dependent) || dependent.status === 'queued') tasks.set(dependent.id, dependent)
  return [...tasks.values()].filter(({ candidateOf }) => candidateOf === null).sort((a, b) => a.seq - b.seq)
}

function findLatestRetry(events: TaskEvents, taskId: string): string {
  const retry = events.repository.findRetry(taskId)
  return retry ? findLatestRetry(events, retry.id) : taskId
}

/**
 * Returns the new id for each old one. A task is resubmitted only once, so a repeated call completes an
 * interrupted one, and otherwise starts nothing.
 */
export async function resubmitTasks(dependencies: Dependencies, caller: Caller, task: Task) {
  const { events, submitter } = dependencies
  if (task.candidateOf !== null)
    throw new AppError(
      'invalid_input',
      `This task is one candidate of ${task.candidateOf}. Retry that task instead.`,
    )
  if (!hasFailed(task))
    throw new AppError(
      'conflict',
      buildMessage`This task is ${task.status}, and only one that failed or was cancelled can be retried. To continue its work, pass its ${apiName('sessionId')} to ${apiName('agent_run')}.`,
    )
  const wasRetried = events.repository.findRetry(task.id) !== undefined
  const tasks = listAffectedTasks(events, task).filter((other) => canSee(caller, other))
  for (const affectedTask of tasks) {
    const { id, kind } = affectedTask
    const stored = events.repository.readText(id, 'submission')
    if (!stored)
      throw new AppError(
        'conflict',
        `Task ${id} was stored by an earlier version, without its arguments. Submit it again.`,
      )
    const dependsOn = stored.arguments.dependsOn?.map((dependencyId) => findLatestRetry(events, dependencyId))
    await submitter.submit(
      getOwner(dependencies, caller, affectedTask),
      { ...stored.arguments, dependsOn },
      stored.submitKind,
      {
        kind,
        retryOf: id,
      },
    )
  }
  const taskIds = Object.fromEntries(tasks.map(({ id }) => [id, findLatestRetry(events, id)]))
  return { task: events.find(findLatestRetry(events, task.id)) as Task, taskIds, deduplicated: wasRetried }
}
