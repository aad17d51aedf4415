import { AppError, hasErrorCode } from '../../shared/errors.ts'
import { ModelChoice, type Sandbox, type SessionMode } from '../../shared/sessions.ts'
import type { TurnRef, TurnReport, TurnStatus } from '../../shared/turns.ts'
import { createCaller } from '../auth/caller.ts'
import { getToolRules, requireMode } from '../auth/sandbox-limit.ts'
import type { Config } from '../config/schema.ts'
import type { Store } from '../database/store.ts'
import type { CatalogCache } from '../host/catalog-cache.ts'
import type { Host } from '../host/host.ts'
import type { AgentPool, OpenSession } from '../sessions/agent-pool.ts'
import { resolveModel } from '../sessions/models.ts'
import type { SessionRegistry } from '../sessions/registry.ts'
import { isIsolated } from '../utils/paths.ts'
import { UNATTENDED_INSTRUCTION } from './briefing.ts'
import type { TaskEnvironment } from './environment.ts'
import type { Task } from './task.ts'
import type { TaskRequest } from './documents.ts'

interface Dependencies {
  config: () => Config
  store: Store
  host: Host
  catalogs: CatalogCache
  agents: AgentPool
  registry: SessionRegistry
  environment: TaskEnvironment
}

const QUESTION_DENIAL = { pattern: 'ask_user_question', denial: UNATTENDED_INSTRUCTION }

/** Delivery is exactly-once because `messageId` derives from the row, so every repeat has the same one. */
export function getTurnRef({ id, sessionId, attempt }: Task): TurnRef {
  return { sessionId, taskId: id, messageId: `${id}-${attempt}` }
}

/** The bridge calls that open a task's session, and start and stop its turns. */
export class TurnClient {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Opens the session, and validates its effective mode against the token's sandbox limit. */
  async openSession(task: Task, request: TaskRequest): Promise<OpenSession> {
    const { sessionId } = task
    const { agents, registry, store, config } = this.#dependencies
    await this.#resolveSessionModel(sessionId)
    const session = await agents.open(sessionId).catch(async (error: unknown) => {
      if (!hasErrorCode(error, 'not_found', 'operation_failed')) throw error
      await store.write(() => registry.removeFromPool(sessionId))
      throw new AppError(
        'session_open_failed',
        `the session could not be opened (${error.message}). Submit the task again without sessionId, to get a new one`,
      )
    })
    if (isIsolated(task) && session.cwd !== task.workdir) {
      throw new AppError(
        'session_open_failed',
        `the sidecar's home has moved, and dsh still has this session in ${session.cwd}. Restart dsh, or apply the session's work and start a new isolated task`,
      )
    }
    requireMode(createCaller(request.grant, config()), session.mode, config())
    return session
  }

  /** The mode that a session was created with. */
  getSandboxMode({ sessionId }: Task): Sandbox {
    return this.#dependencies.registry.get(sessionId)?.mode.sandbox ?? 'read-only'
  }

  /** Delivers the current message, or returns its status if it was delivered before. */
  startTurn(task: Task, request: TaskRequest, mode: SessionMode, text: string): Promise<TurnStatus> {
    const { host, environment, config } = this.#dependencies
    const isConfined = config().confinedPresets.includes(mode.preset)
    return host.call('turn.start', {
      ...getTurnRef(task),
      text,
      prelude: environment.createBaselineCommand(task, request),
      policy: isConfined ? environment.createSandboxPolicy(task, request, 'agent') : undefined,
      toolRules: [
        ...(request.questions === 'never' ? [QUESTION_DENIAL] : []),
        ...getToolRules(mode, config()),
      ],
    })
  }

  /**
   * Call after `startTurn`, which resolves after dsh has flushed its log. The session is then never created
   * again: in a dsh that has lost that log, the message would run twice.
   */
  async markSessionStored({ sessionId }: Task): Promise<void> {
    const { registry, store } = this.#dependencies
    if (registry.get(sessionId)?.stored === false) await store.write(() => registry.markStored(sessionId))
  }

  stopTurn(task: Task): Promise<TurnReport> {
    return this.#dependencies.host.call('turn.stop', getTurnRef(task))
  }

  /** As `stopTurn`, for a message that may not have been delivered, in a session that may not be open. */
  async abortTurn(task: Task): Promise<{ session: OpenSession; report: TurnReport }> {
    const session = await this.#dependencies.agents.open(task.sessionId)
    return { session, report: await this.stopTurn(task) }
  }

  /** After `turn.stop`, `turn.start` delivers nothing and returns the message's final status. */
  queryStoppedTurn(task: Task): Promise<TurnStatus> {
    return this.#dependencies.host.call('turn.start', { ...getTurnRef(task), text: '', toolRules: [] })
  }

  compactSession({ id, sessionId }: Task) {
    const { host, config } = this.#dependencies
    return host.call('session.compact', { sessionId, id, timeoutMs: config().compactTimeoutMs })
  }

  async abortCompaction({ sessionId }: Task): Promise<void> {
    await this.#dependencies.host.call('session.abort', { sessionId, keepInbox: true })
  }

  /** A session that was accepted before dsh had ever connected has a model that is not validated yet. */
  async #resolveSessionModel(sessionId: string): Promise<void> {
    const { registry, catalogs, store } = this.#dependencies
    const session = registry.get(sessionId)
    if (!session || session.owner === null) return
    if (session.stored && ModelChoice.safeParse(session.model).success) return
    const catalog = catalogs.last ?? (await catalogs.getCurrent())
    if (!catalog) return
    const model = resolveModel(session.model, catalog)
    if (JSON.stringify(model) !== JSON.stringify(session.model))
      await store.write(() => registry.setModel(sessionId, model))
  }
}
