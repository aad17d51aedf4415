import { Client } from '@modelcontextprotocol/sdk/client/index.js'
import { McpError, ResourceUpdatedNotificationSchema, type Tool } from '@modelcontextprotocol/sdk/types.js'
import { z } from 'zod'
import {
  AppError,
  ErrorCode,
  MESSAGE_PARTS_KEY,
  renderMessage,
  type MessagePart,
} from '../../../shared/errors.ts'
import { NAME, VERSION } from '../../utils/package.ts'
import { MAX_TIMER_MS } from '../../utils/timers.ts'
import type { ToolResults } from './tool-results.ts'
import { getCliName } from './cli-names.ts'
import { DaemonConnection, type ConnectionOptions } from './connection.ts'
import { DaemonTransport } from './transport.ts'

/** Disables the SDK's request timeout. `DaemonConnection` detects an unresponsive daemon itself. */
const NO_TIMEOUT = { timeout: MAX_TIMER_MS }

const ErrorFields = z.looseObject({ error: z.string(), errorCode: ErrorCode.catch('operation_failed') })

/** The inverse of `getErrorFields`. `message` replaces the text in `fields.error`. */
function parseErrorFields(fields: unknown, message?: string): AppError {
  const { error, errorCode, ...details } = ErrorFields.parse(fields)
  return new AppError(errorCode, message ?? error, details)
}

function throwAppError(error: unknown): never {
  if (!(error instanceof McpError)) throw error
  // An error that the SDK itself raises has no error fields in `data`.
  throw parseErrorFields({ error: error.message, ...(error.data as object | undefined) })
}

export type DaemonClient = ReturnType<typeof createDaemonClient>

const createDaemonClient = (connection: DaemonConnection, client: Client) => ({
  connection,

  /** Like `callTool`, but error messages name CLI commands and flags instead of tools and arguments. */
  call<Name extends keyof ToolResults>(name: Name, args?: object): Promise<ToolResults[Name]> {
    return this.callTool(name, args, getCliName) as Promise<ToolResults[Name]>
  },

  /** Throws a tool error as an `AppError`. */
  async callTool(name: string, args: object = {}, renderName?: typeof getCliName): Promise<object> {
    const result = await client
      .callTool({ name, arguments: { ...args } }, undefined, NO_TIMEOUT)
      .catch(throwAppError)
    if (!result.isError) return result.structuredContent as object
    const parts = result._meta?.[MESSAGE_PARTS_KEY] as MessagePart[] | undefined
    throw parseErrorFields(result.structuredContent, parts && renderMessage(parts, renderName))
  },

  pollTask(taskId: string) {
    return this.call('task_wait', { taskId, timeoutMs: 0, detail: 'full' })
  },

  async listTools(): Promise<Tool[]> {
    return (await client.listTools().catch(throwAppError)).tools
  },

  /** Yields immediately, then whenever one of `uris` may have changed. Pending changes are coalesced. */
  async *watchResources(uris: string[]): AsyncGenerator<void> {
    let nextChange = Promise.withResolvers<AppError | void>()
    const notifyChange = (failure?: AppError) => nextChange.resolve(failure)
    client.setNotificationHandler(ResourceUpdatedNotificationSchema, () => notifyChange())
    // Notifications are lost while the stream is disconnected.
    connection.on('open', notifyChange).on('failure', notifyChange)
    try {
      await Promise.all(uris.map((uri) => client.subscribeResource({ uri }, NO_TIMEOUT))).catch(throwAppError)
      for (;;) {
        nextChange = Promise.withResolvers()
        yield
        const failure = await nextChange.promise
        if (failure) throw failure
      }
    } finally {
      connection.off('open', notifyChange).off('failure', notifyChange)
    }
  },
})

export async function withDaemonClient<T>(
  action: (sidecar: DaemonClient) => Promise<T>,
  options?: ConnectionOptions,
): Promise<T> {
  const connection = await new DaemonConnection('cli', options).open()
  const client = new Client({ name: NAME, version: VERSION })
  try {
    await client.connect(new DaemonTransport(connection, { toolset: 'all' }), NO_TIMEOUT).catch(throwAppError)
    return await action(createDaemonClient(connection, client))
  } finally {
    await client.close()
  }
}

export const fetchStatus = () => withDaemonClient((sidecar) => sidecar.call('dsh_status'))
