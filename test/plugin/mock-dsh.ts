// A stand-in for dsh 0.4.1, which does not install from npm. It has none of the older API.
import { EventEmitter } from 'node:events'
import { vi } from 'vitest'
import type { Context } from '../../plugin/dsh/api.ts'
import type { Event, Header, Log, Message } from '../../plugin/dsh/events.ts'
import {
  createTurnStart,
  createClaimEvent,
  createTurnEnd,
  createEvent,
  createInsertEvent,
  type EventDraft,
} from './events.ts'

const createNamedError = (name: string) => Object.assign(new Error('Mock error.'), { name })
export const MODEL = { provider: 'deepseek-official', model: 'deepseek-flash' }

export class MockAgent {
  status = 'idle'
  readonly options = Object.freeze({})
  readonly model = {
    current: () => this.#events.findLast((event) => event.type === 'model/selection')?.data,
    select: (choice: object) => this.appendEvents(createEvent('model/selection', choice)),
  }
  readonly inbox = { nextTurn: [] as Message[], nextStep: [] as Message[], remove: () => false }
  readonly id: string
  readonly session
  readonly #events: Event[]
  readonly #host: MockDsh

  constructor(host: MockDsh, header: Header, events: readonly Event[]) {
    this.#host = host
    this.#events = [...events]
    this.id = header.id
    this.session = {
      id: header.id,
      header,
      snapshotEvents: () => [...this.#events],
      append: (type: string, data: object) => this.appendEvents(createEvent(type, data)),
    }
  }

  appendEvents(...drafts: EventDraft[]) {
    for (const draft of drafts) {
      const event = { ...draft, seq: this.#events.length, time: Date.now() } as Event
      this.#events.push(event)
      this.#host.emit('session/event', this.session, event)
    }
  }

  followup(message: Message) {
    this.status = 'running'
    this.appendEvents(
      createInsertEvent(message as never),
      createTurnStart(1),
      createClaimEvent(),
      createEvent('step/start'),
    )
  }

  steer() {}

  inject(message: Message) {
    this.inbox.nextStep.push(message)
  }

  endTurn(kind?: string, overrides?: object) {
    this.appendEvents(createTurnEnd(1, kind, overrides))
    this.status = 'idle'
  }

  readonly cancel = vi.fn(() => this.status === 'running' && this.endTurn('aborted'))
}

interface Options {
  sessionId?: string
  meta?: object
  seed?: Event[]
  setup(context: object, agent: MockAgent): Promise<void>
}

export class MockDsh extends EventEmitter {
  readonly liveAgents = new Map<string, MockAgent>()
  readonly storedLogs = new Map<string, Log>()
  /** Sessions whose file lock another process holds. */
  readonly lockedSessionIds = new Set<string>()
  readonly jobs: {
    id: string
    kind: string
    label: string
    status: string
    owner: string
    awaited?: boolean
  }[] = []
  openHandleCount = 0

  readonly services = {
    agents: {
      get: (id: string) => this.liveAgents.get(id),
      list: () => [...this.liveAgents.values()],
      currentInitiator: () => undefined,
      create: vi.fn(async (options: Options) => {
        const header = { id: options.sessionId ?? '', version: 4, createdAt: Date.now(), ...options.meta }
        if (this.storedLogs.has(header.id)) throw createNamedError('SessionAlreadyExistsError')
        if (options.seed) throw createNamedError('HarnessError')
        return this.#startAgent({ header, events: [] }, options)
      }),
      createFromData: (log: Log, options: Options) => this.#startAgent(log, options),
      resume: async (options: Options & { resumeSessionId: string }) => {
        if (this.lockedSessionIds.has(options.resumeSessionId))
          throw createNamedError('SessionAlreadyOwnedError')
        return this.#startAgent(this.#getStoredLog(options.resumeSessionId), options)
      },
    },
    agentDefaultModel: { currentSelection: () => MODEL },
    agentPresets: {
      defaultId: 'ptc',
      mount: async () => {},
      list: async () => [{ id: 'ptc' }, { id: 'old', broken: 'A row is missing.' }],
      acquireScope: async (id: string) => {
        this.openHandleCount++
        return { key: id, [Symbol.asyncDispose]: async () => this.openHandleCount-- }
      },
    },
    jobs: {
      readAt: () => {},
      events: {
        subscribe: (_filter: object, listener: () => void) => {
          this.on('job', listener)
          return () => this.off('job', listener)
        },
      },
      list: (caller: unknown) => this.jobs.filter(({ owner }) => owner === caller),
      wait: async (id: string, _timeoutMs: number, caller: unknown) =>
        void (this.#getJob(id, caller).awaited = true),
      kill: (id: string, caller: unknown) => {
        const job = this.#getJob(id, caller)
        job.status = 'killed'
        if (!job.awaited) this.liveAgents.get(job.owner)?.appendEvents(createTurnStart(2))
      },
    },
    llm: { listProviders: () => [], resolveCallConfig: async () => {} },
    permissionPresets: {
      names: ['auto'],
      defaultPreset: 'auto',
      resolve: () => ({ sandbox: 'danger-full-access', approval: 'ask' }),
    },
    sandboxPolicy: { resolve: () => ({ mode: 'workspace-write' }) },
    sessionData: {
      create: vi.fn(async (id: string, meta: object, { seed }: { seed: Event[] }) => ({
        header: { id, version: 4, createdAt: Date.now(), ...meta },
        events: seed,
      })),
    },
    sessionPersistence: {
      list: async () => [...this.storedLogs.values()].map(({ header }) => ({ header, revision: 'r1' })),
      open: async (id: string) => {
        const { header, events } = this.#getStoredLog(id)
        this.openHandleCount++
        return { header, read: async () => ({ events }), close: async () => this.openHandleCount-- }
      },
    },
    sessions: {
      flush: async ({ id, header, snapshotEvents }: MockAgent['session']) =>
        Boolean(this.storedLogs.set(id, { header, events: snapshotEvents() })),
    },
    shell: {
      resolve: (request: object) => request,
      execute: async ({ command }: { command: string }) => ({
        result: async () => ({ exitCode: 0, stdout: { text: `ran ${command}` }, stderr: { text: '' } }),
      }),
    },
    sandbox: { confine: vi.fn() },
    subprocess: { spawn: vi.fn() },
    subagents: { drainDescendants: vi.fn() },
    tools: { getAll: (key: string) => [{ name: `tool of ${key}`, description: '' }] },
    userQuestions: { ask: async (_request: object) => ({ answers: ['from the waterfall'] }) },
    workspaceRegistry: {
      list: () =>
        ['local', 'remote'].map((id) => ({ id, title: id, sessionIds: [], defaultEnvironmentId: id })),
      create: async () => ({ id: 'local', sessionIds: [], attachSession: async () => {} }),
      environments: { mainDirectory: (id: string) => (id === 'local' ? '/work' : undefined) },
    },
  }

  readonly ctx: Context = Object.defineProperty(
    {
      get: (name: keyof typeof this.services) => this.services[name],
      on: (name: string, listener: () => void) => this.on(name, listener),
      inject: (names: string[], use: (ctx: Context) => void) =>
        names.every((name) => name in this.services) && use(this.ctx),
      effect: (start: () => void) => start(),
    },
    Symbol.for('cordis.root'),
    { get: () => this.ctx },
  ) as never

  async #startAgent({ header, events }: Log, options: Options) {
    const agent = new MockAgent(this, header, events)
    const context = {
      get agent() {
        throw new Error('cannot get property "agent" without inject')
      },
    }
    await options.setup(context, agent)
    this.liveAgents.set(agent.id, agent)
    this.emit('agent/created', { agent })
    return { agent, dispose: async () => void this.liveAgents.delete(agent.id) }
  }

  #getStoredLog(id: string): Log {
    const log = this.storedLogs.get(id)
    if (!log) throw createNamedError('SessionPersistenceNotFoundError')
    return log
  }

  #getJob(id: string, caller: unknown) {
    const job = this.jobs.find((job) => job.id === id && job.owner === caller)
    if (!job) throw new Error(`job ${id} belongs to another session`)
    return job
  }
}
