// Joins a node to the cluster: creates the schema, checks compatibility, and registers the node's name.
import { randomBytes, randomUUID } from 'node:crypto'
import { hostname } from 'node:os'
import { LOCAL_NODE, type Config } from '../config/schema.ts'
import { Cipher } from '../database/cipher.ts'
import type { Store } from '../database/store.ts'
import { createErrorWithFix } from '../utils/errors.ts'
import { formatCliCommand } from '../utils/package.ts'
import type { ClusterDatabase, Connection } from './postgres/database.ts'
import { CLUSTER_PROTOCOL, SCHEMA } from './postgres/schema.ts'

/** The store's record of its node. `clusterId` is set by the first successful join. */
export interface Membership {
  nodeId: string
  name: string
  clusterId?: string
}

interface ClusterRow {
  id: string
  protocol: number
  salt: string
  keyCheck: Buffer | null
}

const META_KEY = 'cluster'

export const readMembership = (store: Store) => store.readMeta(META_KEY) as Membership | undefined
export const writeMembership = (store: Store, membership: Membership) => store.writeMeta(META_KEY, membership)

/** Sets `database.cipher`. Throws `conflict` if this node must not join. Any earlier process of the node is fenced off. */
export function registerNode(
  database: ClusterDatabase,
  config: Config,
  { nodeId, clusterId }: Membership,
  bootId: string,
): Promise<Required<Membership>> {
  return database.runLocked(async (transaction) => {
    const cluster = await loadCluster(transaction, config, clusterId)
    if (cluster.protocol !== CLUSTER_PROTOCOL)
      throw createErrorWithFix(
        `The cluster uses protocol ${cluster.protocol}, and this version of dsh-sidecar uses ${CLUSTER_PROTOCOL}, so it did not join.`,
        'Install the version that the other nodes run; `cluster status` on one of them shows it.',
        'conflict',
      )
    database.cipher = loadCipher(cluster, config.queuePersistKey)
    const [node] = await transaction.query<{ name: string }>(
      'UPDATE dsh_sidecar.nodes SET boot_id = $2, seen_at = now() WHERE id = $1 RETURNING name',
      [nodeId, bootId],
    )
    if (!node && clusterId !== undefined) throw createRemovedError()
    const name = node?.name ?? (await insertNode(transaction, config, nodeId, bootId))
    return { nodeId, name, clusterId: cluster.id }
  })
}

export const createRemovedError = () =>
  createErrorWithFix(
    'This node was removed from the cluster, or a copy of its home has started elsewhere.',
    'Give it a new home (DSH_SIDECAR_HOME) to join again. Without clusterDatabaseUrl it runs alone, and resumes the tasks that the cluster has failed.',
    'conflict',
  )

async function loadCluster(
  transaction: Connection,
  config: Config,
  expectedId: string | undefined,
): Promise<ClusterRow> {
  const [table] = await transaction.query<{ name: string | null }>(
    "SELECT to_regclass('dsh_sidecar.cluster') AS name",
  )
  if (!table?.name && expectedId === undefined) {
    const salt = randomBytes(16).toString('base64')
    const keyCheck = config.queuePersistKey && new Cipher(config.queuePersistKey, salt).encrypt('')
    await transaction.executeSql(SCHEMA)
    await transaction.query('INSERT INTO dsh_sidecar.cluster VALUES ($1, $2, $3, $4)', [
      randomUUID(),
      CLUSTER_PROTOCOL,
      salt,
      keyCheck,
    ])
  }
  const [cluster] =
    table?.name || expectedId === undefined
      ? await transaction.query<ClusterRow>('SELECT *, key_check AS "keyCheck" FROM dsh_sidecar.cluster')
      : []
  if (cluster && (expectedId ?? cluster.id) === cluster.id) return cluster
  throw createErrorWithFix(
    'This node belongs to another cluster than the one in clusterDatabaseUrl.',
    'Correct the URL, or restore that database. To move the node, start it once without clusterDatabaseUrl.',
    'conflict',
  )
}

function loadCipher({ salt, keyCheck }: ClusterRow, key: string | undefined): Cipher | undefined {
  const createError = (cause: string) =>
    createErrorWithFix(
      `${cause}, so it did not join.`,
      'Give every node the same queuePersistKey.',
      'conflict',
    )
  if (key === undefined && keyCheck === null) return undefined
  if (key === undefined) throw createError('The cluster is encrypted, and this node has no queuePersistKey')
  if (keyCheck === null)
    throw createError('The cluster was created without a queuePersistKey, and this node has one')
  const cipher = new Cipher(key, salt)
  try {
    cipher.decrypt(keyCheck)
  } catch {
    throw createError("This node's queuePersistKey is not that of the cluster")
  }
  return cipher
}

/** A default name that is taken gets a number. */
async function insertNode(
  transaction: Connection,
  { clusterNodeName }: Config,
  nodeId: string,
  bootId: string,
): Promise<string> {
  const rows = await transaction.query<{ name: string }>('SELECT name FROM dsh_sidecar.nodes')
  const usedNames = new Set([LOCAL_NODE, ...rows.map(({ name }) => name)])
  if (clusterNodeName !== undefined && usedNames.has(clusterNodeName))
    throw createErrorWithFix(
      `The cluster has a node named ${clusterNodeName} already.`,
      `Choose another clusterNodeName. If that node is gone, run on another one: ${formatCliCommand(`cluster remove ${clusterNodeName}`)}`,
      'conflict',
    )
  const baseName = clusterNodeName ?? /[a-z\d][\w-]{0,50}/.exec(hostname().toLowerCase())?.[0] ?? 'node'
  let name = baseName
  for (let number = 2; usedNames.has(name); number++) name = `${baseName}-${number}`
  await transaction.query('INSERT INTO dsh_sidecar.nodes (name, id, boot_id) VALUES ($1, $2, $3)', [
    name,
    nodeId,
    bootId,
  ])
  return name
}
