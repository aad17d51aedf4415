import { hasErrorCode } from '../../shared/errors.ts'
import { createCaller } from '../auth/caller.ts'
import type { DirectoryResolver } from '../auth/directory-resolver.ts'
import { requireMode } from '../auth/sandbox-limit.ts'
import type { Config } from '../config/schema.ts'
import type { RepositoryService } from '../repositories/service.ts'
import type { SessionRegistry } from '../sessions/registry.ts'
import type { TaskService } from './service.ts'
import type { Task } from './task.ts'

interface Dependencies {
  config: () => Config
  directories: DirectoryResolver
  registry: SessionRegistry
  repositories: RepositoryService
  tasks: TaskService
}

/** Stops the running tasks that the active config forbids. A queued task is validated when it starts. */
export async function stopForbiddenTasks(dependencies: Dependencies): Promise<void> {
  const { events } = dependencies.tasks
  await Promise.all(
    events
      .listLocalUnfinished()
      .filter((task) => task.status === 'running' && isForbidden(dependencies, task))
      .map(({ id }) => events.commit('stopping', () => events.repository.requestStop(id, 'forbidden'))),
  )
}

function isForbidden(
  { config, directories, registry, repositories, tasks }: Dependencies,
  task: Task,
): boolean {
  const request = tasks.events.repository.readText(task.id, 'request')
  if (!request) return false
  const caller = createCaller(request.grant, config())
  const session = registry.get(task.sessionId)
  const origin = repositories.findOrigin(task.cwd)
  try {
    if (origin) repositories.resolveOrigin(caller, origin.address, origin.ref)
    else directories.resolveWritable(caller, task.cwd)
    // The stored mode of a session that a user created can be outdated.
    if (session?.owner) requireMode(caller, session.mode, config())
    return false
  } catch (error) {
    return hasErrorCode(error, 'forbidden')
  }
}
