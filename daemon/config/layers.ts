import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { z } from 'zod'
import { AppError, getErrno, getErrorMessage } from '../../shared/errors.ts'
import { createErrorWithFix, wrapSystemErrors } from '../utils/errors.ts'
import { parseYaml, type YamlChecks } from '../utils/yaml.ts'
import { Config, CONFIG_KEYS, SECRET_KEYS, type ConfigKey } from './schema.ts'

export const getConfigPath = (home: string) => join(home, 'config.yml')
export const getPanelConfigPath = (home: string) => join(home, 'panel.json')

export function getEnvName(key: ConfigKey): string {
  return `DSH_SIDECAR_${key.replace(/[A-Z]/g, '_$&').toUpperCase()}`
}

/** Reads `config.yml`. Throws if `config.yaml` exists, since its limits would otherwise be silently ignored. */
export function readMainConfig(home: string): unknown {
  const misnamedPath = join(home, 'config.yaml')
  if (!existsSync(misnamedPath)) return readConfigFile(getConfigPath(home))
  throw createErrorWithFix(
    `${misnamedPath} is not read.`,
    `Move its settings to ${getConfigPath(home)}, and remove it.`,
  )
}

const DSH_SETTING = /^(export )?(deepseek\w+|[\w-]*api[_-]?key|model[_-]?key|base[_-]?url) *[:=]/i
/** An unexpanded "${TOKEN}" would be a guessable secret. */
const VARIABLE_REFERENCE = /^\$(\{[\w:-]+\}|[A-Z][A-Z\d_]*(\/|$))/

const CONFIG_CHECKS: YamlChecks = {
  checkLine: (line, lineNumber) =>
    DSH_SETTING.test(line)
      ? `a setting of dsh at line ${lineNumber} (set DEEPSEEK_API_KEY and DEEPSEEK_BASE_URL in the environment where dsh starts; for \`up\`, the key may also go in dsh/.env beside this file)`
      : undefined,
  checkScalar: (source, lineNumber) =>
    VARIABLE_REFERENCE.test(source)
      ? `the variable at line ${lineNumber} would not be expanded (write the value, or set the key's own variable, such as ${getEnvName('authToken')})`
      : undefined,
}

/** Parses a YAML or JSON file. Returns an empty object if `path` does not exist. */
export function readConfigFile(path: string): unknown {
  try {
    return parseYaml(readFileSync(path), path, CONFIG_CHECKS)
  } catch (error) {
    if (error instanceof AppError) throw error
    if (getErrno(error) === 'ENOENT') return {}
    const cause = `Cannot read ${path}: ${getErrorMessage(error)}.`
    throw getErrno(error) === 'EACCES'
      ? createErrorWithFix(cause, 'Check its owner and permissions.')
      : new AppError('invalid_input', cause)
  }
}

/** Reads each key's variable. A secret can also come from the file in `<variable>_FILE`, or a systemd credential. */
export function readEnvironment(env: NodeJS.ProcessEnv): Record<string, unknown> {
  const values: Record<string, unknown> = {}
  for (const key of CONFIG_KEYS) {
    const value = env[getEnvName(key)] || (SECRET_KEYS.includes(key) ? readSecret(key, env) : undefined)
    if (!value) continue
    const isCommaList = Config.shape[key].unwrap() instanceof z.ZodArray && !/^\s*[[{]/.test(value)
    values[key] = isCommaList ? value.split(/[,\n]/).filter((item) => item.trim()) : value
  }
  return values
}

function readSecret(key: ConfigKey, env: NodeJS.ProcessEnv): string | undefined {
  const credential = env.CREDENTIALS_DIRECTORY && join(env.CREDENTIALS_DIRECTORY, key)
  const path = env[`${getEnvName(key)}_FILE`] || (credential && existsSync(credential) && credential)
  return path ? readSecretFile(path, key) : undefined
}

export function readSecretFile(path: string, secretName: string): string {
  const secret = wrapSystemErrors(
    `Cannot read ${secretName} from ${path}`,
    'Check the path and its permissions.',
    () => readFileSync(path, 'utf8').trim(),
  )
  if (!secret) throw createErrorWithFix(`${path} is empty.`, `Put ${secretName} in it.`)
  return secret
}
