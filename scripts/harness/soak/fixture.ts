import { mkdirSync, symlinkSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { getSecretHashPath, getBridgeSocketPath } from '../../../shared/home.ts'
import type { ManagedProcess } from '../child.ts'
import { buildCliLaunch, createToken } from '../cli.ts'
import { TestClient } from '../client.ts'
import { Daemon } from '../daemon.ts'
import { Dsh } from '../dsh.ts'
import { Model } from '../model.ts'
import { findFreePort, createScratchDirectory } from '../system.ts'
import { Relay } from './relay.ts'

/** Short enough to detect a suspension of one or two seconds. */
export const HEARTBEAT_MS = 400
/** Environment variable that identifies the descendants of this run's dsh. */
export const RUN_VARIABLE = 'SOAK_RUN'

export type TargetProcess = 'dsh' | 'daemon'

/** The daemon and dsh, with one relay on the bridge and one between the client and the daemon. */
export class SoakFixture {
  readonly base = createScratchDirectory()
  readonly home = join(this.base, 'home')
  readonly root = join(this.base, 'work')
  readonly model = new Model({ record: false })
  readonly daemon: Daemon
  readonly dsh: Dsh
  readonly bridge: Relay
  readonly clientRelay: Relay
  dshExitCount = 0
  /** Descriptions of unexpected process exits. */
  readonly crashes: string[] = []
  readonly #expectedExits = new Set<ManagedProcess>()

  constructor(port: number) {
    // The plugin uses a separate home, so that the relay can listen on the daemon's bridge socket path.
    const pluginHome = join(this.base, 'plugin')
    for (const directory of [this.home, this.root, pluginHome]) mkdirSync(directory, { mode: 0o700 })
    symlinkSync(getSecretHashPath(this.home), getSecretHashPath(pluginHome))
    this.bridge = new Relay({ path: getBridgeSocketPath(pluginHome) })
    this.clientRelay = new Relay({ port, host: '127.0.0.1' })
    this.dsh = new Dsh({ home: pluginHome, model: this.model, env: { [RUN_VARIABLE]: this.base } })
    this.daemon = new Daemon({
      home: this.home,
      config: { port, workspaceRoots: [this.root], heartbeatMs: HEARTBEAT_MS },
    })
  }

  static async create(): Promise<SoakFixture> {
    return new SoakFixture(await findFreePort())
  }

  async start(): Promise<TestClient> {
    await Promise.all([
      this.model.start(),
      this.bridge.listen(getBridgeSocketPath(this.home)),
      this.clientRelay.listen(),
    ])
    this.daemon.configure()
    await this.#launchProcess('dsh')
    const token = await createToken(this.home, 'soak')
    await this.#launchProcess('daemon')
    await this.dsh.waitUntil(() => this.isReady(), '/readyz succeeded')
    return new TestClient(`http://127.0.0.1:${this.clientRelay.port}/mcp`, token).connect()
  }

  async isReady(): Promise<boolean> {
    const url = `http://127.0.0.1:${String(this.daemon.options.config.port)}/readyz`
    const response = await fetch(url, { signal: AbortSignal.timeout(2000) }).catch(() => undefined)
    return response?.ok ?? false
  }

  /** Does not wait for readiness, so that the next fault can occur during startup. */
  async restart(target: TargetProcess, signal: NodeJS.Signals): Promise<void> {
    this.#expectedExits.add(this[target])
    await this[target].kill(signal)
    await this.#launchProcess(target)
  }

  async stopDsh(): Promise<void> {
    this.#expectedExits.add(this.dsh)
    await this.dsh.stop()
  }

  /** Also writes the process logs to `base`. */
  async stop(): Promise<void> {
    this.#expectedExits.add(this.daemon).add(this.dsh)
    await Promise.all([this.daemon.stop(), this.dsh.stop()])
    this.bridge.close()
    this.clientRelay.close()
    await this.model.close()
    for (const target of ['dsh', 'daemon'] as const)
      writeFileSync(join(this.base, `${target}.log`), this[target].log)
  }

  async #launchProcess(target: TargetProcess): Promise<void> {
    const child = this[target]
    if (target === 'dsh') await this.dsh.launch()
    else child.spawn(buildCliLaunch(this.home, ['serve']))
    this.#expectedExits.delete(child)
    void child.exited.then((exitStatus) => {
      if (target === 'dsh') this.dshExitCount++
      if (!this.#expectedExits.has(child))
        this.crashes.push(`${child.name} exited unexpectedly (${exitStatus})`)
    })
  }
}
