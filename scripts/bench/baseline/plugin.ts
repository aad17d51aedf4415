// The baseline: an MCP server inside dsh, on the SDK's default transport. It has token authentication but no
// store, queue or other guard, and uses the cheapest dsh API for each tool.
import { randomUUID } from 'node:crypto'
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import { json } from 'node:stream/consumers'
import { McpServer } from '@modelcontextprotocol/sdk/server/mcp.js'
import { StreamableHTTPServerTransport } from '@modelcontextprotocol/sdk/server/streamableHttp.js'
import { isInitializeRequest } from '@modelcontextprotocol/sdk/types.js'
import type { Context } from '../../../plugin/dsh/api.ts'
import { createTools } from './tools.ts'

export const name = 'baseline'
export const inject = ['agents', 'agentPresets', 'sessions', 'sessionPersistence', 'workspaceRegistry']

export function apply(ctx: Context, { port, token }: { port: number; token: string }): void {
  const tools = createTools(ctx)
  const transports = new Map<unknown, StreamableHTTPServerTransport>()

  async function openSession() {
    const server = new McpServer({ name, version: '0' })
    for (const [toolName, { input, handler }] of Object.entries(tools)) {
      server.registerTool(toolName, { inputSchema: input }, async (args: object) => ({
        content: [{ type: 'text', text: JSON.stringify(await handler(args as never)) }],
      }))
    }
    const transport: StreamableHTTPServerTransport = new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      enableJsonResponse: true,
      onsessioninitialized: (id) => void transports.set(id, transport),
    })
    await server.connect(transport)
    return transport
  }

  async function handleRequest(request: IncomingMessage, response: ServerResponse) {
    if (request.headers.authorization !== `Bearer ${token}`) return void response.writeHead(401).end()
    const body = await json(request)
    const transport = isInitializeRequest(body)
      ? await openSession()
      : transports.get(request.headers['mcp-session-id'])
    if (transport) await transport.handleRequest(request, response, body)
    else response.writeHead(404).end()
  }

  ctx.effect(() => {
    const httpServer = createServer((request, response) => {
      handleRequest(request, response).catch(() => response.destroy())
    })
    httpServer.keepAliveTimeout = 0
    httpServer.listen({ port, host: '127.0.0.1', backlog: 4096 })
    return () => httpServer.close().closeAllConnections()
  })
}
