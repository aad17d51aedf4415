import pLimit, { type LimitFunction } from 'p-limit'
import type { Result } from '../../shared/bridge.ts'
import { AppError } from '../../shared/errors.ts'
import type { LiveSession, ModelChoice, SessionMode, SessionSpec } from '../../shared/sessions.ts'
import { getDefaultModel, getDefaultMode } from '../catalog.ts'
import { getLiveAgent, listLiveAgents, requireService, subscribeToEvent, logWarning } from '../dsh/access.ts'
import type { Agent, AgentContext, AgentHandle, Context, SessionOrigin } from '../dsh/api.ts'
import {
  createAgent,
  getSetupAgent,
  isSessionNotFoundError,
  mayHaveStoredLog,
  listRunningJobs,
} from '../dsh/versions.ts'
import { SessionState } from './session-state.ts'
import { getLiveLog, type SessionLogs } from './session-logs.ts'
import { relocateStoredLog } from './log-relocation.ts'
import { ModelRouter } from './model-router.ts'
import { attachToWorkspace } from './workspaces.ts'

export function hasArmedGoal(ctx: Context, agent: Agent): boolean {
  const goal = getLiveAgent(ctx, agent.id) === agent ? ctx.get('goals')?.get(agent) : undefined
  return goal?.phase === 'active' && goal.activation === 'armed'
}

/** Creates, resumes and disposes the agents of sessions. */
export class AgentManager {
  readonly #ctx: Context
  readonly #logs: SessionLogs
  readonly #models: ModelRouter
  readonly #handles = new Map<string, AgentHandle>()
  readonly #queues = new Map<string, LimitFunction>()
  readonly #workspaceAttachments = new WeakMap<Agent, Promise<unknown>>()

  constructor(ctx: Context, logs: SessionLogs) {
    this.#ctx = ctx
    this.#logs = logs
    this.#models = new ModelRouter(ctx, logs)
    subscribeToEvent(ctx, 'agent/disposed', ({ agent }) => this.#handles.delete(agent.id))
  }

  describeAgent(agent: Agent): LiveSession {
    return {
      sessionId: agent.id,
      running: agent.status === 'running',
      held: this.#handles.has(agent.id),
      inboxDepth: agent.inbox.nextTurn.length + agent.inbox.nextStep.length,
      openTurn: agent.status === 'running' ? this.#logs.getState(agent.session).openTurn : null,
    }
  }

  resolveMode({ settings }: SessionState): SessionMode {
    const defaults = getDefaultMode(this.#ctx)
    const { preset = defaults.preset, sandbox = defaults.sandbox, approval = defaults.approval } = settings
    return { preset, sandbox, approval }
  }

  resolveModel(sessionId: string, { settings }: SessionState): ModelChoice {
    const model = this.#models.getChoice(sessionId) ?? settings.model ?? getDefaultModel(this.#ctx)
    if (!model) throw new AppError('not_found', 'dsh has no default model. Specify a provider and a model.')
    return model
  }

  /** Runs `operation` with the session's agent, loading it if necessary. Calls are serialized per session. */
  withAgent<T>(spec: SessionSpec, operation: (agent: Agent) => T | Promise<T>): Promise<T> {
    return this.#runExclusive(spec.sessionId, async () => {
      if (spec.model) await this.#models.validateChoice(spec.sessionId, spec.model)
      const agent = getLiveAgent(this.#ctx, spec.sessionId) ?? (await this.#resumeOrCreate(spec))
      if (spec.model) this.#models.setOverride(agent, spec.model)
      return operation(agent)
    })
  }

  open(spec: SessionSpec): Promise<Result<'session.open'>> {
    return this.withAgent(spec, (agent) => {
      const { cwd } = agent.session.header
      if (cwd && !this.#workspaceAttachments.has(agent) && this.#ctx.get('workspaceRegistry'))
        this.#workspaceAttachments.set(agent, attachToWorkspace(this.#ctx, agent.id, cwd).catch(logWarning))
      const state = this.#logs.getState(agent.session)
      return {
        cwd,
        mode: this.resolveMode(state),
        model: this.resolveModel(agent.id, state),
        live: this.describeAgent(agent),
      }
    })
  }

  release(sessionId: string, isInUse: () => boolean): Promise<boolean> {
    return this.#runExclusive(sessionId, async () => {
      const handle = this.#handles.get(sessionId)
      if (!handle) return !getLiveAgent(this.#ctx, sessionId)
      // To attach a session that is not live, dsh reads the header of every stored log.
      await this.#workspaceAttachments.get(handle.agent)
      if (isInUse() || this.#hasPendingWork(handle.agent)) return false
      await handle.dispose()
      return true
    })
  }

  /** Creates a new session or a fork. */
  async create(
    sessionId: string,
    origin: SessionOrigin,
    mode: SessionMode,
    model?: ModelChoice,
  ): Promise<Agent> {
    this.#logs.recordCwd(sessionId, origin.meta.cwd)
    const setup = this.#createAgentSetup(model, mode)
    return this.#registerHandle(await createAgent(this.#ctx, sessionId, origin, setup))
  }

  async #resumeOrCreate({ sessionId, create, model, clonePath }: SessionSpec): Promise<Agent> {
    if (clonePath) await relocateStoredLog(this.#ctx, sessionId, clonePath)
    // Tries to resume first: dsh allows creating a session with a stored id, but then fails all its turns.
    if (!create || mayHaveStoredLog(this.#ctx, sessionId, create.cwd)) {
      try {
        const options = { resumeSessionId: sessionId, ...this.#createAgentSetup(model) }
        return this.#registerHandle(await requireService(this.#ctx, 'agents').resume(options))
      } catch (error) {
        // The web UI may have resumed the session concurrently.
        const liveAgent = getLiveAgent(this.#ctx, sessionId)
        if (liveAgent) return liveAgent
        if (!create || !isSessionNotFoundError(error)) throw error
      }
    }
    const { cwd, preset, title } = create
    const agent = await this.create(sessionId, { meta: { cwd, agentPreset: preset } }, create, model)
    try {
      if (title) this.#ctx.get('sessionTitle')?.rename(agent.session, title)
    } catch (error) {
      logWarning(error)
    }
    return agent
  }

  /** dsh restores neither the preset nor the model of a stored session. */
  #createAgentSetup(model?: ModelChoice, mode?: SessionMode) {
    const initialModel = model ?? getDefaultModel(this.#ctx)
    return {
      agentOptions: initialModel ? { provider: initialModel.provider, model: initialModel.model } : {},
      setup: async (context: AgentContext, passedAgent?: Agent) => {
        const agent = getSetupAgent(context, passedAgent)
        const state = SessionState.fromLog(getLiveLog(agent.session))
        await requireService(this.#ctx, 'agentPresets').mount(
          context,
          (mode ?? this.resolveMode(state)).preset,
        )
        if (mode) {
          agent.session.append('sandbox/mode', { mode: mode.sandbox })
          agent.session.append('approval/policy', { policy: mode.approval })
        }
        this.#models.setOverride(
          agent,
          model ?? this.resolveModel(agent.id, state),
          model ? undefined : state.settings.model,
        )
      },
    }
  }

  #registerHandle(handle: AgentHandle): Agent {
    this.#handles.set(handle.agent.id, handle)
    return handle.agent
  }

  /** Whether disposing `agent` would lose work or input. Queued notices do not count. */
  #hasPendingWork(agent: Agent): boolean {
    const isChild = ({ session: { header } }: Agent) =>
      header.origin === 'subagent' && header.parentSession === agent.id
    return (
      agent.status === 'running' ||
      this.#logs.getState(agent.session).isCompacting ||
      agent.inbox.nextTurn.length > 0 ||
      agent.inbox.nextStep.some(({ source }) => source.kind === 'user') ||
      listRunningJobs(this.#ctx, agent).length > 0 ||
      hasArmedGoal(this.#ctx, agent) ||
      listLiveAgents(this.#ctx).some(isChild)
    )
  }

  #runExclusive<T>(sessionId: string, operation: () => Promise<T>): Promise<T> {
    const queue = this.#queues.get(sessionId) ?? pLimit(1)
    this.#queues.set(sessionId, queue)
    return queue(operation).finally(() => {
      if (this.#queues.get(sessionId)?.activeCount === 0) this.#queues.delete(sessionId)
    })
  }
}
