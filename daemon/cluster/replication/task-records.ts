import type { Change } from '../../changes/change-repository.ts'
import type { ChangeService } from '../../changes/change-service.ts'
import type { OriginSource, RepositoryService } from '../../repositories/service.ts'
import type { SessionRecord, SessionRegistry } from '../../sessions/registry.ts'
import type { TaskDocuments } from '../../tasks/documents.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import type { DeduplicationKeys } from '../../tasks/repository.ts'
import { isFinished, isLocal, type Task } from '../../tasks/task.ts'
import type { ClusterLink } from '../link.ts'
import type { QueueEntry, QueueRepository } from '../queue/queue-repository.ts'
import type { FileTransfer } from './file-transfer.ts'
import type { ClusterRecord, RecordKind } from './record.ts'

export const TASK_KIND = 'task'

/** Its paths are those of the node that wrote it. */
export interface TaskSnapshot {
  /** `node` is never null. */
  task: Task
  keys: DeduplicationKeys
  documents: Partial<TaskDocuments>
  dependencyIds: string[]
  origin?: Omit<OriginSource, 'directory'>
  /** Of a finished task that is not shared. A shared task's is in the record of its clone. */
  change?: Change
  /** Of a shared task. */
  session?: SessionRecord
  entry?: QueueEntry
}

interface Dependencies {
  link: ClusterLink
  events: TaskEvents
  registry: SessionRegistry
  repositories: RepositoryService
  changes: ChangeService
  queue: QueueRepository
  files: FileTransfer
}

const IS_BOUND_HERE = 'new.node IS NULL AND NOT new.shared'

/**
 * Every node has a row for each task of the cluster. A task that is bound to a node changes there first, and is
 * published from the outbox. A shared task is added, taken, cancelled and finished in the database first.
 */
export class TaskRecords implements RecordKind<TaskSnapshot> {
  readonly name = TASK_KIND
  readonly triggers = [
    { event: 'INSERT ON jobs', id: 'new.id', condition: IS_BOUND_HERE },
    { event: 'UPDATE OF status, stop, session_id ON jobs', id: 'new.id', condition: IS_BOUND_HERE },
    { event: 'DELETE ON jobs', id: 'old.id', isDeferred: true },
  ]
  readonly selectInitialIds = 'SELECT id FROM jobs WHERE node IS NULL ORDER BY seq'
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  async prepare(id: string): Promise<void> {
    const { events, files } = this.#dependencies
    const task = events.repository.get(id)
    if (!task) await files.remove(id)
    else if (isFinished(task)) await files.uploadPatch(task)
  }

  read(id: string): TaskSnapshot | undefined {
    const { link, events, registry, repositories, changes, queue } = this.#dependencies
    const task = events.repository.get(id)
    if (!task) return undefined
    const origin = repositories.findOrigin(task.cwd)
    return {
      task: { ...task, node: task.node ?? link.nodeName },
      keys: events.repository.readKeys(id) as DeduplicationKeys,
      documents: events.repository.readTexts(id),
      dependencyIds: events.dependencies.listDependencyIds(id),
      origin: origin && { address: origin.address, ref: origin.ref },
      ...(task.isShared
        ? { session: registry.get(task.sessionId), entry: queue.find(id) }
        : { change: isFinished(task) ? changes.repository.find(id) : undefined }),
    }
  }

  /** Each node expires its own rows, so a deletion has no effect. */
  write({ id, value: snapshot, publisher }: ClusterRecord<TaskSnapshot>): (() => void) | void {
    const { link, events, changes, queue, registry } = this.#dependencies
    const previous = events.repository.get(id)
    const ownRun = previous && isLocal(previous) ? previous : undefined
    if (!snapshot || (ownRun && (!ownRun.isShared || isFinished(ownRun)))) return
    const { node, sessionId, stop, isShared } = snapshot.task
    const isSameRun = node === link.nodeName && sessionId === ownRun?.sessionId
    if (ownRun && isSameRun && !isFinished(snapshot.task)) {
      if (stop !== 'cancel') return
      const task = events.repository.upsert({ ...ownRun, stop }, snapshot.keys)
      return () => events.announceCommit(task, 'stopping')
    }

    const isClaim =
      node === link.nodeName &&
      snapshot.entry?.lease != null &&
      snapshot.entry.lease !== queue.find(id)?.lease
    // The other nodes see a task as running from its claim. Here it still passes through the scheduler.
    const queuedFields =
      isClaim && ({ status: 'queued', phase: null, startedAt: null, seenAt: null } as const)
    const task = this.writeSnapshot({
      ...snapshot,
      task: { ...snapshot.task, ...queuedFields, node: isClaim || isSameRun ? null : node },
    })
    if (isClaim) {
      changes.clones.reserveShared(sessionId, task.cwd)
      registry.upsert(registry.get(sessionId) as SessionRecord)
    }
    const abandonedRun = isSameRun ? undefined : ownRun
    if (abandonedRun) changes.abandonRun(abandonedRun)
    const hasFinished = isFinished(task) && !(previous && isFinished(previous))
    if (hasFinished && publisher === link.nodeId && (isShared || previous)) events.runFinishHooks(task)
    return () => {
      if (abandonedRun) events.emit('abandoned', abandonedRun)
      events.announceCommit(task, isClaim ? 'claimed' : previous ? 'advanced' : 'submitted')
    }
  }

  /** Call inside `Store.write`. Stores `snapshot` with this node's paths. */
  writeSnapshot({
    task: original,
    keys,
    documents,
    dependencyIds,
    origin,
    change,
    session,
    entry,
  }: TaskSnapshot): Task {
    const { events, registry, repositories, changes, queue } = this.#dependencies
    const { id, owner, sessionId } = original
    const cwd = origin ? repositories.registerOrigin(owner, origin) : original.cwd
    const workdir = original.isShared
      ? changes.clones.getSharedLocation(sessionId, cwd).workdir
      : original.workdir
    const task = events.repository.upsert({ ...original, cwd, workdir }, keys)
    const { request } = documents
    events.repository.replaceTexts(id, {
      ...documents,
      request: request && {
        ...request,
        grant: { ...request.grant, repositoryRoot: repositories.getRoot(owner) },
      },
    })
    events.dependencies.insert(id, dependencyIds)
    if (change) changes.repository.insertReplica(change, task)
    if (session) registry.upsertReplica({ ...session, sessionId, cwd, workdir, stored: false })
    queue.setEntry(task, entry)
    for (const previousId of request?.placement?.previousSessionIds ?? [])
      queue.redirectSession(previousId, sessionId)
    return task
  }
}
