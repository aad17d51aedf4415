import type { Catalog } from '../../shared/catalog.ts'
import { Approval, Sandbox, type SessionMode } from '../../shared/sessions.ts'
import { AppError } from '../../shared/errors.ts'
import type { Config } from '../config/schema.ts'
import { selectById } from '../sessions/models.ts'

export interface ModeRequest extends Partial<SessionMode> {
  /** Any one id: a permission, sandbox, approval policy or preset. */
  mode?: string
}

type ModeChoice = {
  id: string
  kind: 'permission' | 'sandbox' | 'approval' | 'preset'
} & Partial<SessionMode>

/** Lists the valid values of `mode`, without duplicates, in lookup order. */
export function listModeChoices(catalog: Catalog | undefined): ModeChoice[] {
  const choices: ModeChoice[] = [
    ...(catalog?.permissions ?? []).map(({ id, sandbox, approval }) => ({
      id,
      kind: 'permission' as const,
      sandbox,
      approval,
    })),
    ...Sandbox.options.map((id) => ({ id, kind: 'sandbox' as const, sandbox: id })),
    ...Approval.options.map((id) => ({ id, kind: 'approval' as const, approval: id })),
    ...(catalog?.presets ?? []).map(({ id }) => ({ id, kind: 'preset' as const, preset: id })),
  ]
  return choices.filter((choice, index) => choices.findIndex(({ id }) => id === choice.id) === index)
}

/** `preset`, `sandbox` and `approval` in `request` override the values that `request.mode` implies. */
export function resolveRequestedMode(
  request: ModeRequest,
  catalog: Catalog | undefined,
): Partial<SessionMode> {
  const choice =
    request.mode === undefined ? undefined : selectById('mode', request.mode, listModeChoices(catalog))
  return {
    preset: request.preset ?? choice?.preset,
    sandbox: request.sandbox ?? choice?.sandbox,
    approval: request.approval ?? choice?.approval,
  }
}

/** Returns the preset of a new session. Without a `catalog`, dsh validates it at dispatch. */
export function choosePreset(
  requested: string | undefined,
  config: Config,
  catalog: Catalog | undefined,
): string {
  if (requested !== undefined && requested !== config.preset && !config.allowPresetOverride) {
    throw new AppError(
      'forbidden',
      `The preset is locked to "${config.preset}" (allowPresetOverride is false). Leave out preset.`,
    )
  }
  const preset = requested ?? config.preset
  return catalog ? selectById('preset', preset, catalog.presets).id : preset
}
