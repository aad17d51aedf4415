import { afterAll, beforeAll, beforeEach, expect, onTestFailed } from 'vitest'
import { TestCluster, type ClusterOptions } from '../../../scripts/harness/cluster.ts'
import { bash, hold, summary } from '../../../scripts/harness/steps.ts'
import { getTaskStatus, submitTask } from '../../support/tasks.ts'

/** One cluster for all the tests of a file. */
export function useCluster(options?: ClusterOptions): TestCluster {
  const cluster = new TestCluster(options)
  beforeAll(() => cluster.start())
  beforeEach(() => onTestFailed(() => console.error(cluster.logs)))
  afterAll(() => cluster.close())
  return cluster
}

export const createCommandTask = ({ model }: TestCluster, command: string) =>
  model.task(bash(command), summary({ changes: `ran ${command}` }))

/** Starts a task whose agent runs `command` and then waits at `barrier`. */
export async function startHeldTask(cluster: TestCluster, args, command = 'true', client = cluster.client) {
  const barrier = hold()
  const task = cluster.model.task(bash(command), barrier, summary())
  const taskId = await submitTask(client, { ...args, task })
  await barrier.reached
  const { node, sessionId } = await getTaskStatus(client, taskId)
  return { taskId, node, sessionId, barrier, task }
}

/** Connects to each node directly, with the token of `cluster.client`. */
export async function connectToNodes(cluster: TestCluster, token = cluster.client.token) {
  const entries = [...cluster.nodes].filter(([, node]) => node.daemon.isRunning)
  return Object.fromEntries(
    await Promise.all(entries.map(async ([name, node]) => [name, await node.connect(token)])),
  )
}

export async function readClusterStatus(node) {
  const { stdout } = await node.cli('cluster', 'status', '--json')
  return JSON.parse(stdout)
}

export const waitForNodeState = (observer, name: string, state: string) =>
  expect
    .poll(
      async () => (await observer.call('dsh_status')).cluster.nodes.find((node) => node.name === name)?.state,
    )
    .toBe(state)
