import { randomUUID } from 'node:crypto'
import { addAbortListener } from 'node:events'
import { setTimeout as sleep } from 'node:timers/promises'
import {
  createJSONRPCErrorResponse,
  JSONRPCClient,
  JSONRPCServer,
  JSONRPCServerAndClient,
  type JSONRPCErrorException,
} from 'json-rpc-2.0'
import { AppError, type ErrorCode, type MessagePart } from '../../../shared/errors.ts'
import { coalesceCalls } from '../../utils/coalesce.ts'
import type { Logger } from '../../utils/log.ts'
import type { ClusterLink } from '../link.ts'
import type { NodeDirectory } from '../node-directory.ts'
import { buildNotification, type ClusterDatabase } from '../postgres/database.ts'

/** For a call whose caller does not end it. It exceeds the wait for the fetch of a repository. */
const CALL_TIMEOUT_MS = 55_000
const RESEND_DELAY_MS = 500
const MESSAGE_TOPIC = 'message:'

interface ErrorData {
  code: ErrorCode
  messageParts: MessagePart[]
  details: object
}

export class NodeUnavailableError extends AppError {
  constructor(node: string, consequence = 'Nothing was changed.') {
    super(
      'unavailable',
      `This call needs the node ${node}, which is not responding. ${consequence} Try again later, and tell the operator if it persists.`,
    )
  }
}

/** A method that other nodes can call. `signal` aborts when the caller stops waiting. */
export interface PeerMethod<Params, Result> {
  name: string
  handle(params: Params, signal: AbortSignal): Result | Promise<Result>
}

interface Dependencies {
  log: Logger
  database: ClusterDatabase
  link: ClusterLink
  nodes: NodeDirectory
}

/**
 * JSON-RPC between nodes, through the `messages` table. Nodes therefore need no route to each other, and the
 * database's login and TLS authenticate and protect each call.
 */
export class PeerChannel {
  readonly #dependencies: Dependencies
  readonly #rpc: JSONRPCServerAndClient<void, string>
  readonly #outgoingCalls = new Set<{ node: string; bootId: unknown; reject: (error: AppError) => void }>()
  readonly #incomingCalls = new Map<string, AbortController>()

  constructor(dependencies: Dependencies) {
    const { link, nodes, log } = (this.#dependencies = dependencies)
    const server = new JSONRPCServer({ errorListener: () => {} })
    server.mapErrorToJSONRPCErrorResponse = (id, err: unknown) => {
      if (!(err instanceof AppError)) log.error({ err }, 'a call from another node failed')
      const { code, messageParts, details, message } =
        err instanceof AppError
          ? err
          : new AppError(
              'internal_error',
              `The call failed on node ${link.nodeName}, whose log has the cause.`,
            )
      return createJSONRPCErrorResponse(id, 1, message, { code, messageParts, details } satisfies ErrorData)
    }
    server.addMethod('abort', ({ callId }: { callId: string }) => this.#incomingCalls.get(callId)?.abort())
    const client = new JSONRPCClient<string>((message, node) => this.#sendMessage(node, message), randomUUID)
    this.#rpc = new JSONRPCServerAndClient(server, client)
    const receiveMessages = () =>
      void this.receiveMessages().catch((err: unknown) => log.debug({ err }, 'messages were not read'))
    link.on('topic', (topic) => topic === MESSAGE_TOPIC + link.nodeName && receiveMessages())
    link.on('available', receiveMessages).on('unavailable', () => this.#rejectLostCalls())
    nodes.on('refreshed', () => this.#rejectLostCalls())
  }

  /** Serves `method`, and returns a function that calls it on another node. */
  register<Params, Result>(method: PeerMethod<Params, Result>) {
    this.#rpc.addMethod(method.name, async ({ callId, params }: { callId: string; params: Params }) => {
      const controller = new AbortController()
      this.#incomingCalls.set(callId, controller)
      try {
        return (await method.handle(params, controller.signal)) ?? null
      } finally {
        this.#incomingCalls.delete(callId)
      }
    })
    return (node: string, params: Params, signal?: AbortSignal) =>
      this.#call(node, method.name, params, signal) as Promise<Result>
  }

  async removeOldMessages(): Promise<void> {
    await this.#dependencies.database.pool.query(
      "DELETE FROM dsh_sidecar.messages WHERE sent_at < now() - interval '5 minutes'",
    )
  }

  async #call(node: string, method: string, params: unknown, signal?: AbortSignal): Promise<unknown> {
    const { link, nodes } = this.#dependencies
    link.requireAvailable()
    if (!nodes.isResponding(node) || node === link.nodeName) throw new NodeUnavailableError(node)
    const callId = randomUUID()
    const loss = Promise.withResolvers<never>()
    const call = { node, bootId: nodes.find(node)?.bootId, reject: loss.reject }
    this.#outgoingCalls.add(call)
    const response = this.#rpc.requestAdvanced(
      { jsonrpc: '2.0', id: callId, method, params: { callId, params } },
      node,
    )
    using _abortListener = addAbortListener(signal ?? AbortSignal.timeout(CALL_TIMEOUT_MS), () => {
      this.#rpc.notify('abort', { callId }, node)
      loss.reject(
        new AppError(
          'unavailable',
          `The call ended before node ${node} responded. It may have taken effect.`,
        ),
      )
    })
    try {
      const { result, error } = await Promise.race([response, loss.promise])
      if (!error) return result
      const data = (error as JSONRPCErrorException).data as ErrorData | undefined
      throw data
        ? new AppError(data.code, data.messageParts, data.details)
        : new AppError('unavailable', error.message)
    } finally {
      this.#outgoingCalls.delete(call)
      // Releases the client's entry for a call that got no response.
      this.#rpc.client.receive({ jsonrpc: '2.0', id: callId, result: null })
    }
  }

  /** A response is repeated after a failure, for as long as its caller can be waiting. A request is sent once. */
  async #sendMessage(recipient: string, message: object): Promise<void> {
    const { database, link } = this.#dependencies
    const deadline = 'method' in message ? 0 : Date.now() + link.responseTimeoutMs
    for (; ; await sleep(RESEND_DELAY_MS, undefined, { ref: false })) {
      try {
        await database.pool.query(
          `INSERT INTO dsh_sidecar.messages (sender, recipient, body) VALUES ($1, $2, $3)
           RETURNING ${buildNotification(`'${MESSAGE_TOPIC}' || recipient`)}`,
          [link.nodeName, recipient, database.encodeJson(message)],
        )
        return
      } catch (error) {
        if (Date.now() >= deadline || link.isClosed) throw error
      }
    }
  }

  /** A request that has waited while this node was down is not run: its caller has reported a failure. */
  readonly receiveMessages = coalesceCalls(async () => {
    const { database, link, log } = this.#dependencies
    const rows = await database.pool.query<{ sender: string; body: Buffer; ageMs: number }>(
      `WITH received AS (DELETE FROM dsh_sidecar.messages WHERE recipient = $1 RETURNING *)
       SELECT sender, body, extract(epoch FROM now() - sent_at)::float8 * 1000 AS "ageMs" FROM received ORDER BY id`,
      [link.nodeName],
    )
    for (const { sender, body, ageMs } of rows) {
      const message = database.decodeJson(body) as { id?: string; method?: string }
      const isExpired =
        message.method !== undefined && message.id !== undefined && ageMs > link.responseTimeoutMs / 2
      const handling = isExpired
        ? this.#sendMessage(
            sender,
            createJSONRPCErrorResponse(
              message.id ?? null,
              1,
              new NodeUnavailableError(link.nodeName).message,
            ),
          )
        : this.#rpc.receiveAndSend(message, undefined, sender)
      handling.catch((err: unknown) =>
        log.warn({ err, node: sender }, 'a response to another node was not sent'),
      )
    }
  })

  #rejectLostCalls(): void {
    const { nodes } = this.#dependencies
    for (const { node, bootId, reject } of this.#outgoingCalls)
      if (!nodes.isResponding(node) || nodes.find(node)?.bootId !== bootId)
        reject(new NodeUnavailableError(node, 'The call may have taken effect.'))
  }
}
