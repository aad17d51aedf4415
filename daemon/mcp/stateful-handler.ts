import { randomUUID } from 'node:crypto'
import {
  isInitializeRequest,
  isJSONRPCRequest,
  isSpecType,
  SUPPORTED_PROTOCOL_VERSIONS,
  type JSONRPCMessage,
  type JSONRPCRequest,
  type Server,
} from '@modelcontextprotocol/server'
import type { Cluster } from '../cluster/cluster.ts'
import { quoteValue, tryParseJson } from '../utils/parse.ts'
import { truncateEnd } from '../utils/text.ts'
import type { RequestContext } from './request-context.ts'
import { supportsFormElicitation } from './peer.ts'
import type { McpSession, McpSessions } from './sessions.ts'
import { SessionTransport } from './transport.ts'
import { isRecord, HttpError, RequestId, RpcCode, buildToolResult } from './wire.ts'

export const MAX_BATCH_SIZE = 100

const INTERRUPTED_MESSAGE =
  'The connection closed before this call returned, possibly because of a restart. Work that it started continues: find it with task_list, then call task_wait. Do not start it again.'

/** Streamable HTTP in the 2025 protocol versions: `initialize`, a session id, a GET stream and DELETE. */
export function createStatefulHandler(server: Server, sessions: McpSessions, cluster?: Cluster) {
  const transport = new SessionTransport()
  void server.connect(transport)
  cluster?.on('mcpMessage', (owner, sessionId, message) => {
    const session = sessions.find(owner, sessionId)
    if (session) deliverMessage(session, message as JSONRPCMessage)
  })

  /** Handles a response or a notification. Returns false if it refers to a call that is not open on this node. */
  function deliverMessage(session: McpSession, message: JSONRPCMessage): boolean {
    if (!('method' in message)) return transport.respond(session, { ...message, id: message.id ?? '' })
    return (
      message.method !== 'notifications/cancelled' || transport.cancel(session, message.params?.requestId)
    )
  }

  async function handleInitialize(context: RequestContext): Promise<void> {
    const { body, caller, headers, response } = context.request
    if (!isJSONRPCRequest(body) || !isInitializeRequest(body)) {
      throw new HttpError(
        400,
        'initialize needs an id, and params with protocolVersion, capabilities and clientInfo.',
        { code: RpcCode.invalidParams },
      )
    }
    const { capabilities, clientInfo } = body.params
    const session = await sessions.create({
      owner: caller.identity,
      userAgent: truncateEnd(headers['user-agent'] ?? clientInfo.name, 200),
      canElicit: Number(supportsFormElicitation(capabilities)),
    })
    response.setHeader('mcp-session-id', session.id)
    sessions.trackRequest(session, context)
    return handlePost(session, context)
  }

  function requireSession({ request: { headers, caller } }: RequestContext): McpSession {
    const { 'mcp-session-id': id, 'mcp-protocol-version': version } = headers
    if (typeof id !== 'string') {
      throw new HttpError(
        400,
        'The Mcp-Session-Id header is missing. Send initialize first: its response has the id.',
      )
    }
    const session = sessions.find(caller.identity, id)
    if (!session) {
      throw new HttpError(
        404,
        'Session not found: it has ended or expired. Send initialize for a new one; tasks are not affected.',
        { code: RpcCode.unknownCaller },
      )
    }
    if (typeof version === 'string' && !SUPPORTED_PROTOCOL_VERSIONS.includes(version)) {
      throw new HttpError(
        400,
        `A session cannot use protocol version ${quoteValue(version)}. Send the one that initialize returned.`,
      )
    }
    return session
  }

  async function handlePost(session: McpSession, context: RequestContext): Promise<void> {
    const { body } = context.request
    const requests: JSONRPCRequest[] = []
    for (const message of parseMessages(body)) {
      if ('method' in message && 'id' in message) requests.push(message)
      else if (!deliverMessage(session, message))
        cluster?.broadcastMcpMessage(session.owner, session.id, message)
    }
    const [firstRequest] = requests
    if (!firstRequest) return context.end(202)
    const isBatch = Array.isArray(body)
    if (!isBatch && firstRequest.method === 'tools/call')
      context.createEventId = () => encodeEventId(firstRequest.id)

    const results = await Promise.all(requests.map((request) => transport.request(request, session, context)))
    const responses = results.filter((result) => result !== undefined)
    if (responses.length > 0) {
      context.respond(JSON.stringify(isBatch ? responses : responses[0]))
    } else {
      context.openStream()
      context.end()
    }
    if (responses.length < results.length) context.release()
  }

  function handleGet(session: McpSession, context: RequestContext): void {
    if (!context.canStream)
      throw new HttpError(406, 'GET opens an event stream. Send "Accept: text/event-stream".')
    context.openStream()
    const interruptedId = decodeEventId(context.request.headers['last-event-id'])
    if (interruptedId !== undefined) {
      // Without a response, a client that resumes the stream of a call would wait until its own timeout.
      const result = buildToolResult({ error: INTERRUPTED_MESSAGE, errorCode: 'unavailable' }, true)
      return context.respond(JSON.stringify({ jsonrpc: '2.0', id: interruptedId, result }))
    }
    // The client may detect a broken connection first, so a new stream replaces the previous one.
    session.stream?.release()
    session.stream = context
    context.onRelease(() => {
      session.stream = undefined
      context.end()
    })
    session.subscriber.attachStream(context, {
      resourceUpdated: (uri) =>
        context.send({ jsonrpc: '2.0', method: 'notifications/resources/updated', params: { uri } }),
      resourcesChanged: () =>
        context.send({ jsonrpc: '2.0', method: 'notifications/resources/list_changed' }),
    })
  }

  return async (context: RequestContext): Promise<void> => {
    const { method, body } = context.request
    if (isRecord(body) && body.method === 'initialize') return handleInitialize(context)
    const session = requireSession(context)
    if (method === 'DELETE') {
      await sessions.delete(session)
      return context.end()
    }
    sessions.trackRequest(session, context)
    return method === 'GET' ? handleGet(session, context) : handlePost(session, context)
  }
}

/** Protocol version 2025-03-26 allows a batch. */
function parseMessages(body: unknown): JSONRPCMessage[] {
  const messages: unknown[] = Array.isArray(body) ? body : [body]
  if (messages.length > 0 && messages.length <= MAX_BATCH_SIZE && messages.every(isSpecType.JSONRPCMessage))
    return messages
  throw new HttpError(
    400,
    `The body must be a JSON-RPC 2.0 message, or a list of at most ${MAX_BATCH_SIZE}.`,
    { code: RpcCode.invalidRequest },
  )
}

/** The event id encodes the request id of the stream's call, so decoding it needs no state. The suffix makes it unique. */
function encodeEventId(id: RequestId): string {
  return `${Buffer.from(JSON.stringify(id)).toString('base64url')}.${randomUUID()}`
}

function decodeEventId(eventId: string | string[] = ''): RequestId | undefined {
  const [encodedId = ''] = String(eventId).split('.')
  return tryParseJson(RequestId, Buffer.from(encodedId, 'base64url').toString())
}
