import core from './001-core.ts'
import workspace from './002-workspace.ts'
import mcpSessions from './003-mcp-sessions.ts'
import webhooks from './004-webhooks.ts'
import errorCodes from './005-error-codes.ts'
import changeTrees from './006-change-trees.ts'
import plans from './007-plans.ts'
import cluster from './008-cluster.ts'

/** Append only: a database's `user_version` is the number of migrations that it has applied. */
export const MIGRATIONS: string[] = [
  core,
  workspace,
  mcpSessions,
  webhooks,
  errorCodes,
  changeTrees,
  plans,
  cluster,
]

/** The `ANY` columns that hold results of `Store.encrypt`. Existing rows are encrypted when a key is first set. */
export const ENCRYPTED_COLUMNS: [table: string, column: string][] = [
  ['sessions', 'title'],
  ['jobs', 'title'],
  ['jobs', 'error'],
  ['job_texts', 'value'],
  ['search_texts', 'value'],
  ['changes', 'branch_commit'],
  ['webhook_outbox', 'body'],
]
