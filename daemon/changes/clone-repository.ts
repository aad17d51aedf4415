import { basename, join } from 'node:path'
import type { Store } from '../database/store.ts'
import type { TreePair } from '../git-helper/trees.ts'

/** The recorded states of a clone's working directory. The clone's store has all their objects. */
export interface CloneTrees {
  /** The origin's files, when it was cloned or last merged. */
  start: string
  /** The last recorded state. The next task's change starts here. */
  tip: string
  /** The state after the last task that was `done`. `protectedPaths` are compared with it. */
  trusted: string
  /** What `setup` commands wrote. It is never applied. */
  setupChanges: TreePair[]
  /** The task that created the clone. No agent has run before its `setup`. */
  firstTaskId?: string
  /** Set when a merge changes a dependency file, until `setup` has succeeded again. */
  isSetupStale?: boolean
  /** The ignored files that agents have added. */
  addedIgnoredPaths?: string[]
  lastUpdate?: {
    /** The task whose change resulted from the merge. */
    taskId: string
    /** Null if an earlier task ran the merge, or if it was that of the task's dependencies. */
    attempt: number | null
    isInheritance?: boolean
    /** As of the last measurement. */
    hasConflictMarkers?: boolean
    conflicts: string[]
    /** The files in which trusted work conflicts with the origin. */
    trustedConflicts: string[]
    /** The clone's whole work tree after the merge. */
    topTree: string
    /** The tasks of the clone at that time, including `taskId`. */
    mergedTaskIds: string[]
  }
}

export interface Clone {
  workdir: string
  sessionId: string
  origin: string
  /** The top of the origin's repository, or `origin`. */
  source: string
  /** The directory that contains the clone, and is deleted with it. */
  cloneDirectory: string
  made: number
  /** Set while the clone does not count against `maxClones`. */
  deferred: number
  /** Set for a clone of shared tasks. The cluster's database has the changes of those that have finished. */
  shared: number
  /** Set if this node has only the row of a shared clone, and not its directory. */
  archived: number
  /** The origin's commit at `trees.start`: empty before a first one, and null if git does not track the origin. */
  base: string | null
  /** The branch that was last written, and its commit. */
  branch: string | null
  tip: string | null
  trees: CloneTrees | null
}

type Row = Omit<Clone, 'trees'> & { trees: string | null }

const HAS_UNFINISHED_TASK = `EXISTS (SELECT 1 FROM jobs WHERE status IN ('queued', 'running') AND jobs.workdir = clones.workdir)`
const HAS_UNAPPLIED_CHANGE = `EXISTS (SELECT 1 FROM retained_changes WHERE retained_changes.workdir = clones.workdir)`
const HAS_UNMEASURED_CHANGE = `EXISTS (SELECT 1 FROM changes WHERE changes.workdir = clones.workdir AND after_tree IS NULL AND merged_into IS NULL)`

/** The root has the basename of `source`, which build tools often use as the project name. */
export function getCloneRoot({ cloneDirectory, source }: Pick<Clone, 'cloneDirectory' | 'source'>): string {
  return join(cloneDirectory, 'tree', basename(source))
}

/** The `clones` table. Call writes inside `Store.write`. */
export class CloneRepository {
  readonly #store: Store

  constructor(store: Store) {
    this.#store = store
  }

  find(workdir: string): Clone | undefined {
    return this.#select('workdir = :workdir', { workdir })[0]
  }

  findBySession(sessionId: string): Clone | undefined {
    return this.#select('session_id = :sessionId', { sessionId })[0]
  }

  /** Counts the clones that exist or are about to be created: all of them, or those of `owner`. */
  countActive(owner: string | null = null): number {
    return this.#count(
      `(made OR ${HAS_UNFINISHED_TASK})
        AND (:owner IS NULL OR :owner = (SELECT owner FROM sessions WHERE id = clones.session_id))`,
      { owner },
    )
  }

  countIdle(): number {
    return this.#count(`made AND NOT ${HAS_UNFINISHED_TASK}`)
  }

  #count(condition: string, parameters: Record<string, string | null> = {}): number {
    const sql = `SELECT count(*) AS count FROM clones WHERE deferred = 0 AND ${condition}`
    return this.#store.get<{ count: number }>(sql, parameters)?.count ?? 0
  }

  hasUnfinishedTask(workdir: string): boolean {
    return this.#select(`workdir = :workdir AND ${HAS_UNFINISHED_TASK}`, { workdir }).length > 0
  }

  /** Returns the oldest clone with no unfinished task, and no unapplied change that only it has. */
  findEvictable(): Clone | undefined {
    return this.#select(
      `deferred = 0 AND made AND NOT ${HAS_UNFINISHED_TASK} AND (NOT ${HAS_UNAPPLIED_CHANGE} OR (shared AND NOT ${HAS_UNMEASURED_CHANGE})) ORDER BY rowid LIMIT 1`,
    )[0]
  }

  /** Lists the clones whose tasks have all expired. */
  listUnreferenced(): Clone[] {
    const hasTask = 'EXISTS (SELECT 1 FROM jobs WHERE jobs.session_id = clones.session_id)'
    return this.#select(`NOT ${hasTask} AND NOT ${HAS_UNAPPLIED_CHANGE} AND NOT ${HAS_UNFINISHED_TASK}`)
  }

  insert(
    clone: Pick<
      Clone,
      'workdir' | 'sessionId' | 'origin' | 'source' | 'cloneDirectory' | 'deferred' | 'shared'
    >,
  ): void {
    this.#store.run(
      `INSERT INTO clones (workdir, session_id, origin, source, holder, deferred, shared)
       VALUES (:workdir, :sessionId, :origin, :source, :cloneDirectory, :deferred, :shared)`,
      clone,
    )
  }

  findOwner(workdir: string): string {
    const sql = 'SELECT owner FROM clones JOIN sessions ON id = session_id WHERE clones.workdir = :workdir'
    return this.#store.get<{ owner: string }>(sql, { workdir })?.owner ?? ''
  }

  markCounted(workdir: string): void {
    this.#store.run('UPDATE clones SET deferred = 0 WHERE workdir = :workdir', { workdir })
  }

  /** Keeps a clone, or all of this node's, from being archived. */
  markUnshared(workdir: string | null = null): void {
    this.#store.run(
      'UPDATE clones SET shared = 0 WHERE NOT archived AND workdir = coalesce(:workdir, workdir)',
      { workdir },
    )
  }

  markArchived(workdir: string): void {
    this.#store.run('UPDATE clones SET archived = 1, deferred = 1 WHERE workdir = :workdir', { workdir })
  }

  markCreated(workdir: string, base: string | null): void {
    this.#store.run('UPDATE clones SET made = 1, base = :base WHERE workdir = :workdir', { workdir, base })
  }

  replaceTrees(workdir: string, trees: CloneTrees | null): void {
    const sql = 'UPDATE clones SET trees = :trees WHERE workdir = :workdir'
    this.#store.run(sql, { workdir, trees: JSON.stringify(trees) })
  }

  updateTrees(workdir: string, update: Partial<CloneTrees>): void {
    this.replaceTrees(workdir, { ...this.find(workdir)?.trees, ...update } as CloneTrees)
  }

  recordBranch(workdir: string, branch: string, tip: string): void {
    const sql = 'UPDATE clones SET branch = :branch, tip = :tip WHERE workdir = :workdir'
    this.#store.run(sql, { workdir, branch, tip })
  }

  remove(workdir: string): void {
    this.#store.run('DELETE FROM clones WHERE workdir = :workdir', { workdir })
  }

  #select(condition: string, bindings = {}): Clone[] {
    return this.#store
      .all<Row>(
        `SELECT *, session_id AS sessionId, holder AS cloneDirectory FROM clones WHERE ${condition}`,
        bindings,
      )
      .map((row) => ({ ...row, trees: JSON.parse(row.trees ?? 'null') as Clone['trees'] }))
  }
}
