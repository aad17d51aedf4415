import { join } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import type { Store } from '../database/store.ts'
import { formatCount } from '../utils/text.ts'
import { getStorageRoots } from './relocation.ts'

const CLONE_NAME = /^[0-9a-f]{16}$/
const MAX_LISTED_PATHS = 3

/** Describes the clones and patches on disk that `store` has no record of. They are never deleted. */
export function describeUnknownData(
  home: string,
  store: Store,
): { message: string; fix: string } | undefined {
  const knownNames = new Set(
    store
      .all<{ path: string }>('SELECT holder AS path FROM clones UNION SELECT path FROM trash')
      .map(({ path }) => path.split('/').at(-1)),
  )
  const clonePaths = [...new Set<string>(Object.values(getStorageRoots(home)))]
    .flatMap((root) => tryListDirectory(join(root, 'clones')))
    .filter(({ name }) => CLONE_NAME.test(name) && !knownNames.has(name))
    .map(({ parentPath, name }) => join(parentPath, name))
  const hasHadTasks = store.get("SELECT 1 FROM sqlite_sequence WHERE name = 'jobs'") !== undefined
  const patchesDirectory = join(home, 'patches')
  const hasUnknownPatches = !hasHadTasks && tryListDirectory(patchesDirectory).length > 0
  if (clonePaths.length === 0 && !hasUnknownPatches) return undefined

  const subject =
    clonePaths.length > 0
      ? `${formatCount(clonePaths.length, 'clone')} on disk (${clonePaths.slice(0, MAX_LISTED_PATHS).join(', ')})`
      : `the patches in ${patchesDirectory}`
  return {
    message: `state.db has no record of ${subject}: it was emptied, deleted or restored from an older backup, or queuePersistPath has changed.`,
    fix: "Restore the matching state.db, or copy the work out of each clone's tree/ directory and delete those paths.",
  }
}
