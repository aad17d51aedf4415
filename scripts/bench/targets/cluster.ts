import assert from 'node:assert/strict'
import { readFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'
import type { TestClient } from '../../harness/client.ts'
import { TestCluster } from '../../harness/cluster.ts'
import { startStack } from '../../harness/stack.ts'
import { bash, say } from '../../harness/steps.ts'
import { range, readCpuMs, runSequentially, timeAction } from '../support/measure.ts'
import { expectSpeedup, type Comparison } from '../support/report.ts'
import { createSourceFiles } from '../support/seed.ts'

const NODE_COUNT = 3
const SLOT_COUNT = 2
const TASKS_PER_SLOT = 2
/** The nodes share one machine, so with a short time its CPU is a limit too. */
const MODEL_SECONDS = 60
const LOAD_TASK_COUNT = 30
/** PostgreSQL publishes the statistics of an idle connection after 10 s. */
const IDLE_MS = 12_000

/** The CPU time of the server's processes, and its statistics. */
async function readDatabaseCounters({ postgres, databaseUrl }: TestCluster) {
  const childPids = readFileSync(`/proc/${postgres.pid}/task/${postgres.pid}/children`, 'utf8')
    .trim()
    .split(' ')
  const cpuMs = childPids.reduce(
    (sum, pid) => sum + readCpuMs(Number(pid)),
    readCpuMs(postgres.pid, { withExitedChildren: true }),
  )
  const [row] = await postgres.query(
    databaseUrl,
    `SELECT xact_commit::float8 AS transactions, active_time + idle_in_transaction_time AS "busyMs",
            (pg_current_wal_lsn() - '0/0')::float8 / 1000 AS "walKb", pg_database_size(datid)::float8 / 1000 AS "storedKb"
       FROM pg_stat_database WHERE datname = current_database()`,
  )
  return {
    time: Date.now(),
    cpuMs,
    ...(row as Record<'transactions' | 'busyMs' | 'walKb' | 'storedKb', number>),
  }
}

/** Subtracts the load of idle nodes from that of quick tasks, which run one at a time so that none waits for a lock. */
async function measureDatabaseLoad(
  cluster: TestCluster,
  runTask: () => Promise<void>,
): Promise<Comparison[]> {
  const readAfterIdleTime = () => sleep(IDLE_MS).then(() => readDatabaseCounters(cluster))
  const start = await readAfterIdleTime()
  const idleEnd = await readAfterIdleTime()
  await runSequentially(LOAD_TASK_COUNT, runTask)
  const end = await readAfterIdleTime()
  type Key = keyof typeof start
  const getIdleRate = (key: Key) => (idleEnd[key] - start[key]) / (idleEnd.time - start.time)
  const getTaskCost = (key: Key) => [
    (end[key] - idleEnd[key] - getIdleRate(key) * (end.time - idleEnd.time)) / LOAD_TASK_COUNT,
  ]
  return [
    {
      name: "PostgreSQL's CPU for one task, with its client's calls, on 3 nodes",
      unit: ' ms',
      sidecar: getTaskCost('cpuMs'),
    },
    {
      name: 'Its time in statements and open transactions, which bounds the write lock',
      unit: ' ms',
      sidecar: getTaskCost('busyMs'),
    },
    { name: 'Its transactions, including reads', unit: '', sidecar: getTaskCost('transactions') },
    { name: 'Its write-ahead log', unit: ' kB', sidecar: getTaskCost('walKb') },
    { name: 'Its storage, before a vacuum', unit: ' kB', sidecar: getTaskCost('storedKb') },
    {
      name: "PostgreSQL's CPU for one idle node, each second",
      unit: ' ms',
      sidecar: [(getIdleRate('cpuMs') * 1000) / NODE_COUNT],
    },
  ]
}

/** The baseline is one sidecar without a cluster. Every slot of each side runs the same number of tasks. */
export async function benchmarkCluster(): Promise<Comparison[]> {
  await using resources = new AsyncDisposableStack()
  const cluster = resources.adopt(
    new TestCluster({ record: false, config: { maxConcurrent: SLOT_COUNT } }),
    (value) => value.close(),
  )
  const { model } = await cluster.start()
  const { repository } = cluster.createRemote(createSourceFiles(100))
  const config = { maxConcurrent: SLOT_COUNT, allowedRepositories: [repository] }
  const single = resources.adopt(await startStack({ model, config }), (stack) => stack.close())

  const editStep = bash('echo changed >> src/0/0.ts')
  const quickTask = model.task(editStep, say('Done.'))
  const slowTask = model.task(editStep, { stream: { tokens: MODEL_SECONDS + 1, perSecond: 1 } })
  const runTask = async (client: TestClient, task: string) => {
    const args = { repository, task, verify: 'grep -q changed src/0/0.ts', timeoutMs: 600_000 }
    assert.equal((await client.call('agent_run', args, { timeout: 600_000 })).status, 'done')
  }
  const measureSecondsPerTask = async (client: TestClient, nodeCount: number, task: string) => {
    const count = nodeCount * SLOT_COUNT * TASKS_PER_SLOT
    return (await timeAction(() => Promise.all(range(count).map(() => runTask(client, task))))) / count / 1000
  }
  const measureRound = async (task: string) => ({
    baseline: await measureSecondsPerTask(single.client, 1, task),
    sidecar: await measureSecondsPerTask(cluster.client, NODE_COUNT, task),
  })
  await measureRound(quickTask)
  const { sidecar, baseline } = await measureRound(slowTask)
  return [
    {
      name: `Time per task on ${NODE_COUNT} nodes against one sidecar, with ${SLOT_COUNT} slots each and ${MODEL_SECONDS} s of model time`,
      unit: ' s',
      sidecar: [sidecar],
      baseline: [baseline],
      target: expectSpeedup(2.8),
    },
    ...(await measureDatabaseLoad(cluster, () => runTask(cluster.client, quickTask))),
  ]
}
