import { Client } from '@modelcontextprotocol/sdk/client/index.js'
import {
  StreamableHTTPClientTransport,
  type StreamableHTTPReconnectionOptions,
} from '@modelcontextprotocol/sdk/client/streamableHttp.js'
import type { RequestOptions } from '@modelcontextprotocol/sdk/shared/protocol.js'
import type { CallToolResult, ClientCapabilities } from '@modelcontextprotocol/sdk/types.js'

// oxlint-disable-next-line typescript/no-explicit-any -- tests check the shape by asserting on it
export type Json = Record<string, any>

export interface ClientOptions {
  capabilities?: ClientCapabilities
  /** By default the SDK stops reconnecting a closed stream after 2.5 s. */
  reconnectionOptions?: StreamableHTTPReconnectionOptions
}

/** The official SDK's client, with shorthands for tool calls. */
export class TestClient {
  readonly mcp: Client
  readonly transport: StreamableHTTPClientTransport
  readonly token: string

  constructor(
    endpoint: string,
    token: string,
    { capabilities = {}, reconnectionOptions }: ClientOptions = {},
  ) {
    this.token = token
    this.mcp = new Client({ name: 'dsh-sidecar-test', version: '0' }, { capabilities })
    this.transport = new StreamableHTTPClientTransport(new URL(endpoint), {
      requestInit: { headers: { authorization: `Bearer ${token}` } },
      reconnectionOptions,
    })
  }

  async connect(): Promise<this> {
    await this.mcp.connect(this.transport)
    return this
  }

  /** Returns the unparsed MCP result. */
  readonly callRaw = (name: string, args: Json = {}, options?: RequestOptions) =>
    this.mcp.callTool({ name, arguments: args }, undefined, options) as Promise<CallToolResult>

  /** Returns the structured result. Throws on a tool error. */
  readonly call = async (name: string, args?: Json, options?: RequestOptions): Promise<Json> => {
    const result = await this.callRaw(name, args, options)
    if (result.isError) throw new Error(`${name} failed: ${getResultText(result)}`)
    return result.structuredContent ?? JSON.parse(getResultText(result))
  }

  /** Returns the structured fields and `text` of a tool error. Throws if the call succeeds. */
  readonly callError = async (name: string, args?: Json, options?: RequestOptions): Promise<Json> => {
    const result = await this.callRaw(name, args, options)
    if (!result.isError)
      throw new Error(`Expected ${name} to fail, but it returned: ${getResultText(result)}`)
    return { ...(result.structuredContent as Json | undefined), text: getResultText(result) }
  }

  close(): Promise<void> {
    return this.mcp.close()
  }
}

export function getResultText(result: CallToolResult): string {
  return result.content.map((block) => (block.type === 'text' ? block.text : '')).join('\n')
}
