import { rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import type { Logger } from '../utils/log.ts'
import { SqliteCode, getSqliteCode } from '../database/sqlite.ts'
import { Store } from '../database/store.ts'

/** Increment on any change to the tables or their JSON. The index is then rebuilt, never migrated. */
const SCHEMA_VERSION = 1

const SCHEMA = `
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

CREATE TABLE sessions (
  key        INTEGER PRIMARY KEY,
  id         TEXT NOT NULL UNIQUE,
  owner      TEXT,
  cwd        TEXT NOT NULL,
  workdir    TEXT NOT NULL,
  parent     TEXT,
  subagent   INTEGER NOT NULL,
  created_at INTEGER NOT NULL,
  boot_id    TEXT,
  format     INTEGER,
  revision   TEXT,
  next_seq   INTEGER NOT NULL DEFAULT 0,
  read_at    INTEGER NOT NULL DEFAULT 0,
  settings   TEXT NOT NULL DEFAULT '{}',
  digest     TEXT NOT NULL DEFAULT '{}'
) STRICT;
CREATE INDEX sessions_newest ON sessions (created_at, id, owner, cwd);

-- An id is (the session's key << 32) + seq, so that each log is one range.
CREATE TABLE entries (id INTEGER PRIMARY KEY, kind TEXT NOT NULL, entry TEXT NOT NULL) STRICT;
CREATE INDEX entries_kind ON entries (kind);

CREATE VIRTUAL TABLE texts USING fts5 (
  text, content = '', contentless_delete = 1, tokenize = 'trigram case_sensitive 1'
);
CREATE VIRTUAL TABLE trigrams USING fts5vocab (texts, instance);

PRAGMA user_version = ${SCHEMA_VERSION};
`

export interface IndexFileOptions {
  home: string
  /** Writes no conversation data to disk, and deletes any existing index file. */
  inMemory: boolean
  log: Logger
}

/** Opens `index.db`. Recreates an unusable file, and falls back to an in-memory database if that fails. */
export function openIndexFile({ home, inMemory, log }: IndexFileOptions, { recreate = false } = {}): Store {
  const path = join(home, 'index.db')
  if (!recreate && !inMemory) {
    try {
      return openDatabase(path)
    } catch (err) {
      log.warn({ err }, 'the session index cannot be used, and is being rebuilt')
    }
  }
  try {
    removeIndexFile(home)
    if (!inMemory) return openDatabase(path)
  } catch (err) {
    log.error({ err }, `cannot replace ${path}; the session index stays in memory until the next start`)
  }
  return openDatabase(':memory:')
}

export function removeIndexFile(home: string): void {
  for (const suffix of ['', '-wal', '-shm']) rmSync(join(home, `index.db${suffix}`), { force: true })
}

/** SQLite does not detect corruption inside a value; it causes a SyntaxError when the JSON is parsed. */
export function isCorruptionError(error: unknown): boolean {
  const code = getSqliteCode(error)
  return code === SqliteCode.corrupt || code === SqliteCode.notADatabase || error instanceof SyntaxError
}

function openDatabase(path: string): Store {
  // The WAL file inherits the database file's mode.
  if (path !== ':memory:') writeFileSync(path, '', { flag: 'a', mode: 0o600 })
  const db = new DatabaseSync(path)
  try {
    db.exec(`PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             PRAGMA journal_size_limit = 16777216; PRAGMA temp_store = MEMORY`)
    if (db.prepare('PRAGMA schema_version').get()?.schema_version === 0) db.exec(`BEGIN; ${SCHEMA} COMMIT`)
    if (db.prepare('PRAGMA user_version').get()?.user_version !== SCHEMA_VERSION)
      throw new Error(`index.db user_version is not ${SCHEMA_VERSION}`)
    return new Store(db)
  } catch (error) {
    db.close()
    throw error
  }
}
