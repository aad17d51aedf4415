import type { LogEntry, SessionSettings } from '../../shared/sessions.ts'
import type { Visibility } from '../auth/caller.ts'
import type { Bindings, Store } from '../database/store.ts'
import { updateDigest, type Digest } from './digest.ts'
import { openIndexFile, type IndexFileOptions } from './index-file.ts'
import { isSearchable, buildMatchQuery, toSearchText } from './search.ts'

/** A session's owner, directories and parent. */
export interface Ownership {
  sessionId: string
  owner: string | null
  cwd: string
  workdir: string
  parentSessionId: string | null
  subagent: boolean
  createdAt: number
}

/** Indexing progress of a log, and the dsh process that it was read from. */
interface LogCursor {
  bootId: string | null
  format: number | null
  /** The persisted log revision that the index is known to contain. */
  revision: string | null
  nextSeq: number
  /** Request time of the last read that reached the end of the log; 0 if none has. */
  readAt: number
}

export interface IndexedSession extends Ownership, LogCursor {
  key: number
  settings: SessionSettings
}

/** A contiguous range of a log. A segment with `fromSeq` 0 replaces the indexed log. */
interface LogSegment extends LogCursor {
  fromSeq: number
  settings: SessionSettings
  entries: LogEntry[]
}

export interface SessionFilter {
  visibility: Visibility
  /** Real path of a directory; its subdirectories also match. */
  directory?: string
  words?: string[]
}

export type ListCursor = Pick<Ownership, 'createdAt' | 'sessionId'>

/** An entry's type, prefixed with `empty` for a message or result without text, which most queries exclude. */
export type EntryKind = LogEntry['type'] | `empty ${LogEntry['type']}`

export interface EntryFilter {
  kinds: EntryKind[]
  /** `afterSeq` and `beforeSeq` are exclusive. */
  afterSeq?: number
  beforeSeq?: number
}

type Row = Omit<IndexedSession, 'subagent' | 'settings'> & { subagent: number; settings: string }

const COLUMNS = `key, id AS sessionId, owner, cwd, workdir, parent AS parentSessionId, subagent,
  created_at AS createdAt, boot_id AS bootId, format, revision, next_seq AS nextSeq, read_at AS readAt, settings`
/** The highest seq in a session's id range, which no event uses. */
const TITLE_SEQ = 2 ** 32 - 1
const buildRowId = (seq: string) => `(:key << 32) + CAST(${seq} AS INTEGER)`
const SESSION_ID_RANGE = `BETWEEN ${buildRowId('0')} AND ${buildRowId(String(TITLE_SEQ))}`

/** The tables of `index.db`: a rebuildable cache of dsh's logs. */
export class SessionIndex {
  readonly #options: IndexFileOptions
  /** Replaced by `reset`. */
  store: Store

  constructor(options: IndexFileOptions) {
    this.#options = options
    this.store = openIndexFile(options)
  }

  get(sessionId: string): IndexedSession | undefined {
    return this.#selectSessions('id = :sessionId', { sessionId })[0]
  }

  getDigest(sessionId: string): Digest {
    const row = this.store.get<{ digest: string }>('SELECT digest FROM sessions WHERE id = :sessionId', {
      sessionId,
    })
    return JSON.parse(row?.digest ?? '{}') as Digest
  }

  /** Lists all session ids if `filter` is omitted. */
  listIds(filter?: SessionFilter): string[] {
    const { sql, bindings } = filter ? buildCondition(filter) : { sql: 'true', bindings: {} }
    return this.store
      .all<{ id: string }>(`SELECT id FROM sessions WHERE ${sql}`, bindings)
      .map(({ id }) => id)
  }

  /** Lists sessions newest first. `total` counts the matches across all pages. */
  list(filter: SessionFilter, limit: number, after?: ListCursor): { total: number; rows: IndexedSession[] } {
    const { sql, bindings } = buildCondition(filter)
    const cursorSql = after ? 'AND (created_at, id) < (:createdAt, :sessionId)' : ''
    return {
      total: this.#countRows(`sessions WHERE ${sql}`, bindings),
      rows: this.#selectSessions(`${sql} ${cursorSql} ORDER BY created_at DESC, id DESC LIMIT :limit`, {
        ...bindings,
        createdAt: after?.createdAt ?? null,
        sessionId: after?.sessionId ?? null,
        limit,
      }),
    }
  }

  /** Returns the last `limit` matches, oldest first, and the total match count. */
  listEntries(sessionId: string, filter: EntryFilter, limit: number): { total: number; entries: LogEntry[] } {
    const { kinds, afterSeq = -1, beforeSeq = TITLE_SEQ } = filter
    const bindings = {
      key: this.get(sessionId)?.key ?? 0,
      kinds: JSON.stringify(kinds),
      afterSeq: Math.min(afterSeq, TITLE_SEQ),
      beforeSeq: Math.min(beforeSeq, TITLE_SEQ),
      limit,
    }
    const condition = `kind IN (SELECT value FROM json_each(:kinds))
      AND id > ${buildRowId(':afterSeq')} AND id < ${buildRowId(':beforeSeq')}`
    const rows = this.store.all<{ entry: string }>(
      `SELECT entry FROM entries NOT INDEXED WHERE ${condition} ORDER BY id DESC LIMIT :limit`,
      bindings,
    )
    return {
      total: this.#countRows(`entries INDEXED BY entries_kind WHERE ${condition}`, bindings),
      entries: rows.toReversed().map(({ entry }) => JSON.parse(entry) as LogEntry),
    }
  }

  async setOwnership(ownership: Ownership): Promise<void> {
    await this.store.write(() =>
      this.store.run(
        `INSERT INTO sessions (id, owner, cwd, workdir, parent, subagent, created_at)
         VALUES (:sessionId, :owner, :cwd, :workdir, :parentSessionId, :subagent, :createdAt)
         ON CONFLICT DO UPDATE SET owner = :owner, cwd = :cwd, workdir = :workdir,
           parent = coalesce(:parentSessionId, parent), subagent = max(:subagent, subagent)`,
        { ...ownership, subagent: Number(ownership.subagent) },
      ),
    )
  }

  /** Returns false if `fromSeq` does not continue the indexed log, because the index was rebuilt concurrently. */
  append(sessionId: string, { fromSeq, entries, settings, ...cursor }: LogSegment): Promise<boolean> {
    return this.store.write(() => {
      const session = this.get(sessionId)
      if (!session || (fromSeq !== 0 && fromSeq !== session.nextSeq)) return false
      const { key } = session
      if (fromSeq === 0) this.#deleteEntries(key)
      for (const entry of entries) this.#insertEntry(key, entry)
      if (settings.title !== undefined) this.#insertText(key, TITLE_SEQ, settings.title)
      this.store.run(
        `UPDATE sessions SET boot_id = :bootId, format = :format, revision = :revision, next_seq = :nextSeq,
           read_at = :readAt, settings = :settings, digest = :digest WHERE key = :key`,
        {
          ...cursor,
          key,
          settings: JSON.stringify(fromSeq === 0 ? settings : { ...session.settings, ...settings }),
          digest: JSON.stringify(updateDigest(fromSeq === 0 ? {} : this.getDigest(sessionId), entries)),
        },
      )
      return true
    })
  }

  /** Records that a fully indexed log was current at `readAt`, so that the next read need not query dsh. */
  async markCurrent(sessionId: string, readAt: number): Promise<void> {
    await this.store.write(() =>
      this.store.run(
        'UPDATE sessions SET read_at = max(read_at, :readAt) WHERE id = :sessionId AND read_at > 0',
        { sessionId, readAt },
      ),
    )
  }

  remove(sessionId: string): Promise<void> {
    return this.store.write(() => {
      const key = this.get(sessionId)?.key ?? 0
      this.#deleteEntries(key)
      this.store.run('DELETE FROM sessions WHERE key = :key', { key })
    })
  }

  /** Replaces the index with an empty one. */
  reset(): void {
    this.store.close()
    this.store = openIndexFile(this.#options, { recreate: true })
  }

  close(): void {
    this.store.close()
  }

  #insertEntry(key: number, entry: LogEntry): void {
    const { type, seq, text } = entry
    const isEmpty = (type.endsWith('/message') || type === 'tool/result') && text.trim() === ''
    this.store.run(`INSERT INTO entries (id, kind, entry) VALUES (${buildRowId(':seq')}, :kind, :entry)`, {
      key,
      seq,
      kind: isEmpty ? `empty ${type}` : type,
      entry: JSON.stringify(entry),
    })
    if (!isEmpty && isSearchable(entry)) this.#insertText(key, seq, text)
  }

  #insertText(key: number, seq: number, text: string): void {
    this.store.run(`REPLACE INTO texts (rowid, text) VALUES (${buildRowId(':seq')}, :text)`, {
      key,
      seq,
      text: toSearchText(text),
    })
  }

  #deleteEntries(key: number): void {
    this.store.run(`DELETE FROM entries WHERE id ${SESSION_ID_RANGE}`, { key })
    this.store.run(`DELETE FROM texts WHERE rowid ${SESSION_ID_RANGE}`, { key })
  }

  #countRows(from: string, bindings: Bindings): number {
    return this.store.get<{ count: number }>(`SELECT count(*) AS count FROM ${from}`, bindings)?.count ?? 0
  }

  #selectSessions(where: string, bindings: Bindings): IndexedSession[] {
    return this.store.all<Row>(`SELECT ${COLUMNS} FROM sessions WHERE ${where}`, bindings).map((row) => ({
      ...row,
      subagent: Boolean(row.subagent),
      settings: JSON.parse(row.settings) as SessionSettings,
    }))
  }
}

/** Builds the SQL equivalent of `canSee` combined with the filters. */
function buildCondition({ visibility, directory, words = [] }: SessionFilter) {
  const search = buildMatchQuery(words)
  const bindings: Bindings = { ...search.bindings, owner: visibility.owner }
  const matchDirectories = (name: string, directories: string[]) => {
    const clauses = directories.map((directory, index) => {
      const prefix = directory.replace(/\/$/, '')
      const key = `${name}${index}`
      // `0` follows `/` in ASCII, so the range contains exactly the paths below the directory.
      Object.assign(bindings, { [key]: directory, [`${key}From`]: `${prefix}/`, [`${key}To`]: `${prefix}0` })
      return `cwd = :${key} OR (cwd >= :${key}From AND cwd < :${key}To)`
    })
    return `(${clauses.join(' OR ') || 'false'})`
  }
  const ownedSql = visibility.ownedRoots ? matchDirectories('owned', visibility.ownedRoots) : 'true'
  const conditions = [
    `iif(owner IS NULL, ${matchDirectories('root', visibility.roots)}, owner = coalesce(:owner, owner) AND ${ownedSql})`,
    directory && matchDirectories('under', [directory]),
    search.sql,
  ]
  return { sql: conditions.filter(Boolean).join(' AND '), bindings }
}
