import { randomUUID } from 'node:crypto'
import { chmodSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { parse } from 'yaml'
import { installDsh } from '../../daemon/runtime/install.ts'
import { prepareDshLaunch, getPrivateDshHome, type Launch } from '../../daemon/runtime/launch.ts'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { getBridgeSocketPath } from '../../shared/home.ts'
import { ManagedProcess } from './child.ts'
import type { Model } from './model.ts'
import { isSocketListening, getCleanEnv, findFreePort, writeFiles } from './system.ts'

export interface DshOptions {
  /** The sidecar's home. */
  home: string
  model: Model
  web?: boolean
  /** Hides bubblewrap, so that the sandbox is Landlock. */
  landlock?: boolean
  /** An undefined value unsets the variable. */
  env?: NodeJS.ProcessEnv
  /** Rows of a Cordis patch, applied last. */
  patch?: object[]
  /** The entry script of a dsh other than the pinned one. */
  bin?: string
}

const [MODEL_DEFAULTS] = parse(
  readFileSync(getPackagePath('daemon/runtime/assets/defaults/models.yml'), 'utf8'),
) as [{ config: object }]

/** A `patch` row that limits model retries to two, without delay. dsh's default retries take 15 s. */
export const QUICK_RETRIES = {
  id: 'llm-deepseek',
  config: {
    // A patch replaces the row's whole config.
    ...MODEL_DEFAULTS.config,
    retryPolicy: { mode: 'normal', maxRetries: 2, backoff: { initialDelayMs: 1, maxDelayMs: 5 } },
  },
}

/**
 * Most test files start dsh, and loading other vendors' model clients takes a third of its startup time. The
 * tests of `up` and of the bundle, the full soak and the benchmark use the complete profile.
 */
const TEST_OVERRIDES = process.env.VITEST
  ? {
      patch: [{ id: 'llm-pi-ai', disabled: true }],
      env: { NODE_COMPILE_CACHE: getPackagePath('node_modules/.cache/dsh') },
    }
  : { patch: [], env: {} }

/** Returns the entry script in `DSH_SIDECAR_TEST_DSH`, or else that of the pinned dsh. */
const findDefaultDsh = () => process.env.DSH_SIDECAR_TEST_DSH || installDsh()

/** The real dsh with the plugin, started as `dsh-sidecar up` starts it. */
export class Dsh extends ManagedProcess {
  /** May be modified between restarts. */
  readonly options: DshOptions
  #webPort: number | undefined

  constructor(options: DshOptions) {
    super('dsh')
    this.options = options
  }

  get dshHome(): string {
    return getPrivateDshHome(this.options.home)
  }

  get webUrl(): string {
    return `http://127.0.0.1:${this.#webPort}`
  }

  /** Resolves when the bridge socket and, if enabled, the web API accept requests. */
  async start(): Promise<this> {
    await this.launch()
    await this.waitUntil(() => isSocketListening(getBridgeSocketPath(this.options.home)), 'the bridge socket')
    if (this.options.web)
      await this.waitUntil(() => this.callApi('session.list').catch(() => false), 'the web API')
    return this
  }

  /** Spawns the process without waiting for readiness. */
  async launch(): Promise<void> {
    if (this.options.web) this.#webPort ??= await findFreePort()
    this.spawn(await this.#prepareLaunch())
  }

  async restart(signal?: NodeJS.Signals): Promise<this> {
    await this.kill(signal)
    return this.start()
  }

  /** Calls the HTTP API of dsh's web UI. */
  async callApi<T = unknown>(method: string, payload: object = {}): Promise<T> {
    const response = await fetch(`${this.webUrl}/api/${method}`, {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify({ type: 'client-request', rpcId: randomUUID(), method, payload }),
    })
    const { result } = (await response.json()) as { result: { ok: boolean; value: T; error?: unknown } }
    if (!result.ok) throw new Error(`${method} failed: ${JSON.stringify(result.error)}`)
    return result.value
  }

  /** User actions in the web UI. */
  readonly webUser = {
    createSession: async (cwd: string, extraArgs: object = {}) =>
      (await this.callApi<{ sessionId: string }>('session.create', { cwd, ...extraArgs })).sessionId,
    prompt: (sessionId: string, text: string, mode: 'queue' | 'steer' = 'queue') =>
      this.callApi('session.prompt', { sessionId, mode, content: [{ type: 'text', text }] }),
    cancel: (sessionId: string) => this.callApi('session.cancel', { sessionId }),
  }

  async #prepareLaunch(): Promise<Launch> {
    const { home, model, landlock, patch = [], bin = await findDefaultDsh() } = this.options
    const env: NodeJS.ProcessEnv = {
      ...getCleanEnv(),
      ...TEST_OVERRIDES.env,
      ...model.env,
      ...this.options.env,
    }
    const testDirectory = join(this.dshHome, 'test')
    writeFiles(testDirectory, {
      'patch.json': JSON.stringify([...TEST_OVERRIDES.patch, ...patch]),
      bwrap: '#!/bin/sh\nexit 127\n',
    })
    if (landlock) {
      chmodSync(join(testDirectory, 'bwrap'), 0o755)
      env.PATH = `${testDirectory}:${env.PATH}`
    }
    return prepareDshLaunch({
      bin,
      home,
      env,
      patches: [join(testDirectory, 'patch.json')],
      webPort: this.#webPort,
    })
  }
}
