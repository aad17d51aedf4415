import { readCpuMs, runConcurrently } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Comparison } from '../support/report.ts'
import { measureRounds, startServers } from '../support/servers.ts'

const CALL_COUNT = 3000

export async function benchmarkCpu(model: ModelThread): Promise<Comparison[]> {
  await using servers = await startServers(model)
  const cpuTimes = await measureRounds(5, servers, async ({ probe, server }) => {
    const initialCpuMs = readCpuMs(server.pid)
    await runConcurrently(CALL_COUNT, 1, () => probe.callTool('echo', { text: 'hello' }))
    return ((readCpuMs(server.pid) - initialCpuMs) * 1000) / CALL_COUNT
  })
  return [{ name: 'Server CPU for one `echo`, in a session', unit: ' µs', ...cpuTimes }]
}
