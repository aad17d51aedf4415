import { lstatSync } from 'node:fs'
import { join } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'

/** What bash, coreutils and git need. Each mount costs time at every start of a sandbox. */
export const MINIMAL_SYSTEM_PATHS = [
  ['/usr', '/bin', '/sbin', '/lib', '/lib32', '/lib64', '/libx32'],
  ['/nix/store', '/gnu/store', '/run/current-system', '/home/linuxbrew/.linuxbrew'],
  ['/etc/alternatives', '/etc/gitconfig', '/etc/localtime'],
].flat()

/** Readable by tasks, where they exist. `/run` and most of `/var` are absent: they hold sockets and data. */
export const SYSTEM_PATHS = [
  MINIMAL_SYSTEM_PATHS,
  ['/etc', '/opt', '/sys', '/snap'],
  ['/var/lib/dpkg', '/var/lib/alternatives', '/var/lib/ca-certificates', '/var/cache/fontconfig'],
  // Often a symlink into /run.
  '/etc/resolv.conf',
].flat()

/** Lists what `/etc` shows to dsh's user but not to every user, such as `shadow` and private keys for root. */
export function findPrivateSystemPaths(): string[] {
  // World-readable, but the usual location of a machine's proxy passwords and API keys.
  return ['/etc/environment', ...findPrivatePaths('/etc')]
}

function findPrivatePaths(directory: string): string[] {
  const groups = process.getgroups?.() ?? []
  return tryListDirectory(directory).flatMap((entry) => {
    const path = join(directory, entry.name)
    const stats = entry.isSymbolicLink() ? undefined : lstatSync(path, { throwIfNoEntry: false })
    if (!stats) return []
    if (stats.mode & 0o004) return stats.isDirectory() ? findPrivatePaths(path) : []
    return stats.uid === process.getuid?.() || groups.includes(stats.gid) ? [path] : []
  })
}
