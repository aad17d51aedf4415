import assert from 'node:assert/strict'
import { DEFAULT_WAIT_MS } from '../../../daemon/tools/fields.ts'
import { bash, hold, summary, write } from '../../harness/model.ts'
import { runSequentially } from '../support/measure.ts'
import { Probe } from '../support/probe.ts'
import { expectSpeedup, type Comparison } from '../support/report.ts'
import { startSidecar } from '../support/servers.ts'

/** Default waits that time out in five minutes. SHORT_TIMEOUT shortens them without changing the responses. */
const EXPIRED_WAIT_COUNT = Math.floor((5 * 60_000) / DEFAULT_WAIT_MS)
const SHORT_TIMEOUT = { timeoutMs: 1 }

/** Both measurements use the sidecar, since the baseline has too few tools for a realistic `tools/list`. */
export async function benchmarkBytes(): Promise<Comparison[]> {
  await using sidecar = await startSidecar()
  const { stack } = sidecar

  async function prepareTask(query: string) {
    const probe = await new Probe(stack.endpoint + query, stack.token).connect()
    probe.responseBytes = 0
    const { tools } = await probe.request('tools/list')
    // Clients validate results with `outputSchema`, and do not send it to the model; see test/system/clients.test.ts.
    const countJsonBytes = (value: unknown) => Buffer.byteLength(JSON.stringify(value))
    const modelTools = tools.map((tool: object) => ({ ...tool, outputSchema: undefined }))
    probe.responseBytes -= countJsonBytes(tools) - countJsonBytes(modelTools)
    const barrier = hold()
    const task = stack.model.task(
      { ...write('parser.js', 'export const parse = JSON.parse\n'), text: 'I will write the parser first.' },
      { ...bash('ls'), text: 'Now I will check it.' },
      barrier,
      summary({ changes: 'Added parser.js.', verification: 'Listed the files.' }, 'The parser is in place.'),
    )
    return { probe, barrier, task, cwd: stack.createRepository() }
  }

  async function measureCoreToolset() {
    const { probe, barrier, task, cwd } = await prepareTask('?toolset=core')
    await using _ = probe
    const { taskId } = await probe.callTool('agent_run', { task, cwd, ...SHORT_TIMEOUT })
    await barrier.reached
    await runSequentially(EXPIRED_WAIT_COUNT - 1, () =>
      probe.callTool('task_wait', { taskId, ...SHORT_TIMEOUT }),
    )
    barrier.release()
    assert.equal((await probe.callTool('task_wait', { taskId })).status, 'done')
    return probe.responseBytes / 1000
  }

  async function measureAllTools() {
    const { probe, barrier, task, cwd } = await prepareTask('')
    await using _ = probe
    const { sessionId } = await probe.callTool('session_send', { message: task, cwd })
    await barrier.reached
    await runSequentially(EXPIRED_WAIT_COUNT, () =>
      probe.callTool('session_wait', { sessionId, ...SHORT_TIMEOUT }),
    )
    barrier.release()
    assert.equal((await probe.callTool('session_wait', { sessionId, sinceTurn: 1 })).timeout, false)
    return probe.responseBytes / 1000
  }

  return [
    {
      name: 'Bytes read for a 5-minute task: core toolset, against all tools and `session_wait`',
      unit: ' kB',
      sidecar: [await measureCoreToolset()],
      baseline: [await measureAllTools()],
      target: expectSpeedup(3),
    },
  ]
}
