// Counts the tokens of a task's model requests, and holds the requests that fail because of their provider.
import { randomUUID } from 'node:crypto'
import { addAbortListener } from 'node:events'
import type { Params } from '../../shared/bridge.ts'
import { getOutageKind, type HeldRequest } from '../../shared/model-requests.ts'
import { getLiveAgent } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import type { Chunk } from '../dsh/events.ts'
import { interceptFailedRequests } from '../dsh/versions.ts'
import { takeFirstChars } from '../text.ts'
import type { TurnMonitorRegistry } from './turn-monitor-registry.ts'
import type { TurnMonitor } from './turn-monitor.ts'

const MAX_MESSAGE_CHARS = 300

export function interceptModelRequests(ctx: Context, monitors: TurnMonitorRegistry): void {
  ctx.on('llm/stream', ({ sessionId, provider }, next) => {
    const monitor = monitors.findByAgent(getLiveAgent(ctx, sessionId))
    return monitor ? observeStream(monitor, provider, next()) : next()
  })
  // Replaces dsh's own retries, which end after 15 s and are not shared among agents.
  interceptFailedRequests(ctx, async ({ agent, provider, failure, signal }, next) => {
    const monitor = monitors.findByAgent(agent)
    if (!monitor) return next()
    if (!getOutageKind(failure)) {
      // dsh compacts after a context overflow, and reports a failure of that request only as the overflow.
      monitor.lastFailure = undefined
      const action = await next()
      if (action || !monitor.lastFailure) return action
      failure = monitor.lastFailure
    }
    const kind = getOutageKind(failure)
    if (!kind) return undefined
    const shouldRetry = await holdRequest(monitor, signal, {
      id: randomUUID(),
      provider,
      kind,
      message: takeFirstChars(failure.message ?? '', MAX_MESSAGE_CHARS),
      failedAt: Date.now(),
      retryAfterMs: failure.providerRetryAfterMs,
      failureCount: ++monitor.failedRequestCount,
    })
    return shouldRetry ? { kind: 'retry' } : undefined
  })
}

/** Has no effect if the request is no longer held. */
export function resolveHeldRequest(
  monitors: TurnMonitorRegistry,
  { requestId, retry }: Params<'model.resolve'>,
): void {
  for (const monitor of monitors.listAll()) monitor.heldRequests.get(requestId)?.settle(retry)
}

/** The stream has the usage of every request, whereas the log omits failed ones and rejected summaries. */
async function* observeStream(monitor: TurnMonitor, provider: string, stream: AsyncIterable<Chunk>) {
  const requestedAt = Date.now()
  let usage: Chunk['usage']
  try {
    for await (const chunk of stream) {
      usage = chunk.usage ?? usage
      const failure = chunk.reason?.failure
      if (failure && getOutageKind(failure)) monitor.lastFailure = failure
      else if (chunk.type === 'finish' && chunk.reason?.kind !== 'aborted') {
        monitor.lastResponse = { provider, requestedAt }
        monitor.failedRequestCount = 0
      }
      yield chunk
    }
  } finally {
    monitor.tracker.statistics.addUsage(usage)
    monitor.notifyProgress()
  }
}

/** Resolves to whether the request is to be sent again. */
async function holdRequest(monitor: TurnMonitor, signal: AbortSignal, request: HeldRequest) {
  const { promise, resolve } = Promise.withResolvers<boolean>()
  const abortListener = addAbortListener(signal, () => resolve(false))
  monitor.heldRequests.set(request.id, { request, settle: resolve })
  monitor.notifyChange()
  const shouldRetry = await promise
  abortListener[Symbol.dispose]()
  monitor.heldRequests.delete(request.id)
  monitor.notifyChange()
  return shouldRetry
}
