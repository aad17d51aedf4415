// Fixtures that call a real dsh and plugin over the bridge.
import { randomUUID } from 'node:crypto'
import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, beforeAll, beforeEach, onTestFailed } from 'vitest'
import { Connection } from '../../daemon/host/connection.ts'
import { notifications, PROTOCOL_VERSION } from '../../shared/bridge.ts'
import type { HostInfo, Method, Params, Payload } from '../../shared/bridge.ts'
import { hashSecret, getSecretHashPath, getBridgeSocketPath } from '../../shared/home.ts'
import type { SessionSpec } from '../../shared/sessions.ts'
import type { TurnRef, TurnStatus } from '../../shared/turns.ts'
import { Dsh, type DshOptions } from '../../scripts/harness/dsh.ts'
import { Model } from '../../scripts/harness/model.ts'
import {
  removeDirectory,
  createScratchDirectory,
  waitUntil,
  writeFiles,
} from '../../scripts/harness/system.ts'

export type TurnParams = Params<'turn.start'>

export const isSettled = ({ state, unfinished }: TurnStatus) =>
  state === 'ended' && !unfinished.subagents && !unfinished.commands && !unfinished.goal

export class BridgeClient {
  readonly home: string
  host!: HostInfo
  connection!: Connection
  /** All received statuses, by message id. */
  readonly statuses = new Map<string, TurnStatus[]>()
  readonly sessionChanges: Payload<'session.changed'>[] = []

  constructor(home: string) {
    this.home = home
  }

  async connect() {
    const secret = randomUUID()
    writeFileSync(getSecretHashPath(this.home), hashSecret(secret))
    this.connection = new Connection({
      path: getBridgeSocketPath(this.home),
      secret,
      heartbeatMs: 60_000,
      onError: (error) => {
        throw error
      },
      handlers: {
        'turn.changed': (params) => {
          const { messageId, status } = notifications['turn.changed'].parse(params)
          this.#recordStatus(messageId, status)
        },
        'session.changed': (params) =>
          this.sessionChanges.push(notifications['session.changed'].parse(params)),
      },
    })
    await this.connection.opened
    this.host = await this.call('hello', { protocol: PROTOCOL_VERSION })
  }

  call<M extends Method>(method: M, params: Params<M>) {
    return this.connection.call(method, params)
  }

  createTurn(sessionId: string, text: string, overrides: Partial<TurnParams> = {}): TurnParams {
    return { sessionId, taskId: randomUUID(), messageId: randomUUID(), text, toolRules: [], ...overrides }
  }

  async startTurn(turn: TurnParams) {
    this.statuses.delete(turn.messageId)
    const status = await this.call('turn.start', turn)
    if (!this.statuses.has(turn.messageId)) this.#recordStatus(turn.messageId, status)
    return status
  }

  async sendMessage(sessionId: string, text: string, overrides?: Partial<TurnParams>) {
    const turn = this.createTurn(sessionId, text, overrides)
    await this.startTurn(turn)
    return turn
  }

  /** Waits until the latest status satisfies `predicate`. Throttling can skip transient statuses. */
  waitForStatus({ messageId }: TurnRef, predicate: (status: TurnStatus) => unknown) {
    return waitUntil(() => {
      const status = this.statuses.get(messageId)?.at(-1)
      return status && predicate(status) ? status : undefined
    }, String(predicate)) as Promise<TurnStatus>
  }

  async waitForPrompt(turn: TurnParams) {
    return (await this.waitForStatus(turn, ({ prompts }) => prompts.length)).prompts[0]
  }

  stopTurn = (turn: TurnRef) => this.call('turn.stop', turn)

  async finishTurn(turn: TurnParams) {
    await this.waitForStatus(turn, isSettled)
    return this.stopTurn(turn)
  }

  async runTurn(sessionId: string, text: string, overrides?: Partial<TurnParams>) {
    return this.finishTurn(await this.sendMessage(sessionId, text, overrides))
  }

  async getLiveSession(sessionId: string) {
    return (await this.call('session.live', {})).sessions.find((live) => live.sessionId === sessionId)
  }

  async readEntries(sessionId: string, type?: string) {
    const { entries } = await this.call('log.read', { sessionId, fromSeq: 0 })
    return entries.filter((entry) => !type || entry.type === type)
  }

  async readEvents(sessionId: string) {
    const { lines } = await this.call('log.raw', { sessionId, fromSeq: 0, limit: 10_000 })
    return lines.map((line) => JSON.parse(line))
  }

  #recordStatus(messageId: string, status: TurnStatus) {
    this.statuses.set(messageId, [...(this.statuses.get(messageId) ?? []), status])
  }
}

export class BridgeFixture extends BridgeClient {
  readonly baseDirectory: string
  readonly model = new Model()
  readonly dsh: Dsh

  constructor(options: Partial<DshOptions> = {}) {
    const baseDirectory = createScratchDirectory()
    super(join(baseDirectory, 'home'))
    this.baseDirectory = baseDirectory
    this.dsh = new Dsh({ ...options, home: this.home, model: this.model })
  }

  createDirectory = () => writeFiles(join(this.baseDirectory, randomUUID()), {})

  async createSession(mode: Partial<SessionSpec['create']> = {}, model?: SessionSpec['model']) {
    const sessionId = randomUUID()
    const create = {
      cwd: this.createDirectory(),
      preset: 'standard',
      sandbox: 'workspace-write',
      approval: 'ask',
      ...mode,
    } as const
    await this.call('session.open', { sessionId, create, model })
    return { sessionId, cwd: create.cwd }
  }

  async restart(signal?: NodeJS.Signals) {
    await this.dsh.restart(signal)
    await this.connect()
  }
}

/** Starts one dsh for the tests of a file or `describe` block. */
export function useBridge(
  options?: Partial<DshOptions>,
  patch?: (baseDirectory: string) => object[],
): BridgeFixture {
  const bridge = new BridgeFixture(options)
  if (patch) bridge.dsh.options.patch = patch(bridge.baseDirectory)
  beforeAll(async () => {
    await bridge.model.start()
    await bridge.dsh.start()
    await bridge.connect()
  })
  beforeEach(() => onTestFailed(() => console.error(bridge.dsh.log)))
  afterAll(async () => {
    await bridge.dsh.stop()
    await bridge.model.close()
    removeDirectory(bridge.baseDirectory)
  })
  return bridge
}

/** Returns a command that writes its pid to `<name>.pid` and sleeps. */
export const createSleepCommand = (name: string) => `sh -c 'echo $$ > ${name}.pid; exec sleep 300'`

function readFileOrEmpty(path: string) {
  try {
    return readFileSync(path, 'utf8')
  } catch {
    return ''
  }
}

export const waitForPid = (cwd: string, name: string) =>
  waitUntil(() => Number(readFileOrEmpty(join(cwd, `${name}.pid`))))

export const isAlive = (pid: number) => /\) [^Z]/.test(readFileOrEmpty(`/proc/${pid}/stat`))
