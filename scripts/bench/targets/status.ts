import assert from 'node:assert/strict'
import { stream } from '../../harness/model.ts'
import { getMedian, sampleLatencies, getQuantile, range, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { expectSpeedup, type Comparison } from '../support/report.ts'
import { measureRounds, mapPair, startServers } from '../support/servers.ts'

const AGENT_COUNT = 8
const TOKENS_PER_SECOND = 1000
const STREAM_SECONDS = 4
const PERIOD_MS = 20

async function measureDuringStreams(model: ModelThread, historyTokens: number, label: string) {
  await using servers = await startServers(model)
  const historyTask = await model.task(stream(historyTokens))
  const task = await model.task(stream(STREAM_SECONDS * TOKENS_PER_SECOND, TOKENS_PER_SECOND))
  const rounds = await measureRounds(3, servers, async ({ probe, createDirectory }) => {
    const directories = range(AGENT_COUNT).map(createDirectory)
    const sessions = await Promise.all(directories.map((cwd) => probe.runTask({ cwd, task: historyTask })))
    const streaming = timeAction(() => Promise.all(directories.map((cwd) => probe.runTask({ cwd, task }))))
    const phases = new Set<string>()
    const latencies = await sampleLatencies(PERIOD_MS, streaming, async (tick) =>
      phases.add(
        (await probe.callTool('session_status', { sessionId: sessions[tick % AGENT_COUNT]?.sessionId }))
          .phase,
      ),
    )
    assert(phases.has('running'))
    return { latencies, duration: await streaming }
  })
  const name = `\`session_status\` while ${AGENT_COUNT} agents stream 1,000 tokens/s each, ${label}`
  const row = { unit: ' ms', target: expectSpeedup(20) }
  return [
    { ...row, name: `${name}: median`, ...mapPair(rounds, ({ latencies }) => getMedian(latencies)) },
    {
      ...row,
      name: "The same: a round's worst",
      ...mapPair(rounds, ({ latencies }) => getQuantile(latencies, 1)),
    },
    {
      name: `Those turns, which the model streams in ${STREAM_SECONDS} s`,
      unit: ' ms',
      ...mapPair(rounds, ({ duration }) => duration),
    },
  ]
}

/** In unpatched dsh the cost per token grows with the log, so only sessions with history saturate its core. */
export async function benchmarkStatus(model: ModelThread): Promise<Comparison[]> {
  return [
    ...(await measureDuringStreams(model, 20_000, '20,000 tokens into their sessions')),
    ...(await measureDuringStreams(model, 1, 'in new sessions')),
  ]
}
