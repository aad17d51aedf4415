import type { Logger } from './utils/log.ts'
import type { Cluster } from './cluster/cluster.ts'
import type { Config } from './config/schema.ts'
import type { Store } from './database/store.ts'
import type { createServices } from './services.ts'
import type { McpSessions } from './mcp/sessions.ts'

/** The daemon's long-lived objects. A component picks the ones that it uses. */
export interface DaemonDependencies extends Omit<ReturnType<typeof createServices>, 'dispatcher'> {
  config: () => Config
  log: Logger
  startedAt: number
  store: Store
  getListenerStatus: () => { listening: boolean; endpoint: string }
  /** Undefined unless `clusterDatabaseUrl` is set. */
  cluster: Cluster | undefined
  listConnections: McpSessions['listConnections']
}
