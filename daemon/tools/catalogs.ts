import { z } from 'zod'
import type { Catalog, ProviderInfo } from '../../shared/catalog.ts'
import { Approval, Sandbox } from '../../shared/sessions.ts'
import { isWithinLimit, getNarrowerSandbox, getEffectiveSandbox } from '../auth/sandbox-limit.ts'
import { findMatchingName } from '../utils/normalise.ts'
import { HostUnavailableError } from '../host/errors.ts'
import { listModeChoices } from '../tasks/modes.ts'
import { selectById } from '../sessions/models.ts'
import { defineReadOnlyTool, type ToolContext } from './define.ts'
import { createNameSchema } from './fields.ts'

const MODE_DESCRIPTIONS: Record<Sandbox | Approval, string> = {
  'read-only': 'The agent can write nothing.',
  'workspace-write': 'The agent can write only its directory and temporary files.',
  'danger-full-access': "The agent can write whatever dsh's user can.",
  ask: 'Leaving the sandbox needs an approval.',
  never: 'Every request to leave the sandbox is rejected.',
}

function getStaleFields({ host, catalogs }: ToolContext) {
  if (host.isUp) return {}
  return {
    stale: true,
    note: catalogs.last
      ? 'dsh is down; this is its cached catalog.'
      : 'dsh has not attached yet, so its catalog is unknown. Ask again later.',
  }
}

function toProviderRow({ id, name: providerName, active, models, error }: ProviderInfo, withWindow: boolean) {
  return {
    id,
    name: providerName,
    provider: id,
    providerName,
    active,
    total: models.length,
    models: models.map(({ contextWindow, ...model }) => (withWindow ? { ...model, contextWindow } : model)),
    error,
  }
}

export const modelList = defineReadOnlyTool({
  name: 'model_list',
  title: 'List models',
  replacedByResource: true,
  description: 'The providers, models and reasoning efforts for a task. Includes the defaults.',
  input: z.strictObject({
    provider: createNameSchema().optional(),
    withWindow: z.boolean().default(false).describe("Add each model's context window."),
  }),
  async handler({ provider, withWindow }, context) {
    const catalog = await context.catalogs.getCurrent()
    const config = context.config()
    const knownProviders = catalog?.providers ?? []
    const routableProviders = knownProviders.filter(({ active }) => active).map(({ id }) => id)
    const providerIds = knownProviders.map(({ id }) => id)
    const requestedId = provider && findMatchingName(providerIds, provider)
    const createUnknownRow = (id: string) => ({
      id,
      name: id,
      active: false,
      models: [],
      error: `unknown provider. Valid values: ${routableProviders.join(', ')}`,
    })
    const match = knownProviders.find(({ id }) => id === requestedId)
    const providers = provider === undefined ? knownProviders : [match ?? createUnknownRow(provider)]
    const failures = providers.flatMap(({ id, name: providerName, error }) =>
      error === undefined ? [] : { id, name: providerName, message: error },
    )
    return {
      source: catalog ? 'llm' : 'none',
      default: catalog?.defaults.model ?? null,
      routableProviders,
      total: providers.length,
      providers: providers.map((row) => toProviderRow(row, withWindow)),
      failures: failures.length > 0 ? failures : undefined,
      config: {
        provider: config.provider ?? null,
        model: config.model ?? null,
        reasoningEffort: config.reasoningEffort ?? null,
        allowModelOverride: config.allowModelOverride,
      },
      ...getStaleFields(context),
    }
  },
})

const Category = z.enum(['preset', 'sandbox', 'approval', 'permission'])

export const presetList = defineReadOnlyTool({
  name: 'preset_list',
  title: 'List presets and modes',
  description:
    'The presets, sandboxes, approval policies and permissions. A new session can name one of each. allowed is false above your sandbox limit.',
  input: z.strictObject({ only: Category.optional(), withDetail: z.boolean().default(false) }),
  async handler({ only, withDetail }, context) {
    const catalog = await context.catalogs.getCurrent()
    const { deployment, lists } = buildModeLists(catalog, withDetail, context)
    const base = { total: Category.options.length, categories: Category.options, ...getStaleFields(context) }
    const byCategory = {
      preset: { presets: lists.preset },
      sandbox: { sandboxModes: lists.sandbox },
      approval: { approvalPolicies: lists.approval },
      permission: { permissionPresets: lists.permission },
    }
    if (only) return { ...base, ...byCategory[only] }
    const modes = listModeChoices(catalog).map(({ id, kind }) => {
      const { default: _default, ...row } = lists[kind].find((candidate) => candidate.id === id) ?? {}
      return { ...row, id, kind }
    })
    return {
      ...base,
      ...byCategory.preset,
      ...byCategory.sandbox,
      ...byCategory.approval,
      ...byCategory.permission,
      modes,
      deployment,
    }
  },
})

function buildModeLists(catalog: Catalog | undefined, withDetail: boolean, { caller, config }: ToolContext) {
  const { presets = [], permissions = [], defaults } = catalog ?? {}
  const sandbox = getNarrowerSandbox(defaults?.sandbox ?? 'workspace-write', caller.maxSandbox)
  const approval = defaults?.approval ?? 'ask'
  const permission = permissions.find((row) => row.sandbox === sandbox && row.approval === approval)?.id
  const getModeFlags = (kind: string, isDefault: boolean, requiredSandbox: Sandbox = 'read-only') => ({
    default: isDefault,
    allowed: isWithinLimit(requiredSandbox, caller.maxSandbox),
    kind: withDetail ? kind : undefined,
  })
  return {
    deployment: {
      defaultPreset: config().preset,
      defaultSandboxMode: sandbox,
      defaultApprovalPolicy: approval,
      defaultPermissionPreset: permission,
    },
    lists: {
      preset: presets.map(({ path, ...row }) => ({
        ...row,
        name: row.name ?? row.id,
        path: withDetail ? path : undefined,
        ...getModeFlags(
          'preset',
          row.id === config().preset,
          getEffectiveSandbox({ preset: row.id, sandbox: 'read-only' }, config()),
        ),
      })),
      sandbox: Sandbox.options.map((id) => ({
        id,
        description: MODE_DESCRIPTIONS[id],
        workspaceRoot: withDetail ? caller.roots[0] : undefined,
        ...getModeFlags('sandbox', id === sandbox, id),
      })),
      approval: Approval.options.map((id) => ({
        id,
        description: MODE_DESCRIPTIONS[id],
        ...getModeFlags('approval', id === approval),
      })),
      permission: permissions.map((row) => ({
        ...row,
        ...getModeFlags('permission', row.id === permission, row.sandbox),
      })),
    },
  }
}

const presetInput = z.strictObject({
  preset: createNameSchema().optional().describe('Default: the configured preset.'),
})

async function listPresetTools(input: z.infer<typeof presetInput>, context: ToolContext) {
  const { catalogs, config } = context
  const catalog = await catalogs.getCurrent()
  const requested = input.preset ?? config().preset
  const preset = catalog ? selectById('preset', requested, catalog.presets).id : requested
  const tools = await catalogs.listTools(preset).catch((error: unknown) => {
    if (error instanceof HostUnavailableError) return []
    throw error
  })
  return { preset, tools, ...getStaleFields(context) }
}

export const dshListTools = defineReadOnlyTool({
  name: 'dsh_list_tools',
  title: "Describe an agent's tools",
  replacedByResource: true,
  description: 'The tools that a dsh agent has, with their descriptions.',
  input: presetInput,
  async handler(input, context) {
    return {
      source: 'preset',
      note: 'These are for the agent; you cannot call them.',
      ...(await listPresetTools(input, context)),
    }
  },
})

export const harnessListTools = defineReadOnlyTool({
  name: 'harness_list_tools',
  title: "Name an agent's tools",
  description: 'The names of the tools that a dsh agent has.',
  input: presetInput,
  async handler(input, context) {
    const result = await listPresetTools(input, context)
    return { ...result, tools: result.tools.map((tool) => tool.name) }
  },
})
