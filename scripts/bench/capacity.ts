// Capacity of one machine. Each load increases in fixed steps; the agent load stops above MAX_SLOWDOWN.
import { stream } from '../harness/model.ts'
import {
  readCpuMs,
  runConcurrently,
  getMedian,
  timeMedian,
  readRssMb,
  sampleLatencies,
  range,
  timeAction,
} from './support/measure.ts'
import type { ModelThread } from './support/model.ts'
import { Probe } from './support/probe.ts'
import { formatMb, formatMs, formatNumber, formatTable } from './support/report.ts'
import { startSidecar, type Sidecar } from './support/servers.ts'
import { openWaits } from './targets/wake.ts'

const AGENT_STEPS = [8, 32, 64, 128, 256, 512]
const CLIENT_STEPS = [100, 1000, 5000]
/** Typical rate of a hosted model. */
const TOKENS_PER_SECOND = 50
const STREAM_SECONDS = 8
/** Maximum ratio of turn duration to the model's streaming time. */
const MAX_SLOWDOWN = 1.5
const HIGH_LIMITS = { maxConcurrent: 512, maxAgents: 512, maxMcpSessions: 10_000, maxWaiters: 10_000 }
const task = 'Say hello.'

/** Returns the wall time of `action`, and the CPU usage of the daemon and dsh as percentages of one core. */
async function measureLoad({ server, dsh }: Sidecar, action: () => Promise<unknown>) {
  const readProcessCpuMs = (child: Sidecar['server']) => (child.isRunning ? readCpuMs(child.pid) : 0)
  const initialCpuMs = [readProcessCpuMs(server), readProcessCpuMs(dsh)] as const
  const durationMs = await timeAction(action)
  const cpuTimes = [readProcessCpuMs(server) - initialCpuMs[0], readProcessCpuMs(dsh) - initialCpuMs[1]]
  return { durationMs, cpuUsage: cpuTimes.map((cpuMs) => `${Math.round((cpuMs / durationMs) * 100)}%`) }
}

async function benchmarkAgents(model: ModelThread): Promise<string> {
  await using sidecar = await startSidecar(model, { config: HIGH_LIMITS })
  const { probe, dsh, server } = sidecar
  const streamTask = await model.task(stream(STREAM_SECONDS * TOKENS_PER_SECOND, TOKENS_PER_SECOND))
  // Read-only tasks do not lock their working directory, so they can share one.
  const args = { task, cwd: sidecar.createDirectory(), sandbox: 'read-only', newSession: true }
  const sessionIds: string[] = []
  const rows: string[][] = []
  for (const count of AGENT_STEPS) {
    await runConcurrently(count - sessionIds.length, 8, async () =>
      sessionIds.push((await probe.runTask(args)).sessionId),
    )
    let latencies: number[] = []
    const { durationMs, cpuUsage } = await measureLoad(sidecar, async () => {
      const turns = Promise.all(sessionIds.map((sessionId) => probe.runTask({ task: streamTask, sessionId })))
      latencies = await sampleLatencies(100, turns, () => probe.callTool('dsh_status'))
    })
    const slowdown = durationMs / 1000 / STREAM_SECONDS
    const memory = [server, dsh].map(({ pid }) => formatMb(readRssMb(pid)))
    rows.push([
      formatNumber(count),
      `${formatNumber(slowdown)}x`,
      ...cpuUsage,
      ...memory,
      formatMs(getMedian(latencies)),
    ])
    if (slowdown > MAX_SLOWDOWN) break
  }
  const header = [`Agents at ${TOKENS_PER_SECOND} tokens/s`, "Time ÷ the model's", 'Daemon CPU', 'dsh CPU']
  return formatTable([...header, 'Daemon memory', 'dsh memory', '`dsh_status`'], rows)
}

async function benchmarkRates(model: ModelThread): Promise<string> {
  await using sidecar = await startSidecar(model)
  const { probe, dsh } = sidecar
  const directories = range(32).map(sidecar.createDirectory)
  const measureRate = async (
    name: string,
    count: number,
    concurrency: number,
    sendRequest: (cwd?: string) => Promise<unknown>,
  ) => {
    const sendRequests = (requestCount: number) =>
      runConcurrently(requestCount, concurrency, (_, worker) => sendRequest(directories[worker]))
    await sendRequests(count / 4)
    const { durationMs, cpuUsage } = await measureLoad(sidecar, () => sendRequests(count))
    return [name, formatNumber((count * 1000) / durationMs), ...cpuUsage]
  }
  const rows = [
    await measureRate('Trivial tasks run to completion, 8 at a time', 240, 8, (cwd) =>
      probe.runTask({ task, cwd }),
    ),
    await measureRate('`echo` calls, 32 at a time', 20_000, 32, () =>
      probe.callTool('echo', { text: 'hello' }),
    ),
  ]
  await dsh.stop()
  const submitTask = (cwd?: string) => probe.callTool('task_inbox', { task, cwd })
  rows.push(await measureRate('Tasks accepted and on disk, 32 at a time, dsh down', 6000, 32, submitTask))
  return formatTable(['Load', 'Each second', 'Daemon CPU', 'dsh CPU'], rows)
}

async function benchmarkClients(model: ModelThread): Promise<string> {
  await using resources = new AsyncDisposableStack()
  const { stack, probe, server, createDirectory } = resources.use(
    await startSidecar(model, { config: HIGH_LIMITS }),
  )
  const [busyDirectory, idleDirectory] = [createDirectory(), createDirectory()]
  const rows: string[][] = []
  let clientCount = 0
  for (const count of CLIENT_STEPS) {
    const probes = range(count - clientCount).map(() => resources.use(new Probe(stack.endpoint, stack.token)))
    await runConcurrently(probes.length, 32, async (index) => probes[index]?.connect())
    const assertWaitsOpen = await openWaits(model, busyDirectory, probes)
    clientCount = count
    const times = [
      await timeMedian(200, () => probe.callTool('echo', { text: 'hello' })),
      await timeMedian(20, () => probe.runTask({ task, cwd: idleDirectory })),
    ]
    assertWaitsOpen()
    rows.push([formatNumber(count), formatMb(readRssMb(server.pid)), ...times.map(formatMs)])
  }
  return formatTable(['Clients, each waiting on a task', 'Daemon memory', '`echo`', 'Trivial task'], rows)
}

export async function benchmarkCapacity(model: ModelThread): Promise<string> {
  const tables = [await benchmarkAgents(model), await benchmarkRates(model), await benchmarkClients(model)]
  return tables.join('\n\n')
}
