import { AppError, getErrorMessage } from '../../shared/errors.ts'
import type { ModelChoice } from '../../shared/sessions.ts'
import { getLiveAgent, requireService, subscribeToEvent } from '../dsh/access.ts'
import type { Agent, Context } from '../dsh/api.ts'
import type { SessionLogs } from './session-logs.ts'

interface ModelOverride {
  choice: ModelChoice
  /** The model for which the current step's system prompt was assembled. The request must use the same one. */
  assembled?: ModelChoice
  /** The model that dsh proposed for the last request, and the model that was used. */
  lastRequest?: Partial<ModelChoice>[]
}

const isSameModel = (a: ModelChoice, b: ModelChoice | undefined) =>
  a.provider === b?.provider && a.model === b.model && a.reasoningEffort === b.reasoningEffort

/**
 * Sets the model per session, for any agent. In dsh versions without `agent.model`, it overrides each request,
 * because `agent.options` affects only the first one.
 */
export class ModelRouter {
  readonly #ctx: Context
  readonly #overrides = new Map<string, ModelOverride>()

  constructor(ctx: Context, logs: SessionLogs) {
    this.#ctx = ctx
    // A choice is logged with the next request. Until then, the override must survive disposal of the agent.
    subscribeToEvent(ctx, 'agent/disposed', ({ agent: { id, session } }) => {
      const choice = this.getChoice(id)
      if (choice && isSameModel(choice, logs.getState(session).settings.model)) this.#overrides.delete(id)
    })
    ctx.on(
      'system-prompt/assemble',
      async (_assembly, { agent }, next) => {
        const assembly = await next()
        const override = agent && this.#overrides.get(agent.id)
        if (!override) return assembly
        const { provider, model } = (override.assembled = override.choice)
        return { ...assembly, variables: { ...assembly.variables, provider, model } }
      },
      { prepend: true },
    )
    ctx.on('agent/request', async ({ agent }, next) => this.#routeRequest(agent, await next()), {
      prepend: true,
    })
  }

  getChoice(sessionId: string): ModelChoice | undefined {
    return this.#overrides.get(sessionId)?.choice ?? getLiveAgent(this.#ctx, sessionId)?.model?.current()
  }

  async validateChoice(sessionId: string, choice: ModelChoice): Promise<void> {
    if (isSameModel(choice, this.getChoice(sessionId))) return
    const llm = requireService(this.#ctx, 'llm')
    await llm.resolveCallConfig(choice).catch((error: unknown) => {
      throw new AppError('not_found', getErrorMessage(error))
    })
  }

  /** Pass `loggedModel` when restoring a choice from the log, so that a web UI selection takes precedence immediately. */
  setOverride(agent: Agent, choice: ModelChoice, loggedModel?: ModelChoice): void {
    // Subagents inherit their model from `agent.options`.
    Reflect.set(agent.options, 'provider', choice.provider)
    Reflect.set(agent.options, 'model', choice.model)
    if (agent.model) return agent.model.select(choice)
    const { assembled } = this.#overrides.get(agent.id) ?? {}
    this.#overrides.set(agent.id, {
      choice,
      assembled,
      lastRequest: loggedModel && [loggedModel, { ...agent.options }],
    })
  }

  #routeRequest(agent: Agent, proposal: ModelChoice): ModelChoice {
    const override = this.#overrides.get(agent.id)
    if (!override?.assembled) return proposal
    const { assembled, lastRequest } = override
    // A proposal that is not in `lastRequest` means that the user selected another model in the web UI.
    if (
      lastRequest?.every(({ provider, model }) => provider !== proposal.provider || model !== proposal.model)
    ) {
      this.#overrides.delete(agent.id)
      return proposal
    }
    override.lastRequest = [proposal, assembled]
    const { reasoningEffort: _inherited, ...rest } = proposal
    return { ...rest, ...assembled }
  }
}
