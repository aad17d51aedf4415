import {
  LATEST_PROTOCOL_VERSION,
  McpServer,
  Server,
  SUPPORTED_PROTOCOL_VERSIONS,
  type ServerContext,
} from '@modelcontextprotocol/server'
import { TasksExtension } from '@modelcontextprotocol/server/ext/tasks'
import { NAME, VERSION } from '../utils/package.ts'
import { buildInstructions } from '../tools/guide.ts'
import { selectTools } from '../tools/index.ts'
import type { Invoke } from '../tools/invoke.ts'
import { describeResource, isTemplate, resources } from '../resources/index.ts'
import { completeArgument, listResources } from '../resources/list.ts'
import { readResource } from '../resources/read.ts'
import type { Config } from '../config/schema.ts'
import { getPeer, type Peer } from './peer.ts'
import { promptListings, renderMcpPrompt } from './prompts.ts'
import type { McpSessions } from './sessions.ts'
import { createTaskStore } from './task-store.ts'
import { callTool } from './tool-call.ts'
import { buildToolListing } from './tool-list.ts'
import { mapErrors } from './wire.ts'

const SERVER_INFO = { name: NAME, version: VERSION }
const CAPABILITIES = {
  tools: {},
  resources: { subscribe: true, listChanged: true },
  prompts: {},
  completions: {},
  // The SDK handles `logging/setLevel`. The daemon's log is for the operator, and is never sent to clients.
  logging: {},
}

const resourceTemplates = resources
  .filter(isTemplate)
  .map((resource) => ({ uriTemplate: resource.uri, ...describeResource(resource) }))

const getCaller = (context: ServerContext) => getPeer(context).requestContext.request.caller

/** Registers the methods of every protocol version. Handlers read all client state from the request. */
function addCommonMethods(
  server: Server,
  config: () => Config,
  invoke: Invoke,
  extension?: TasksExtension,
): void {
  server.registerCapabilities(CAPABILITIES)
  server.setRequestHandler('tools/list', (_request, context) => {
    const { toolset } = getPeer(context).requestContext.request
    return { tools: selectTools(config(), toolset).map((tool) => buildToolListing(tool, toolset)) }
  })
  server.setRequestHandler('tools/call', ({ params }, context) =>
    mapErrors(() => callTool(params, context, { invoke, config: config(), extension })),
  )
  server.setRequestHandler('resources/list', ({ params }, context) =>
    mapErrors(() => invoke(listResources, params, getCaller(context))),
  )
  server.setRequestHandler('resources/templates/list', () => ({ resourceTemplates }))
  server.setRequestHandler('resources/read', ({ params }, context) =>
    mapErrors(async () => ({ contents: [await readResource(invoke, params.uri, getCaller(context))] })),
  )
  server.setRequestHandler('completion/complete', ({ params }, context) =>
    mapErrors(async () => ({
      completion: await invoke(completeArgument, params.argument, getCaller(context)),
    })),
  )
  server.setRequestHandler('prompts/list', () => ({ prompts: promptListings }))
  server.setRequestHandler('prompts/get', ({ params }) =>
    mapErrors(() => renderMcpPrompt(params.name, params.arguments)),
  )
}

/** Creates the server for one request of protocol version 2026-07-28. Only `McpServer` installs extensions. */
export function createStatelessServer(config: () => Config, invoke: Invoke, peer: Peer): McpServer {
  const extension = new TasksExtension(createTaskStore(invoke, peer))
  const mcpServer = new McpServer(SERVER_INFO, {
    instructions: buildInstructions(config()),
    extensions: [extension],
  })
  addCommonMethods(mcpServer.server, config, invoke, extension)
  return mcpServer
}

/** Creates the server for all sessions of the 2025 protocol versions. */
export function createStatefulServer(config: () => Config, invoke: Invoke, sessions: McpSessions): Server {
  const server = new Server(SERVER_INFO)
  addCommonMethods(server, config, invoke)
  // The SDK's handler would share one client's details among all sessions, and never update `instructions`.
  server.setRequestHandler('initialize', ({ params: { protocolVersion: requested } }) => ({
    protocolVersion: SUPPORTED_PROTOCOL_VERSIONS.includes(requested) ? requested : LATEST_PROTOCOL_VERSION,
    capabilities: CAPABILITIES,
    serverInfo: SERVER_INFO,
    instructions: buildInstructions(config()),
  }))
  for (const method of ['resources/subscribe', 'resources/unsubscribe'] as const) {
    server.setRequestHandler(method, async ({ params: { uri } }, context) => {
      const { session } = getPeer(context)
      if (!session) return {}
      if (method === 'resources/unsubscribe') session.subscriber.remove(uri)
      else await mapErrors(() => session.subscriber.add(uri, getCaller(context)))
      await sessions.saveSubscription(session, uri)
      return {}
    })
  }
  return server
}
