import { Counter, Gauge, type GaugeConfiguration } from 'prom-client'
import { NODE_STATES } from '../../shared/panel.ts'
import type { DaemonDependencies } from '../dependencies.ts'

type DefineMetric = (
  name: string,
  help: string,
  ...labelNames: string[]
) => Pick<GaugeConfiguration<string>, 'name' | 'help'>

/** Returns a function that updates the gauges. */
export function defineClusterMetrics(
  { cluster, tasks }: Pick<DaemonDependencies, 'cluster' | 'tasks'>,
  defineMetric: DefineMetric,
) {
  if (!cluster) return undefined
  const databaseUp = new Gauge(
    defineMetric('cluster_database_up', "1 while this node can use the cluster's database."),
  )
  const nodeCount = new Gauge(defineMetric('cluster_nodes', 'Nodes of the cluster.', 'state'))
  const waitingCount = new Gauge(defineMetric('cluster_jobs_waiting', 'Shared tasks that wait for a slot.'))
  const unpublishedCount = new Gauge(
    defineMetric('cluster_records_unpublished', 'Changes of this node that the database lacks.'),
  )
  const lostLeases = new Counter(
    defineMetric('cluster_leases_lost_total', 'Runs on this node that were discarded.'),
  )
  tasks.events.on('abandoned', () => lostLeases.inc())
  return () => {
    const { databaseProblem, waitingTasks, unpublishedRecords, nodes } = cluster.getStatus()
    databaseUp.set(Number(databaseProblem === undefined))
    waitingCount.set(waitingTasks)
    unpublishedCount.set(unpublishedRecords)
    for (const state of NODE_STATES)
      nodeCount.set({ state }, nodes.filter((node) => node.state === state).length)
  }
}
