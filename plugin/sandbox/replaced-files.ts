import { lstatSync } from 'node:fs'

/** Undefined unless `path` is a regular file. */
function readIdentity(path: string): string | undefined {
  try {
    const stats = lstatSync(path)
    return stats.isFile() ? `${stats.ino}:${stats.ctimeMs}` : undefined
  } catch {
    return undefined
  }
}

/**
 * Detects files that the host has replaced. `git config` and most editors write by rename, which removes
 * the mount that made the file read-only or hidden in a running sandbox.
 */
export class ReplacedFileDetector {
  readonly #identities = new Map<string, string>()

  constructor(paths: string[]) {
    for (const path of paths) {
      const identity = readIdentity(path)
      if (identity) this.#identities.set(path, identity)
    }
  }

  /** Returns the files that have changed since the last call. */
  findReplacedFiles(): string[] {
    return [...this.#identities].flatMap(([path, previous]) => {
      const identity = readIdentity(path) ?? previous
      this.#identities.set(path, identity)
      return identity === previous ? [] : path
    })
  }
}
