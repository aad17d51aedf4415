import { z } from 'zod'
import { Approval, ModelChoice, Sandbox } from './sessions.ts'

export const ModelInfo = z.object({
  id: z.string(),
  name: z.string(),
  description: z.string().optional(),
  inputModalities: z.array(z.string()).optional(),
  contextWindow: z.number().nullable(),
  reasoningEfforts: z.array(z.object({ id: z.string(), name: z.string() })).optional(),
  defaultReasoningEffort: z.string().optional(),
})
export type ModelInfo = z.infer<typeof ModelInfo>

export const ProviderInfo = z.object({
  id: z.string(),
  name: z.string(),
  /** False for a provider that is registered in dsh but not configured. */
  active: z.boolean(),
  models: z.array(ModelInfo),
  /** The error from listing its models. */
  error: z.string().optional(),
})
export type ProviderInfo = z.infer<typeof ProviderInfo>

export const PresetInfo = z.object({
  id: z.string(),
  name: z.string().optional(),
  description: z.string().optional(),
  trust: z.string().optional(),
  order: z.number().optional(),
  path: z.string().optional(),
  broken: z.string().optional(),
})
export type PresetInfo = z.infer<typeof PresetInfo>

export const PermissionInfo = z.object({
  id: z.string(),
  name: z.string(),
  description: z.string().optional(),
  sandbox: Sandbox,
  approval: Approval,
})

export const Catalog = z.object({
  providers: z.array(ProviderInfo),
  presets: z.array(PresetInfo),
  permissions: z.array(PermissionInfo),
  defaults: z.object({
    model: ModelChoice.optional(),
    preset: z.string(),
    sandbox: Sandbox,
    approval: Approval,
  }),
})
export type Catalog = z.infer<typeof Catalog>

export const Workspace = z.object({
  id: z.string(),
  path: z.string(),
  title: z.string(),
  sessionIds: z.array(z.string()),
})
export type Workspace = z.infer<typeof Workspace>
