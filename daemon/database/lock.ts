import { mkdirSync } from 'node:fs'
import { dirname } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { getErrorMessage } from '../../shared/errors.ts'
import { createErrorWithFix } from '../utils/errors.ts'
import { SqliteCode, getSqliteCode } from './sqlite.ts'

/** Prevents garbage collection of a connection, which would release its lock. */
const activeLocks = new Set<DatabaseSync>()

/**
 * Acquires a lock that is released at process exit. Returns a function that releases it, or undefined if
 * another process holds it. No other code in this process may open `path`: closing any descriptor of it
 * releases the lock.
 */
export function tryLock(path: string): (() => void) | undefined {
  let db: DatabaseSync | undefined
  try {
    mkdirSync(dirname(path), { recursive: true, mode: 0o700 })
    db = new DatabaseSync(path)
    db.exec('PRAGMA journal_mode = MEMORY; BEGIN EXCLUSIVE')
  } catch (error) {
    db?.close()
    if (getSqliteCode(error) === SqliteCode.busy) return undefined
    throw createErrorWithFix(
      `Cannot lock ${path} (${getErrorMessage(error)}).`,
      "Check the directory's permissions.",
      'unavailable',
    )
  }
  activeLocks.add(db)
  return () => {
    if (activeLocks.delete(db)) db.close()
  }
}
