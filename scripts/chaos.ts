// A seeded soak test of the daemon and dsh with fault injection. See docs/reliability.md.
import { Command, InvalidArgumentError } from 'commander'
import { installDsh } from '../daemon/runtime/install.ts'
import { runClusterSoak } from './harness/soak/cluster-soak.ts'
import { formatReport } from './harness/soak/report.ts'
import { runSoak } from './harness/soak/soak.ts'

const FAULTS_PER_PROGRESS_LINE = 10

function parseInteger(text: string): number {
  if (!/^\d{1,9}$/.test(text)) throw new InvalidArgumentError('Expected a non-negative integer.')
  return Number(text)
}

const options = new Command('npm run chaos --')
  .description('Run tasks on the real dsh under random faults, and check that none is lost or run twice.')
  .option('--seed <n>', 'random seed for tasks and faults', parseInteger, 1)
  .option('--jobs <n>', 'number of tasks', parseInteger, 2000)
  .option('--faults <n>', 'number of faults, excluding cancellations', parseInteger, 200)
  .option('--cluster', 'use three nodes, which are killed and frozen, and a PostgreSQL that is restarted')
  .parse()
  .opts<{ seed: number; jobs: number; faults: number; cluster?: boolean }>()

if (process.platform !== 'linux') {
  console.error('The soak test requires Linux, because it scans /proc for orphan processes.')
  process.exit(2)
}

await installDsh({ onInstall: (directory) => console.error(`Installing dsh into ${directory}`) })
console.log(`Seed ${options.seed}: ${options.jobs} tasks, ${options.faults} faults\n`)
const soakOptions = {
  seed: options.seed,
  taskCount: options.jobs,
  faultCount: options.faults,
  onFault(faultCount: number, finishedCount: number) {
    if (faultCount % FAULTS_PER_PROGRESS_LINE === 0)
      console.error(`${faultCount} faults, ${finishedCount} tasks finished`)
  },
}
const report = await (options.cluster ? runClusterSoak : runSoak)(soakOptions)
console.log('restartedCount' in report ? JSON.stringify(report, undefined, 2) : formatReport(report))
process.exitCode = report.violations.length > 0 ? 1 : 0
