import type { Invoke } from '../tools/invoke.ts'
import type { ResourceChanges } from '../resources/changes.ts'
import { createStatefulHandler } from './stateful-handler.ts'
import { createStatelessHandler, isStatelessRequest } from './stateless-handler.ts'
import type { IncomingRequest } from './request-context.ts'
import { createRequestTracker } from './request-tracker.ts'
import { createStatefulServer, createStatelessServer } from './server.ts'
import { McpSessions } from './sessions.ts'
import { Subscriber } from './subscriber.ts'
import { isRecord } from './wire.ts'
import type { DaemonDependencies } from '../dependencies.ts'

interface McpEndpointDeps extends Pick<
  DaemonDependencies,
  'config' | 'log' | 'store' | 'startedAt' | 'cluster'
> {
  invoke: Invoke
  resourceChanges: ResourceChanges
}

export type McpEndpoint = ReturnType<typeof createMcpEndpoint>

/** Serves `/mcp` in every protocol version. It is independent of the address, so sessions survive a rebind. */
export function createMcpEndpoint({ invoke, resourceChanges, ...deps }: McpEndpointDeps) {
  const { config, log } = deps
  const openContext = createRequestTracker()
  const subscriberDeps = { config, invoke, resourceChanges, countsByOwner: new Map<string, number>() }
  const createSubscriber = (owner: string) => new Subscriber(owner, subscriberDeps)
  const onChange = () => resourceChanges.emit('clients')
  const sessions = new McpSessions({ ...deps, createSubscriber, onChange })
  const serveStateful = createStatefulHandler(
    createStatefulServer(config, invoke, sessions),
    sessions,
    deps.cluster,
  )
  const serveStateless = createStatelessHandler(
    (peer) => createStatelessServer(config, invoke, peer),
    createSubscriber,
    log,
  )

  return {
    /** Writes the response. It throws only before the first write, and throws `HttpError` for a client error. */
    serve(request: IncomingRequest): Promise<void> {
      const params = isRecord(request.body) && request.body.params
      // Some clients send `arguments: null`, which the SDK would reject.
      if (isRecord(params) && params.arguments === null) delete params.arguments
      const context = openContext(request)
      return isStatelessRequest(request) ? serveStateless(context) : serveStateful(context)
    },
    listConnections: () => sessions.listConnections(),
    close: () => sessions.close(),
  }
}
