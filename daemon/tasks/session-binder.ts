import type { Catalog } from '../../shared/catalog.ts'
import type { SessionMode } from '../../shared/sessions.ts'
import type { Caller } from '../auth/caller.ts'
import { isWithinLimit, getNarrowerSandbox, getEffectiveSandbox, requireMode } from '../auth/sandbox-limit.ts'
import { apiName, AppError, buildMessage, type Message } from '../../shared/errors.ts'
import { isIsolated } from '../utils/paths.ts'
import {
  hasModelOverride,
  overlayModel,
  requireModelOverride,
  resolveModel,
  type ModelRequest,
} from '../sessions/models.ts'
import { createSessionId } from '../sessions/ids.ts'
import type { SessionRecord, SessionRegistry } from '../sessions/registry.ts'
import type { ChangeService } from '../changes/change-service.ts'
import type { Config } from '../config/schema.ts'
import type { CatalogCache } from '../host/catalog-cache.ts'
import type { Project, ProjectResolver } from '../project/resolver.ts'
import type { SessionService } from '../sessions/session-service.ts'
import type { SessionRequest, SubmitKind } from './documents.ts'
import { choosePreset, resolveRequestedMode } from './modes.ts'

export interface Binding {
  /** Call inside the submission's transaction, so that concurrent submissions share one pooled session. */
  bind(title: string, isShared: boolean): SessionRecord
  switchModel?: ModelRequest
  project: Project
}

interface Dependencies {
  config: () => Config
  catalogs: CatalogCache
  projects: ProjectResolver
  registry: SessionRegistry
  sessions: SessionService
  changes: ChangeService
}

/** Selects the session of a new task: the one in `sessionId`, a pooled one, or a new one. */
export class SessionBinder {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Validates everything that can be validated before the task is accepted. */
  async prepareBinding(caller: Caller, request: SessionRequest, submitKind: SubmitKind): Promise<Binding> {
    requireModelOverride(request, this.#dependencies.config())
    const catalog = await this.#dependencies.catalogs.getCurrent()
    const mode = resolveRequestedMode(request, catalog)
    return request.sessionId === undefined
      ? this.#bindToDirectory(caller, request, mode, submitKind, catalog)
      : this.#bindToSession(caller, request.sessionId, request, mode, catalog)
  }

  async #bindToSession(
    caller: Caller,
    sessionId: string,
    request: SessionRequest,
    mode: Partial<SessionMode>,
    catalog: Catalog | undefined,
  ): Promise<Binding> {
    const { sessions, projects, registry, config } = this.#dependencies
    const session = await sessions.require(caller, sessionId)
    const createConflictError = (reason: Message) =>
      new AppError(
        'invalid_input',
        buildMessage`${reason}. Leave it out to continue this session, or leave out ${apiName('sessionId')} to start a new one.`,
      )
    if (session.subagent)
      throw new AppError(
        'invalid_input',
        "This is a subagent's session, which only its parent can drive. Send the work to the parent session.",
      )
    if (request.newSession)
      throw createConflictError(buildMessage`${apiName('newSession')} contradicts ${apiName('sessionId')}`)
    if (mode.sandbox ?? mode.approval)
      throw createConflictError('A sandbox or approval mode can be set only on a new session')
    if (request.isolate && !isIsolated(session))
      throw createConflictError(buildMessage`${apiName('isolate')} can be set only on a new session`)
    if (!projects.isSameProject(caller, request, session.cwd))
      throw createConflictError(
        `${request.repository === undefined ? 'cwd' : 'repository'} does not match the session's own directory, ${session.cwd}`,
      )
    const project = await projects.resolveForSession(caller, request, session)
    requireMode(caller, session.mode, config())

    const requestedModel = hasModelOverride(request) ? overlayModel(request, session.model) : undefined
    return {
      project,
      bind: () => registry.get(sessionId) ?? { ...session, title: undefined, model: {} },
      switchModel: requestedModel && catalog ? resolveModel(requestedModel, catalog) : requestedModel,
    }
  }

  async #bindToDirectory(
    caller: Caller,
    request: SessionRequest,
    requestedMode: Partial<SessionMode>,
    submitKind: SubmitKind,
    catalog: Catalog | undefined,
  ): Promise<Binding> {
    const { projects, registry, changes, config } = this.#dependencies
    const project = await projects.resolveForNewSession(caller, request)
    const { cwd, isolate } = project
    const requestedModel = overlayModel(request, config())
    const model = catalog ? resolveModel(requestedModel, catalog) : requestedModel
    const mode: SessionMode = {
      preset: choosePreset(requestedMode.preset, config(), catalog),
      sandbox:
        requestedMode.sandbox ??
        getNarrowerSandbox(catalog?.defaults.sandbox ?? 'workspace-write', caller.maxSandbox),
      approval: requestedMode.approval ?? catalog?.defaults.approval ?? 'ask',
    }
    requireMode(caller, mode, config())

    const hasRequestedMode = Object.values(requestedMode).some(Boolean)
    // In a pooled session, a task that waits for its dependencies would block the later ones.
    const hasDependencies = Boolean(request.dependsOn?.length)
    const isNew =
      request.newSession || isolate || hasDependencies || (submitKind === 'message' && hasRequestedMode)
    const poolFilter = submitKind === 'message' && !hasModelOverride(request) ? undefined : { model, mode }
    return {
      // An earlier queued task can switch the pooled session to another model.
      switchModel: isNew ? undefined : poolFilter?.model,
      project,
      bind(title, isShared) {
        const session = isNew ? undefined : registry.findLatestPooled(caller.identity, cwd, poolFilter)
        if (session && isWithinLimit(getEffectiveSandbox(session.mode, config()), caller.maxSandbox))
          return session
        const sessionId = createSessionId()
        const workdir = isolate
          ? changes.clones.reserve(sessionId, cwd, {
              owner: caller.identity,
              isDeferred: isShared || hasDependencies || request.autoApply === true,
            })
          : cwd
        return {
          sessionId,
          owner: caller.identity,
          cwd,
          workdir,
          model,
          mode,
          title,
          pooled: !isolate && !hasDependencies,
          stored: false,
          createdAt: Date.now(),
        }
      },
    }
  }
}
