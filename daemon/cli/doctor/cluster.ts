import { describeConnectionFix } from '../../cluster/postgres/connection-url.ts'
import { ClusterDatabase, type DatabaseUnavailableError } from '../../cluster/postgres/database.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { formatCount } from '../../utils/text.ts'
import {
  createFailure,
  createNote,
  createPass,
  createWarning,
  type CheckContext,
  type Finding,
} from './finding.ts'

const createDatabaseFailure = (reason: string) =>
  createFailure(
    `The database is unavailable (${reason}), so no shared task starts or finishes.`,
    describeConnectionFix(reason),
  )

/** A node that has never joined does not start without the database, so this needs no daemon. */
async function checkConnection(databaseUrl: string): Promise<Finding> {
  const database = new ClusterDatabase(databaseUrl)
  return database.pool
    .query('SELECT 1')
    .then(
      () => createPass('the database accepts connections'),
      ({ reason }: DatabaseUnavailableError) => createDatabaseFailure(reason),
    )
    .finally(() => database.close())
}

export async function checkCluster({ config, status }: CheckContext): Promise<Finding[]> {
  if (!status) return config.clusterDatabaseUrl ? [await checkConnection(config.clusterDatabaseUrl)] : []
  const { cluster, version } = status
  if (!cluster)
    return config.clusterDatabaseUrl === undefined
      ? []
      : [createWarning('The daemon was started without clusterDatabaseUrl.', 'Restart it.')]
  if (cluster.databaseProblem !== undefined) return [createDatabaseFailure(cluster.databaseProblem)]
  const findings = cluster.nodes.flatMap(({ name, state, version: nodeVersion, hasOtherRepositories }) => [
    state === 'down' &&
      createWarning(
        `Node ${name} is down.`,
        `Start it. If it is gone, run: ${formatCliCommand(`cluster remove ${name}`)}`,
      ),
    state === 'dsh_down' && createWarning(`The dsh of node ${name} is down.`, 'Run doctor on that node.'),
    state === 'draining' &&
      createNote(`Node ${name} takes no new tasks.`, `Run: ${formatCliCommand(`cluster resume ${name}`)}`),
    nodeVersion !== undefined &&
      nodeVersion !== version &&
      createNote(`Node ${name} runs ${nodeVersion}, and this one ${version}.`, 'Finish the upgrade.'),
    hasOtherRepositories === true &&
      createWarning(
        `Node ${name} has other allowedRepositories, so a task can fail on one node and run on another.`,
        'Give every node the same list.',
      ),
  ])
  return [
    createPass(`this is node ${cluster.node}, of ${formatCount(cluster.nodes.length, 'node')}`),
    ...findings.filter((finding) => finding !== false),
  ]
}
