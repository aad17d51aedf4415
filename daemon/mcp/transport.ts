import { randomUUID } from 'node:crypto'
import type {
  JSONRPCMessage,
  JSONRPCRequest,
  JSONRPCResponse,
  Transport,
  TransportSendOptions,
} from '@modelcontextprotocol/server'
import type { RequestContext } from './request-context.ts'
import { toAuthInfo } from './peer.ts'
import type { McpSession } from './sessions.ts'
import { isRecord, RpcCode, type RequestId } from './wire.ts'

interface PendingCall {
  /** The request, with the client's id. */
  request: JSONRPCRequest
  session: McpSession
  context: RequestContext
  controller: AbortController
  /** Called with the response, or with undefined after a cancellation. */
  resolve: (response?: object) => void
}

/**
 * Multiplexes all sessions onto one SDK server, and writes directly to each HTTP response. Incoming requests
 * get new ids, so the server holds no session state, and a stored session needs no re-initialization.
 */
export class SessionTransport implements Transport {
  onmessage: Transport['onmessage']
  #lastId = 0
  readonly #calls = new Map<RequestId, PendingCall>()
  /** Server-to-client requests. Their ids are random, so a response from before a restart matches none. */
  readonly #serverRequests = new Map<RequestId, { id: RequestId; call: PendingCall }>()

  async start(): Promise<void> {}

  async close(): Promise<void> {}

  /** Resolves to the response, or to undefined if the client cancels first. */
  request(
    message: JSONRPCRequest,
    session: McpSession,
    context: RequestContext,
  ): Promise<object | undefined> {
    return new Promise((resolve) => {
      const id = ++this.#lastId
      const controller = new AbortController()
      this.#calls.set(id, { request: message, session, context, controller, resolve })
      this.onmessage?.(
        { ...message, id },
        { authInfo: toAuthInfo({ requestContext: context, session, cancelled: controller.signal }) },
      )
    })
  }

  /** Returns false if the call has completed, or is not that session's on this node. */
  cancel(session: McpSession, id: unknown): boolean {
    const calls = [...this.#calls.values()].filter(
      (call) => call.session === session && call.request.id === id,
    )
    for (const call of calls) {
      call.controller.abort()
      call.resolve()
    }
    return calls.length > 0
  }

  /** Handles a client's response to a server-to-client request. Returns false if none matches. */
  respond(session: McpSession, message: JSONRPCMessage & { id: RequestId }): boolean {
    const request = this.#serverRequests.get(message.id)
    if (request?.call.session !== session) return false
    this.onmessage?.({ ...message, id: request.id })
    return true
  }

  async send(message: JSONRPCMessage, options?: TransportSendOptions): Promise<void> {
    if (!('method' in message)) return this.#completeCall(message)
    const call = this.#calls.get(options?.relatedRequestId ?? '')
    if (!call || call.controller.signal.aborted) return
    if ('id' in message) {
      const id = randomUUID()
      this.#serverRequests.set(id, { id: message.id, call })
      call.context.send({ ...message, id })
    } else if (message.method === 'notifications/cancelled') {
      const [requestId] =
        [...this.#serverRequests].find(([, { id }]) => id === message.params?.requestId) ?? []
      call.context.send({ ...message, params: { ...message.params, requestId } })
    } else {
      call.context.send(message)
    }
  }

  #completeCall(message: JSONRPCResponse): void {
    const { id = '' } = message
    const call = this.#calls.get(id)
    this.#calls.delete(id)
    for (const [key, request] of this.#serverRequests)
      if (request.call === call) this.#serverRequests.delete(key)
    call?.resolve({ ...restoreNotFoundCode(message, call.request), id: call.request.id })
  }
}

/** The 2025 protocol versions specify -32002 for an unknown resource, which the SDK replaces with -32602. */
function restoreNotFoundCode(response: JSONRPCResponse, { method }: JSONRPCRequest): JSONRPCResponse {
  if (!('error' in response) || !method.startsWith('resources/')) return response
  const { error } = response
  if (!isRecord(error.data) || error.data.errorCode !== 'not_found') return response
  // `data` has no `uri`, because the SDK's client would then discard its other fields.
  return { ...response, error: { ...error, code: RpcCode.resourceNotFound } }
}
