import { createMcpHandler, type McpHttpHandler, type McpServer } from '@modelcontextprotocol/server'
import { AppError, getErrorFields } from '../../shared/errors.ts'
import type { Logger } from '../utils/log.ts'
import type { RequestContext, IncomingRequest } from './request-context.ts'
import { fromAuthInfo, toAuthInfo, type Peer } from './peer.ts'
import type { Subscriber } from './subscriber.ts'
import { isRecord, getRequestMeta, getRpcCode } from './wire.ts'

/** Whether a request declares protocol version 2026-07-28 or later. The SDK validates the version. */
export function isStatelessRequest({ method, headers, body }: IncomingRequest): boolean {
  if (method !== 'POST' || headers['mcp-session-id'] !== undefined) return false
  if ('io.modelcontextprotocol/protocolVersion' in getRequestMeta(body)) return true
  return (headers['mcp-protocol-version'] ?? '') >= '2026'
}

/** Protocol version 2026-07-28 has no sessions: the SDK creates a server for each request. */
export function createStatelessHandler(
  createServer: (peer: Peer) => McpServer,
  createSubscriber: (owner: string) => Subscriber,
  log: Logger,
) {
  const onerror = (err: Error) => log.debug({ err }, 'MCP request rejected')
  // `RequestContext` sends the keepalives.
  const createHandler = () =>
    createMcpHandler(({ authInfo }) => createServer(fromAuthInfo(authInfo)), {
      legacy: 'reject',
      keepAliveMs: 0,
      onerror,
    })
  const sharedHandler = createHandler()

  /** A handler broadcasts to all its listeners, so each listener needs a separate handler. */
  async function handleListen(
    context: RequestContext,
    { id, params }: Record<string, unknown>,
  ): Promise<void> {
    const { caller } = context.request
    const handler = createHandler()
    const subscriber = createSubscriber(caller.identity)
    try {
      const filter = isRecord(params) && params.notifications
      if (isRecord(filter) && Array.isArray(filter.resourceSubscriptions)) {
        // The acknowledgement then lists only the accepted URIs.
        filter.resourceSubscriptions = await subscriber.addReadable(filter.resourceSubscriptions, caller)
      }
      const response = await callHandler(handler, context)
      subscriber.attachStream(context, handler.notify)
      context.onRelease(() => void handler.close())
      await forwardResponse(response, context)
    } catch (error) {
      if (!(error instanceof AppError)) throw error
      const rpcError = { code: getRpcCode(error), message: error.message, data: getErrorFields(error) }
      context.respond(JSON.stringify({ jsonrpc: '2.0', id, error: rpcError }))
    } finally {
      subscriber.close()
    }
  }

  return async (context: RequestContext): Promise<void> => {
    const { body } = context.request
    if (isRecord(body) && body.method === 'subscriptions/listen') return handleListen(context, body)
    await forwardResponse(await callHandler(sharedHandler, context), context)
  }
}

/** The request has no abort signal: on a disconnect, `context.signal` ends the wait and the call returns. */
function callHandler(handler: McpHttpHandler, context: RequestContext): Promise<Response> {
  const { headers, body } = context.request
  const request = new Request('http://localhost/mcp', {
    method: 'POST',
    headers: Object.entries(headers).flatMap(([name, value]): [string, string][] =>
      name.startsWith('mcp-') || name === 'content-type' ? [[name, String(value)]] : [],
    ),
  })
  return handler.fetch(request, { parsedBody: body, authInfo: toAuthInfo({ requestContext: context }) })
}

async function forwardResponse(response: Response, context: RequestContext): Promise<void> {
  if (!response.body) return context.end(response.status)
  if (response.headers.get('content-type') !== 'text/event-stream') {
    return context.respond(await response.text(), response.status)
  }
  for await (const event of response.body) context.write(event as Uint8Array)
  context.end()
}
