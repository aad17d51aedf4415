import { CloneRepository } from '../changes/clone-repository.ts'
import type { Store } from '../database/store.ts'
import { TaskRepository } from '../tasks/repository.ts'
import { isLocal } from '../tasks/task.ts'
import { readMembership, writeMembership } from './membership.ts'
import { QueueRepository } from './queue/queue-repository.ts'
import { failUnfinishedTasks } from './queue/transitions.ts'
import { ClusterOutbox } from './replication/outbox.ts'
import { CURSOR_KEY } from './replication/replicator.ts'

/**
 * Call at a start without `clusterDatabaseUrl`, before any service reads `store`. The node keeps its tokens and
 * every task. Unfinished tasks that it cannot run alone fail here; a later join brings their real state back.
 */
export async function leaveCluster(store: Store): Promise<boolean> {
  const membership = readMembership(store)
  if (membership?.clusterId === undefined) return false
  await store.write(() => {
    new ClusterOutbox(store).disable()
    store.setMeta(CURSOR_KEY, 0)
    new CloneRepository(store).markUnshared()
    new QueueRepository(store).removeWaitingEntries()
    failUnfinishedTasks(
      new TaskRepository(store),
      (task) => task.isShared || !isLocal(task),
      'this node left the cluster, which may still run the task',
    )
  })
  await writeMembership(store, { ...membership, clusterId: undefined })
  return true
}
