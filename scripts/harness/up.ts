import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { stringify } from 'yaml'
import { ManagedProcess } from './child.ts'
import { buildCliLaunch, createToken } from './cli.ts'
import { TestClient } from './client.ts'
import type { Model } from './model.ts'
import { removeDirectory, createScratchDirectory, writeFiles } from './system.ts'

/** `dsh-sidecar up` on a scratch home and the scripted model. */
export class UpProcess extends ManagedProcess {
  readonly base = createScratchDirectory()
  readonly home = writeFiles(join(this.base, 'home'), {})
  readonly root = writeFiles(join(this.base, 'work'), {})
  readonly model: Model
  endpoint = ''
  readonly #clients: TestClient[] = []

  /** `model` must already be started. */
  constructor(model: Model) {
    super('up')
    this.model = model
  }

  configure(config: object): void {
    writeFileSync(join(this.home, 'config.yml'), stringify(config))
  }

  /** Builds the `up` command, with a free port unless `flags` set one. */
  buildLaunch(flags: string[] = [], env: NodeJS.ProcessEnv = {}) {
    return buildCliLaunch(this.home, ['up', '--port', '0', '--root', this.root, ...flags], {
      ...this.model.env,
      ...env,
    })
  }

  /** Resolves when `up` has printed its endpoint. dsh may still be starting. */
  async start(flags?: string[], env?: NodeJS.ProcessEnv): Promise<this> {
    this.log = ''
    this.spawn(this.buildLaunch(flags, env))
    this.endpoint = await this.waitUntil(
      () => /Endpoint +(\S+)\n/.exec(this.log)?.[1] ?? '',
      'the endpoint line',
    )
    return this
  }

  async connect(token?: string): Promise<TestClient> {
    const client = new TestClient(
      this.endpoint,
      token ?? (await createToken(this.home, `client-${this.#clients.length}`)),
    )
    this.#clients.push(client)
    return client.connect()
  }

  /** Waits until the daemon is connected to dsh and neither pid is in `stalePids`. */
  async waitForPids(client: TestClient, ...stalePids: number[]): Promise<{ daemon: number; dsh: number }> {
    const getPids = async () => {
      const status = await client.call('dsh_status').catch(() => undefined)
      const isUp =
        status?.host.state === 'up' && !stalePids.includes(status.pid) && !stalePids.includes(status.host.pid)
      return isUp && { daemon: status.pid, dsh: status.host.pid }
    }
    return this.waitUntil(getPids, 'the connection to dsh')
  }

  async close(): Promise<void> {
    await Promise.all(this.#clients.map((client) => client.close()))
    await this.stop()
    removeDirectory(this.base)
  }
}
