import { existsSync, statSync } from 'node:fs'
import { dirname } from 'node:path'
import { getCacheDirectory } from '../../bin/cache-dir.js'
import { isInside, isOverlapping } from '../../shared/paths.ts'
import { resolveRealPath } from '../auth/directory-resolver.ts'
import { createErrorWithFix } from '../utils/errors.ts'
import { INSTALLATION_DIR } from '../utils/package.ts'
import { quoteValue } from '../utils/parse.ts'
import { getStorePath } from '../config/load.ts'
import type { Config } from '../config/schema.ts'

/** An agent that could write one of these real paths would take over the sidecar. */
export function listSidecarPaths(config: Config, home: string): string[] {
  // The cache holds the daemon's compiled code, and pnpm's store, whose files are dsh's own by hard link.
  return [
    home,
    getStorePath(home, config),
    INSTALLATION_DIR,
    dirname(process.execPath),
    getCacheDirectory(),
  ].map(resolveRealPath)
}

/** Throws an `AppError` if a sandbox path does not exist, or if agents could write the sidecar's own files. */
export function validateSandboxConfig(config: Config, home: string): void {
  if (config.sandboxBackend === 'dsh') {
    const directories = {
      DSH_SIDECAR_HOME: home,
      XDG_CACHE_HOME: getCacheDirectory(),
      queuePersistPath: getStorePath(home, config),
    }
    for (const [setting, path] of Object.entries(directories)) {
      if (!isInside(resolveRealPath(path), resolveRealPath('/tmp'))) continue
      throw createErrorWithFix(
        `${path} is under /tmp, which agents can write with sandboxBackend: dsh.`,
        `Set ${setting} to a path outside /tmp.`,
      )
    }
    return
  }
  for (const key of ['sandboxReadPaths', 'sandboxWritePaths'] as const) {
    const missing = config[key].find((path) => !existsSync(path))
    if (missing !== undefined)
      throw createErrorWithFix(
        `${quoteValue(missing)} in ${key} does not exist.`,
        'Create it, or remove the entry.',
      )
  }
  for (const path of config.sandboxWritePaths) {
    // Editors replace a file by rename, which a mount of that one file does not follow.
    if (!statSync(path).isDirectory())
      throw createErrorWithFix(`${quoteValue(path)} in sandboxWritePaths is a file.`, 'Name its directory.')
    const conflict = listSidecarPaths(config, home).find((sidecarPath) =>
      isOverlapping(resolveRealPath(path), sidecarPath),
    )
    if (conflict === undefined) continue
    throw createErrorWithFix(
      `${quoteValue(path)} in sandboxWritePaths overlaps ${conflict}, which belongs to the sidecar.`,
      'Name a narrower directory.',
    )
  }
}
