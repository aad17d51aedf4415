import type { Result } from '../../shared/bridge.ts'
import { ModelChoice } from '../../shared/sessions.ts'
import type { Config } from '../config/schema.ts'
import { isIsolated } from '../utils/paths.ts'
import type { IndexContext } from './index-context.ts'

export type OpenSession = Result<'session.open'>

interface Dependencies extends Pick<IndexContext, 'host' | 'live' | 'registry'> {
  config: () => Config
}

/** Opens agents in dsh, and releases the least recently used idle ones in excess of `maxAgents`. */
export class AgentPool {
  readonly #deps: Dependencies
  readonly #pinCounts = new Map<string, number>()
  readonly #pendingReleases = new Map<string, Promise<void>>()
  /** Sessions whose release failed. It is retried after their next change. */
  readonly #failedReleases = new Set<string>()

  constructor(deps: Dependencies) {
    this.#deps = deps
    deps.live.on('changed', (sessionId) => {
      this.#failedReleases.delete(sessionId)
      this.#scheduleEviction()
    })
  }

  /** Prevents release of the agent until the returned function is called. Call it exactly once. */
  pin(sessionId: string): () => void {
    this.#pinCounts.set(sessionId, (this.#pinCounts.get(sessionId) ?? 0) + 1)
    return () => {
      const pinCount = (this.#pinCounts.get(sessionId) ?? 1) - 1
      if (pinCount > 0) this.#pinCounts.set(sessionId, pinCount)
      else this.#pinCounts.delete(sessionId)
      this.#scheduleEviction()
    }
  }

  /** Opens the agent of a pinned session, with the model from the registry. */
  async open(sessionId: string): Promise<OpenSession> {
    const { host, live, registry } = this.#deps
    await this.#pendingReleases.get(sessionId)
    const record = registry.get(sessionId)
    const model = ModelChoice.safeParse(record?.model).data
    const create =
      record?.stored === false ? { ...record.mode, cwd: record.workdir, title: record.title } : undefined
    const clonePath = record?.stored && isIsolated(record) ? record.workdir : undefined
    const openSession = await host.call('session.open', { sessionId, model, create, clonePath })
    if (!live.get(sessionId)) live.update(sessionId, openSession.live)
    return openSession
  }

  async withAgent<T>(sessionId: string, action: (openSession: OpenSession) => T | Promise<T>): Promise<T> {
    const unpin = this.pin(sessionId)
    try {
      return await action(await this.open(sessionId))
    } finally {
      unpin()
    }
  }

  #scheduleEviction(): void {
    setImmediate(() => {
      const { live, config } = this.#deps
      const idleAgents = live
        .listAll()
        .filter(
          ({ sessionId, held, running }) =>
            held &&
            !running &&
            !this.#pinCounts.has(sessionId) &&
            !this.#pendingReleases.has(sessionId) &&
            !this.#failedReleases.has(sessionId),
        )
      for (const { sessionId } of idleAgents.slice(0, -config().maxAgents))
        this.#pendingReleases.set(sessionId, this.#releaseAgent(sessionId))
    })
  }

  async #releaseAgent(sessionId: string): Promise<void> {
    const { released } = await this.#deps.host
      .call('session.release', { sessionId })
      .catch(() => ({ released: false }))
    this.#pendingReleases.delete(sessionId)
    if (released) this.#deps.live.update(sessionId, null)
    else if (this.#deps.live.get(sessionId)) this.#failedReleases.add(sessionId)
  }
}
