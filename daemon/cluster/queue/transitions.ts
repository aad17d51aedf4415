import type { ChangeService } from '../../changes/change-service.ts'
import { createSessionId } from '../../sessions/ids.ts'
import { adoptBestCandidate } from '../../tasks/candidates.ts'
import type { Placement, TaskRequest } from '../../tasks/documents.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import { createFailure, getDependencyFailure } from '../../tasks/outcomes.ts'
import { isFinished, isLocal, UNASSIGNED, type Task } from '../../tasks/task.ts'
import type { ClusterLink } from '../link.ts'
import type { TaskRecords, TaskSnapshot } from '../replication/task-records.ts'
import { formatGroup, type QueueRepository } from './queue-repository.ts'

/** A task that takes down every node that runs it must not go on doing so. */
export const MAX_RESTARTS = 5

interface Dependencies {
  link: ClusterLink
  events: TaskEvents
  changes: ChangeService
  queue: QueueRepository
  records: TaskRecords
}

type SharedRequest = TaskRequest & { placement: Placement }

/** The transitions of shared tasks. Each runs inside `Store.simulate`, and returns the tasks that it has changed. */
export class SharedTransitions {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Queues or fails the shared tasks that `changedTasks` are, or were blocking. `queued` need a job. */
  releaseTasks(changedTasks: Task[]): { changed: Task[]; queued: Task[] } {
    const { events, queue } = this.#dependencies
    const result = { changed: [] as Task[], queued: [] as Task[] }
    const pendingIds = changedTasks.flatMap((task) =>
      isFinished(task) ? this.#listBlockedIds(task) : task.id,
    )
    for (const id of pendingIds) {
      const waiting = events.repository.get(id)
      const isWaiting = waiting?.node === UNASSIGNED && !isFinished(waiting) && !queue.find(id)
      const task = isWaiting && this.#tryReleaseTask(waiting)
      if (!task) continue
      result.changed.push(task)
      if (isFinished(task)) pendingIds.push(...this.#listBlockedIds(task))
      else result.queued.push(task)
    }
    return result
  }

  /** Gives this node a waiting task. It continues in a new session if its clone is not here. */
  claimTask(id: string, lease: number): Task[] {
    const { link, events, changes, records } = this.#dependencies
    const snapshot = records.read(id) as TaskSnapshot
    const predecessor = events.repository.findLatestStarted(snapshot.task.sessionId, snapshot.task.seq)
    const canContinue =
      !predecessor || (isLocal(predecessor) && changes.clones.findCreated(predecessor.workdir))
    const followers = canContinue ? [] : this.#replaceSession(snapshot)
    const now = Date.now()
    const task: Task = {
      ...snapshot.task,
      node: link.nodeName,
      status: 'running',
      phase: 'preparing',
      startedAt: now,
      seenAt: now,
    }
    return [
      records.writeSnapshot({ ...snapshot, task, entry: snapshot.entry && { ...snapshot.entry, lease } }),
      ...followers,
    ]
  }

  /** Takes a task from a node whose lease has expired. `snapshot` is the database's, which has no trace of the run. */
  restartTask(snapshot: TaskSnapshot): Task[] {
    const { events, records } = this.#dependencies
    const { id, node, stop } = snapshot.task
    const { lostNodes } = (snapshot.documents.request as SharedRequest).placement
    lostNodes.push(node as string)
    const isFinal = stop === 'cancel' || lostNodes.length > MAX_RESTARTS
    const followers = isFinal ? [] : this.#replaceSession(snapshot)
    const task = records.writeSnapshot({
      ...snapshot,
      task: {
        ...snapshot.task,
        node: UNASSIGNED,
        status: 'queued',
        phase: null,
        startedAt: null,
        seenAt: null,
      },
      entry: snapshot.entry && { ...snapshot.entry, lease: null },
    })
    if (!isFinal) return [task, ...followers]
    const failure = createFailure(
      'interrupted',
      `its node was lost ${lostNodes.length} times (${lostNodes.join(', ')})`,
    )
    return [
      (stop === 'cancel'
        ? events.repository.cancelQueued(id)
        : events.repository.failQueued(id, failure)) as Task,
    ]
  }

  #listBlockedIds({ id, sessionId, isShared }: Task): string[] {
    const { repository, dependencies } = this.#dependencies.events
    const nextTasks = isShared ? repository.listUnfinishedInSession(sessionId, 1) : []
    return [...dependencies.listDependentIds(id), ...nextTasks.map((next) => next.id)]
  }

  /** Returns undefined if the task must go on waiting. */
  #tryReleaseTask(waiting: Task): Task | undefined {
    const { link, events, queue } = this.#dependencies
    const { repository } = events
    const blockingId = events.dependencies.findBlockingId(waiting.id)
    const blocking = blockingId && repository.get(blockingId)
    if (blocking)
      return isFinished(blocking)
        ? repository.failQueued(waiting.id, getDependencyFailure(blocking))
        : undefined
    if (repository.listUnfinishedInSession(waiting.sessionId, 1)[0]?.id !== waiting.id) return undefined
    const { isSelector, placement } = repository.readText(waiting.id, 'request') as SharedRequest
    const task = isSelector ? adoptBestCandidate(events, waiting.id) : waiting
    if (!task || isFinished(task)) return task
    const predecessor = repository.findLatestStarted(task.sessionId, task.seq)
    const preferredNode = predecessor ? (predecessor.node ?? link.nodeName) : placement.preferredNode
    queue.setEntry(task, { group: formatGroup(task, preferredNode), lease: null })
    return task
  }

  /**
   * Moves `snapshot`, in place, to a new session whose clone inherits the finished work of the old one. Returns
   * the later tasks of the session, which move too.
   */
  #replaceSession(snapshot: TaskSnapshot): Task[] {
    const { events, records } = this.#dependencies
    const { id, seq, sessionId: previousId } = snapshot.task
    const predecessor = events.repository.findLatestStarted(previousId, seq)
    const [sessionId, createdAt] = [createSessionId(), Date.now()]
    const moveSnapshot = (target: TaskSnapshot) => {
      const { placement } = target.documents.request as SharedRequest
      target.task = { ...target.task, sessionId }
      target.session &&= { ...target.session, createdAt }
      if (predecessor) placement.predecessorIds.push(predecessor.id)
      placement.previousSessionIds.push(previousId)
      return target
    }
    const request = moveSnapshot(snapshot).documents.request as SharedRequest
    request.setup ??= request.sessionSetup?.command
    request.setupCacheKey ??= request.sessionSetup?.cacheKey
    return events.repository
      .listUnfinishedInSession(previousId)
      .filter((follower) => follower.id !== id && follower.seq > seq)
      .map((follower) => records.writeSnapshot(moveSnapshot(records.read(follower.id) as TaskSnapshot)))
  }
}

/** Call inside `Store.write`. A failed task of this node becomes a replica, so that it is never published. */
export function failUnfinishedTasks(
  repository: TaskEvents['repository'],
  isAffected: (task: Task) => boolean,
  cause: string,
): Task[] {
  const outcome = {
    status: 'error',
    phase: null,
    error: cause,
    errorCode: 'interrupted',
    finishedAt: Date.now(),
  } as const
  return repository
    .listUnfinished()
    .filter(isAffected)
    .map((task) =>
      repository.upsert(
        { ...task, ...outcome, node: task.node ?? UNASSIGNED },
        { keyHash: null, fingerprint: null, retryOf: null },
      ),
    )
}
