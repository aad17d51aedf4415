import { existsSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { getCacheDirectory } from '../../bin/cache-dir.js'
import { SandboxExecutable } from '../../shared/sandbox.ts'

export const SYSTEM_DIRECTORIES = [
  '/usr/bin',
  '/usr/sbin',
  '/bin',
  '/sbin',
  '/usr/local/bin',
  '/run/current-system/sw/bin',
]

/** Holds the executables that the first start has downloaded. They take precedence over the system's. */
export function getDownloadDirectory(): string {
  return join(getCacheDirectory(), 'sandbox')
}

/** `PATH` is not searched: these executables run outside the sandbox, and it may name a project's directory. */
export function findExecutable(name: SandboxExecutable): string | undefined {
  return [join(getDownloadDirectory(), 'bin'), ...SYSTEM_DIRECTORIES]
    .map((directory) => join(directory, name))
    .find((path) => existsSync(path) && statSync(path).isFile())
}

/** A missing executable gets its usual path, so that the error of a sandbox that needs it names it. */
export function findExecutables(): Record<SandboxExecutable, string> {
  const entries = SandboxExecutable.options.map((name) => [name, findExecutable(name) ?? `/usr/bin/${name}`])
  return Object.fromEntries(entries) as Record<SandboxExecutable, string>
}
