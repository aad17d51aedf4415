import { z } from 'zod'
import { AppError } from '../../../shared/errors.ts'
import { HostUnavailableError } from '../../host/errors.ts'
import { overlayModel, requireModelOverride, resolveModel, type ModelRequest } from '../../sessions/models.ts'
import { defineTool, type ToolContext } from '../define.ts'
import { createNameSchema } from '../fields.ts'
import { rejectOtherTokensTask, requireWritableSession } from './write-access.ts'

const UNSET = '(unset)'

/** Stores the model in the registry, since dsh logs it only with the next model request. */
async function switchModel(sessionId: string, request: ModelRequest, context: ToolContext) {
  const { catalogs, host, store, registry, agents, sessions, config } = context
  requireModelOverride(request, config())
  const session = await requireWritableSession(sessionId, context)
  const catalog = await catalogs.getCurrent()
  if (!catalog) throw new HostUnavailableError('its models are not known yet')
  rejectOtherTokensTask(sessionId, context)
  const model = resolveModel(overlayModel(request, session.model), catalog)
  // Validate in dsh first: storing a model that dsh rejects would make the session unusable.
  const canOpenSession = host.isUp && (session.stored || context.liveSessions.get(sessionId) !== undefined)
  if (canOpenSession) await agents.withAgent(sessionId, () => host.call('session.open', { sessionId, model }))
  await store.write(() => {
    registry.upsert({ ...session, title: undefined })
    registry.setModel(sessionId, model)
  })
  // A concurrent task may have opened the session with the previous model.
  if (canOpenSession) await agents.withAgent(sessionId, () => undefined)
  await sessions.notifyChanged(session)
  const note = host.isUp
    ? 'It applies from the next step.'
    : 'dsh is down. It applies from your next message.'
  return { previousModel: session.model, model, note }
}

const MODEL_TOOL = { scope: 'run', effect: { repeatable: true, destructive: false }, audit: true } as const

export const selectModel = defineTool({
  ...MODEL_TOOL,
  name: 'select_model',
  title: "Select a session's model",
  description:
    "Switch a session's model and reasoning effort. It applies from the next step on, and keeps the history.",
  input: z.strictObject({
    sessionId: createNameSchema(),
    provider: createNameSchema(),
    model: createNameSchema(),
    reasoningEffort: createNameSchema().optional(),
  }),
  async handler({ sessionId, ...request }, context) {
    const { model, note } = await switchModel(sessionId, request, context).catch((error: unknown) => {
      throw error instanceof AppError
        ? new AppError(error.code, `select_model failed: ${error.message}`)
        : error
    })
    return { ok: true, sessionId, selected: model, note }
  },
})

export const sessionSetModel = defineTool({
  ...MODEL_TOOL,
  name: 'session_set_model',
  title: "Set a session's model",
  description:
    "Switch a session's model, keeping its history. It applies from the next step on. provider stays unless given.",
  input: z.strictObject({
    sessionId: createNameSchema(),
    model: createNameSchema(),
    provider: createNameSchema().optional(),
  }),
  async handler({ sessionId, ...request }, context) {
    const { previousModel, model, note } = await switchModel(sessionId, request, context)
    return {
      ok: true,
      sessionId,
      oldModel: previousModel.model ?? UNSET,
      newModel: model.model,
      oldProvider: previousModel.provider ?? UNSET,
      newProvider: model.provider,
      note,
    }
  },
})
