// Measures whether the cost of a task depends on the number of other tasks.
import { join } from 'node:path'
import { stream } from '../../harness/model.ts'
import { writeFiles } from '../../harness/system.ts'
import { getMedian, range, runConcurrently, runSequentially, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { allowSlowdown, type Comparison } from '../support/report.ts'
import { mapPair, measureRounds, startSidecar, type Sidecar } from '../support/servers.ts'

const QUEUED_COUNT = 9000
const PLAN_SIZES = { small: 100, large: 1000 }
const task = 'Say hello.'

/** Each returns the directory of a queued task, relative to one that a running task has locked. */
const LAYOUTS: Record<string, (index: number) => string> = {
  'one directory': () => '.',
  '3,000 directories and their parent': (index) => (index % 2000 === 1999 ? '.' : String(index % 3000)),
}

const submitTask = async ({ probe }: Sidecar, args: object) =>
  (await probe.callTool('task_inbox', { task, ...args })).taskId as string

export async function benchmarkQueue(model: ModelThread): Promise<Comparison[]> {
  const comparisons: Comparison[] = []
  const endlessTask = await model.task(stream(1_000_000, 0.1))
  for (const [layout, getDirectory] of Object.entries(LAYOUTS)) {
    await using sidecar = await startSidecar(model)
    await using baseline = await startSidecar(model)
    const createQueuedArgs = ({ stack }: Sidecar, index: number) => ({
      cwd: writeFiles(join(stack.root, 'locked', getDirectory(index)), {}),
      newSession: true,
    })
    for (const server of [sidecar, baseline])
      await submitTask(server, { task: endlessTask, cwd: writeFiles(join(server.stack.root, 'locked'), {}) })
    await runConcurrently(QUEUED_COUNT, 16, (index) => submitTask(sidecar, createQueuedArgs(sidecar, index)))
    // Gives both daemons the same warm-up, and a full page to list.
    await runConcurrently(1000, 16, async (index) =>
      baseline.probe.callTool('task_cancel', {
        taskId: await submitTask(baseline, createQueuedArgs(baseline, index)),
      }),
    )

    const rounds = await measureRounds(7, { sidecar, baseline }, async (server) => {
      const { probe } = server
      const cwd = server.createDirectory()
      return runSequentially(15, async (index) => {
        const args = createQueuedArgs(server, index * 199)
        let taskId = ''
        const submit = await timeAction(async () => (taskId = await submitTask(server, args)))
        await probe.callTool('task_cancel', { taskId })
        const finish = await timeAction(() => probe.runTask({ task, cwd }))
        return { submit, finish, list: await timeAction(() => probe.callTool('task_list', {})) }
      })
    })
    for (const [key, label] of [
      ['submit', 'Submit'],
      ['finish', 'Run a task to its end'],
      ['list', 'List'],
    ] as const)
      comparisons.push({
        name: `${label}, with 9,000 tasks queued in ${layout}, against an empty queue`,
        unit: ' ms',
        ...mapPair(rounds, (samples) => getMedian(samples.map((sample) => sample[key]))),
        target: allowSlowdown(1.5),
      })
  }
  return comparisons
}

export async function benchmarkPlans(model: ModelThread): Promise<Comparison[]> {
  const comparisons: Comparison[] = []
  for (const shape of ['chain', 'fan-out']) {
    await using server = await startSidecar(model)
    const measureTimePerTask = async (size: number) => {
      const cwd = server.createDirectory()
      const taskIds: string[] = []
      const totalMs = await timeAction(async () => {
        for (const _ of range(size)) {
          const dependsOn = shape === 'chain' ? taskIds.slice(-1) : taskIds.slice(0, 1)
          taskIds.push(await submitTask(server, { cwd, dependsOn }))
        }
        for (const taskId of taskIds) {
          const { status } = await server.probe.callTool('task_wait', { taskId, detail: 'status' })
          if (status !== 'done') throw new Error(`A task of the ${shape} is ${status}`)
        }
      })
      return totalMs / size
    }
    const baseline = [await measureTimePerTask(PLAN_SIZES.small)]
    const sidecar = [await measureTimePerTask(PLAN_SIZES.large)]
    const name = `Time per task in a ${shape} of 1,000 dependent tasks, against one of 100`
    comparisons.push({ name, unit: ' ms', sidecar, baseline, target: allowSlowdown(1.5) })
  }
  return comparisons
}
