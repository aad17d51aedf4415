import { dirname } from 'node:path'
import { overrideMethods } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import { getLogDirectory, mayHaveStoredLog } from '../dsh/versions.ts'

/**
 * Caches the working directory of each listed or created session, which determines its log directory. Without
 * it, dsh scans all project directories once per log read and twice per log creation. Returns the
 * function that records a session's `cwd`.
 */
export function installLogDirectoryCache(ctx: Context) {
  const cwdBySessionId = new Map<string, string>()
  ctx.inject(['sessionPersistence'], (scope) => {
    overrideMethods(scope, 'sessionPersistence', (original) => ({
      async findLog(id, ...rest) {
        const searchStore = (store: object) => original.findLog?.call(store, id, ...rest)
        // Runs dsh's search, including its validation, on `directories` only.
        const searchDirectories = (directories: string[]) =>
          searchStore(Object.create(this, { listProjectDirs: { value: () => directories } }))
        const cwd = cwdBySessionId.get(id)
        const logDirectory = cwd && getLogDirectory(scope, id, cwd)
        if (logDirectory && !mayHaveStoredLog(scope, id, cwd)) return searchDirectories([])
        return (logDirectory && (await searchDirectories([dirname(logDirectory)]))) || searchStore(this)
      },
    }))
  })
  // Keeps a cached `cwd` that has a log, so that dsh still rejects the same `id` in another directory.
  return (id: string, cwd: string | undefined): void => {
    const cachedCwd = cwdBySessionId.get(id)
    if (!cwd || cwd === cachedCwd) return
    if (!cachedCwd || !mayHaveStoredLog(ctx, id, cachedCwd)) cwdBySessionId.set(id, cwd)
  }
}
