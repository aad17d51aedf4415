// Updates the absolute paths of clones and snapshots after the home directory was moved or copied.
import { cpSync, existsSync, globSync, lstatSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { readSmallFile, removeTree } from '../../shared/files.ts'
import { isInside, isRealPath } from '../../shared/paths.ts'
import { getTaskStateDirectory } from '../../shared/sandbox.ts'
import type { Store } from '../database/store.ts'
import { removeIndexFile } from '../sessions/index-file.ts'
import { TaskRepository } from '../tasks/repository.ts'
import { isIsolated } from '../utils/paths.ts'
import { StorageLayout } from './storage-layout.ts'

interface StorageRoots {
  home: string
  tmp: string
}

/** Globs, relative to the home or to the storage root in /tmp, of git's files whose lines can be paths there. */
const PATH_FILES = [
  '{workspace/,}clones/*/tree/**/.git/objects/info/alternates',
  '{workspace/,}snapshots/*/.store/{top,objects/info/alternates}',
  'repositories/*/*/{*/*/.git,mirror.git/worktrees/*/gitdir}',
]

export function getStorageRoots(home: string): StorageRoots {
  const layout = new StorageLayout(home)
  return { home: layout.getStorageRoot('/'), tmp: layout.getStorageRoot('/tmp') }
}

/**
 * Call at startup, before any service reads `store`. Returns the previous storage roots. The store is updated
 * last, so an interrupted call is repeated. The original of a copied home is not modified.
 */
export async function relocateStorage(home: string, store: Store): Promise<string[]> {
  const roots = getStorageRoots(home)
  const storedRoots = store.readMeta('storageRoots') as StorageRoots | undefined
  if (storedRoots?.home === roots.home) return []
  const previousRoots = (storedRoots ? [...new Set(Object.values(storedRoots))] : inferRoots(store)).filter(
    (root: string) => root !== roots.home && root !== roots.tmp,
  )
  const isMoved = storedRoots !== undefined && !existsSync(storedRoots.home)
  const moves = previousRoots.map((root: string) =>
    basename(root) === basename(roots.home)
      ? { source: dirname(root), target: dirname(roots.home), isTmpRoot: false }
      : { source: root, target: roots.tmp, isTmpRoot: true },
  )
  for (const { source, target, isTmpRoot } of moves) {
    if (isTmpRoot) transferTmpRoot(source, target, isMoved)
    updatePathFiles(source, target)
  }
  if (moves.length > 0) {
    // The session index and the sandboxes of interrupted tasks have paths of clones. Both are created again.
    removeIndexFile(home)
    for (const { id } of new TaskRepository(store).listUnfinished().filter(isIsolated))
      await removeTree(getTaskStateDirectory(home, id))
  }
  await store.write(() => {
    for (const { source, target } of moves) updatePathColumns(store, source, target)
    store.setMeta('storageRoots', roots)
  })
  return previousRoots
}

/** For a store that has not recorded its roots. Each of these paths is `<root>/<kind>/<key>`. */
function inferRoots(store: Store): string[] {
  const rows = store.all<{ path: string }>('SELECT holder AS path FROM clones UNION SELECT path FROM trash')
  return [...new Set(rows.map(({ path }) => dirname(dirname(path))))]
}

/** The storage root in /tmp is outside the home, and its name depends on the home's path. */
function transferTmpRoot(source: string, target: string, isMoved: boolean): void {
  const stats = lstatSync(source, { throwIfNoEntry: false })
  // Any user can create a path in /tmp.
  if (!stats?.isDirectory() || stats.uid !== process.getuid?.()) return
  if (isMoved && !existsSync(target)) return renameSync(source, target)
  cpSync(source, target, { recursive: true, verbatimSymlinks: true, preserveTimestamps: true, force: false })
}

function updatePathFiles(source: string, target: string): void {
  const exclude = (path: string) => basename(path) === 'node_modules'
  for (const name of globSync(PATH_FILES, { cwd: target, exclude })) {
    const path = join(target, name)
    // An agent can replace any part of a clone by a symlink.
    const content = isRealPath(path) ? readSmallFile(path) : undefined
    const updatedContent = content?.replace(/^(gitdir: )?(\/.*)$/gm, (line, label = '', value: string) =>
      isInside(value, source) ? label + target + value.slice(source.length) : line,
    )
    if (updatedContent === undefined || updatedContent === content) continue
    // The rename keeps a crash from truncating the file, and a hard link in the original home from changing.
    rmSync(`${path}.new`, { force: true, recursive: true })
    writeFileSync(`${path}.new`, updatedContent, { flag: 'wx', flush: true })
    renameSync(`${path}.new`, path)
  }
}

/** A path is either the whole value of a text column, or a string in the JSON of `patchings.effects`. */
function updatePathColumns(store: Store, source: string, target: string): void {
  const columns = store.all<{ tableName: string; column: string }>(
    `SELECT tables.name AS tableName, columns.name AS column
       FROM sqlite_schema AS tables, pragma_table_info(tables.name) AS columns
      WHERE tables.type = 'table' AND columns.type = 'TEXT'`,
  )
  for (const { tableName, column } of columns) {
    store.run(
      `UPDATE OR REPLACE "${tableName}" SET "${column}" = :target || substr("${column}", length(:source) + 1)
        WHERE instr("${column}", :source) = 1`,
      { source: `${source}/`, target: `${target}/` },
    )
  }
  const toJsonPrefix = (root: string) => JSON.stringify(`${root}/`).slice(0, -1)
  store.run('UPDATE patchings SET effects = replace(effects, :source, :target)', {
    source: toJsonPrefix(source),
    target: toJsonPrefix(target),
  })
}
