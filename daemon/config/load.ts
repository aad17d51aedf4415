import { lstatSync, mkdirSync, realpathSync, statSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expandPath } from '../../shared/home.ts'
import { getErrno } from '../../shared/errors.ts'
import { createErrorWithFix, wrapSystemErrors } from '../utils/errors.ts'
import { normaliseValue } from '../utils/normalise.ts'
import { parseInput, quoteValue } from '../utils/parse.ts'
import { isInside } from '../../shared/paths.ts'
import {
  getConfigPath,
  getPanelConfigPath,
  readConfigFile,
  readEnvironment,
  readMainConfig,
} from './layers.ts'
import { Config, type ConfigKey } from './schema.ts'

const DEFAULT_ROOT = '~/dsh-work'
const PATH_KEYS = ['listenSocket', 'tlsCert', 'tlsKey', 'tlsClientCa', 'queuePersistPath'] as const
const PATH_LIST_KEYS = ['workspaceRoots', 'sandboxReadPaths', 'sandboxWritePaths'] as const

type ConfigSource = 'file' | 'panel' | 'environment' | 'flag'

export interface ConfigOptions {
  home: string
  flags?: Partial<Record<ConfigKey, unknown>>
  env?: NodeJS.ProcessEnv
  /** Overrides the values in `panel.json`. */
  panel?: object
}

export type LoadedConfig = ReturnType<typeof loadConfig>

/** Precedence, lowest first: default, file, panel, environment, flag. Writes nothing. */
export function loadConfig({ home, flags = {}, env = process.env, panel }: ConfigOptions) {
  const layers: [ConfigSource, string, unknown][] = [
    ['file', getConfigPath(home), readMainConfig(home)],
    ['panel', 'the settings saved from the panel', panel ?? readConfigFile(getPanelConfigPath(home))],
    ['environment', 'the DSH_SIDECAR_* variables', readEnvironment(env)],
    ['flag', 'the command line', flags],
  ]
  const config = Config.parse({})
  /** The source of each key that is set explicitly. */
  const sources: Partial<Record<ConfigKey, ConfigSource>> = {}
  for (const [source, sourceName, values] of layers) {
    const layer = parseInput(Config, values, `Bad config in ${sourceName}`)
    const resolvePath = (path: string) => expandPath(path, source === 'file' ? home : process.cwd())
    for (const key of PATH_KEYS) layer[key] &&= resolvePath(layer[key])
    for (const key of PATH_LIST_KEYS) layer[key] = layer[key].map(resolvePath)
    for (const key of Object.keys(normaliseValue(Config, values) ?? {}) as ConfigKey[]) {
      Object.assign(config, { [key]: layer[key] })
      sources[key] = source
    }
  }
  return { config, sources }
}

/**
 * Returns `config` with `workspaceRoots` as real paths, and creates the default root if the list is empty.
 * Roots are not resolved per call, so that an agent cannot redirect one by replacing a directory with a
 * symlink.
 */
export function resolveRoots(config: Config): Config {
  if (config.workspaceRoots.length > 0) {
    const realRoots = config.workspaceRoots.map((root) => requireDirectory(root, 'root'))
    config.workspaceRoots.forEach((root, index) => rejectEscapingSymlink(realRoots.toSpliced(index, 1), root))
    return { ...config, workspaceRoots: realRoots }
  }
  const root = expandPath(DEFAULT_ROOT)
  wrapSystemErrors(`Cannot create the default root ${root}`, 'Set workspaceRoots, or pass --root.', () =>
    mkdirSync(root, { recursive: true }),
  )
  return { ...config, workspaceRoots: [requireDirectory(root, 'root')] }
}

/** Roots are resolved at each start and reload, by which time an agent in one root may have made another a symlink. */
function rejectEscapingSymlink(otherRoots: string[], root: string): void {
  for (let ancestor = root; ancestor !== dirname(ancestor); ancestor = dirname(ancestor)) {
    if (!lstatSync(ancestor).isSymbolicLink()) continue
    const [linkParent, target] = [realpathSync.native(dirname(ancestor)), realpathSync.native(root)]
    const parentRoot = otherRoots.find((other) => isInside(linkParent, other) && !isInside(target, other))
    if (parentRoot === undefined) continue
    throw createErrorWithFix(
      `The root ${quoteValue(root)} resolves outside the root ${quoteValue(parentRoot)} through a symlink that agents can change.`,
      'If you created that symlink, use its target as the root.',
    )
  }
}

export function requireDirectory(path: string, role: string): string {
  let problem = 'is a file'
  let fix = 'Specify its parent directory.'
  try {
    const realPath = realpathSync.native(path)
    if (statSync(realPath).isDirectory()) return realPath
  } catch (error) {
    const isMissing = getErrno(error) === 'ENOENT'
    problem = isMissing ? 'does not exist' : `cannot be opened (${getErrno(error)})`
    fix = `${isMissing ? 'Create it' : 'Check its permissions'}, or specify another directory.`
  }
  throw createErrorWithFix(`The ${role} ${quoteValue(path)} ${problem}.`, fix)
}

export function getStorePath(home: string, { queuePersistPath = home }: Config): string {
  const isDirectory =
    queuePersistPath === home || statSync(queuePersistPath, { throwIfNoEntry: false })?.isDirectory()
  return isDirectory ? join(queuePersistPath, 'state.db') : queuePersistPath
}
