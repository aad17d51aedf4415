// The tables whose rows are replicated as they are: tokens, panel logins and MCP sessions.
import { TokenKind } from '../../auth/token-repository.ts'
import type { Bindings, Store } from '../../database/store.ts'
import type { ClusterOutbox } from './outbox.ts'
import type { RecordKind } from './record.ts'

interface TableOptions {
  name: string
  table: string
  keyColumns: string[]
  /** Selects the replicated rows. `row` stands for one of them. */
  condition?: string
  /** Selects the parent row, without which a row is not imported. */
  selectParent?: string
  /** Adds a placeholder for a missing parent row, whose record follows if it has changed since. */
  insertParent?: string
  /** Called after an import, with the values of `keyColumns`. */
  onImport?: (...key: string[]) => void
}

export interface ImportListeners {
  onTokensChanged: () => void
  onMcpSessionChanged: (sessionId: string) => void
  onSubscriptionChanged: (sessionId: string, uri: string) => void
}

/** These clients use the node's own socket. */
const LOCAL_OWNERS = "('cli', 'stdio')"

function defineTableKind(store: Store, options: TableOptions): RecordKind<Bindings> {
  const {
    name,
    table,
    keyColumns,
    condition = 'TRUE',
    selectParent = 'SELECT 1',
    insertParent,
    onImport,
  } = options
  const buildId = (row: string) => `json_array(${keyColumns.map((column) => `${row}.${column}`).join()})`
  const matchesKey = keyColumns.map((column, index) => `${column} = :id ->> ${index}`).join(' AND ')
  const defineTrigger = (action: string, row: string) => ({
    event: `${action} ON ${table}`,
    id: buildId(row),
    condition: condition.replaceAll('row.', `${row}.`),
  })
  const writeRow = (row: Bindings, id: string) => {
    if (insertParent) store.run(insertParent, row)
    const columns = Object.keys(row)
    const [names, values] = [
      columns.map((column) => `"${column}"`).join(),
      columns.map((column) => `:${column}`).join(),
    ]
    const update = `UPDATE ${table} SET (${names}) = (${values}) WHERE ${matchesKey.replaceAll(':id', ':recordId')}`
    if (store.run(update, { ...row, recordId: id }) === 0 && store.get(selectParent, row))
      store.run(`INSERT INTO ${table} (${names}) VALUES (${values})`, row)
  }
  return {
    name,
    triggers: [
      defineTrigger('INSERT', 'new'),
      defineTrigger('UPDATE', 'new'),
      defineTrigger('DELETE', 'old'),
    ],
    selectInitialIds: `SELECT ${buildId('row')} AS id FROM ${table} AS row WHERE ${condition}`,
    read: (id) => store.get(`SELECT * FROM ${table} WHERE ${matchesKey}`, { id }),
    // A row from before the join is not a change.
    overridesLocalChange: (_record, { deferred }) => deferred === 1,
    write({ id, value }) {
      if (value) writeRow(value, id)
      else store.run(`DELETE FROM ${table} WHERE ${matchesKey}`, { id })
      return () => onImport?.(...(JSON.parse(id) as string[]))
    },
  }
}

/** A revocation wins over any other change. Of two tokens with one name, the one that is published later is renamed. */
function defineTokenKind(
  store: Store,
  outbox: ClusterOutbox,
  getNodeName: () => string,
  onImport: () => void,
): RecordKind<Bindings> {
  const kind = defineTableKind(store, {
    name: 'token',
    table: 'tokens',
    keyColumns: ['identity'],
    condition: 'NOT row.local',
    onImport,
  })
  return {
    ...kind,
    overridesLocalChange: ({ id, value }, { deferred }) =>
      value?.revoked_at != null || (deferred === 1 && kind.read(id)?.revoked_at === null),
    write(record) {
      const renamedTokens = record.value
        ? store.all<{ id: string }>(
            `UPDATE tokens SET name = name || '@' || :node
              WHERE name = :name COLLATE NOCASE AND identity != :identity AND revoked_at IS NULL AND :revoked_at IS NULL AND NOT local
             RETURNING json_array(identity) AS id`,
            { ...record.value, node: getNodeName() },
          )
        : []
      for (const { id } of renamedTokens) outbox.add(kind.name, id)
      return kind.write(record)
    },
  }
}

export function defineTableKinds(
  store: Store,
  outbox: ClusterOutbox,
  getNodeName: () => string,
  listeners: ImportListeners,
): RecordKind[] {
  const tables: TableOptions[] = [
    {
      name: 'login_token',
      table: 'tokens',
      keyColumns: ['hash'],
      condition: `row.local = ${TokenKind.sharedLocal}`,
      onImport: listeners.onTokensChanged,
    },
    { name: 'login_code', table: 'panel_logins', keyColumns: ['hash'] },
    {
      name: 'mcp_session',
      table: 'mcp_sessions',
      keyColumns: ['id'],
      condition: `row.owner NOT IN ${LOCAL_OWNERS}`,
      onImport: listeners.onMcpSessionChanged,
    },
    {
      name: 'mcp_subscription',
      table: 'mcp_subscriptions',
      keyColumns: ['session_id', 'uri'],
      condition: `NOT EXISTS (SELECT 1 FROM mcp_sessions WHERE id = row.session_id AND owner IN ${LOCAL_OWNERS})`,
      insertParent: "INSERT OR IGNORE INTO mcp_sessions VALUES (:session_id, '', '', 0, 0, 0)",
      onImport: listeners.onSubscriptionChanged,
    },
    {
      name: 'mcp_task_completion',
      table: 'mcp_task_completions',
      keyColumns: ['job_id', 'identity'],
      selectParent: 'SELECT 1 FROM jobs WHERE id = :job_id',
    },
  ]
  return [
    defineTokenKind(store, outbox, getNodeName, listeners.onTokensChanged),
    ...tables.map((options) => defineTableKind(store, options)),
  ]
}
