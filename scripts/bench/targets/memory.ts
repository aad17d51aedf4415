import { runConcurrently, readRssMb, range, runSequentially } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { startSidecar } from '../support/servers.ts'

export const TARGET_TASK_COUNT = 10_000
const CONCURRENCY = 8
const TASKS_PER_SESSION = 20
const PEAK_MB = 200
const GROWTH_MB = 10

/** Omits the baseline, whose memory is dominated by agents that it never releases. */
export async function benchmarkMemory(model: ModelThread, { jobs: taskCount }: { jobs: number }) {
  await using sidecar = await startSidecar(model)
  const { probe, server, dsh, createDirectory } = sidecar
  const workers = range(CONCURRENCY).map(() => ({ cwd: createDirectory(), completedCount: 0 }))
  const [midMb = NaN, endMb = NaN] = await runSequentially(2, async () => {
    await runConcurrently(taskCount / 2, CONCURRENCY, (_, index) => {
      const worker = workers[index] as (typeof workers)[number]
      return probe.runTask({
        task: 'Say hello.',
        cwd: worker.cwd,
        newSession: worker.completedCount++ % TASKS_PER_SESSION === 0,
      })
    })
    return readRssMb(server.pid, 'VmHWM')
  })
  // The target applies only from TARGET_TASK_COUNT tasks.
  const expectUnder = (limitMb: number) => ({
    text: `under ${limitMb} MB at ${TARGET_TASK_COUNT.toLocaleString('en-US')} tasks`,
    isMet: (valueMb: number) => (taskCount >= TARGET_TASK_COUNT ? valueMb < limitMb : undefined),
  })
  const unit = ' MB'
  return [
    {
      name: `Daemon's peak memory over ${taskCount.toLocaleString('en-US')} tasks`,
      unit,
      sidecar: [endMb],
      target: expectUnder(PEAK_MB),
    },
    { name: 'Its growth in the second half', unit, sidecar: [endMb - midMb], target: expectUnder(GROWTH_MB) },
    { name: "dsh's peak memory meanwhile", unit, sidecar: [readRssMb(dsh.pid, 'VmHWM')] },
  ]
}
