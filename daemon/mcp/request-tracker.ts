import type { ServerResponse } from 'node:http'
import { RequestContext, type IncomingRequest } from './request-context.ts'

/** Limit on the unread response bytes of one identity. Above it, the oldest responses are destroyed. */
export const MAX_UNREAD_BYTES = 32 * 1024 * 1024

/**
 * Returns a function that opens a request's context. It releases a context when its token is invalidated or
 * its address closes, and limits unread bytes.
 */
export function createRequestTracker() {
  /** One listener per signal, because `addEventListener` is linear in the number of listeners. */
  const groupsBySignal = new WeakMap<AbortSignal, Set<RequestContext>>()
  const unreadSizesByIdentity = new Map<string, Map<ServerResponse, number>>()

  function getGroup(signal: AbortSignal): Set<RequestContext> {
    const existingGroup = groupsBySignal.get(signal)
    if (existingGroup) return existingGroup
    const group = new Set<RequestContext>()
    signal.addEventListener('abort', () => group.forEach((context) => context.release()))
    groupsBySignal.set(signal, group)
    return group
  }

  const trackUnread = ({ request: { caller, response } }: RequestContext): void => {
    const sizes = unreadSizesByIdentity.get(caller.identity) ?? new Map<ServerResponse, number>()
    let totalBytes = sizes.values().reduce((sum, size) => sum + size, response.writableLength)
    for (const [oldestResponse, size] of sizes) {
      if (totalBytes <= MAX_UNREAD_BYTES) break
      totalBytes -= size
      sizes.delete(oldestResponse)
      oldestResponse.destroy()
    }
    unreadSizesByIdentity.set(caller.identity, sizes.set(response, response.writableLength))
    response.once('close', () => sizes.delete(response))
  }

  return (request: IncomingRequest): RequestContext => {
    const context = new RequestContext(request, trackUnread)
    const signals = [request.caller.signal, request.closing]
    if (signals.some((signal) => signal.aborted)) context.release()
    const groups = signals.map((signal) => getGroup(signal).add(context))
    request.response.once('close', () => groups.forEach((group) => group.delete(context)))
    return context
  }
}
