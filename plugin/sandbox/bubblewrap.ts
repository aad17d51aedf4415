import { join, relative } from 'node:path'
import { isInside, listAncestors } from '../../shared/paths.ts'
import type { MountTable, ResolvedMount } from './mount-table.ts'
import { PathHandle } from './path-handle.ts'

const PIN_DIRECTORY = '/dev/.pin'

/**
 * Builds bubblewrap's mount arguments. Each source is passed as a descriptor, which the child process must
 * inherit in the order of `handles`, starting at `firstDescriptor`.
 */
export class MountArguments implements Disposable {
  readonly args: string[] = []
  readonly handles: PathHandle[] = []
  readonly #firstDescriptor: number

  constructor(firstDescriptor: number) {
    this.#firstDescriptor = firstDescriptor
  }

  addMounts(table: MountTable, sharedMemoryBytes: number): void {
    const readOnlyTargets = [PIN_DIRECTORY, '/dev', '/']
    for (const mount of table.mounts) {
      if (mount.kind === 'symlink') {
        // A host mount has the symlink already, and `PrivateDirectories` creates one in a private directory.
        if (!hasSource(table.findParentMount(mount.target)))
          this.args.push('--symlink', mount.content, mount.target)
      } else if (mount.kind !== 'hidden') {
        this.#bind(mount, mount.target)
      } else {
        using handle = PathHandle.open(mount.target)
        if (handle?.getStats().isDirectory()) {
          this.args.push('--tmpfs', mount.target)
          readOnlyTargets.unshift(mount.target)
        } else if (handle) this.args.push('--ro-bind', mount.contentPath, mount.target)
      }
    }
    this.args.push('--proc', '/proc', '--dev', '/dev')
    this.args.push('--size', String(sharedMemoryBytes), '--perms', '1777', '--tmpfs', '/dev/shm')
    this.#pinAncestors(table)
    this.args.push('--tmpfs', PIN_DIRECTORY, ...readOnlyTargets.flatMap((target) => ['--remount-ro', target]))
  }

  [Symbol.dispose](): void {
    for (const handle of this.handles) handle[Symbol.dispose]()
  }

  #bind(mount: Extract<ResolvedMount, { source: string }>, target: string): void {
    const isCreated = mount.kind === 'private' || (mount.kind === 'write' && mount.create)
    const handle = isCreated ? PathHandle.createDirectory(mount.source, 0o700) : PathHandle.open(mount.source)
    if (!handle && mount.kind === 'read') return
    if (!handle) throw new Error(`${mount.source} does not exist, or has become a symlink.`)
    const childDescriptor = this.#firstDescriptor + this.handles.length
    this.handles.push(handle)
    this.args.push(mount.kind === 'read' ? '--ro-bind-fd' : '--bind-fd', String(childDescriptor), target)
  }

  /**
   * Keeps an agent from renaming a directory above a read-only or hidden path, and creating a writable one
   * at its path. The kernel rejects the rename of a directory that is a mount point anywhere in the namespace,
   * so each gets a mount in a second, masked view. A mount in the real view would make renames fail with EXDEV.
   */
  #pinAncestors(table: MountTable): void {
    const childrenByParent = Map.groupBy(table.mounts, ({ target }) => table.findParentMount(target))
    for (const [index, [parent, children]] of [...childrenByParent].entries()) {
      if (parent?.kind !== 'write') continue
      const ancestors = children
        .filter(({ kind }) => kind !== 'symlink')
        .flatMap(({ target }) => listAncestors(target))
        .filter((ancestor) => ancestor !== parent.target && isInside(ancestor, parent.target))
      if (ancestors.length === 0) continue
      const view = join(PIN_DIRECTORY, String(index))
      this.#bind({ ...parent, kind: 'read' }, view)
      for (const ancestor of [...new Set(ancestors)].sort((a, b) => b.length - a.length))
        this.args.push('--tmpfs', join(view, relative(parent.target, ancestor)))
    }
  }
}

function hasSource(mount: ResolvedMount | undefined): boolean {
  return mount !== undefined && 'source' in mount
}
