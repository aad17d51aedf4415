import type { Launch } from '../../../daemon/runtime/launch.ts'
import { EXIT_WITH_PARENT_FLAGS } from '../../../daemon/utils/package.ts'
import { ManagedProcess } from '../../harness/child.ts'
import { buildCliLaunch } from '../../harness/cli.ts'
import { findFreePort } from '../../harness/system.ts'
import { retryAction, timeAction } from '../support/measure.ts'
import type { ModelThread } from '../support/model.ts'
import type { Comparison } from '../support/report.ts'
import { measureRounds, mapPair, requireReady, startServers } from '../support/servers.ts'

/** Lower bound for a supervised daemon: Node spawns a child that loads SQLite and sends a fixed response. */
function buildMinimalNodeArgs(port: string): string[] {
  const daemon = `require('node:crypto'); require('node:sqlite')
    require('node:http').createServer((_, response) => response.end('{}')).listen(${port}, '127.0.0.1')`
  const args = JSON.stringify([...EXIT_WITH_PARENT_FLAGS, '-e', daemon])
  const supervisor = `const child = require('node:child_process').spawn(process.execPath, ${args}, { stdio: [0, 1, 2, 'ipc'] })
    process.on('SIGTERM', () => child.on('exit', process.exit).kill())`
  return [...EXIT_WITH_PARENT_FLAGS, '-e', supervisor]
}

/** Measures from process spawn, with dsh already installed and the home directory initialized. */
async function benchmarkProfile(model: ModelThread, web: boolean): Promise<Comparison[]> {
  await using servers = await startServers(model, { web })
  const { stack, probe } = servers.sidecar
  await Promise.all([stack.daemon.stop(), stack.dsh.stop(), servers.baseline.dsh.stop()])

  const measureSidecar = async (launch: Launch, shouldWaitForDsh: boolean) => {
    const child = new ManagedProcess('the sidecar')
    try {
      const responseMs = await timeAction(() => {
        child.spawn(launch)
        return probe.connectWhenListening()
      })
      const dshMs = shouldWaitForDsh
        ? await timeAction(() => retryAction(() => requireReady(stack.endpoint), 20))
        : 0
      return { responseMs, readyMs: responseMs + dshMs }
    } finally {
      await child.stop()
    }
  }
  const measureBaseline = async () => {
    const responseMs = await timeAction(() => servers.baseline.startDsh())
    await servers.baseline.dsh.stop()
    return { responseMs, readyMs: responseMs }
  }
  const compareStart = (launch: Launch, shouldWaitForDsh = false) =>
    measureRounds(
      7,
      { sidecar: () => measureSidecar(launch, shouldWaitForDsh), baseline: measureBaseline },
      (measure) => measure(),
    )
  const createRow = (name: string, rounds: typeof up, metric: 'responseMs' | 'readyMs' = 'responseMs') => ({
    name,
    unit: ' ms',
    ...mapPair(rounds, (round) => round[metric]),
  })

  const launch = buildCliLaunch(
    stack.home,
    web ? ['up', '--web', String(await findFreePort())] : ['up'],
    model.env,
  )
  const up = await compareStart(launch, true)
  const serve = await compareStart(buildCliLaunch(stack.home, ['serve']))
  const minimal = await compareStart({ ...launch, args: buildMinimalNodeArgs(new URL(stack.endpoint).port) })
  const profile = web ? "dsh's web profile" : 'the UI-less profile'
  return [
    createRow(`Start of \`up\` to the first MCP answer, on ${profile}`, up),
    createRow('The same, to dsh ready', up, 'readyMs'),
    createRow('Start of `serve` alone to the first MCP answer', serve),
    createRow('For scale, two bare Node processes in place of `up`', minimal),
  ]
}

/** Users of in-process plugins run the web profile. The sidecar defaults to the faster UI-less profile. */
export async function benchmarkStart(model: ModelThread): Promise<Comparison[]> {
  return [...(await benchmarkProfile(model, true)), ...(await benchmarkProfile(model, false))]
}
