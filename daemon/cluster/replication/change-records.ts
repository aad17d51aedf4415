// What a shared session has changed, and the state of every change.
import type { Change, ChangeState, CommitDetails } from '../../changes/change-repository.ts'
import type { ChangeService } from '../../changes/change-service.ts'
import type { Clone } from '../../changes/clone-repository.ts'
import type { OriginSource, RepositoryService } from '../../repositories/service.ts'
import type { SessionRegistry } from '../../sessions/registry.ts'
import type { TaskEvents } from '../../tasks/events.ts'
import type { FileTransfer } from './file-transfer.ts'
import type { RecordKind } from './record.ts'

export const CLONE_KIND = 'clone'

interface StateSnapshot {
  state: ChangeState
  commit?: CommitDetails
}

/** A session's clone, as its last finished task left it. */
export interface CloneSnapshot extends Pick<Clone, 'base' | 'trees'> {
  owner: string
  origin: Omit<OriginSource, 'directory'>
  changes: (Change & StateSnapshot)[]
}

interface Dependencies {
  events: TaskEvents
  registry: SessionRegistry
  repositories: RepositoryService
  changes: ChangeService
  files: FileTransfer
}

/** Its id is that of the session. It is published with the result of each task, and deleted with the clone. */
export function defineCloneKind({
  registry,
  repositories,
  changes,
  files,
}: Dependencies): RecordKind<CloneSnapshot> {
  const { clones, repository } = changes
  const addCommit = (change: Change) => ({ ...change, commit: repository.readCommitDetails(change.taskId) })
  return {
    name: CLONE_KIND,
    triggers: [{ event: 'DELETE ON clones', id: 'old.session_id', condition: 'old.shared' }],
    prepare: (sessionId) => files.remove(sessionId),
    read(sessionId) {
      const clone = clones.repository.findBySession(sessionId)
      const origin = clone && repositories.findOrigin(clone.origin)
      if (!clone || !origin) return undefined
      return {
        owner: registry.get(sessionId)?.owner ?? '',
        origin: { address: origin.address, ref: origin.ref },
        base: clone.base,
        trees: clone.trees,
        changes: repository.listInClone(clone.workdir).map(addCommit),
      }
    },
    write({ id: sessionId, value }) {
      const clone = clones.repository.findBySession(sessionId)
      if (!value && clone && !clones.repository.hasUnfinishedTask(clone.workdir)) clones.drop(clone)
      if (!value || (clone && !clone.archived)) return
      const origin = repositories.registerOrigin(value.owner, value.origin)
      const location = clones.getSharedLocation(sessionId, origin)
      clones.reserveShared(sessionId, origin)
      clones.repository.markCreated(location.workdir, value.base)
      clones.repository.replaceTrees(location.workdir, value.trees)
      clones.repository.markArchived(location.workdir)
      // States have records of their own, which can be newer.
      const knownChanges = new Map(
        repository.listInClone(location.workdir).map((change) => [change.taskId, addCommit(change)]),
      )
      for (const taskId of knownChanges.keys()) repository.remove(taskId)
      for (const { commit: publishedCommit, ...change } of value.changes) {
        const { state = change.state, commit = publishedCommit } = knownChanges.get(change.taskId) ?? {}
        repository.insertReplica({ ...change, state }, location)
        if (commit) repository.setCommitDetails(change.taskId, commit)
      }
    },
  }
}

/** Any node can apply or discard a change. With the details of its commit, each one creates the same commit. */
export function defineChangeStateKind({
  events,
  changes: { repository },
}: Dependencies): RecordKind<StateSnapshot> {
  return {
    name: 'change_state',
    triggers: [
      { event: 'UPDATE OF state, branch_commit ON changes', id: 'new.job_id' },
      { event: 'DELETE ON changes', id: 'old.job_id', isDeferred: true },
    ],
    read(id) {
      const change = repository.find(id)
      return change && { state: change.state, commit: repository.readCommitDetails(id) }
    },
    // A row that was deleted here can belong to a later run of its task.
    overridesLocalChange: (_record, { deferred }) => deferred === 1,
    write({ id, value }) {
      if (!value) return undefined
      repository.replaceState(id, value.state)
      if (value.commit) repository.setCommitDetails(id, value.commit)
      return () => {
        const task = events.find(id)
        if (task) events.emitChange(task, 'advanced')
      }
    },
  }
}
