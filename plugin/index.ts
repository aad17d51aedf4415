import type { JSONRPCClient } from 'json-rpc-2.0'
import { expandPath, getSidecarHome } from '../shared/home.ts'
import { logWarning } from './dsh/access.ts'
import type { Context } from './dsh/api.ts'
import { PLUGIN_NAME, getRootContext } from './dsh/versions.ts'
import { createRuntime, type PluginRuntime } from './runtime.ts'
import { registerPanelRelay } from './rpc/panel-relay.ts'
import { createRpcServer } from './rpc/rpc-server.ts'
import { listenOnSocket } from './rpc/socket-server.ts'

export const name = PLUGIN_NAME

/** Empty, so that the socket listens while dsh boots and `hello` can report missing services. */
export const inject: string[] = []

/**
 * The runtime is bound to the root context and only the socket to the plugin context, so a plugin reload
 * affects a running task like a daemon restart: it only causes a reconnect.
 */
function getOrCreateRuntime(root: Context, home: string): PluginRuntime {
  const globals = globalThis as Record<symbol, WeakMap<Context, PluginRuntime> | undefined>
  const runtimes = (globals[Symbol.for(PLUGIN_NAME)] ??= new WeakMap())
  const runtime = runtimes.get(root) ?? createRuntime(root, home)
  runtimes.set(root, runtime)
  return runtime
}

async function startServer(
  ctx: Context,
  { home: configuredHome, ...unknownConfig }: Record<string, unknown>,
) {
  if (configuredHome != null && typeof configuredHome !== 'string') {
    throw new Error('"home" on the plugin\'s row must be the path of a directory.')
  }
  const home = configuredHome ? expandPath(configuredHome) : getSidecarHome()
  const root = getRootContext(ctx)
  const runtime = getOrCreateRuntime(root, home)
  runtime.unknownConfigKeys = Object.keys(unknownConfig)
  if (runtime.unknownConfigKeys.length > 0) {
    logWarning(
      `Ignoring ${runtime.unknownConfigKeys.join(', ')} on the plugin's row. Settings belong in ${home}/config.yml.`,
    )
  }
  let bootPromise: Promise<unknown> | undefined
  const waitForBoot = () => (bootPromise ??= Promise.allSettled([root.get('loader')?.await()]))
  let daemonClient: JSONRPCClient | undefined
  registerPanelRelay(ctx, () => daemonClient)
  const rpcServer = createRpcServer(runtime.handlers, waitForBoot)
  return listenOnSocket(home, rpcServer, runtime.notifications, (client) => (daemonClient = client))
}

export function apply(ctx: Context, config?: Record<string, unknown> | null): void {
  // By default SIGUSR1 opens Node's inspector port, through which an agent could escape its sandbox.
  if (process.listenerCount('SIGUSR1') === 0) process.on('SIGUSR1', () => {})
  ctx.effect(() => {
    const serverPromise = startServer(ctx, config ?? {}).catch(logWarning)
    return () => serverPromise.then((stop) => stop?.()).catch(logWarning)
  })
}
