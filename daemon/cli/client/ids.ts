// Resolves id prefixes with index range scans. Reads the `jobs` and `sessions` tables directly, not through
// the daemon or its repositories, because the daemon may be down.
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { getSidecarHome } from '../../../shared/home.ts'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { quoteValue } from '../../utils/parse.ts'
import type { Task } from '../../tasks/task.ts'
import { readStorePath } from '../store-access.ts'

const MAX_MATCHES = 4

export const buildPrefixQuery = (table: 'jobs' | 'sessions') =>
  `SELECT id FROM ${table} WHERE id >= :start AND id < :start || char(0x10ffff) ORDER BY id LIMIT ${MAX_MATCHES + 1}`

function queryRows<Row>(path: string, sql: string, bindings: Record<string, string>): Row[] {
  if (!existsSync(path)) return []
  using db = new DatabaseSync(path, { readOnly: true, timeout: 5000 })
  return db.prepare(sql).all(bindings) as Row[]
}

let storePath: string | undefined
const getStoreFile = () => (storePath ??= readStorePath(getSidecarHome()))

const queryIds = (path: string, table: 'jobs' | 'sessions', prefix: string) =>
  queryRows<{ id: string }>(path, buildPrefixQuery(table), { start: prefix }).map(({ id }) => id)

/** Returns the id that equals or uniquely starts with `input`, ignoring case. Errors suggest `listCommand`. */
export function selectUniqueId(
  kind: string,
  input: string,
  findIds: (prefix: string) => string[],
  listCommand: string,
): string {
  const prefix = input.trim()
  const variants = [...new Set([prefix, prefix.toLowerCase()])]
  const ids = prefix === '' ? [] : [...new Set(variants.flatMap(findIds))]
  const id = ids.length === 1 ? ids[0] : ids.find((candidate) => variants.includes(candidate))
  if (id !== undefined) return id
  if (ids.length === 0) {
    throw new AppError(
      'not_found',
      `No ${kind} has an id that starts with ${quoteValue(prefix)}. See: ${formatCliCommand(listCommand)}`,
    )
  }
  const matches = [...ids.slice(0, MAX_MATCHES), ...(ids.length > MAX_MATCHES ? ['…'] : [])].join(', ')
  throw new AppError(
    'invalid_input',
    `${quoteValue(prefix)} matches more than one ${kind} (${matches}). Use a longer prefix.`,
  )
}

const findTaskIds = (prefix: string) => queryIds(getStoreFile(), 'jobs', prefix)

export const resolveTaskId = (input: string) => selectUniqueId('task', input, findTaskIds, 'tasks')

/** Reads the task fields that tool results omit. */
export function readTask(id: string) {
  return queryRows<Pick<Task, 'sessionId' | 'cwd' | 'startedAt' | 'finishedAt'> & { isolated: number }>(
    getStoreFile(),
    `SELECT session_id AS sessionId, cwd, started_at AS startedAt, finished_at AS finishedAt, workdir != cwd AS isolated
       FROM jobs WHERE id = :id`,
    { id },
  )[0]
}

/** Also resolves a task id to its session. An unknown full id is returned for the daemon to resolve. */
export function resolveSessionId(input: string): string {
  const isFullId = /[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/i.test(input.trim())
  // The store has only sessions that the daemon created. Those that users created are in the index.
  const paths = [getStoreFile(), join(getSidecarHome(), 'index.db')]
  const findIds = (prefix: string) => {
    const ids = [...paths.flatMap((path) => queryIds(path, 'sessions', prefix)), ...findTaskIds(prefix)]
    return isFullId && ids.length === 0 && prefix === prefix.toLowerCase() ? [prefix] : ids
  }
  const id = selectUniqueId('session or task', input, findIds, 'sessions')
  return readTask(id)?.sessionId ?? id
}
