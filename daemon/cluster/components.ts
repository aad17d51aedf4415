import type { DaemonDependencies } from '../dependencies.ts'
import { VERSION } from '../utils/package.ts'
import { ClusterLink } from './link.ts'
import { NodeDirectory, type NodeReport } from './node-directory.ts'
import { ClusterDatabase } from './postgres/database.ts'
import { JobQueue } from './queue/job-queue.ts'
import { LeaseManager } from './queue/leases.ts'
import { Publisher } from './queue/publisher.ts'
import { QueueRepository } from './queue/queue-repository.ts'
import { SharedTransitions } from './queue/transitions.ts'
import { defineChangeStateKind, defineCloneKind } from './replication/change-records.ts'
import { FileTransfer } from './replication/file-transfer.ts'
import { ClusterOutbox } from './replication/outbox.ts'
import { RecordTable } from './replication/record-table.ts'
import type { RecordKind } from './replication/record.ts'
import { Replicator } from './replication/replicator.ts'
import { SharedChanges } from './replication/shared-changes.ts'
import { defineTableKinds, type ImportListeners } from './replication/table-records.ts'
import { TaskRecords } from './replication/task-records.ts'
import { PeerChannel } from './routing/peer-channel.ts'

export type ClusterDependencies = Pick<
  DaemonDependencies,
  | 'config'
  | 'log'
  | 'store'
  | 'host'
  | 'tasks'
  | 'sessions'
  | 'registry'
  | 'changes'
  | 'repositories'
  | 'directories'
>

function buildNodeReport({ config, host, tasks }: ClusterDependencies): NodeReport {
  const { maxConcurrent, workspaceRoots, allowedRepositories } = config()
  const statuses = tasks.listRunning().map((task) => {
    const turn = tasks.getTurnStatus(task.id)
    const status = {
      phase: task.phase,
      isHostUp: host.isUp,
      turn: turn && { ...turn, tail: '' },
      outage: tasks.findOutage(task),
    }
    return [task.id, status] as const
  })
  return {
    version: VERSION,
    isHostUp: host.isUp,
    slots: maxConcurrent,
    roots: workspaceRoots,
    allowedRepositories,
    tasks: Object.fromEntries(statuses),
  }
}

/** Constructs the components that keep a node's store and the cluster's database consistent. None connects yet. */
export function createComponents(
  dependencies: ClusterDependencies,
  databaseUrl: string,
  listeners: ImportListeners,
) {
  const { config, log, store, registry, changes, repositories } = dependencies
  const { events } = dependencies.tasks
  const database = new ClusterDatabase(databaseUrl)
  const link = new ClusterLink({ config, log, store, database })
  const nodes = new NodeDirectory({
    config,
    database,
    link,
    buildReport: () => buildNodeReport(dependencies),
  })
  const peers = new PeerChannel({ log, database, link, nodes })

  const outbox = new ClusterOutbox(store)
  const table = new RecordTable(database)
  const queue = new QueueRepository(store)
  const files = new FileTransfer({ database, link, layout: changes.layout })
  const recordSources = { events, registry, repositories, changes, files }
  const records = new TaskRecords({ ...recordSources, link, queue })
  const cloneKind = defineCloneKind(recordSources)
  const kinds: RecordKind[] = [
    ...defineTableKinds(store, outbox, () => link.nodeName, listeners),
    records,
    cloneKind,
    defineChangeStateKind(recordSources),
  ]
  const replicator = new Replicator({
    log,
    store,
    database,
    link,
    outbox,
    table,
    kinds,
    countQueuedTasks: () => events.repository.countByStatus().queued,
  })
  const sharedChanges = new SharedChanges({
    config,
    store,
    link,
    events,
    changes,
    repositories,
    files,
    outbox,
    table,
    cloneKind,
  })

  const jobs = new JobQueue({ config, log, database, link })
  const transitions = new SharedTransitions({ link, events, changes, queue, records })
  const publisher = new Publisher({ store, events, outbox, replicator, queue, jobs, transitions })
  const leases = new LeaseManager({
    log,
    database,
    link,
    nodes,
    events,
    table,
    replicator,
    publisher,
    queue,
    jobs,
    transitions,
  })
  return {
    database,
    link,
    nodes,
    peers,
    outbox,
    table,
    queue,
    kinds,
    replicator,
    sharedChanges,
    jobs,
    publisher,
    leases,
  }
}
