import { readFileSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'

/** Unit of the CPU times in /proc/PID/stat. */
const TICK_MS = 10

export const range = (length: number) => Array.from({ length }, (_, index) => index)

export function getQuantile(values: number[], fraction: number): number {
  const sortedValues = values.toSorted((a, b) => a - b)
  const position = (sortedValues.length - 1) * fraction
  return ((sortedValues[Math.floor(position)] ?? NaN) + (sortedValues[Math.ceil(position)] ?? NaN)) / 2
}

export const getMedian = (values: number[]) => getQuantile(values, 0.5)

export async function timeAction(action: () => unknown): Promise<number> {
  const startTime = performance.now()
  await action()
  return performance.now() - startTime
}

export async function runSequentially<T>(count: number, action: (index: number) => Promise<T>): Promise<T[]> {
  const results: T[] = []
  for (const index of range(count)) results.push(await action(index))
  return results
}

export const timeMedian = async (count: number, action: () => unknown) =>
  getMedian(await runSequentially(count, () => timeAction(action)))

export async function runConcurrently(
  count: number,
  concurrency: number,
  action: (index: number, worker: number) => Promise<unknown>,
): Promise<void> {
  const indexes = range(count).values()
  await Promise.all(
    range(concurrency).map(async (worker) => {
      for (const index of indexes) await action(index, worker)
    }),
  )
}

/**
 * Calls `probe` every `periodMs` until `workload` settles, without awaiting earlier calls. Latency is
 * measured from the scheduled time, so it includes stalls; up to 1 ms of timer delay is excluded.
 */
export async function sampleLatencies(
  periodMs: number,
  workload: Promise<unknown>,
  probe: (tick: number) => Promise<unknown>,
): Promise<number[]> {
  const controller = new AbortController()
  const settled = Promise.allSettled([workload]).then(() => controller.abort())
  const startTime = performance.now()
  const latencies: Promise<number>[] = []
  for (let tick = 0; !controller.signal.aborted; tick++) {
    const dueAt = startTime + tick * periodMs
    if (dueAt > performance.now()) await sleep(dueAt - performance.now())
    const startedAt = Math.min(performance.now(), dueAt + 1)
    const latency = probe(tick).then(() => performance.now() - startedAt)
    latency.catch(() => controller.abort())
    latencies.push(latency)
  }
  await Promise.all([workload, settled])
  return Promise.all(latencies)
}

export async function retryAction(attempt: () => Promise<unknown>, periodMs = 5): Promise<void> {
  const deadline = Date.now() + 600_000
  for (;;) {
    try {
      await attempt()
      return
    } catch (error) {
      if (Date.now() > deadline) throw error
      await sleep(periodMs)
    }
  }
}

/** User and system time of all of a process's threads, and optionally of its children that have exited. */
export function readCpuMs(pid?: number, { withExitedChildren = false } = {}): number {
  const fields = readFileSync(`/proc/${pid}/stat`, 'utf8').split(') ').at(-1)?.split(' ') ?? []
  return fields
    .slice(11, withExitedChildren ? 15 : 13)
    .reduce((sum, ticks) => sum + Number(ticks) * TICK_MS, 0)
}

/** Resident memory: current (`VmRSS`) or peak (`VmHWM`). */
export function readRssMb(pid?: number, field: 'VmRSS' | 'VmHWM' = 'VmRSS'): number {
  const status = readFileSync(`/proc/${pid}/status`, 'utf8')
  return Number(new RegExp(`${field}:\\s+(\\d+)`).exec(status)?.[1]) / 1024
}
