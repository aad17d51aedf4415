import assert from 'node:assert/strict'
import { timeMedian, sampleLatencies, getQuantile, range, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { expectSpeedup, type Comparison } from '../support/report.ts'
import { recordTemplate, seedLongLog, seedSessions, waitUntilIndexed } from '../support/seed.ts'
import { measureRounds, startServers, type BenchServer } from '../support/servers.ts'

const SESSION_COUNT = 1000
const EVENT_COUNT = 100_000

export async function benchmarkReads(model: ModelThread): Promise<Comparison[]> {
  await using servers = await startServers(model)
  const { sidecar, baseline } = servers
  const template = await recordTemplate(sidecar, model)
  const longSessionIds = new Map<BenchServer, string>()
  for (const server of [baseline, sidecar]) {
    await server.dsh.stop()
    seedSessions(server.dsh, template, range(20).map(server.createDirectory), SESSION_COUNT)
    longSessionIds.set(
      server,
      seedLongLog(server.dsh, template, server.createDirectory(), EVENT_COUNT).sessionId,
    )
    await server.startDsh()
  }
  const backfillMs = timeAction(() => waitUntilIndexed(sidecar.probe))
  const backfillLatencies = await sampleLatencies(20, backfillMs, () => sidecar.probe.callTool('task_list'))

  const compareReads = (read: (server: BenchServer) => Promise<void>) =>
    measureRounds(5, servers, (server) => timeMedian(3, () => read(server)))
  const listSessions = async ({ probe }: BenchServer) =>
    assert((await probe.callTool('session_list')).total > SESSION_COUNT)
  const createTailReader = (extraArgs: object) => async (server: BenchServer) => {
    const args = { sessionId: longSessionIds.get(server), ...(server === baseline && extraArgs) }
    assert((await server.probe.callTool('session_tail', args)).logEvents >= EVENT_COUNT)
  }
  const row = { unit: ' ms', target: expectSpeedup(50) }
  return [
    { ...row, name: 'List the newest 200 of 1,000 stored sessions', ...(await compareReads(listSessions)) },
    { ...row, name: 'Tail of a stored 100,000-event log', ...(await compareReads(createTailReader({}))) },
    {
      ...row,
      name: 'The same, when dsh has that log cached',
      ...(await compareReads(createTailReader({ cached: true }))),
    },
    { unit: ' ms', name: 'Filling the index with those, once', sidecar: [await backfillMs] },
    { unit: ' ms', name: 'Worst `task_list` meanwhile', sidecar: [getQuantile(backfillLatencies, 1)] },
  ]
}
