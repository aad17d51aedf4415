import { randomBytes } from 'node:crypto'
import { chmodSync, existsSync, mkdirSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { dirname } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { AppError, getErrno, getErrorMessage } from '../../shared/errors.ts'
import { createErrorWithFix } from '../utils/errors.ts'
import { Cipher } from './cipher.ts'
import { MIGRATIONS, ENCRYPTED_COLUMNS } from './migrations/index.ts'
import { SqliteCode, getSqliteCode } from './sqlite.ts'
import { Store } from './store.ts'

/** "dshs", in the file header. Distinguishes this database from those of other applications. */
const APPLICATION_ID = 0x64736873
const BUSY_TIMEOUT_MS = 5000

interface EncryptionMetadata {
  salt: string
  /** A ciphertext that decrypts only with the correct key. */
  check: string
}

/** Opens the store for commands that read no task text, such as `token`. The daemon may be running. */
export function openStore(path: string): Store {
  return translateOpenErrors(path, () => {
    inspectDatabase(path)
    return new Store(openDatabase(path))
  })
}

/** Opens the store for the daemon. Rejects a wrong `key`, corruption or a newer schema before any write. */
export function openStoreWithKey(path: string, key: string | undefined): Store {
  return translateOpenErrors(path, () => {
    const cipher = inspectDatabase(path, (db) => {
      const checkResult = String(db.prepare('PRAGMA quick_check(1)').get()?.quick_check)
      if (checkResult !== 'ok') throw createCorruptionError(path, checkResult.replace(/\s+/g, ' '))
      return loadCipher(db, path, key)
    })
    const db = openDatabase(path)
    const store = new Store(db, cipher ?? (key === undefined ? undefined : encryptStore(db, key)))
    // Removes plaintext from free pages and the WAL. After a crash or a full disk, the next start repeats it.
    if (store.readMeta('needsScrub'))
      db.exec("VACUUM; PRAGMA wal_checkpoint(TRUNCATE); DELETE FROM meta WHERE key = 'needsScrub'")
    return store
  })
}

/** Writes a consistent copy to `target`, whether or not the daemon is running. Encrypted text stays encrypted. */
export function backupStore(path: string, target: string): void {
  if (!existsSync(path))
    throw new AppError('not_found', `There is no store at ${path} yet, so nothing to back up.`)
  try {
    writeFileSync(target, '', { mode: 0o600, flag: 'wx' })
  } catch (error) {
    const cause = getErrno(error) === 'EEXIST' ? 'it already exists' : getErrno(error)
    throw createErrorWithFix(
      `Cannot write ${target} (${cause}).`,
      'Specify a new file in a writable directory.',
    )
  }
  try {
    using db = new DatabaseSync(path, { readOnly: true, timeout: BUSY_TIMEOUT_MS })
    db.prepare('VACUUM INTO ?').run(target)
  } catch (error) {
    rmSync(target)
    throw createErrorWithFix(
      `The backup failed (${getErrorMessage(error)}).`,
      `Check the free disk space at ${target}, then try again.`,
      'operation_failed',
    )
  }
}

/** Validates an existing database and calls `inspect`, on a read-only connection that cannot even checkpoint. */
function inspectDatabase<T>(path: string, inspect?: (db: DatabaseSync) => T): T | undefined {
  if (!existsSync(path)) return undefined
  using db = new DatabaseSync(path, { readOnly: true, timeout: BUSY_TIMEOUT_MS })
  if (readPragma(db, 'schema_version') === 0) return undefined
  if (readPragma(db, 'application_id') !== APPLICATION_ID) {
    throw createErrorWithFix(
      `${path} is another application's database.`,
      'Set queuePersistPath to a new file.',
    )
  }
  const version = readPragma(db, 'user_version')
  if (version > MIGRATIONS.length) {
    throw createErrorWithFix(
      `${path} was written by a newer dsh-sidecar (schema ${version}; this one reads up to ${MIGRATIONS.length}), and was not modified.`,
      'Upgrade dsh-sidecar.',
    )
  }
  return inspect?.(db)
}

function openDatabase(path: string): DatabaseSync {
  mkdirSync(dirname(path), { recursive: true, mode: 0o700 })
  const db = new DatabaseSync(path, { timeout: BUSY_TIMEOUT_MS })
  // Before the first write, since SQLite gives its WAL the mode of the database.
  if (statSync(path).size === 0) chmodSync(path, 0o600)
  db.exec('PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216')
  if (readPragma(db, 'user_version') < MIGRATIONS.length) {
    db.exec('BEGIN IMMEDIATE')
    for (const migration of MIGRATIONS.slice(readPragma(db, 'user_version'))) db.exec(migration)
    db.exec(`PRAGMA user_version = ${MIGRATIONS.length}; PRAGMA application_id = ${APPLICATION_ID}; COMMIT`)
  }
  return db
}

function loadCipher(db: DatabaseSync, path: string, key: string | undefined): Cipher | undefined {
  const metadata = new Store(db).readMeta('seal') as EncryptionMetadata | undefined
  if (!metadata) return undefined
  const fix = 'The store was not modified. Set queuePersistKey to the passphrase that encrypted it.'
  if (key === undefined) throw createErrorWithFix(`${path} is encrypted, and no queuePersistKey is set.`, fix)
  const cipher = new Cipher(key, metadata.salt)
  try {
    cipher.decrypt(Buffer.from(metadata.check, 'base64'))
  } catch {
    throw createErrorWithFix(`The queuePersistKey is the wrong key for ${path}.`, fix)
  }
  return cipher
}

/** Encrypts the existing rows. */
function encryptStore(db: DatabaseSync, key: string): Cipher {
  const salt = randomBytes(16).toString('base64')
  const cipher = new Cipher(key, salt)
  const metadata: EncryptionMetadata = { salt, check: cipher.encrypt('').toString('base64') }
  db.function('encrypt', (text) => cipher.encrypt(String(text)))
  db.exec('BEGIN IMMEDIATE')
  for (const [table, column] of ENCRYPTED_COLUMNS) {
    db.exec(`UPDATE ${table} SET ${column} = encrypt(${column}) WHERE typeof(${column}) = 'text'`)
  }
  db.prepare("INSERT INTO meta (key, value) VALUES ('seal', ?)").run(JSON.stringify(metadata))
  db.exec("INSERT INTO meta (key, value) VALUES ('needsScrub', 'true'); COMMIT")
  return cipher
}

function readPragma(db: DatabaseSync, name: string): number {
  return Number(db.prepare(`PRAGMA ${name}`).get()?.[name])
}

function createCorruptionError(path: string, cause: string): AppError {
  return createErrorWithFix(
    `${path} is corrupt, or is not a dsh-sidecar store (${cause}). It was not modified.`,
    'Restore a backup, or move the file to start with an empty store.',
  )
}

function translateOpenErrors<T>(path: string, open: () => T): T {
  try {
    return open()
  } catch (error) {
    const code = getSqliteCode(error)
    if (code === SqliteCode.corrupt || code === SqliteCode.notADatabase)
      throw createCorruptionError(path, getErrorMessage(error))
    if (error instanceof AppError) throw error
    throw createErrorWithFix(
      `Cannot open ${path} (${getErrorMessage(error)}).`,
      'Check its permissions and the free disk space.',
      'unavailable',
    )
  }
}
