import { canSee, type Caller, type Grant } from '../../auth/caller.ts'
import type { SessionService } from '../../sessions/session-service.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import type { QueueRepository } from '../queue/queue-repository.ts'
import type { RoutingDependencies } from './dependencies.ts'

export interface SessionLocation {
  /** Differs from the requested id if the session was replaced. */
  sessionId: string
  /** `UNASSIGNED` until a task of a shared session has started. This node for an unknown session. */
  node: string
  isShared: boolean
}

interface Dependencies extends RoutingDependencies {
  events: TaskEvents
  sessions: SessionService
  queue: QueueRepository
}

/** Finds the node whose dsh has a session. */
export class SessionLocator {
  readonly #dependencies: Dependencies
  readonly #callHasSession

  constructor(dependencies: Dependencies) {
    const { peers, sessions, serveCall } = (this.#dependencies = dependencies)
    this.#callHasSession = peers.register({
      name: 'hasSession',
      handle: ({ grant, sessionId }: { grant: Grant; sessionId: string }) =>
        serveCall(grant, async (caller) => Boolean(await sessions.find(caller, sessionId))),
    })
  }

  /** Uses the session's tasks, which every node has. Returns undefined if it has none that `caller` can see. */
  findByTasks(caller: Caller, requestedId: string): SessionLocation | undefined {
    const { link, events, queue } = this.#dependencies
    const sessionId = queue.resolveSessionId(requestedId)
    const task =
      events.repository.findLatestStarted(sessionId) ?? events.repository.findLatestInSession(sessionId)
    return task && canSee(caller, task)
      ? { sessionId, node: task.node ?? link.nodeName, isShared: task.isShared }
      : undefined
  }

  /** Asks the nodes about a session without tasks, such as a fork or one that a user started in dsh. */
  async locate(caller: Caller, sessionId: string): Promise<SessionLocation> {
    const { link, nodes, sessions } = this.#dependencies
    const location = this.findByTasks(caller, sessionId)
    if (location) return location
    const otherNames = (await sessions.find(caller, sessionId))
      ? []
      : nodes.listOthers().map(({ name }) => name)
    const answers = await Promise.all(
      otherNames.map((name) =>
        this.#callHasSession(name, { grant: caller.grant, sessionId }).catch(() => false),
      ),
    )
    return { sessionId, node: otherNames[answers.indexOf(true)] ?? link.nodeName, isShared: false }
  }
}
