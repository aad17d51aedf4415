import { randomUUID } from 'node:crypto'
import { EventEmitter } from 'node:events'
import type { NodeState } from '../../shared/panel.ts'
import { AppError } from '../../shared/errors.ts'
import type { Config } from '../config/schema.ts'
import type { LiveStatus } from '../tasks/cluster-port.ts'
import { quoteValue } from '../utils/parse.ts'
import { coalesceCalls } from '../utils/coalesce.ts'
import type { ClusterLink } from './link.ts'
import { createRemovedError } from './membership.ts'
import { buildNotification, type ClusterDatabase, type Connection } from './postgres/database.ts'

export const NODES_TOPIC = 'nodes'

/** What a node publishes about itself with its heartbeat. */
export interface NodeReport {
  version: string
  isHostUp: boolean
  slots: number
  roots: string[]
  allowedRepositories: string[]
  /** By task id, for its running tasks. */
  tasks: Record<string, LiveStatus>
}

export interface NodeEntry {
  name: string
  bootId: string | null
  isDraining: boolean
  /** By this node's clock, in epoch ms. `readyAt` is the last time at which its dsh was connected. */
  seenAt: number
  readyAt: number
  reportId: string | null
  report?: NodeReport
}

type Row = Omit<NodeEntry, 'report' | 'seenAt' | 'readyAt'> & {
  report: Buffer | null
  seenAgeMs: number
  readyAgeMs: number
}

interface Dependencies {
  config: () => Config
  database: ClusterDatabase
  link: ClusterLink
  buildReport: () => NodeReport
}

/** The `nodes` table, and this node's copy of it. Ages come from the database's clock, so clock skew has no effect. */
export class NodeDirectory extends EventEmitter<{ refreshed: []; taskChanged: [taskId: string] }> {
  readonly #dependencies: Dependencies
  #nodes = new Map<string, NodeEntry>()
  #sentReport = ''

  constructor(dependencies: Dependencies) {
    super()
    this.#dependencies = dependencies
  }

  /** Sorted by name. */
  list(): NodeEntry[] {
    return [...this.#nodes.values()]
  }

  listOthers(): NodeEntry[] {
    return this.list().filter(({ name }) => name !== this.#dependencies.link.nodeName)
  }

  find(name: string): NodeEntry | undefined {
    return this.#nodes.get(name)
  }

  require(name: string): NodeEntry {
    const node = this.find(name)
    if (node) return node
    this.#dependencies.link.requireAvailable()
    const names = [...this.#nodes.keys()].join(', ')
    throw new AppError(
      'not_found',
      `The cluster has no node named ${quoteValue(name)}. Its nodes are ${names}.`,
    )
  }

  isResponding(name: string): boolean {
    const { link } = this.#dependencies
    const node = this.find(name)
    return link.isAvailable && node?.bootId != null && Date.now() - node.seenAt < link.responseTimeoutMs
  }

  /** Whether the tasks that prefer the node `name` keep waiting for it. */
  isAccepting(name: string): boolean {
    const { link, config } = this.#dependencies
    const node = this.find(name)
    if (!node || node.isDraining) return false
    return !link.canDetectLoss || Date.now() - node.readyAt < config().clusterNodeTimeoutMs
  }

  getState({ name, isDraining, report }: NodeEntry): NodeState {
    if (!this.isResponding(name)) return this.#dependencies.link.isAvailable ? 'down' : 'unknown'
    if (isDraining) return 'draining'
    return report?.isHostUp ? 'ready' : 'dsh_down'
  }

  /** Writes the report only if it has changed. With `shouldNotify`, the other nodes read it at once. */
  async sendHeartbeat(connection: Connection, { shouldNotify = false } = {}): Promise<void> {
    const { database, link, buildReport } = this.#dependencies
    const report = buildReport()
    const json = JSON.stringify(report)
    const isChanged = json !== this.#sentReport
    const rows = await connection.query(
      `UPDATE dsh_sidecar.nodes
          SET seen_at = now(), ready_at = CASE WHEN $3 THEN now() ELSE ready_at END,
              report = coalesce($4, report), report_id = coalesce($5, report_id)
        WHERE name = $1 AND boot_id = $2 RETURNING ${shouldNotify ? buildNotification(`'${NODES_TOPIC}'`) : 'name'}`,
      [
        link.nodeName,
        link.bootId,
        report.isHostUp,
        ...(isChanged ? [database.encodeJson(report), randomUUID()] : [null, null]),
      ],
    )
    if (rows.length === 0) throw createRemovedError()
    this.#sentReport = json
  }

  readonly refresh = coalesceCalls(async () => {
    const { database } = this.#dependencies
    const rows = await database.pool.query<Row>(
      `SELECT name, boot_id AS "bootId", draining AS "isDraining", report_id AS "reportId",
              extract(epoch FROM now() - seen_at)::float8 * 1000 AS "seenAgeMs",
              extract(epoch FROM now() - ready_at)::float8 * 1000 AS "readyAgeMs",
              CASE WHEN report_id <> ALL ($1::uuid[]) THEN report END AS report
         FROM dsh_sidecar.nodes ORDER BY name`,
      [this.list().flatMap(({ reportId }) => reportId ?? [])],
    )
    const previous = this.#nodes
    const toEntry = ({ seenAgeMs, readyAgeMs, report, ...row }: Row): NodeEntry => ({
      ...row,
      seenAt: Math.round(Date.now() - seenAgeMs),
      readyAt: Math.round(Date.now() - readyAgeMs),
      report: report ? (database.decodeJson(report) as NodeReport) : previous.get(row.name)?.report,
    })
    this.#nodes = new Map(rows.map((row) => [row.name, toEntry(row)]))
    for (const { name, report } of this.listOthers())
      this.#emitTaskChanges(previous.get(name)?.report, report)
    this.emit('refreshed')
  })

  async setDraining(name: string, isDraining: boolean): Promise<void> {
    await this.#updateNodes('UPDATE dsh_sidecar.nodes SET draining = $2 WHERE name = $1', [name, isDraining])
    await this.refresh()
  }

  /** Lets the other nodes fail their calls to this one at once. */
  markStopped(): Promise<void> {
    const { nodeName, bootId } = this.#dependencies.link
    return this.#updateNodes('UPDATE dsh_sidecar.nodes SET boot_id = NULL WHERE name = $1 AND boot_id = $2', [
      nodeName,
      bootId,
    ])
  }

  async remove(name: string): Promise<void> {
    await this.#updateNodes('DELETE FROM dsh_sidecar.nodes WHERE name = $1', [name])
    await this.refresh()
  }

  async #updateNodes(sql: string, values: unknown[]): Promise<void> {
    await this.#dependencies.database.pool.query(
      `${sql} RETURNING ${buildNotification(`'${NODES_TOPIC}'`)}`,
      values,
    )
  }

  #emitTaskChanges(before: NodeReport | undefined, after: NodeReport | undefined): void {
    if (before === after) return
    for (const [id, status] of Object.entries(after?.tasks ?? {}))
      if (JSON.stringify(status) !== JSON.stringify(before?.tasks[id])) this.emit('taskChanged', id)
  }
}
