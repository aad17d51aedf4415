import { setTimeout as sleep } from 'node:timers/promises'
import { PROVIDER_FAULTS, type Reply } from '../steps.ts'
import type { Random } from './random.ts'
import type { Relay } from './relay.ts'
import { HEARTBEAT_MS, type SoakFixture, type TargetProcess } from './fixture.ts'

type Fault = (fixture: SoakFixture, random: Random) => unknown

const MAX_PROVIDER_OUTAGE_MS = 3000

/** About half of the outages exceed the daemon's heartbeat timeout. */
const waitForOutage = (random: Random) => sleep(50 + random.nextInt(7 * HEARTBEAT_MS))

const createRestartFault =
  (signal: NodeJS.Signals, ...targets: TargetProcess[]): Fault =>
  (fixture) =>
    Promise.all(targets.map((target) => fixture.restart(target, signal)))

const createSuspendFault =
  (...targets: TargetProcess[]): Fault =>
  async (fixture, random) => {
    for (const target of targets) fixture[target].sendSignal('SIGSTOP')
    await waitForOutage(random)
    for (const target of targets) fixture[target].sendSignal('SIGCONT')
  }

const createDropFault =
  (relay: 'bridge' | 'clientRelay', direction: Parameters<Relay['dropData']>[0]): Fault =>
  async (fixture, random) => {
    fixture[relay].dropData(direction)
    await sleep(50 + random.nextInt(600))
    fixture[relay].closeConnections()
  }

/** Returns while the provider is still failing, so that the next fault can occur during the outage. */
const createProviderFault =
  (reply: Reply): Fault =>
  ({ model }, random) => {
    const endTime = Date.now() + 200 + random.nextInt(MAX_PROVIDER_OUTAGE_MS)
    model.fault = () => (Date.now() < endTime ? reply : undefined)
  }

export const FAULTS: Record<string, Fault> = {
  ...Object.fromEntries(
    Object.entries(PROVIDER_FAULTS).map(([name, reply]) => [`provider: ${name}`, createProviderFault(reply)]),
  ),
  'kill -9 dsh': createRestartFault('SIGKILL', 'dsh'),
  'kill -9 daemon': createRestartFault('SIGKILL', 'daemon'),
  'kill -9 both': createRestartFault('SIGKILL', 'dsh', 'daemon'),
  'SIGTERM dsh': createRestartFault('SIGTERM', 'dsh'),
  'SIGTERM daemon': createRestartFault('SIGTERM', 'daemon'),
  'SIGTERM both': createRestartFault('SIGTERM', 'dsh', 'daemon'),
  'SIGSTOP dsh': createSuspendFault('dsh'),
  'SIGSTOP daemon': createSuspendFault('daemon'),
  'SIGSTOP both': createSuspendFault('dsh', 'daemon'),
  'cut bridge': (fixture) => fixture.bridge.closeConnections(),
  'drop bridge requests': createDropFault('bridge', 'requests'),
  'drop bridge replies': createDropFault('bridge', 'replies'),
  'drop client replies': createDropFault('clientRelay', 'replies'),
}
