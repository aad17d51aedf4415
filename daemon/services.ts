import { AuditLog } from './auth/audit.ts'
import { DirectoryResolver, resolveRealPath } from './auth/directory-resolver.ts'
import type { TokenRepository } from './auth/token-repository.ts'
import { CatalogCache } from './host/catalog-cache.ts'
import { Host } from './host/host.ts'
import { LiveSessions } from './host/live-sessions.ts'
import { ProjectResolver } from './project/resolver.ts'
import { RepositoryService } from './repositories/service.ts'
import { TaskService } from './tasks/service.ts'
import { listSidecarPaths } from './sandbox/config-checks.ts'
import { SandboxPolicies } from './sandbox/policies.ts'
import { listConfiguredSecrets } from './sandbox/secret-paths.ts'
import { SandboxStorage } from './sandbox/storage.ts'
import { AgentPool } from './sessions/agent-pool.ts'
import { SessionRegistry } from './sessions/registry.ts'
import { SessionService } from './sessions/session-service.ts'
import type { Config } from './config/schema.ts'
import type { Store } from './database/store.ts'
import { TaskEvents } from './tasks/events.ts'
import { TaskDispatcher } from './tasks/dispatcher.ts'
import { TaskEnvironment } from './tasks/environment.ts'
import { TaskExecutor } from './tasks/executor.ts'
import { MergeQueue } from './tasks/merge-queue.ts'
import { ProviderHealth } from './tasks/provider-health.ts'
import { SessionBinder } from './tasks/session-binder.ts'
import { TaskSubmitter } from './tasks/submitter.ts'
import { TurnClient } from './tasks/turn-client.ts'
import type { Logger } from './utils/log.ts'
import { StorageLayout } from './changes/storage-layout.ts'
import { ChangeService } from './changes/change-service.ts'

interface Dependencies {
  home: string
  config: () => Config
  log: Logger
  store: Store
  tokens: TokenRepository
}

/** Constructs the services that the tools use. None of them listens or connects yet. */
export function createServices({ home, config, log, store, tokens }: Dependencies) {
  const events = new TaskEvents(store, log)
  const audit = new AuditLog(store)
  const host = new Host({ home, log, heartbeatMs: () => config().heartbeatMs })
  const directories = new DirectoryResolver(watchPrivatePaths(host, { home, config, store, log }))
  const catalogs = new CatalogCache(host, store, log)
  const liveSessions = new LiveSessions(host)
  const registry = new SessionRegistry(store)
  const agents = new AgentPool({ host, live: liveSessions, registry, config })
  const listAllRoots = () => [
    ...config().workspaceRoots,
    ...tokens.list().flatMap((token) => (token.revokedAt ? [] : (token.roots ?? []))),
  ]
  const sessions = new SessionService({
    home,
    config,
    log,
    host,
    live: liveSessions,
    catalogs,
    registry,
    store,
    roots: listAllRoots,
  })
  const tmpStorageRoot = new StorageLayout(home).getStorageRoot('/tmp')
  const sandboxPolicies = new SandboxPolicies({
    config,
    getHostInfo: () => host.info,
    listAllRoots,
    listSecretPaths: () =>
      [home, tmpStorageRoot, host.info?.dshHome ?? home, ...listConfiguredSecrets(config(), home)].map(
        resolveRealPath,
      ),
  })
  const sandboxStorage = new SandboxStorage({
    home,
    log,
    getMaxCacheBytes: () => config().maxPackageCacheBytes,
    listRunningTasks: () => events.listLocalUnfinished().filter(({ status }) => status === 'running'),
  })
  sandboxStorage.removeOrphans()
  const changes = new ChangeService({ home, store, host, config, log, sandboxPolicies })
  const repositories = new RepositoryService({
    home,
    config,
    store,
    lockOrigin: (directory) => changes.lockOrigin(directory),
  })
  events.on(
    'expired',
    () =>
      void repositories
        .removeUnreferenced()
        .catch((err: unknown) => log.warn({ err }, 'deletion of unused mirrors failed')),
  )
  const projects = new ProjectResolver({ directories, repositories })
  const environment = new TaskEnvironment({
    events,
    repositories,
    config,
    host,
    directories,
    registry,
    changes,
    sandboxPolicies,
    sandboxStorage,
  })
  const turns = new TurnClient({ config, store, host, catalogs, agents, registry, environment })
  const sessionBinder = new SessionBinder({ config, catalogs, projects, registry, sessions, changes })
  const submitter = new TaskSubmitter({ config, audit, events, registry, changes, sessionBinder })
  const mergeQueue = new MergeQueue(changes)
  const providers = new ProviderHealth({ config, host, log })
  const dispatcher = new TaskDispatcher({
    config,
    log,
    host,
    events,
    agents,
    registry,
    changes,
    environment,
    providers,
    createExecutor: (task, options) =>
      new TaskExecutor(
        { config, log, audit, host, events, registry, turns, environment, changes, mergeQueue, providers },
        task,
        options,
      ),
  })
  const listRevokedOwners = () =>
    new Set(tokens.list().flatMap(({ identity, revokedAt }) => (revokedAt === undefined ? [] : identity)))
  const tasks = new TaskService({
    config,
    store,
    audit,
    host,
    events,
    submitter,
    dispatcher,
    providers,
    listRevokedOwners,
  })
  return {
    audit,
    host,
    directories,
    catalogs,
    liveSessions,
    registry,
    agents,
    sessions,
    changes,
    repositories,
    tasks,
    providers,
    dispatcher,
  }
}

/**
 * Returns a getter for the paths where write access would give an agent control of the sidecar or dsh. The
 * paths of dsh are stored, so that they are known while it is disconnected.
 */
function watchPrivatePaths(
  host: Host,
  { home, config, store, log }: Omit<Dependencies, 'tokens'>,
): () => string[] {
  const sidecarPaths = listSidecarPaths(config(), home)
  let dshPaths = (store.readMeta('dshPaths') ?? []) as string[]
  host.on('up', ({ privateDirs }) => {
    const paths = privateDirs.map(resolveRealPath)
    if (paths.join() === dshPaths.join()) return
    dshPaths = paths
    store.writeMeta('dshPaths', paths).catch((err: unknown) => log.warn({ err }, 'could not save dshPaths'))
  })
  return () => [...sidecarPaths, ...dshPaths]
}
