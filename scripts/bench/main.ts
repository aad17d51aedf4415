// `npm run bench`. Progress goes to stderr, and the tables to stdout, as Markdown.
import { cpus, loadavg, totalmem } from 'node:os'
import { Argument, Command } from 'commander'
import { z } from 'zod'
import { benchmarkCapacity } from './capacity.ts'
import { ModelThread } from './support/model.ts'
import { formatComparisons, formatNumber, type Comparison } from './support/report.ts'
import { benchmarkBytes } from './targets/bytes.ts'
import { benchmarkClone } from './targets/clone.ts'
import { benchmarkMerge } from './targets/merge.ts'
import { benchmarkCpu } from './targets/cpu.ts'
import { benchmarkMemory, TARGET_TASK_COUNT } from './targets/memory.ts'
import { benchmarkPlans, benchmarkQueue } from './targets/queue.ts'
import { benchmarkPanel } from './targets/panel.ts'
import { benchmarkReads } from './targets/reads.ts'
import { benchmarkRestart } from './targets/restart.ts'
import { benchmarkSandbox } from './targets/sandbox.ts'
import { benchmarkSnapshot } from './targets/snapshot.ts'
import { benchmarkStart } from './targets/start.ts'
import { benchmarkCluster } from './targets/cluster.ts'
import { benchmarkStatus } from './targets/status.ts'
import { benchmarkCommands, benchmarkFanout, benchmarkTurn } from './targets/turns.ts'
import { benchmarkWake } from './targets/wake.ts'
import { benchmarkScaling } from './scaling/scaling.ts'

const TARGETS = {
  status: benchmarkStatus,
  reads: benchmarkReads,
  restart: benchmarkRestart,
  start: benchmarkStart,
  bytes: benchmarkBytes,
  turn: benchmarkTurn,
  commands: benchmarkCommands,
  clone: benchmarkClone,
  merge: benchmarkMerge,
  fanout: benchmarkFanout,
  queue: benchmarkQueue,
  plans: benchmarkPlans,
  wake: benchmarkWake,
  snapshot: benchmarkSnapshot,
  sandbox: benchmarkSandbox,
  memory: benchmarkMemory,
  cpu: benchmarkCpu,
  panel: benchmarkPanel,
  cluster: benchmarkCluster,
}
const REPORTS = { wide: benchmarkScaling, ceiling: benchmarkCapacity }

const program = new Command('npm run bench --')
  .description('Measure the sidecar beside an in-process plugin, on the real dsh and a scripted model.')
  .addArgument(
    new Argument('[names...]', 'benchmarks to run')
      .choices(['targets', ...Object.keys(TARGETS), ...Object.keys(REPORTS)])
      .default(['targets']),
  )
  .option('--jobs <count>', `task count for \`memory\`; its target applies at ${TARGET_TASK_COUNT}`, '1000')
  .option('--only <text>', 'limit `wide` to calls whose name contains this text', '')
  .parse()
const names = program.processedArgs[0] as string[]
const options =
  z.object({ jobs: z.coerce.number().int().min(2), only: z.string() }).safeParse(program.opts()).data ??
  program.error('--jobs must be an integer of at least 2.')
if (process.platform !== 'linux') program.error('The benchmark reads /proc, so it needs Linux.')

console.log(
  `${cpus().length} cores (${cpus()[0]?.model}), ${formatNumber(totalmem() / 2 ** 30)} GiB, Node ${process.versions.node}, load ${formatNumber(loadavg()[0] ?? 0)} at the start.\n`,
)
await using model = await new ModelThread().start()

/** Logs a failure instead of throwing, so that the remaining benchmarks run. */
async function tryRunBenchmark<T>(name: string, runBenchmark: () => Promise<T>): Promise<T | undefined> {
  const startedAt = Date.now()
  try {
    return await runBenchmark()
  } catch (error) {
    console.error(error)
    process.exitCode = 1
    return undefined
  } finally {
    console.error(`${name}: ${Math.round((Date.now() - startedAt) / 1000)} s`)
  }
}

const comparisons: Comparison[] = []
for (const [name, runBenchmark] of Object.entries(TARGETS)) {
  if (names.includes(name) || names.includes('targets'))
    comparisons.push(
      ...((await tryRunBenchmark(name, () => runBenchmark(model, options))) ?? [
        { name: `${name}: **failed**`, unit: '', sidecar: [NaN] },
      ]),
    )
}
if (comparisons.length > 0) console.log(`${formatComparisons(comparisons)}\n`)
for (const [name, runBenchmark] of Object.entries(REPORTS)) {
  if (names.includes(name))
    console.log(`${(await tryRunBenchmark(name, () => runBenchmark(model, options))) ?? ''}\n`)
}
