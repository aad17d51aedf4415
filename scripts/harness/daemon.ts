import { mkdirSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { stringify } from 'yaml'
import { ManagedProcess } from './child.ts'
import { buildCliLaunch } from './cli.ts'

export interface DaemonOptions {
  home: string
  /** Written to `config.yml` at each start. */
  config: Record<string, unknown>
  env?: NodeJS.ProcessEnv
}

/** A `dsh-sidecar serve` process, run from `dist/`. */
export class Daemon extends ManagedProcess {
  /** May be modified between restarts. */
  readonly options: DaemonOptions
  endpoint = ''

  constructor(options: DaemonOptions) {
    super('the daemon')
    this.options = options
  }

  /** Merges keys into `config.yml`. They take effect at the next start or SIGHUP. */
  configure(changes: Record<string, unknown> = {}): void {
    const { home, config } = this.options
    mkdirSync(home, { recursive: true, mode: 0o700 })
    writeFileSync(join(home, 'config.yml'), stringify(Object.assign(config, changes)), { mode: 0o600 })
  }

  /** Waits until the daemon applies or rejects `changes`. Returns a getter for its output since this call. */
  async reload(changes?: Record<string, unknown>): Promise<() => string> {
    const logOffset = this.log.length
    const getNewOutput = () => this.log.slice(logOffset)
    this.configure(changes)
    this.sendSignal('SIGHUP')
    await this.waitUntil(() => /(config|Not) reloaded.*\n/.test(getNewOutput()), 'the config reload')
    return getNewOutput
  }

  /** Resolves when the daemon is listening. */
  async start(): Promise<this> {
    this.configure()
    let readyMessage: { endpoint: string } | undefined
    const child = this.spawn(buildCliLaunch(this.options.home, ['serve'], this.options.env))
    child.once('message', (message) => (readyMessage = message as typeof readyMessage))
    this.endpoint = (await this.waitUntil(() => readyMessage, 'the ready message')).endpoint
    return this
  }

  async restart(signal?: NodeJS.Signals): Promise<this> {
    await this.kill(signal)
    return this.start()
  }
}
