import type { ClusterStatus } from '../../shared/panel.ts'
import type { TaskEvents } from '../tasks/events.ts'
import type { ClusterLink } from './link.ts'
import type { NodeDirectory } from './node-directory.ts'
import type { QueueRepository } from './queue/queue-repository.ts'
import type { ClusterOutbox } from './replication/outbox.ts'

interface Dependencies {
  link: ClusterLink
  nodes: NodeDirectory
  events: TaskEvents
  queue: QueueRepository
  outbox: ClusterOutbox
}

/** Every token with the scope `read` can see this, so it has no path, URL or task. */
export function buildClusterStatus({ link, nodes, events, queue, outbox }: Dependencies): ClusterStatus {
  const tasksByNode = Map.groupBy(events.listUnfinished(), ({ node }) => node ?? link.nodeName)
  const joinRepositories = (name: string) =>
    nodes.find(name)?.report?.allowedRepositories.toSorted().join('\n')
  return {
    node: link.nodeName,
    databaseProblem: link.problem,
    waitingTasks: queue.countWaiting(),
    unpublishedRecords: outbox.count(),
    nodes: nodes.list().map((node) => {
      const { running = [], queued = [] } = Object.groupBy(
        tasksByNode.get(node.name) ?? [],
        ({ status }) => status,
      )
      return {
        name: node.name,
        state: nodes.getState(node),
        version: node.report?.version,
        slots: node.report?.slots ?? 0,
        running: running.length,
        queued: queued.length,
        seenAt: node.seenAt,
        hasOtherRepositories: joinRepositories(node.name) !== joinRepositories(link.nodeName) || undefined,
      }
    }),
  }
}
