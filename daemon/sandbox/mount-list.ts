import { existsSync } from 'node:fs'
import { isAbsolute, join } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import { isInside, isInsideAny, resolveSymlinks } from '../../shared/paths.ts'
import type { Mount } from '../../shared/sandbox.ts'

const MAX_EXPANDED_ENTRIES = 500

/** A host path that exists, with the symlinks that lead to it. */
export type HostPath = NonNullable<ReturnType<typeof resolveSymlinks>>

/**
 * Resolves the paths that exist. One that passes through a symlink in `untrustedDirectories` is dropped,
 * because an agent can point that symlink anywhere.
 */
export function resolveHostPaths(paths: string[], untrustedDirectories: string[]): HostPath[] {
  return [...new Set(paths)]
    .filter((path) => isAbsolute(path) && existsSync(path))
    .flatMap((path) => resolveSymlinks(path) ?? [])
    .filter(({ symlinks }) => !symlinks.some(({ path }) => isInsideAny(path, untrustedDirectories)))
}

/** Collects a sandbox's mounts. Call `addHidden` last. */
export class MountList {
  readonly #mounts = new Map<string, Mount>()
  readonly #privateDirectories: string[]

  constructor(privateDirectories: string[]) {
    this.#privateDirectories = privateDirectories
    this.add(privateDirectories.map((target) => ({ kind: 'private', target })))
  }

  add(mounts: Mount[]): void {
    for (const mount of mounts) this.#mounts.set(mount.target, mount)
  }

  addSymlinks(symlinks: HostPath['symlinks']): void {
    this.add(symlinks.map(({ path, content }) => ({ kind: 'symlink', target: path, content })))
  }

  /** Skips a path that an enclosing mount already gives the same access. */
  addHostPaths(kind: 'read' | 'write', paths: HostPath[]): void {
    for (const { realPath, symlinks } of paths.toSorted((a, b) => a.realPath.length - b.realPath.length)) {
      if (this.#findEnclosingMount(realPath)?.kind !== kind) this.addRealPath(kind, realPath)
      this.addSymlinks(symlinks)
    }
  }

  addRealPath(kind: 'read' | 'write', path: string): void {
    if (kind === 'write') return this.add([{ kind, source: path, target: path }])
    if (this.#findEnclosingMount(path)?.kind === 'write') return
    if (!this.#privateDirectories.includes(path)) this.add([{ kind, source: path, target: path }])
    // The home and /tmp stay private. Their dotfiles, which hold the user's secrets, are not part of a root.
    for (const directory of this.#privateDirectories.filter((candidate) => isInside(candidate, path))) {
      const entries = tryListDirectory(directory).filter(
        (entry) => entry.isDirectory() && entry.name[0] !== '.',
      )
      for (const { name } of entries.slice(0, MAX_EXPANDED_ENTRIES))
        this.addRealPath(kind, join(directory, name))
    }
  }

  containsPrivateDirectory(path: string): boolean {
    return this.#privateDirectories.some((directory) => isInside(directory, path))
  }

  /** Mounts `source` writable at `target`, in place of all that was readable there. */
  replaceDirectory(target: string, source: string): void {
    for (const [path, { kind }] of this.#mounts)
      if (isInside(path, target) && kind !== 'write') this.#mounts.delete(path)
    this.add([{ kind: 'write', source, target }])
  }

  /** Masks each of these real paths that a host mount would otherwise show, with its entry in `contents`. */
  addHidden(paths: string[], contents: Map<string, string>): void {
    for (const target of paths.toSorted((a, b) => a.length - b.length)) {
      const mount = this.#findEnclosingMount(target)
      if ((mount?.kind === 'read' || mount?.kind === 'write') && mount.source === mount.target)
        this.add([{ kind: 'hidden', target, content: contents.get(target) }])
    }
  }

  toArray(): Mount[] {
    return [...this.#mounts.values()]
  }

  #findEnclosingMount(path: string): Mount | undefined {
    for (let end = path.length; end > 0; end = path.lastIndexOf('/', end - 1)) {
      const mount = this.#mounts.get(path.slice(0, end))
      if (mount) return mount
    }
    return this.#mounts.get('/')
  }
}
