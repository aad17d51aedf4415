import { cpSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { getPackagePath } from '../utils/package.ts'

/** What the daemon and the private dsh load. */
const RUNTIME_PATHS = ['package.json', 'cordis.yml', 'bin', 'dist', 'daemon/runtime/assets']

/**
 * Copies the package into `home` and returns the copy's path. `up` starts its child processes from there, so
 * a restart after an in-place upgrade does not mix two versions. Call while holding `up.lock`.
 */
export function copyPackage(home: string): string {
  const directory = join(home, 'runtime')
  rmSync(directory, { recursive: true, force: true })
  for (const path of RUNTIME_PATHS)
    cpSync(getPackagePath(path), join(directory, path), { recursive: true, dereference: true })
  return directory
}
