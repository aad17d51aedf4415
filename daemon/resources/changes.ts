import { EventEmitter } from 'node:events'
import type { canSee } from '../auth/caller.ts'
import type { DaemonDependencies } from '../dependencies.ts'

type EventSources = Pick<
  DaemonDependencies,
  'tasks' | 'sessions' | 'host' | 'catalogs' | 'providers' | 'cluster'
>

/** `daemon` can affect any resource: dsh or a model provider went up or down, or the catalog or the config changed. */
export type Topic =
  'daemon' | 'clients' | 'tasks' | 'sessions' | `task:${string}` | `session:${string}` | `progress:${string}`

/** The attributes that determine which callers can see a resource. */
export type ResourceScope = Parameters<typeof canSee>[1]

/**
 * Emits the topics of resources that may have changed. `listChanged` has the scopes of the added or removed
 * resources; without `scopes` it applies to every caller.
 */
export class ResourceChanges extends EventEmitter<
  Record<Topic, []> & { listChanged: [scopes?: ResourceScope[]] }
> {
  constructor({ tasks, sessions, host, catalogs, providers, cluster }: EventSources) {
    super()
    this.setMaxListeners(0)
    tasks.events.on('changed', (task, change) => {
      if (change === 'progress') return this.#emitTopics(`progress:${task.sessionId}`)
      this.#emitTopics('tasks', `task:${task.id}`, `session:${task.sessionId}`)
      if (change === 'submitted') this.emit('listChanged', [task])
    })
    tasks.events.on('expired', (expiredTasks) => {
      for (const { id } of expiredTasks) this.#emitTopics(`task:${id}`)
      this.#emitTopics('tasks')
      this.emit('listChanged', expiredTasks)
    })
    sessions.on('changed', (sessionId) => this.#emitTopics('sessions', `session:${sessionId}`))
    sessions.on('listChanged', (session) => {
      this.#emitTopics('sessions', `session:${session.sessionId}`)
      this.emit('listChanged', [session])
    })
    host.on('up', () => this.notifyAll())
    host.on('down', () => this.notifyAll())
    providers.on('unavailable', () => this.emit('daemon'))
    providers.on('recovered', () => this.emit('daemon'))
    cluster?.on('statusChanged', () => this.emit('daemon'))
    catalogs.on('changed', () => this.notifyAll())
  }

  notifyAll(): void {
    this.emit('daemon')
    this.emit('listChanged')
  }

  #emitTopics(...topics: Topic[]): void {
    for (const topic of topics) this.emit(topic)
  }
}
