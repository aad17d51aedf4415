import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { join } from 'node:path'
import { createLogger } from '../../../daemon/utils/log.ts'
import { Config } from '../../../daemon/config/schema.ts'
import { Host } from '../../../daemon/host/host.ts'
import { SandboxPolicies } from '../../../daemon/sandbox/policies.ts'
import { openStore } from '../../../daemon/database/open.ts'
import { ChangeService } from '../../../daemon/changes/change-service.ts'
import { git, writeFiles } from '../../harness/system.ts'
import { getMedian, timeMedian, runSequentially, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { allowSlowdown, type Comparison } from '../support/report.ts'
import { createSourceFiles } from '../support/seed.ts'
import { measureRounds, startSidecar } from '../support/servers.ts'

/** Measures the baseline snapshot that precedes a task's first tool call, including the bridge and the sandbox. */
export async function benchmarkSnapshot(model: ModelThread): Promise<Comparison[]> {
  await using resources = new AsyncDisposableStack()
  const { stack } = resources.use(await startSidecar(model))
  await stack.daemon.stop()
  const cwd = stack.createRepository(createSourceFiles(10_000))
  writeFiles(cwd, { 'src/0/0.ts': 'An edit that is not committed.\n' })

  const config = Config.parse({})
  const commonOptions = { home: stack.home, log: createLogger('error'), config: () => config }
  const host = resources.adopt(
    new Host({ ...commonOptions, heartbeatMs: () => config.heartbeatMs }),
    (started) => started.stop(),
  )
  const store = resources.adopt(openStore(join(stack.home, 'state.db')), (opened) => opened.close())
  const sandboxPolicies = new SandboxPolicies({
    config: commonOptions.config,
    getHostInfo: () => host.info,
    listAllRoots: () => [stack.root],
    listSecretPaths: () => [stack.home],
  })
  const changes = new ChangeService({ ...commonOptions, host, store, sandboxPolicies })
  host.start()
  await once(host, 'up')

  const measureSnapshot = async () => {
    const task = { id: randomUUID(), sessionId: randomUUID(), cwd, workdir: cwd, roots: [stack.root] }
    const durationMs = await timeAction(() =>
      host.call('command.run', changes.snapshots.createBaselineCommand(task)),
    )
    assert.deepEqual(await changes.measureChanges(task), { files: [], warnings: [] })
    await changes.snapshots.releaseSnapshots(task)
    return durationMs
  }
  const firstMs = await measureSnapshot()
  const measurements = {
    sidecar: async () => getMedian(await runSequentially(3, measureSnapshot)),
    baseline: () => timeMedian(3, () => git(cwd, 'status', '--porcelain')),
  }
  const times = await measureRounds(5, measurements, (measure) => measure())
  return [
    {
      name: 'Snapshot of a 10,000-file repository, against `git status`',
      unit: ' ms',
      ...times,
      target: allowSlowdown(3),
    },
    {
      name: "The same, the first time for the repository's index",
      unit: ' ms',
      sidecar: [firstMs],
      baseline: [getMedian(times.baseline)],
    },
  ]
}
