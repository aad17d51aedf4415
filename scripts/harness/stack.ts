import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { createToken, runCli } from './cli.ts'
import { TestClient, type ClientOptions } from './client.ts'
import { Daemon } from './daemon.ts'
import { Dsh, type DshOptions } from './dsh.ts'
import { Model } from './model.ts'
import {
  findFreePort,
  initRepo,
  removeDirectory,
  createScratchDirectory,
  writeFiles,
  type Files,
} from './system.ts'

export interface StackOptions {
  /** Keys of `config.yml`. They override the default port and workspace root. */
  config?: Record<string, unknown>
  /** The daemon's and the CLI's environment. */
  env?: NodeJS.ProcessEnv
  /** If `false`, dsh does not start until `startDsh()`. */
  dsh?: false | Omit<DshOptions, 'home' | 'model'>
  /** Flags of `token create` for the first client's token. */
  tokenFlags?: string[]
  tokenName?: string
  rootInTmp?: boolean
  /** Whether the model records its requests. */
  record?: boolean
  /** A running model to use instead of a new one. `close()` leaves it running. */
  model?: Model
}

/** The scripted model, the real dsh, the daemon and a connected MCP client, in scratch directories. */
export class Stack {
  /** Parent of `home` and `root`. Its other entries are outside the workspace roots. */
  readonly base = createScratchDirectory()
  readonly home = join(this.base, 'home')
  readonly root: string
  readonly model: Model
  readonly dsh: Dsh
  readonly daemon: Daemon
  readonly #options: StackOptions
  readonly #clients: TestClient[] = []
  #nameCounter = 0

  constructor(options: StackOptions = {}) {
    const { home } = this
    this.#options = options
    this.root = options.rootInTmp ? createScratchDirectory('/tmp') : writeFiles(join(this.base, 'work'), {})
    this.model = options.model ?? new Model({ record: options.record })
    this.dsh = new Dsh({ ...options.dsh, home, model: this.model })
    this.daemon = new Daemon({
      home,
      env: options.env,
      config: { workspaceRoots: [this.root], ...options.config },
    })
    mkdirSync(home, { mode: 0o700 })
  }

  async start(): Promise<this> {
    const shouldStartDsh = this.#options.dsh !== false
    if (!this.#options.model) await this.model.start()
    if (shouldStartDsh) await this.dsh.launch()
    this.daemon.configure({ port: this.daemon.options.config.port ?? (await findFreePort()) })
    const token = await this.createToken(
      this.#options.tokenName ?? 'test',
      ...(this.#options.tokenFlags ?? []),
    )
    await this.daemon.start()
    await this.connect(token)
    if (shouldStartDsh) await this.waitUntilReady()
    return this
  }

  async close(): Promise<void> {
    await Promise.all(this.#clients.map((client) => client.close()))
    await Promise.all([this.daemon.stop(), this.dsh.stop()])
    if (!this.#options.model) await this.model.close()
    if (this.#options.rootInTmp) removeDirectory(new StorageLayout(this.home).getStorageRoot('/tmp'))
    for (const directory of [this.root, this.base]) removeDirectory(directory)
  }

  /** The MCP endpoint. Its port stays the same across restarts. */
  get endpoint(): string {
    return this.daemon.endpoint
  }

  get client(): TestClient {
    const [firstClient] = this.#clients
    if (!firstClient) throw new Error('The stack has not started')
    return firstClient
  }

  get token(): string {
    return this.client.token
  }

  get logs(): string {
    return [this.daemon, this.dsh].map(({ name, log }) => `--- ${name} ---\n${log.slice(-8000)}`).join('\n')
  }

  readonly call: TestClient['call'] = (...args) => this.client.call(...args)
  readonly callError: TestClient['callError'] = (...args) => this.client.callError(...args)

  /** Sends an HTTP request to the daemon, unauthenticated unless `init` has a token. */
  fetch(path: string, init?: RequestInit): Promise<Response> {
    return fetch(new URL(path, this.endpoint), init)
  }

  /** Runs a `dsh-sidecar` command on this stack's home. */
  cli(...args: string[]) {
    return runCli(this.home, args, this.#options.env)
  }

  createToken(name = `token-${++this.#nameCounter}`, ...flags: string[]): Promise<string> {
    return createToken(this.home, name, flags, this.#options.env)
  }

  /** Connects an additional client, which `close()` closes. */
  async connect(token = this.token, options: ClientOptions & { query?: string } = {}) {
    const client = new TestClient(this.endpoint + (options.query ?? ''), token, options)
    this.#clients.push(client)
    return client.connect()
  }

  /** Creates a directory under `root`. */
  createDirectory(files: Files = {}): string {
    return writeFiles(join(this.root, `dir-${++this.#nameCounter}`), files)
  }

  /** Creates a git repository under `root`, with `files` committed. */
  createRepository(files: Files = {}): string {
    return initRepo(this.createDirectory(files))
  }

  /** Waits until the daemon is connected to dsh. */
  async waitUntilReady(): Promise<void> {
    const isReady = async () => (await this.fetch('/readyz').catch(() => undefined))?.ok
    await this.dsh.waitUntil(isReady, '/readyz succeeded')
  }

  async startDsh(): Promise<void> {
    await this.dsh.start()
    await this.waitUntilReady()
  }

  async restartDsh(signal?: NodeJS.Signals): Promise<void> {
    await this.dsh.kill(signal)
    await this.startDsh()
  }

  /** If dsh is running, also waits for it to reconnect. */
  async restartDaemon(signal?: NodeJS.Signals): Promise<void> {
    await this.daemon.restart(signal)
    if (this.dsh.isRunning) await this.waitUntilReady()
  }
}

export async function startStack(options?: StackOptions): Promise<Stack> {
  const stack = new Stack(options)
  try {
    return await stack.start()
  } catch (error) {
    await stack.close()
    throw new Error(`The stack did not start.\n${stack.logs}`, { cause: error })
  }
}
