// Shows a clone at the path of its origin, so that absolute paths and parent directories mean the same in both.
import { existsSync } from 'node:fs'
import { basename, join, relative } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import { isInside, isInsideAny, isRealPath, listAncestors } from '../../shared/paths.ts'
import type { HostProfile } from './host-profile.ts'
import type { MountList } from './mount-list.ts'

export interface CloneAccess {
  top: string
  originTop: string
  /** Has the git objects that the clone borrows. */
  store: string
  /** Where `setup` installs tools. */
  setupPrefix: string
  /**
   * Whether `top` is only a symlink to `originTop` in the sandbox. Tools then store the origin's path, which is
   * wrong for an agent that runs outside the sandbox.
   */
  isAliased: boolean
  /** The task's `setup` and `verify` commands, if its sandbox can write the clone. */
  commands: string[]
}

const isDependencyDirectory = (path: string) =>
  basename(path) === 'node_modules' ||
  ['pyvenv.cfg', 'conda-meta'].some((name) => existsSync(join(path, name)))

export function addCloneMounts(
  mounts: MountList,
  clone: CloneAccess,
  profile: HostProfile,
  roots: string[],
): void {
  const { top, originTop, store } = clone
  mounts.add([
    { kind: 'read', source: store, target: store },
    { kind: 'write', source: top, target: top },
  ])
  if (isInside(top, originTop) || mounts.containsPrivateDirectory(originTop)) return
  mounts.replaceDirectory(originTop, top)
  if (clone.isAliased) mounts.addSymlinks([{ path: top, content: originTop }])
  for (const path of findOriginDependencies(clone, profile))
    if (isInsideAny(path, roots)) mounts.add([{ kind: 'read', source: path, target: path }])
}

/** Finds the origin's virtual environments and `node_modules` that a command or `PATH` names, and the clone lacks. */
function findOriginDependencies(
  { top, originTop, commands }: CloneAccess,
  { home, searchPath }: HostProfile,
): string[] {
  if (commands.length === 0) return []
  const text = [...commands, searchPath]
    .join(' ')
    .replace(/(?<![\w/])(~|\$HOME|\$\{HOME\})(?=\/)/g, () => home)
  const candidates = text
    .split(`${originTop}/`)
    .slice(1)
    .map((rest) => join(originTop, /^[^\s:;&|"')]*/.exec(rest)?.[0] ?? ''))
    .flatMap(
      (path) =>
        [path, ...listAncestors(path)].findLast(
          (step) => step !== originTop && isInside(step, originTop) && isDependencyDirectory(step),
        ) ?? [],
    )
  return [...new Set(candidates)].filter((path) => {
    const clonePath = join(top, relative(originTop, path))
    return (
      existsSync(path) &&
      isRealPath(path) &&
      isRealPath(clonePath) &&
      tryListDirectory(clonePath).length === 0
    )
  })
}
