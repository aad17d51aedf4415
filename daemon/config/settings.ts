import pLimit from 'p-limit'
import { AppError } from '../../shared/errors.ts'
import { loadConfig, resolveRoots, type ConfigOptions, type LoadedConfig } from './load.ts'
import type { Config, ConfigKey } from './schema.ts'

/** The databases are opened once, at startup, with these keys. */
const STARTUP_KEYS: ConfigKey[] = [
  'queuePersistPath',
  'queuePersistKey',
  'clusterDatabaseUrl',
  'clusterNodeName',
  'clusterNodeTimeoutMs',
]

/** Holds the active config, which is replaced atomically. */
export class Settings {
  #loaded: LoadedConfig
  readonly #changeQueue = pLimit(1)
  readonly #options: ConfigOptions

  constructor(options: ConfigOptions) {
    this.#options = options
    this.#loaded = this.#loadConfig()
  }

  readonly getConfig = (): Config => this.#loaded.config

  get sources(): LoadedConfig['sources'] {
    return this.#loaded.sources
  }

  /**
   * Reloads every layer, and activates the result after `applyConfig` resolves. On an error, the previous config
   * stays active. Calls run sequentially. Resolves to the changed keys.
   */
  reloadConfig(applyConfig: (nextConfig: Config) => Promise<void>, panel?: object): Promise<ConfigKey[]> {
    return this.#changeQueue(async () => {
      const reloaded = this.#loadConfig(panel)
      const changedKeys = (Object.keys({ ...this.getConfig(), ...reloaded.config }) as ConfigKey[]).filter(
        (key) => JSON.stringify(reloaded.config[key]) !== JSON.stringify(this.getConfig()[key]),
      )
      const startupKey = changedKeys.find((key) => STARTUP_KEYS.includes(key))
      if (startupKey)
        throw new AppError('invalid_input', `${startupKey} cannot change while the daemon runs. Restart it.`)
      await applyConfig(reloaded.config)
      this.#loaded = reloaded
      return changedKeys
    })
  }

  #loadConfig(panel?: object): LoadedConfig {
    const { config, sources } = loadConfig({ ...this.#options, panel })
    return { config: resolveRoots(config), sources }
  }
}
