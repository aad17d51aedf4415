import { EventEmitter } from 'node:events'
import type { LiveSession } from '../../shared/sessions.ts'
import type { Host } from './host.ts'

/** The sessions that have an agent in dsh, least recently active first. Empty while dsh is down. */
export class LiveSessions extends EventEmitter<{ changed: [sessionId: string] }> {
  readonly #sessions = new Map<string, LiveSession>()

  constructor(host: Host) {
    super()
    this.setMaxListeners(0)
    host.on('session.changed', ({ header, live }) => this.update(header.sessionId, live))
    host.on('down', () => {
      for (const sessionId of this.#sessions.keys()) this.update(sessionId, null)
    })
    host.on('up', () => {
      host.call('session.live', {}).then(
        ({ sessions }) => sessions.forEach((live) => this.update(live.sessionId, live)),
        // dsh disconnected. The next `up` event repeats the request.
        () => {},
      )
    })
  }

  get(sessionId: string): LiveSession | undefined {
    return this.#sessions.get(sessionId)
  }

  listAll(): LiveSession[] {
    return [...this.#sessions.values()]
  }

  update(sessionId: string, live: LiveSession | null): void {
    this.#sessions.delete(sessionId)
    if (live) this.#sessions.set(sessionId, live)
    this.emit('changed', sessionId)
  }
}
