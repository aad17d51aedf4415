import type { Store } from '../database/store.ts'

/** A work tree of a mirror. It is the `cwd` of a token's tasks with one `repository` and `ref`. */
export interface RemoteOrigin {
  directory: string
  address: string
  ref: string
  /** Null until a fetch has succeeded. */
  fetchedCommit: string | null
  /** Null before the first checkout, and during one. */
  checkedOutCommit: string | null
}

const COLUMNS =
  'directory, address, ref, fetched_commit AS fetchedCommit, checked_out_commit AS checkedOutCommit'

/** The `remote_origins` table. Call writes inside `Store.write`. */
export class OriginRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  find(directory: string): RemoteOrigin | undefined {
    return this.#store.get(`SELECT ${COLUMNS} FROM remote_origins WHERE directory = :directory`, {
      directory,
    })
  }

  /** Adds the row if it is missing, and marks it as used. Without `fetchedCommit`, keeps the last one. */
  upsert({ directory, address, ref }: Omit<RemoteOrigin, `${string}Commit`>, fetchedCommit?: string): void {
    this.#store.run(
      `INSERT INTO remote_origins (directory, address, ref, fetched_commit, used_at)
       VALUES (:directory, :address, :ref, :fetchedCommit, :now)
       ON CONFLICT DO UPDATE SET address = :address, fetched_commit = coalesce(:fetchedCommit, fetched_commit), used_at = :now`,
      { directory, address, ref, fetchedCommit: fetchedCommit ?? null, now: Date.now() },
    )
  }

  setCheckedOutCommit(directory: string, commit: string | null): void {
    const sql = 'UPDATE remote_origins SET checked_out_commit = :commit WHERE directory = :directory'
    this.#store.run(sql, { directory, commit })
  }

  /** Lists the directories that no task or clone refers to, and that were last used before `time`. */
  listUnreferenced(time: number): string[] {
    const sql = `SELECT directory FROM remote_origins WHERE used_at < :time
      AND directory NOT IN (SELECT origin FROM clones) AND directory NOT IN (SELECT cwd FROM jobs)`
    return this.#store.all<{ directory: string }>(sql, { time }).map(({ directory }) => directory)
  }

  /** Whether a row other than that of `directory` is below `parent`. */
  hasSibling(directory: string, parent: string): boolean {
    const sql =
      "SELECT 1 FROM remote_origins WHERE directory != :directory AND instr(directory, :parent || '/') = 1"
    return this.#store.get(sql, { directory, parent }) !== undefined
  }

  remove(directory: string): void {
    this.#store.run('DELETE FROM remote_origins WHERE directory = :directory', { directory })
  }
}
