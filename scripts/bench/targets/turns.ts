import { bash, say } from '../../harness/model.ts'
import { initRepo, writeFiles } from '../../harness/system.ts'
import { timeMedian, range, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import { allowSlowdown, expectSpeedup, type Comparison } from '../support/report.ts'
import { createSourceFiles } from '../support/seed.ts'
import { measureRounds, startServers } from '../support/servers.ts'

const task = 'Say hello.'

export async function benchmarkTurn(model: ModelThread): Promise<Comparison[]> {
  await using servers = await startServers(model)
  const compareTurns = (task: string, sampleCount: number) =>
    measureRounds(7, servers, async ({ probe, createDirectory }) => {
      const cwd = createDirectory()
      await probe.runTask({ task, cwd })
      return timeMedian(sampleCount, () => probe.runTask({ task, cwd }))
    })
  const commandTask = await model.task(bash('true'))
  return [
    { name: 'Trivial turn on a warm session, on disk', unit: ' ms', ...(await compareTurns(task, 25)) },
    {
      name: 'The same with one command, so with two snapshots',
      unit: ' ms',
      ...(await compareTurns(commandTask, 5)),
    },
  ]
}

export async function benchmarkCommands(model: ModelThread): Promise<Comparison[]> {
  await using servers = await startServers(model)
  // The second token follows the first after 500 ms.
  const stream = { tokens: 2, perSecond: 2 }
  const steps = [...range(10).map((index) => bash(`echo ${index} >> src/0/${index}.ts`)), say('Done.')]
  const commandsTask = await model.task(...steps.map((step) => ({ ...step, stream })))
  const times = await measureRounds(3, servers, ({ probe, createDirectory }) => {
    const cwd = initRepo(writeFiles(createDirectory(), createSourceFiles(1000)))
    return timeAction(() => probe.runTask({ task: commandsTask, cwd }))
  })
  const name = 'Task of 10 commands in a 1,000-file repository, with 500 ms for each model response'
  return [{ name, unit: ' ms', ...times, target: allowSlowdown(1.04) }]
}

export async function benchmarkFanout(model: ModelThread): Promise<Comparison[]> {
  await using servers = await startServers(model)
  const times = await measureRounds(3, servers, ({ probe, createDirectory }) => {
    const directories = range(50).map(createDirectory)
    return timeAction(() => Promise.all(directories.map((cwd) => probe.runTask({ task, cwd }))))
  })
  return [{ name: '50 tasks in 50 new directories', unit: ' ms', ...times, target: expectSpeedup(2) }]
}
