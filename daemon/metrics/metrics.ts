import { collectDefaultMetrics, Counter, Gauge, Histogram, Registry } from 'prom-client'
import { defineClusterMetrics } from '../cluster/metrics.ts'
import { VERSION } from '../utils/package.ts'
import { TaskStatus, isFinished, isLocal } from '../tasks/task.ts'
import type { DeliveryOutcome } from '../webhooks/delivery-worker.ts'
import type { DaemonDependencies } from '../dependencies.ts'

/** Histogram bounds, in seconds. */
const buckets = [0.1, 1, 5, 15, 60, 300, 900, 3600, 14_400]

interface MetricsDeps extends Pick<
  DaemonDependencies,
  'tasks' | 'host' | 'providers' | 'listConnections' | 'cluster'
> {
  countBacklog: () => Map<string, number>
}

/** Every token with the `read` scope can scrape these, so no label contains a token, a task or a directory. */
export function createMetrics({
  tasks,
  host,
  providers,
  listConnections,
  cluster,
  countBacklog,
}: MetricsDeps) {
  const registry = new Registry()
  const defineMetric = (name: string, help: string, ...labelNames: string[]) => ({
    name: `dsh_sidecar_${name}`,
    help,
    labelNames,
    registers: [registry],
  })
  const buildInfo = new Gauge(defineMetric('build_info', 'The version of the sidecar.', 'version'))
  const dshUp = new Gauge(defineMetric('dsh_up', '1 while dsh is attached.'))
  const disconnects = new Counter(defineMetric('dsh_disconnects_total', 'Times that dsh disconnected.'))
  const outages = new Gauge(
    defineMetric('provider_outage', '1 while a model provider is failing.', 'provider', 'error_code'),
  )
  const heldCount = new Gauge(defineMetric('jobs_held', 'Running tasks that wait for their model provider.'))
  const taskCount = new Gauge(defineMetric('jobs', 'Tasks in the store.', 'status'))
  const prompts = new Gauge(
    defineMetric('prompts_pending', 'Approvals and questions that wait for an answer.'),
  )
  const sessionCount = new Gauge(defineMetric('mcp_sessions', 'Open MCP sessions.'))
  const finishes = new Counter(defineMetric('jobs_finished_total', 'Tasks that have finished.', 'status'))
  const resumes = new Counter(
    defineMetric('job_resumes_total', 'Times that finished tasks resumed after dsh exited.'),
  )
  const tokens = new Counter(defineMetric('model_tokens_total', 'Model tokens that finished tasks used.'))
  const queueTime = new Histogram({
    ...defineMetric('job_queue_seconds', 'From acceptance to start.'),
    buckets,
  })
  const runTime = new Histogram({ ...defineMetric('job_run_seconds', 'From start to finish.'), buckets })
  const backlog = new Gauge(defineMetric('webhook_backlog', 'Undelivered webhooks.', 'receiver'))
  const deliveries = new Counter(
    defineMetric(
      'webhooks_total',
      'Webhooks delivered or dropped, and attempts that failed.',
      'receiver',
      'outcome',
    ),
  )

  const updateClusterMetrics = defineClusterMetrics({ cluster, tasks }, defineMetric)

  buildInfo.set({ version: VERSION }, 1)
  // Initialize each series to 0: `rate` misses the first event of a series that starts at 1.
  for (const status of TaskStatus.options) if (isFinished({ status })) finishes.inc({ status }, 0)
  host.on('down', () => disconnects.inc())
  tasks.events.on('changed', (task, change) => {
    if (change !== 'finished' || !isLocal(task)) return
    const { status, createdAt, startedAt, finishedAt } = task
    finishes.inc({ status })
    resumes.inc(task.resumed)
    tokens.inc(task.tokens)
    if (startedAt === null || finishedAt === null) return
    queueTime.observe((startedAt - createdAt) / 1000)
    runTime.observe((finishedAt - startedAt) / 1000)
  })
  let hasDefaultMetrics = false

  return {
    recordDelivery: (receiver: string, outcome: DeliveryOutcome) => deliveries.inc({ receiver, outcome }),

    /** Resolves to the Prometheus text format. */
    scrapeMetrics(this: void): Promise<string> {
      // The default metrics sample the event loop, so their collection starts at the first scrape.
      if (!hasDefaultMetrics) collectDefaultMetrics({ register: registry })
      hasDefaultMetrics = true
      dshUp.set(Number(host.isUp))
      for (const [status, count] of Object.entries(tasks.countByStatus())) taskCount.set({ status }, count)
      prompts.set(tasks.listRunning().flatMap((task) => tasks.listPrompts(task)).length)
      outages.reset()
      for (const { provider, errorCode } of providers.listOutages())
        outages.set({ provider, error_code: errorCode }, 1)
      heldCount.set(tasks.listRunning().filter(({ heldSince }) => heldSince !== null).length)
      sessionCount.set(listConnections().length)
      backlog.reset()
      for (const [receiver, count] of countBacklog()) backlog.set({ receiver }, count)
      updateClusterMetrics?.()
      return registry.metrics()
    },
  }
}
