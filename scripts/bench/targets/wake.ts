import assert from 'node:assert/strict'
import { stream } from '../../harness/model.ts'
import { range, runSequentially } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Probe } from '../support/probe.ts'
import type { Comparison } from '../support/report.ts'
import { startSidecar } from '../support/servers.ts'

/** Submits one task per probe and calls `task_wait` on it. Returns an assertion that all waits are pending. */
export async function openWaits(model: ModelThread, cwd: string, probes: Probe[]): Promise<() => void> {
  // The first task locks `cwd` for ten minutes, so the others stay queued.
  const task = await model.task(stream(60, 0.1))
  let settledCount = 0
  const countSettled = () => settledCount++
  for (const probe of probes) {
    const { taskId } = await probe.callTool('task_inbox', { task, cwd })
    probe.callTool('task_wait', { taskId, timeoutMs: 240_000 }).then(countSettled, countSettled)
  }
  return () => assert.equal(settledCount, 0, `${settledCount} task_wait calls returned early.`)
}

export async function benchmarkWake(model: ModelThread): Promise<Comparison[]> {
  await using sidecar = await startSidecar(model)
  const { probe, createDirectory } = sidecar
  const assertWaitsOpen = await openWaits(
    model,
    createDirectory(),
    range(1000).map(() => probe),
  )
  const cwd = createDirectory()
  const delays = await runSequentially(50, async () => {
    await probe.runTask({ task: 'Say hello.', cwd })
    const repliedAt = performance.timeOrigin + performance.now()
    // `finishedAt` is set before the commit and rounded down, so the delay is an upper bound.
    return repliedAt - (await probe.callTool('task_list', { limit: 1 })).tasks[0].finishedAt
  })
  assertWaitsOpen()
  return [
    {
      name: "A task's end to its waiter's reply, with 1,000 other waits pending: median",
      unit: ' ms',
      sidecar: delays,
      target: { text: 'under 10 ms', isMet: (delayMs) => delayMs < 10 },
    },
  ]
}
