import { expect, test } from 'vitest'
import { resolveModel } from '../../daemon/sessions/models.ts'

const reasoningModel = {
  id: 'thinker',
  name: 'Thinker',
  contextWindow: null,
  reasoningEfforts: [{ id: 'high', name: 'High' }],
}
const plainModel = { id: 'plain', name: 'Plain', contextWindow: null }
const defaultModel = { provider: 'acme', model: 'thinker', reasoningEffort: 'high' }

const createCatalog = (model) => ({
  providers: [{ id: 'acme', name: 'Acme', active: true, models: [reasoningModel, plainModel] }],
  presets: [],
  permissions: [],
  defaults: { model, preset: 'standard', sandbox: 'workspace-write' as const, approval: 'ask' as const },
})

test.each([
  [{}, defaultModel],
  [{ provider: 'acme' }, defaultModel],
  [{ model: 'plain' }, { provider: 'acme', model: 'plain' }],
  [
    { provider: 'acme', model: 'thinker' },
    { provider: 'acme', model: 'thinker' },
  ],
])(
  "%j resolves to a provider and model, with dsh's reasoning effort only for dsh's default",
  (requested, expected) => {
    expect(resolveModel(requested, createCatalog(defaultModel))).toEqual(expected)
  },
)

test('with no default, the error lists the available models', () => {
  expect(() => resolveModel({}, createCatalog(undefined))).toThrow(
    /cannot determine model.*acme \(thinker, plain\)/,
  )
})
