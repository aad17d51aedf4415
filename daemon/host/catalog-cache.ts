import { EventEmitter } from 'node:events'
import type { Result } from '../../shared/bridge.ts'
import { Catalog } from '../../shared/catalog.ts'
import type { Logger } from '../utils/log.ts'
import { waitWithTimeout } from '../utils/timers.ts'
import type { Store } from '../database/store.ts'
import { HostUnavailableError } from './errors.ts'
import type { Host } from './host.ts'

type PresetTools = Result<'catalog.tools'>['tools']

const CACHE_TTL_MS = 5000
/** After this timeout, `getCurrent` returns the cached catalog. */
const REFRESH_TIMEOUT_MS = 250

/** Caches dsh's models, presets and modes in the database, so that tasks can be validated while dsh is disconnected. */
export class CatalogCache extends EventEmitter<{ changed: [] }> {
  /** Undefined until dsh has connected once. */
  last: Catalog | undefined
  #readAt = 0
  #pendingRead: Promise<void> | undefined
  readonly #toolsByPreset = new Map<string, PresetTools>()
  readonly #host: Host
  readonly #store: Store
  readonly #log: Logger

  constructor(host: Host, store: Store, log: Logger) {
    super()
    this.#host = host
    this.#store = store
    this.#log = log
    this.last = Catalog.safeParse(store.readMeta('catalog')).data
    host.on('up', () => {
      this.#readAt = 0
      void this.getCurrent()
    })
    host.on('catalog.changed', () => void this.#refreshCatalog())
  }

  async getCurrent(): Promise<Catalog | undefined> {
    if (this.#host.isUp && Date.now() - this.#readAt > CACHE_TTL_MS) {
      this.#pendingRead ??= this.#readCatalog().finally(() => (this.#pendingRead = undefined))
      await (this.last ? waitWithTimeout(this.#pendingRead, REFRESH_TIMEOUT_MS) : this.#pendingRead)
    }
    return this.last
  }

  /** Lists the tools of `preset`. While dsh is disconnected, returns the cached list if there is one. */
  async listTools(preset: string): Promise<PresetTools> {
    const cachedTools = this.#toolsByPreset.get(preset)
    if (cachedTools && !this.#host.isUp) return cachedTools
    const { tools } = await this.#host.call('catalog.tools', { preset })
    this.#toolsByPreset.set(preset, tools)
    return tools
  }

  /** Waits for a pending read and reads again, since that read can predate the change. */
  async #refreshCatalog(): Promise<void> {
    await this.#pendingRead
    this.#readAt = 0
    await this.getCurrent()
  }

  async #readCatalog(): Promise<void> {
    try {
      const catalog = await this.#host.call('catalog.read', {})
      const hasChanged = JSON.stringify(catalog) !== JSON.stringify(this.last)
      this.last = catalog
      this.#readAt = Date.now()
      if (!hasChanged) return
      this.emit('changed')
      await this.#store.writeMeta('catalog', catalog)
    } catch (err) {
      if (!(err instanceof HostUnavailableError)) this.#log.warn({ err }, "could not refresh dsh's catalog")
    }
  }
}
