// A seeded soak test of a cluster: nodes are killed and frozen, and PostgreSQL is restarted, while tasks run.
import { once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { json } from 'node:stream/consumers'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Json, TestClient } from '../client.ts'
import { NODE_TIMEOUT_MS, TestCluster } from '../cluster.ts'
import type { Stack } from '../stack.ts'
import { bash, say } from '../steps.ts'
import { waitUntil } from '../system.ts'
import { Random } from './random.ts'

const CLIENT_COUNT = 12
const CALL_TIMEOUT_MS = 20_000
const TASK_TIMEOUT_MS = 10 * 60_000
/** The tasks whose index ends in it are pushed. No follow-up continues them, which would lock their clone. */
const PUSHED_DIGIT = 0
const RETRIED_ERRORS = ['unavailable', 'dsh_unavailable']

interface SoakOptions {
  seed: number
  taskCount: number
  faultCount: number
  onFault?: (faultCount: number, finishedCount: number) => void
}

/** Each is longer than the lease, or shorter. */
const pickDurationMs = (random: Random, isLong: boolean) =>
  isLong ? NODE_TIMEOUT_MS + 8000 + random.nextInt(4000) : random.nextInt(3000)

async function killNode(node: Stack, downtimeMs: number): Promise<void> {
  await Promise.all([node.daemon.kill(), node.dsh.kill()])
  await sleep(downtimeMs)
  await Promise.all([node.daemon.start(), node.dsh.start()])
}

/** Its dsh goes on, so that the agents finish turns whose results must not count. */
async function freezeNode(node: Stack, downtimeMs: number): Promise<void> {
  node.daemon.sendSignal('SIGSTOP')
  await sleep(downtimeMs)
  node.daemon.sendSignal('SIGCONT')
}

async function restartDatabase({ postgres }: TestCluster, downtimeMs: number): Promise<void> {
  await postgres.kill()
  await sleep(downtimeMs)
  await postgres.start()
}

export const CLUSTER_FAULTS: Record<
  string,
  (cluster: TestCluster, node: Stack, random: Random) => Promise<void>
> = {
  'node killed briefly': (_, node, random) => killNode(node, pickDurationMs(random, false)),
  'node killed past its lease': (_, node, random) => killNode(node, pickDurationMs(random, true)),
  'node frozen briefly': (_, node, random) => freezeNode(node, pickDurationMs(random, false)),
  'node frozen past its lease': (_, node, random) => freezeNode(node, pickDurationMs(random, true)),
  'PostgreSQL crashed briefly': (cluster, _, random) =>
    restartDatabase(cluster, pickDurationMs(random, false)),
  'PostgreSQL down past the lease': (cluster, _, random) =>
    restartDatabase(cluster, pickDurationMs(random, true)),
}

/** Repeats a call until it succeeds, as a client does behind a load balancer. */
async function callWithRetry(client: TestClient, name: string, args: Json): Promise<Json> {
  for (const deadline = Date.now() + TASK_TIMEOUT_MS; ; await sleep(250)) {
    const result = await client.callRaw(name, args, { timeout: CALL_TIMEOUT_MS }).catch(() => undefined)
    const body = result?.structuredContent as Json | undefined
    if (body && !result?.isError) return body
    if ((body && !RETRIED_ERRORS.includes(body.errorCode)) || Date.now() > deadline)
      throw new Error(`${name} failed: ${body?.error ?? 'no response'}`)
  }
}

async function startWebhookReceiver() {
  /** The ids of the `task.finished` webhooks of each task. */
  const idsByTask = new Map<string, Set<unknown>>()
  const server = createServer((request, response) => {
    const addWebhook = ({ data: { taskId } }: Json) =>
      idsByTask.set(taskId, (idsByTask.get(taskId) ?? new Set()).add(request.headers['webhook-id']))
    json(request).then(
      (body) => addWebhook(body as Json) && response.end(),
      () => response.destroy(),
    )
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`
  return {
    idsByTask,
    config: { url, secret: 'the secret of the soak test', events: ['task.finished'] },
    server,
  }
}

/**
 * Each run of a task writes its session's id into a file and into its answer, so two results of one task differ.
 * Every tenth task depends on an earlier one, and every tenth is a follow-up.
 */
export async function runClusterSoak({ seed, taskCount, faultCount, onFault }: SoakOptions) {
  const receiver = await startWebhookReceiver()
  const cluster = new TestCluster({
    record: false,
    config: { maxConcurrent: 2, webhooks: [receiver.config] },
  })
  const violations: string[] = []
  const results: Json[] = []
  const faults: string[] = []
  const startedAt = Date.now()
  try {
    await cluster.start()
    const nodes = [...cluster.nodes.values()]
    const { repository, runGit } = cluster.createRemote()
    const runCounts = new Map<number, Set<string>>()

    const runTask = async (client: TestClient, index: number) => {
      const random = new Random(seed, `task ${index}`)
      const path = `task-${index}.txt`
      const task = cluster.model.task(
        ({ sessionId }) => {
          runCounts.set(index, (runCounts.get(index) ?? new Set<string>()).add(sessionId))
          return bash(`echo ${sessionId} >> ${path}`)
        },
        ({ sessionId }) => say(`Run ${sessionId}`),
      )
      const choices = index % 10 > 7 ? results.filter((other) => other.index % 10 !== PUSHED_DIGIT) : []
      const earlier = choices[random.nextInt(choices.length || 1)]
      const project = !earlier
        ? { repository }
        : index % 10 === 8
          ? { repository, dependsOn: [earlier.taskId] }
          : { sessionId: earlier.sessionId }
      const verify = `test -s ${path} && test -s ${earlier?.path ?? path}`
      const { taskId } = await callWithRetry(client, 'task_inbox', {
        ...project,
        task,
        verify,
        idempotencyKey: `task-${index}`,
      })
      const result = await waitUntil(
        async () =>
          (await callWithRetry(client, 'task_wait', { taskId, timeoutMs: 5000 })).results[0] as
            Json | undefined,
        `task ${index}`,
        TASK_TIMEOUT_MS,
      )
      results.push({ ...result, index, path })
      if (result.status !== 'done')
        return void violations.push(`task ${index} ended as ${result.status}: ${result.error}`)
      if (index % 10 !== PUSHED_DIGIT) return
      await callWithRetry(client, 'task_apply', { taskId, branch: `task-${index}`, push: true })
      if (`Run ${runGit('show', `task-${index}:${path}`).split('\n')[0]}` !== result.assistantTail)
        violations.push(`task ${index} pushed the work of another run`)
    }
    const indexes = Array.from({ length: taskCount }, (_, index) => index).values()
    const runClient = async (client: TestClient) => {
      for (const index of indexes)
        await runTask(client, index).catch((error) => violations.push(`task ${index}: ${error}`))
    }
    const injectFaults = async () => {
      const random = new Random(seed, 'faults')
      const names = random.generateShuffled(Object.keys(CLUSTER_FAULTS))
      while (faults.length < faultCount) {
        const dueCount = ((faults.length + 0.5) * taskCount) / (faultCount + 1)
        await waitUntil(
          () => results.length + violations.length >= dueCount,
          'the next fault',
          TASK_TIMEOUT_MS,
        )
        const name = names.next().value
        await CLUSTER_FAULTS[name]?.(cluster, nodes[random.nextInt(nodes.length)] as Stack, random)
        faults.push(name)
        onFault?.(faults.length, results.length)
      }
    }
    const clients = await Promise.all(
      Array.from({ length: CLIENT_COUNT }, () => cluster.connect(cluster.client.token)),
    )
    await Promise.all([injectFaults(), ...clients.map(runClient)])
    await cluster.waitUntilReady()
    violations.push(...(await findDisagreements(cluster, results, taskCount)))

    const hasAllWebhooks = () => receiver.idsByTask.size >= results.length
    await waitUntil(hasAllWebhooks, 'the webhooks').catch(() => {})
    for (const { taskId, index } of results) {
      const count = receiver.idsByTask.get(taskId)?.size ?? 0
      if (count !== 1) violations.push(`task ${index} has ${count} different webhooks`)
    }
    for (const [name, { daemon }] of cluster.nodes)
      violations.push(
        ...(daemon.log.match(/^\{"level":[56]0.*/gm) ?? []).map(
          (line) => `node ${name} logged ${line.slice(0, 600)}`,
        ),
      )
    const restartedCount = results.filter(({ lostNodes }) => lostNodes).length
    const repeatedCount = [...runCounts.values()].filter(({ size }) => size > 1).length
    return {
      violations,
      faults,
      finishedCount: results.length,
      restartedCount,
      repeatedCount,
      durationMs: Date.now() - startedAt,
    }
  } finally {
    receiver.server.close().closeAllConnections()
    await cluster.close()
  }
}

/** Every node must have each task once, with the result that its client got and the diff of that run. */
async function findDisagreements(
  cluster: TestCluster,
  results: Json[],
  taskCount: number,
): Promise<string[]> {
  const violations: string[] = []
  for (const [name, node] of cluster.nodes) {
    const client = await node.connect(cluster.client.token)
    const { queue } = (await client.call('dsh_status')).stats
    if (queue.done !== taskCount || queue.active + queue.error + queue.cancelled > 0)
      violations.push(`node ${name} counts ${JSON.stringify(queue)}`)
    for (const { taskId, index, path, sessionId, node: runNode, durationMs, assistantTail } of results) {
      const stored = await client.call('task_result', { taskId })
      const { diff } = await client.call('task_diff', { taskId })
      if (stored.sessionId !== sessionId || stored.node !== runNode || stored.durationMs !== durationMs)
        violations.push(`node ${name} has another result of task ${index}`)
      if (assistantTail !== `Run ${sessionId}` || !diff.includes(path) || !diff.endsWith(`+${sessionId}\n`))
        violations.push(
          `node ${name} has the diff or answer of another run of task ${index}: ${assistantTail}\n${diff}`,
        )
    }
  }
  return violations
}
