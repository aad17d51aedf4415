import { existsSync, lstatSync, mkdirSync, rmSync, symlinkSync, writeFileSync } from 'node:fs'
import { dirname, join, relative } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import { isInside, listAncestors } from '../../shared/paths.ts'
import type { Mount } from '../../shared/sandbox.ts'
import type { MountTable } from './mount-table.ts'

/**
 * Creates a sandbox's private directories with their initial files. For a later message of the same task they
 * exist already and hold what the agent left, so only the paths of mount points are repaired: bubblewrap
 * would follow a symlink there. No process of the sandbox may be running.
 */
export function preparePrivateDirectories(table: MountTable, policyMounts: Mount[]): void {
  for (const mask of table.mounts)
    if (mask.kind === 'hidden' && mask.content) writeFileSync(mask.contentPath, mask.content)
  for (const directory of table.mounts) {
    if (directory.kind !== 'private') continue
    const isNew = !existsSync(directory.source)
    mkdirSync(directory.source, { recursive: true, mode: 0o700 })
    for (const mount of [...table.mounts, ...policyMounts.filter(({ kind }) => kind === 'file')]) {
      if (table.findParentMount(mount.target) !== directory) continue
      const hostPath = join(directory.source, relative(directory.target, mount.target))
      if (!isNew) {
        if (mount.kind !== 'file' && mount.kind !== 'symlink')
          removeNonDirectories(directory.source, hostPath)
      } else if (mount.kind === 'file' || mount.kind === 'symlink') {
        mkdirSync(dirname(hostPath), { recursive: true })
        if (mount.kind === 'file') writeFileSync(hostPath, mount.content)
        else symlinkSync(mount.content, hostPath)
      }
    }
  }
}

/** Deletes the first component of `path` below `root` that is not a directory. bubblewrap creates it again. */
function removeNonDirectories(root: string, path: string): void {
  const components = [path, ...listAncestors(path)].filter((step) => isInside(step, root)).reverse()
  const invalid = components.find((step) => !lstatSync(step, { throwIfNoEntry: false })?.isDirectory())
  if (invalid) rmSync(invalid, { force: true })
}

/**
 * Lists what was written to a private directory where a user would look for it on the host: in the home, or
 * beside a mount below /tmp. Dotfiles, Go's workspace and the rest of /tmp are scratch space.
 */
export function findDiscardedPaths(table: MountTable): string[] {
  const targets = table.mounts.map(({ target }) => target)
  const scaffolding = new Set(targets.flatMap((target) => [target, ...listAncestors(target)]))
  return [...scaffolding].flatMap((directory) => {
    const { mount, hostPath = '' } = table.locate(directory)
    if (
      mount?.kind !== 'private' ||
      directory.endsWith('/tmp') ||
      relative(mount.target, directory).includes('.')
    )
      return []
    return tryListDirectory(hostPath)
      .filter(({ name }) => !name.startsWith('.') && name !== 'go' && !scaffolding.has(join(directory, name)))
      .map(({ name }) => join(directory, name))
  })
}
