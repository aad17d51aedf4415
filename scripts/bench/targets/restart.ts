import assert from 'node:assert/strict'
import { sampleLatencies } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Comparison } from '../support/report.ts'
import { measureRounds, startServers, type BenchServer } from '../support/servers.ts'

const PERIOD_MS = 20
const TICKS_PER_SEND = 25

export async function benchmarkRestart(model: ModelThread): Promise<Comparison[]> {
  await using servers = await startServers(model)
  const errorCounts = await measureRounds(2, servers, async (server: BenchServer) => {
    const { probe, dsh } = server
    const cwd = server.createDirectory()
    const { sessionId } = await probe.runTask({ cwd, task: 'Say hello.' })
    let errorCount = 0
    const taskIds: (string | undefined)[] = []
    const restarted = dsh.kill().then(() => server.startDsh())
    await sampleLatencies(PERIOD_MS, restarted, (tick) =>
      (tick % TICKS_PER_SEND === 1
        ? probe
            .callTool('session_send', { cwd, message: 'Say it again.' })
            .then(({ taskId }) => taskIds.push(taskId))
        : probe.callTool('session_status', { sessionId })
      ).catch(() => errorCount++),
    )
    for (const taskId of server === servers.sidecar ? taskIds : [])
      assert.equal((await probe.callTool('task_wait', { taskId })).status, 'done')
    return errorCount
  })
  return [
    {
      name: 'Calls rejected while dsh restarts, at 50 a second',
      unit: '',
      ...errorCounts,
      target: { text: 'none', isMet: () => errorCounts.sidecar.every((count) => count === 0) },
    },
  ]
}
