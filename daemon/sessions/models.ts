import type { Catalog } from '../../shared/catalog.ts'
import type { ModelChoice } from '../../shared/sessions.ts'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { findMatchingName } from '../utils/normalise.ts'
import { quoteValue } from '../utils/parse.ts'
import type { Config } from '../config/schema.ts'

export type ModelRequest = Partial<ModelChoice>

export function hasModelOverride(request: ModelRequest): boolean {
  return (request.provider ?? request.model ?? request.reasoningEffort) !== undefined
}

export function requireModelOverride(request: ModelRequest, config: Config): void {
  if (config.allowModelOverride || !hasModelOverride(request)) return
  throw new AppError(
    'forbidden',
    buildMessage`The model is locked (allowModelOverride is false). Leave out provider, model and ${apiName('reasoningEffort')}.`,
  )
}

/** Merges `request` over `base` by field. `base.reasoningEffort` is kept only if the model is unchanged. */
export function overlayModel(request: ModelRequest, base: ModelRequest): ModelRequest {
  const provider = request.provider ?? base.provider
  const model = request.model ?? base.model
  const isSameModel = (base.provider ?? provider) === provider && (base.model ?? model) === model
  return {
    provider,
    model,
    reasoningEffort: request.reasoningEffort ?? (isSameModel ? base.reasoningEffort : undefined),
  }
}

/** Fills missing fields from dsh's default and validates each against `catalog`. Idempotent. */
export function resolveModel(request: ModelRequest, catalog: Catalog): ModelChoice {
  const isPinned = request.provider !== undefined && request.model !== undefined
  const mergedRequest = isPinned ? request : overlayModel(request, catalog.defaults.model ?? {})
  const activeProviders = catalog.providers.filter(({ active }) => active)
  if (mergedRequest.provider === undefined || mergedRequest.model === undefined) {
    const choices = activeProviders.map(
      ({ id, models }) => `${id} (${models.map((model) => model.id).join(', ')})`,
    )
    throw new AppError(
      'invalid_input',
      `cannot determine model: dsh has no default. Pass provider and model, from: ${choices.join('; ') || 'none'}.`,
    )
  }
  const provider = selectById('provider', mergedRequest.provider, activeProviders)
  // dsh accepts any model name, so its default is valid even if the provider does not list it.
  const isHostDefault =
    provider.id === catalog.defaults.model?.provider && mergedRequest.model === catalog.defaults.model.model
  const isListed = provider.models.some(({ id }) => id === mergedRequest.model)
  if (!isListed && (isHostDefault || provider.models.length === 0)) {
    return {
      provider: provider.id,
      model: mergedRequest.model,
      reasoningEffort: mergedRequest.reasoningEffort,
    }
  }
  const model = selectById('model', mergedRequest.model, provider.models)
  const reasoningEffort =
    mergedRequest.reasoningEffort &&
    selectById('reasoningEffort', mergedRequest.reasoningEffort, model.reasoningEfforts ?? []).id
  return { provider: provider.id, model: model.id, reasoningEffort }
}

/** Returns the row that matches `name`, or throws an error that lists the valid ids. */
export function selectById<Row extends { id: string }>(field: string, name: string, rows: Row[]): Row {
  const ids = rows.map(({ id }) => id)
  const id = findMatchingName(ids, name)
  const row = rows.find((candidate) => candidate.id === id)
  if (row) return row
  const hint =
    ids.length > 0
      ? `Valid values: ${[...new Set(ids)].join(', ')}.`
      : 'There are none to choose from; leave it out.'
  throw new AppError('invalid_input', buildMessage`unknown ${apiName(field)} ${quoteValue(name)}. ${hint}`)
}
