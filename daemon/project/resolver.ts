import { apiName, AppError, buildMessage, type Message } from '../../shared/errors.ts'
import type { Caller } from '../auth/caller.ts'
import type { DirectoryResolver } from '../auth/directory-resolver.ts'
import type { OriginSource, RepositoryService } from '../repositories/service.ts'
import { isIsolated } from '../utils/paths.ts'
import { loadProjectDefaults, type ProjectDefaults } from './project-file.ts'

/** The arguments that select a task's project, or depend on its kind. */
export interface ProjectRequest {
  cwd?: string
  repository?: string
  ref?: string
  isolate?: boolean
  autoApply?: boolean
  isUpdate?: boolean
}

export interface Project {
  cwd: string
  /** Whether a new session gets a clone. */
  isolate: boolean
  /** Undefined if there is no project file. */
  defaults: ProjectDefaults | undefined
  /** The address of the remote, for a task with a `repository`. */
  repository?: string
  /** The commit of its `ref`. */
  commit?: string
}

interface Dependencies {
  directories: DirectoryResolver
  repositories: RepositoryService
}

const createInputError = (message: Message) => new AppError('invalid_input', message)

/** Resolves and authorises a submission's `cwd` or `repository`, and reads its project file. */
export class ProjectResolver {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  async resolveForNewSession(caller: Caller, request: ProjectRequest): Promise<Project> {
    const origin = this.#resolveRequestedOrigin(caller, request)
    return origin
      ? this.#loadRemoteProject(caller, request, origin, true)
      : this.#loadLocalProject(caller, request, request.cwd)
  }

  async resolveForSession(
    caller: Caller,
    request: ProjectRequest,
    session: { cwd: string; workdir: string },
  ): Promise<Project> {
    const origin = isIsolated(session) && this.#dependencies.repositories.findOrigin(session.cwd)
    return origin
      ? this.#loadRemoteProject(caller, request, origin, request.isUpdate ?? origin.fetchedCommit === null)
      : this.#loadLocalProject(caller, request, session.cwd)
  }

  /** Whether `request` names no project, or the one in `cwd`. */
  isSameProject(caller: Caller, request: ProjectRequest, cwd: string): boolean {
    const origin = this.#resolveRequestedOrigin(caller, request)
    if (origin) return origin.directory === cwd
    return (
      [undefined, cwd].includes(request.cwd) ||
      this.#dependencies.directories.resolve(caller, request.cwd) === cwd
    )
  }

  #resolveRequestedOrigin(caller: Caller, { repository, ref, cwd, isolate }: ProjectRequest) {
    if (repository === undefined) {
      if (ref === undefined) return undefined
      throw createInputError(
        buildMessage`${apiName('ref')} needs ${apiName('repository')}. Add that, or leave it out.`,
      )
    }
    if (cwd !== undefined)
      throw createInputError(buildMessage`${apiName('repository')} replaces cwd. Pass only one of them.`)
    if (isolate === false)
      throw createInputError(
        buildMessage`A task with ${apiName('repository')} always works in a clone. Leave out ${apiName('isolate: false')}.`,
      )
    return this.#dependencies.repositories.resolveOrigin(caller, repository, ref)
  }

  async #loadLocalProject(
    caller: Caller,
    request: ProjectRequest,
    path: string | undefined,
  ): Promise<Project> {
    const cwd = this.#dependencies.directories.resolveWritable(caller, path)
    const defaults = await loadProjectDefaults(cwd)
    return { cwd, isolate: request.isolate ?? defaults?.isolate ?? false, defaults }
  }

  async #loadRemoteProject(
    caller: Caller,
    request: ProjectRequest,
    origin: OriginSource,
    shouldFetch: boolean,
  ): Promise<Project> {
    const { repositories } = this.#dependencies
    const { directory, address } = origin
    if (request.autoApply)
      throw createInputError(
        buildMessage`${apiName('autoApply')} needs a working tree, which a ${apiName('repository')} does not have. Leave it out, then use ${apiName('task_apply')} with ${apiName('branch')} and ${apiName('push')}.`,
      )
    if (shouldFetch) await repositories.refreshOrigin(caller, origin)
    const defaults = await loadProjectDefaults(address, (name) => repositories.readFile(directory, name))
    // A fetched repository has no ignored files to copy.
    return {
      cwd: directory,
      isolate: true,
      defaults: defaults && { ...defaults, copyFiles: undefined },
      repository: address,
      commit: repositories.findOrigin(directory)?.fetchedCommit ?? undefined,
    }
  }
}
