import { getErrorMessage } from '../shared/errors.ts'
import { PermissionInfo, PresetInfo, type Catalog, type ProviderInfo } from '../shared/catalog.ts'
import type { SessionMode } from '../shared/sessions.ts'
import { requireService, subscribeToEvent } from './dsh/access.ts'
import type { Context, Services } from './dsh/api.ts'
import type { NotificationQueue } from './rpc/notification-queue.ts'

type Llm = Services['llm']

async function listModels(llm: Llm, provider: string) {
  const models = await llm.listModels(provider)
  return Promise.all(
    models.map(async (model) => {
      const info = await llm.resolveModelInfo(provider, model.id).catch(() => undefined)
      return {
        ...model,
        contextWindow: info?.context?.contextWindow ?? null,
        reasoningEfforts: info?.reasoning?.efforts,
        defaultReasoningEffort: info?.reasoning?.defaultEffort,
      }
    }),
  )
}

async function listProviders(llm: Llm): Promise<ProviderInfo[]> {
  const activeProviders = await Promise.all(
    llm.listProviders().map(({ id, name }) =>
      listModels(llm, id).then(
        (models) => ({ id, name, active: true, models }),
        (error: unknown) => ({ id, name, active: true, models: [], error: getErrorMessage(error) }),
      ),
    ),
  )
  const unconfiguredProviders = (llm.listConfigurableProviders?.() ?? [])
    .filter(({ provider }) => !activeProviders.some(({ id }) => id === provider))
    .map(({ provider, displayName }) => ({ id: provider, name: displayName, active: false, models: [] }))
  return [...activeProviders, ...unconfiguredProviders]
}

/** Returns the mode of a session whose log has no mode events. */
export function getDefaultMode(ctx: Context): SessionMode {
  return {
    preset: requireService(ctx, 'agentPresets').defaultId,
    sandbox: requireService(ctx, 'sandboxPolicy').resolve({}).mode,
    approval: ctx.get('approval')?.config?.policy ?? 'ask',
  }
}

export const getDefaultModel = (ctx: Context) => ctx.get('agentDefaultModel')?.currentSelection()

export function publishCatalogChanges(ctx: Context, notifications: NotificationQueue): void {
  for (const eventName of ['llm/adapters-updated', 'settings/updated', 'settings/document-updated'] as const)
    subscribeToEvent(ctx, eventName, () =>
      notifications.enqueue('catalog.changed', '', 'throttled', () => ({})),
    )
}

export async function readCatalog(ctx: Context): Promise<Catalog> {
  const permissionPresets = ctx.get('permissionPresets')
  const permissions = (permissionPresets?.names ?? []).flatMap((id) => {
    const preset = permissionPresets?.resolve(id)
    // Omits a preset whose sandbox or approval value is not in the bridge schema.
    return PermissionInfo.safeParse({ ...preset, id, name: preset?.name ?? id }).data ?? []
  })
  const defaultMode = getDefaultMode(ctx)
  const { sandbox, approval } =
    permissions.find(({ id }) => id === permissionPresets?.defaultPreset) ?? defaultMode
  return {
    providers: await listProviders(requireService(ctx, 'llm')),
    presets: (await requireService(ctx, 'agentPresets').list()).map((preset) => PresetInfo.parse(preset)),
    permissions,
    defaults: { model: getDefaultModel(ctx), preset: defaultMode.preset, sandbox, approval },
  }
}
