import { join } from 'node:path'
import { getControlSocketPath } from '../shared/home.ts'
import { Authenticator } from './auth/authenticator.ts'
import { TokenRepository } from './auth/token-repository.ts'
import { AppError } from '../shared/errors.ts'
import { createLogger } from './utils/log.ts'
import { relocateStorage } from './changes/relocation.ts'
import { describeUnknownData } from './changes/unknown-data.ts'
import { Cluster } from './cluster/cluster.ts'
import { leaveCluster } from './cluster/departure.ts'
import { resources } from './resources/index.ts'
import { tools } from './tools/index.ts'
import { getStorePath, type ConfigOptions } from './config/load.ts'
import { Config } from './config/schema.ts'
import { Settings } from './config/settings.ts'
import { getActivatedFd } from './http/listen.ts'
import { Listener } from './http/listener.ts'
import { createMcpEndpoint, type McpEndpoint } from './mcp/endpoint.ts'
import { createMetrics } from './metrics/metrics.ts'
import { createPanelService } from './panel/service.ts'
import { ResourceChanges } from './resources/changes.ts'
import { validateSandboxConfig } from './sandbox/config-checks.ts'
import { createServices } from './services.ts'
import { loadReceivers } from './webhooks/receivers.ts'
import { createWebhookService } from './webhooks/service.ts'
import { tryLock } from './database/lock.ts'
import { openStoreWithKey } from './database/open.ts'
import { stopForbiddenTasks } from './tasks/authorization.ts'
import { startRetention } from './tasks/retention.ts'
import { createInvoke } from './tools/invoke.ts'
import type { DaemonDependencies } from './dependencies.ts'

export type Daemon = Awaited<ReturnType<typeof startDaemon>>

/** Constructs and starts the daemon. If a component fails to start, the earlier ones are disposed. */
export async function startDaemon(options: ConfigOptions) {
  const { home } = options
  const settings = new Settings(options)
  const config = settings.getConfig
  validateSandboxConfig(config(), home)
  const log = createLogger(config().logLevel)
  await using stack = new AsyncDisposableStack()

  const storePath = getStorePath(home, config())
  stack.defer(acquireLock(join(home, 'daemon.lock'), `the home ${home}`, 'DSH_SIDECAR_HOME'))
  stack.defer(acquireLock(`${storePath}.lock`, `the store ${storePath}`, 'queuePersistPath'))
  const store = stack.adopt(openStoreWithKey(storePath, config().queuePersistKey), (db) => db.close())
  const previousRoots = await relocateStorage(home, store)
  if (previousRoots.length > 0)
    log.info({ previousRoots }, 'the home was moved or copied; paths were updated')
  const unknownData = describeUnknownData(home, store)
  if (unknownData) log.warn(`${unknownData.message} ${unknownData.fix}`)
  const { clusterDatabaseUrl } = config()
  if (clusterDatabaseUrl === undefined && (await leaveCluster(store)))
    log.warn('clusterDatabaseUrl is not set, so this node has left its cluster')
  const tokens = new TokenRepository(store, home)
  const authenticator = stack.adopt(new Authenticator(tokens, config, home), (auth) => auth.close())

  const { dispatcher, ...services } = createServices({ home, config, log, store, tokens })
  const { host, tasks, sessions, audit, changes } = services
  const cluster =
    clusterDatabaseUrl === undefined
      ? undefined
      : new Cluster({ ...services, config, log, store }, clusterDatabaseUrl)
  const dependencies: DaemonDependencies = {
    ...services,
    cluster,
    config,
    log,
    store,
    startedAt: Date.now(),
    getListenerStatus: () => ({ listening: listener.listening, endpoint: listener.endpoint }),
    listConnections: () => mcp.listConnections(),
  }
  stack.defer(() => cluster?.close())
  stack.defer(() => sessions.close())
  stack.defer(() => host.stop())
  stack.defer(() => dispatcher.close())
  stack.defer(startRetention({ config, log, store, events: tasks.events, changes }))

  // Metrics and webhooks subscribe to task events, so they are constructed before any task can finish.
  let receivers = loadReceivers(config(), home)
  const countBacklog = (): Map<string, number> => webhooks.countBacklog()
  const { scrapeMetrics, recordDelivery } = createMetrics({ ...dependencies, countBacklog })
  const webhooks = createWebhookService({ ...dependencies, recordDelivery })
  stack.defer(webhooks.stopWorkers)
  webhooks.setReceivers(receivers)

  const onTokensChanged = () => {
    tasks
      .cancelRevoked()
      .catch((err: unknown) => log.error({ err }, 'could not cancel the tasks of a revoked token'))
    sessions.rescanIfRootsChanged()
  }
  authenticator.on('tokensChanged', onTokensChanged)
  onTokensChanged()
  const enforceConfig = () =>
    stopForbiddenTasks(dependencies).catch((err: unknown) =>
      log.error({ err }, 'could not stop the tasks that the config forbids'),
    )
  await enforceConfig()

  const invoke = createInvoke(dependencies)
  const resourceChanges = new ResourceChanges(dependencies)
  const mcp: McpEndpoint = createMcpEndpoint({ ...dependencies, invoke, resourceChanges })
  stack.defer(() => mcp.close())
  const panel = createPanelService({
    ...dependencies,
    home,
    settings,
    tokens,
    authenticator,
    invoke,
    applyConfig,
  })
  if (cluster) {
    cluster.router.serveOperations(invoke, [
      ...tools.map((tool) => [`tool ${tool.name}`, tool] as const),
      ...resources.map(
        (resource) => [`resource ${resource.uri}`, { ...resource, name: resource.uri }] as const,
      ),
      ...panel.operations.entries().map(([name, operation]) => [`panel ${name}`, operation] as const),
    ])
    cluster
      .on('claimable', () => dispatcher.fillSlots())
      .on('tokensChanged', () => authenticator.revalidateTokens())
    await cluster.start()
  }
  const listenerDeps = { config, log, host, cluster, invoke, authenticator, mcp, panel, scrapeMetrics }
  const listener: Listener = new Listener(listenerDeps, getActivatedFd())
  const controlListener = new Listener(listenerDeps)
  stack.defer(async () => {
    await Promise.all([listener.close(), controlListener.close()])
  })
  await listener.apply(config())
  await controlListener.apply(Config.parse({ listenSocket: getControlSocketPath(home) }))

  /** Calls `persist` after the listener has applied the new config. If it throws, the listener is rolled back. */
  async function applyConfig(panelValues?: object, persist?: () => void) {
    const changedKeys = await settings.reloadConfig(async (nextConfig) => {
      validateSandboxConfig(nextConfig, home)
      receivers = loadReceivers(nextConfig, home)
      await listener.apply(nextConfig)
      try {
        persist?.()
      } catch (error) {
        await listener.apply(config())
        throw error
      }
    }, panelValues)
    log.level = config().logLevel
    authenticator.revalidateTokens()
    dispatcher.fillSlots()
    resourceChanges.notifyAll()
    webhooks.setReceivers(receivers)
    await enforceConfig()
    return changedKeys
  }
  host.start()

  const disposables = stack.move()
  return {
    /** The endpoint at startup. Undefined if the MCP listener is disabled. */
    endpoint: listener.listening ? listener.endpoint : undefined,
    startupConfig: config(),
    tokens,
    /** Reloads the config and the certificates. On failure it rejects, and the previous ones stay in effect. */
    async reload() {
      const changedKeys = await applyConfig()
      log.info({ keys: changedKeys }, 'config reloaded')
      await audit.record('operator', 'reload', { keys: changedKeys })
    },
    /** Running tasks continue in dsh, and are recovered at the next start. */
    close: () => disposables.disposeAsync(),
  }
}

function acquireLock(path: string, description: string, setting: string): () => void {
  const release = tryLock(path)
  if (release) return release
  throw new AppError(
    'conflict',
    `Another dsh-sidecar is already running on ${description}. Stop it, or give this one its own ${setting}.`,
  )
}
