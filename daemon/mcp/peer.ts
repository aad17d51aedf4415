import { CLIENT_CAPABILITIES_META_KEY, type AuthInfo, type ServerContext } from '@modelcontextprotocol/server'
import { hasScope } from '../auth/caller.ts'
import type { RequestContext } from './request-context.ts'
import type { McpSession } from './sessions.ts'
import { getRequestMeta, isRecord } from './wire.ts'

/** The origin of a JSON-RPC request. Protocol version 2026-07-28 has only `requestContext`. */
export interface Peer {
  requestContext: RequestContext
  session?: McpSession
  /** Aborts on `notifications/cancelled`. */
  cancelled?: AbortSignal
}

/** The SDK passes `authInfo` to handlers unchanged, in every protocol version. */
export function toAuthInfo(peer: Peer): AuthInfo {
  return { token: '', clientId: '', scopes: [], extra: { peer } }
}

export const fromAuthInfo = (authInfo: AuthInfo | undefined) => authInfo?.extra?.peer as Peer

export const getPeer = (context: ServerContext) => fromAuthInfo(context.http?.authInfo)

/** Whether the client can show a form, and its token may answer prompts. */
export function canElicit({ session, requestContext }: Peer): boolean {
  const { caller, body } = requestContext.request
  if (!hasScope(caller, 'approve')) return false
  if (session) return session.canElicit === 1 && requestContext.canStream
  return supportsFormElicitation(getRequestMeta(body)[CLIENT_CAPABILITIES_META_KEY])
}

/** An `elicitation` capability that specifies no mode implies form mode. */
export function supportsFormElicitation(capabilities: unknown): boolean {
  const elicitation = isRecord(capabilities) && capabilities.elicitation
  return isRecord(elicitation) && ('form' in elicitation || !('url' in elicitation))
}
