import { Client, StreamableHTTPClientTransport, type ClientOptions } from '@modelcontextprotocol/client'
import { onTestFinished } from 'vitest'
import type { Json } from '../../scripts/harness/client.ts'
import type { Stack } from '../../scripts/harness/stack.ts'

export const PROTOCOL_VERSIONS = ['2025', '2026'] as const
export type ProtocolVersion = (typeof PROTOCOL_VERSIONS)[number]

export interface ConnectOptions extends Pick<ClientOptions, 'capabilities' | 'extensions'> {
  token?: string
  query?: string
}

/** Connects an SDK v2 client, which is closed when the current test finishes. */
export async function connectV2(
  stack: Stack,
  protocolVersion: ProtocolVersion,
  { token = stack.token, query = '', ...options }: ConnectOptions = {},
) {
  const client = new Client(
    { name: 'dsh-sidecar-test', version: '0' },
    { ...options, ...(protocolVersion === '2026' && { versionNegotiation: { mode: 'auto' } }) },
  )
  const transport = new StreamableHTTPClientTransport(new URL(stack.endpoint + query), {
    requestInit: { headers: { authorization: `Bearer ${token}` } },
  })
  await client.connect(transport)
  onTestFinished(() => client.close())
  return client
}

export async function readJson(stack: Stack, uri: string, client = stack.client): Promise<Json> {
  const { contents } = await client.mcp.readResource({ uri })
  return JSON.parse((contents[0] as { text: string }).text)
}

/** Subscribes to `uris`. `notifications` collects each updated URI, and `list` for each list change. */
export async function subscribeToUpdates(
  stack: Stack,
  protocolVersion: ProtocolVersion,
  uris: string[],
  token = stack.token,
) {
  const client = await connectV2(stack, protocolVersion, { token })
  const notifications: string[] = []
  client.setNotificationHandler(
    'notifications/resources/updated',
    ({ params }) => void notifications.push(params.uri),
  )
  client.setNotificationHandler('notifications/resources/list_changed', () => void notifications.push('list'))
  if (protocolVersion === '2026')
    await client.listen({ resourceSubscriptions: uris, resourcesListChanged: true })
  else for (const uri of uris) await client.subscribeResource({ uri })
  return { client, notifications }
}
