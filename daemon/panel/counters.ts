import { EventEmitter } from 'node:events'
import { z } from 'zod'
import type { Counters } from '../../shared/panel.ts'
import type { Authenticator } from '../auth/authenticator.ts'
import { getVisibility, type Caller } from '../auth/caller.ts'
import type { DaemonDependencies } from '../dependencies.ts'
import type { ToolContext } from '../tools/define.ts'
import { formatCliCommand, VERSION } from '../utils/package.ts'
import { waitUntil } from '../utils/timers.ts'

export interface CounterDeps extends Pick<
  DaemonDependencies,
  'host' | 'cluster' | 'tasks' | 'startedAt' | 'getListenerStatus'
> {
  authenticator: Authenticator
}

/** Uptime and client activity emit no event, so this timeout bounds their staleness. */
const POLL_TIMEOUT_MS = 10_000
/** Above this limit a poll without a token returns immediately, and the page polls again. */
const MAX_ANONYMOUS_POLLS = 32

/** Returns the long-poll handlers for the panel's counters. The page refetches its data after each response. */
export function watchCounters({
  host,
  cluster,
  tasks,
  authenticator,
  startedAt,
  getListenerStatus,
}: CounterDeps) {
  const emitter = new EventEmitter().setMaxListeners(0)
  /** The key null counts the task changes of all owners. A token's stamp reveals only its own. */
  const taskChangeCounts = new Map<string | null, number>()
  let daemonChangeCount = 0
  let anonymousPollCount = 0

  tasks.events.on('changed', ({ owner }, change) => {
    if (change === 'progress') return
    for (const key of [owner, null]) taskChangeCounts.set(key, (taskChangeCounts.get(key) ?? 0) + 1)
    emitter.emit('change')
  })
  const onDaemonChange = () => {
    daemonChangeCount++
    emitter.emit('change')
  }
  // `down` also ends the pending polls when the daemon stops.
  host.on('up', onDaemonChange).on('down', onDaemonChange)
  cluster?.on('statusChanged', onDaemonChange)
  // `tokensChanged` is also emitted after each config change.
  authenticator.on('tokensChanged', onDaemonChange)

  async function waitForCounters(
    lastStamp: unknown,
    signal?: AbortSignal,
    caller?: Caller,
  ): Promise<Counters> {
    const owner = caller ? getVisibility(caller).owner : null
    const getStamp = () => `${startedAt}.${daemonChangeCount}.${taskChangeCounts.get(owner) ?? 0}`
    await waitUntil(() => getStamp() !== lastStamp, {
      timeoutMs: POLL_TIMEOUT_MS,
      signal,
      subscribe(listener) {
        emitter.on('change', listener)
        return () => emitter.off('change', listener)
      },
    })
    return {
      stamp: getStamp(),
      version: VERSION,
      uptimeMs: Date.now() - startedAt,
      listening: getListenerStatus().listening,
      queue: tasks.countByStatus(caller),
      command: formatCliCommand('').trimEnd(),
    }
  }

  return {
    readCounters: {
      name: 'panel_counters',
      scope: 'read',
      input: z.strictObject({
        after: z.string().optional(),
        // With this argument, the poll counts against `maxWaiters`.
        timeoutMs: z.literal(POLL_TIMEOUT_MS).default(POLL_TIMEOUT_MS),
      }),
      handler: ({ after }: { after?: string }, { signal, caller }: ToolContext) =>
        waitForCounters(after, signal, caller),
    },
    waitForAnonymousCounters: (lastStamp: unknown) =>
      waitForCounters(++anonymousPollCount > MAX_ANONYMOUS_POLLS ? undefined : lastStamp).finally(
        () => anonymousPollCount--,
      ),
  } as const
}
