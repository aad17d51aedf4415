import { bash } from '../../harness/model.ts'
import { timeMedian, range } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Comparison, Target } from '../support/report.ts'
import { measureRounds, mapPair, startSidecar } from '../support/servers.ts'

const EXTRA_COMMAND_COUNT = 20

const createOverheadTarget = (limitMs: number): Target => ({
  text: `adds under ${limitMs} ms`,
  isMet: (sidecar, ratio) => sidecar - sidecar * ratio < limitMs,
})

/** Compares the default sandbox with `sandboxBackend: dsh`, on tasks that differ only in their number of commands. */
export async function benchmarkSandbox(model: ModelThread): Promise<Comparison[]> {
  await using sidecar = await startSidecar(model)
  await using baseline = await startSidecar(model, { config: { sandboxBackend: 'dsh' } })
  const oneCommand = await model.task(bash('true'))
  const manyCommands = await model.task(
    ...range(1 + EXTRA_COMMAND_COUNT).map((index) => bash(`true ${index}`)),
  )
  const rounds = await measureRounds(9, { sidecar, baseline }, async ({ probe, stack }) => {
    const cwd = stack.createRepository({ 'a.txt': 'a\n' })
    const timeTask = (task: string, sampleCount: number) =>
      timeMedian(sampleCount, () => probe.runTask({ task, cwd }))
    return {
      noCommandMs: await timeTask('Say hello.', 25),
      oneCommandMs: await timeTask(oneCommand, 7),
      manyCommandsMs: await timeTask(manyCommands, 1),
    }
  })
  return [
    {
      name: "Task with no command, against dsh's sandbox",
      unit: ' ms',
      ...mapPair(rounds, ({ noCommandMs }) => noCommandMs),
    },
    {
      name: "Task with one command, against dsh's sandbox",
      unit: ' ms',
      ...mapPair(rounds, ({ oneCommandMs }) => oneCommandMs),
      target: createOverheadTarget(60),
    },
    {
      name: "Each further command, against dsh's sandbox",
      unit: ' ms',
      ...mapPair(
        rounds,
        ({ oneCommandMs, manyCommandsMs }) => (manyCommandsMs - oneCommandMs) / EXTRA_COMMAND_COUNT,
      ),
      target: createOverheadTarget(8),
    },
  ]
}
