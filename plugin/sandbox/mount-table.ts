import { join, relative } from 'node:path'
import { listAncestors, resolveSymlinks, tryReadSymlink } from '../../shared/paths.ts'
import type { Mount } from '../../shared/sandbox.ts'

/** A mount of the policy, with the host path of a private directory or of a mask's content filled in. */
export type ResolvedMount =
  | Exclude<Mount, { kind: 'private' | 'hidden' | 'file' }>
  | { kind: 'private'; target: string; source: string }
  | { kind: 'hidden'; target: string; content?: string; contentPath: string }

export interface SandboxPath {
  /** The path inside the sandbox, without symlinks. */
  path: string
  /** Undefined if the sandbox cannot see the path. */
  hostPath: string | undefined
  mount: ResolvedMount | undefined
}

export function isWritableMount(mount: ResolvedMount | undefined): boolean {
  return mount?.kind === 'write' || mount?.kind === 'private'
}

/** A sandbox's view of the file system. bubblewrap's arguments and dsh's file tools both derive from it. */
export class MountTable {
  /** Parents come before their children. */
  readonly mounts: ResolvedMount[]
  readonly #mountsByTarget: Map<string, ResolvedMount>

  /** Of two mounts with the same target, the later one applies. */
  constructor(mounts: ResolvedMount[]) {
    this.#mountsByTarget = new Map(mounts.map((mount) => [mount.target, mount]))
    this.mounts = [...this.#mountsByTarget.values()].sort((a, b) => a.target.length - b.target.length)
  }

  /** Returns the nearest mount that contains `path`, other than one whose target is `path` itself. */
  findParentMount(path: string): ResolvedMount | undefined {
    const target = listAncestors(path).find((ancestor) => this.#mountsByTarget.has(ancestor))
    return target === undefined ? undefined : this.#mountsByTarget.get(target)
  }

  /** Maps a sandbox path to the host without following symlinks. */
  locate(path: string): SandboxPath {
    const mount = this.#mountsByTarget.get(path) ?? this.findParentMount(path)
    const hostPath = mount && 'source' in mount ? join(mount.source, relative(mount.target, path)) : undefined
    return { path, hostPath, mount }
  }

  /** Follows symlinks as a process in the sandbox would. A symlink loop is reported as not visible. */
  resolve(path: string): SandboxPath {
    const resolved = resolveSymlinks(path, (candidate) => {
      const { mount, hostPath } = this.locate(candidate)
      if (mount?.kind === 'symlink') return mount.content
      return hostPath && candidate !== mount?.target ? tryReadSymlink(hostPath) : undefined
    })
    return resolved ? this.locate(resolved.realPath) : { path, hostPath: undefined, mount: undefined }
  }
}
