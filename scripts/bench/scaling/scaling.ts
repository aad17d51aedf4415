// Measures every tool, resource, panel call and command on a small and a large store. A call without a case
// runs without arguments, so a new call is either measured or fails the run.
import { getErrorMessage } from '../../../shared/errors.ts'
import { getMedian, readRssMb, timeAction } from '../support/measure.ts'
import { formatMb, formatMs, formatNumber, formatTable } from '../support/report.ts'
import { startSidecar } from '../support/servers.ts'
import { createResourceCases, createToolCases } from './mcp.ts'
import { createCommandCases, createPanelCases } from './admin.ts'
import { createFixture, type BenchCase, type Fixture, type StoreSize } from './fixture.ts'

/** SMALL fills every page, so that responses have the same size in both stores. */
const SMALL = { tasks: 1000, sessions: 250, events: 2500, answer: 50_000, files: 500 }
const LARGE = { tasks: 100_000, sessions: 10_000, events: 100_000, answer: 5_000_000, files: 50_000 }
const MAX_SAMPLES = 7
/** Time per case after which no new sample starts. */
const BUDGET_MS = 700
/** Growth up to `factor` times plus `ms` is treated as noise. */
const NOISE = { factor: 3, ms: 5 }

async function measureCase(fixture: Fixture, benchCase: BenchCase): Promise<number> {
  const times: number[] = []
  const deadline = Date.now() + BUDGET_MS
  try {
    while (times.length < MAX_SAMPLES && Date.now() < deadline) {
      times.push(await timeAction(await benchCase.prepare()))
      await fixture.cancelPendingTasks()
    }
  } catch (error) {
    console.error(`${benchCase.name}: ${getErrorMessage(error)}`)
    process.exitCode = 1
    return NaN
  }
  return getMedian(times)
}

async function measureStore(size: StoreSize, nameFilter: string) {
  await using sidecar = await startSidecar(undefined, { dsh: { web: true } })
  const fixture = await createFixture(sidecar, size)
  const cases = [
    ...(await createResourceCases(fixture)),
    ...createToolCases(fixture),
    ...createPanelCases(fixture),
    ...(await createCommandCases(fixture)),
  ].filter(({ name }) => name.includes(nameFilter))
  const times = new Map<string, number>()
  for (const benchCase of cases) times.set(benchCase.name, await measureCase(fixture, benchCase))
  const { startMs, backfillMs, recheckMs, idleMb } = fixture.metrics
  const metrics = {
    'Start of `serve` to the first answer': formatMs(startMs),
    'Filling the session index from nothing': `${formatNumber(backfillMs / 1000)} s`,
    'Checking it after a restart': `${formatNumber(recheckMs / 1000)} s`,
    "Daemon's memory after that": formatMb(idleMb),
    "Daemon's peak memory over all calls": formatMb(readRssMb(sidecar.server.pid, 'VmHWM')),
    "dsh's peak memory": formatMb(readRssMb(sidecar.dsh.pid, 'VmHWM')),
  }
  return { cases, times, metrics }
}

function getGrowth({ scalesWith }: BenchCase, small: number, large: number): string {
  if (Number.isNaN(small + large)) return '**failed**'
  const maxRatio = scalesWith ? LARGE[scalesWith] / SMALL[scalesWith] : NOISE.factor
  if (large > small * maxRatio + NOISE.ms) return '**grows**'
  return scalesWith ? `with the ${scalesWith}` : ''
}

export async function benchmarkScaling(_model: unknown, { only }: { only: string }): Promise<string> {
  const [small, large] = [await measureStore(SMALL, only), await measureStore(LARGE, only)]
  const sizes = (Object.keys(SMALL) as (keyof StoreSize)[]).map((key) => [
    key,
    formatNumber(SMALL[key]),
    formatNumber(LARGE[key]),
  ])
  const metrics = Object.entries(small.metrics).map(([name, value], row) => [
    name,
    value,
    Object.values(large.metrics)[row] ?? '',
  ])
  const calls = small.cases.map((benchCase) => {
    const [smallMs = NaN, largeMs = NaN] = [small, large].map(({ times }) => times.get(benchCase.name))
    return [benchCase.name, ...[smallMs, largeMs].map(formatNumber), getGrowth(benchCase, smallMs, largeMs)]
  })
  return [
    formatTable(['Store', 'Small', 'Large'], [...sizes, ...metrics]),
    formatTable(['Call', 'Small, ms', 'Large, ms', 'Growth'], calls),
  ].join('\n\n')
}
