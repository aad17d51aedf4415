import { renameSync } from 'node:fs'
import { rm, writeFile } from 'node:fs/promises'
import pLimit from 'p-limit'
import { z } from 'zod'
import { hashSecret } from '../../shared/home.ts'
import { SETTING_FIELDS, type Setting, type SettingField, type SettingsView } from '../../shared/panel.ts'
import { toHashedForm, type Authenticator } from '../auth/authenticator.ts'
import { BUILT_IN_IDENTITIES, MIN_SECRET_CHARS } from '../auth/token-repository.ts'
import { AppError, getErrno } from '../../shared/errors.ts'
import { parseInput } from '../utils/parse.ts'
import { getPanelConfigPath, readConfigFile } from '../config/layers.ts'
import { loadConfig } from '../config/load.ts'
import type { Settings } from '../config/settings.ts'
import { requireUsableAddress } from '../http/checks.ts'
import { getActivatedFd } from '../http/listen.ts'
import { createNameSchema } from '../tools/fields.ts'

type SettingKey = SettingField | 'http'
type SettingValues = Partial<Record<SettingKey, unknown>>

export type PanelSettings = ReturnType<typeof createPanelSettings>

export interface PanelSettingsOptions {
  home: string
  settings: Settings
  authenticator: Authenticator
  /** Applies the config with `panelValues` as the panel layer. Calls `persist` once the listener has applied it. */
  applyConfig: (panelValues: object, persist: () => void) => Promise<unknown>
}

const FieldName = z.enum(SETTING_FIELDS)
export const SettingsEdit = z.strictObject({
  revision: createNameSchema(),
  set: z.array(z.strictObject({ field: FieldName, value: z.string().max(1000) })).default([]),
  reset: z.array(FieldName).default([]),
})
export type SettingsEdit = z.infer<typeof SettingsEdit>

const FIELD_SCHEMAS = {
  host: z.string().trim().min(1).max(253),
  port: z.int().min(1).max(65_535),
  authToken: z
    .string()
    .trim()
    .regex(/^[!-~]+$/, 'must be one line of ASCII without spaces, to be valid in an HTTP header')
    .min(MIN_SECRET_CHARS, `must have at least ${MIN_SECRET_CHARS} characters, or it could be guessed`),
}

const LOCKING_SOURCES: Partial<Record<Setting['source'], string>> = {
  flag: 'a flag of the daemon',
  environment: "the daemon's environment",
  socket: 'the socket that the daemon listens on',
}

const attachField = (field: SettingKey | undefined, { code, message }: AppError) =>
  new AppError(code, message, { field })

/** The config layer that the panel writes. A change is atomic: both applied and saved, or neither. */
export function createPanelSettings({ home, settings, authenticator, applyConfig }: PanelSettingsOptions) {
  const path = getPanelConfigPath(home)
  const writeQueue = pLimit(1)

  function getView(): SettingsView {
    const { host, port, authToken, http } = settings.getConfig()
    const toSetting = (key: SettingKey, value: string): Setting => {
      const source = getSource(key)
      return { value, source, locked: source in LOCKING_SOURCES }
    }
    const fields = {
      host: toSetting('host', host),
      port: toSetting('port', String(port)),
      authToken: toSetting('authToken', ''),
    }
    return {
      // Hash of the effective values, so that a reload of config.yml also invalidates an unsaved edit.
      revision: hashSecret(JSON.stringify([fields, authToken])).slice(0, 16),
      fields: { ...fields, http: toSetting('http', String(http)) },
    }
  }

  /** Changes only the fields in `set` and `reset`. Resolves to the changes, redacted for the audit log. */
  function saveSettings({ revision, set, reset }: SettingsEdit): Promise<SettingValues> {
    return writeQueue(async () => {
      const editedFields = SETTING_FIELDS.filter(
        (key) => reset.includes(key) || set.some(({ field }) => field === key),
      )
      if (revision !== getView().revision) {
        const message = 'The settings have changed since you read them. Check them, then save again.'
        throw new AppError('conflict', message, { field: editedFields[0], stale: true })
      }
      const changes: SettingValues = {}
      for (const field of reset) changes[field] = undefined
      for (const { field, value } of set) changes[field] = parseField(field, value)
      await commitChanges(changes)
      const redactValue = (key: SettingField) => (key === 'authToken' && changes[key] ? 'set' : changes[key])
      return Object.fromEntries(editedFields.map((key) => [key, redactValue(key) ?? 'reset']))
    })
  }

  function setListening(isEnabled: boolean): Promise<void> {
    return writeQueue(() => {
      // Saved only if it differs from config.yml, so that a later `http: false` there takes effect.
      const { http } = loadConfig({ home, panel: {}, env: {} }).config
      return commitChanges({ http: isEnabled === http ? undefined : isEnabled })
    })
  }

  function getSource(key: SettingKey): Setting['source'] {
    const isOnSocket = settings.getConfig().listenSocket !== undefined || getActivatedFd() !== undefined
    return isOnSocket && (key === 'host' || key === 'port') ? 'socket' : (settings.sources[key] ?? 'default')
  }

  function parseField(field: SettingField, text: string): unknown {
    try {
      const value = parseInput(z.object({ [field]: FIELD_SCHEMAS[field] }), { [field]: text }, 'Not saved')[
        field
      ]
      return field === 'authToken' ? hashAuthToken(String(value)) : value
    } catch (error) {
      throw error instanceof AppError ? attachField(field, error) : error
    }
  }

  /** Rejects the secret of another token, which would then authenticate as the config's identity. */
  function hashAuthToken(secret: string): string {
    const owner = authenticator.authenticate(secret)
    if (!owner || owner.identity === BUILT_IN_IDENTITIES.config.identity) return toHashedForm(secret)
    throw new AppError(
      'invalid_input',
      `Not saved: this is the secret of the token "${owner.name}". Choose another.`,
    )
  }

  async function commitChanges(changes: SettingValues): Promise<void> {
    for (const key of Object.keys(changes) as SettingKey[]) {
      const source = LOCKING_SOURCES[getSource(key)]
      if (source)
        throw attachField(key, new AppError('forbidden', `${key} is set by ${source}. Change it there.`))
    }
    const text = JSON.stringify({ ...(readConfigFile(path) as SettingValues | null), ...changes }, null, 2)
    const temporaryPath = `${path}.new`
    try {
      // Write first, to detect a full disk before the listener is rebound.
      await writeFile(temporaryPath, `${text}\n`, { mode: 0o600, flush: true })
      const panelValues = JSON.parse(text) as SettingValues
      await validateStoppedListener(changes, panelValues)
      await applyConfig(panelValues, () => renameSync(temporaryPath, path))
    } catch (error) {
      await rm(temporaryPath, { force: true }).catch(() => {})
      if (error instanceof AppError) throw attachField(findRejectedField(changes, error), error)
      if (!getErrno(error)) throw error
      throw new AppError(
        'operation_failed',
        `Cannot write ${path} (${getErrno(error)}). Check its disk and permissions.`,
      )
    }
  }

  /** A stopped listener binds nothing, so `applyConfig` would accept an address on which it cannot start. */
  async function validateStoppedListener(changes: SettingValues, panel: SettingValues): Promise<void> {
    const config = settings.getConfig()
    if (config.http || !('host' in changes || 'port' in changes)) return
    const saved = loadConfig({ home, panel }).config
    const { host } = 'host' in changes ? saved : config
    const { port } = 'port' in changes ? saved : config
    await requireUsableAddress({ ...config, host, port })
  }

  return { getView, save: saveSettings, setListening }
}

/** Returns the changed field that caused the listener's error. */
function findRejectedField(changes: SettingValues, { details }: AppError): SettingKey | undefined {
  const candidates: SettingKey[] =
    'field' in details && details.field === 'port' ? ['port', 'host'] : ['host', 'port']
  return candidates.find((key) => key in changes)
}
