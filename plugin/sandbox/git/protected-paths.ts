import { basename, dirname, join, resolve } from 'node:path'
import { readSmallFile, tryListDirectory } from '../../../shared/files.ts'
import {
  decodeGitValue,
  isGitInclude,
  parseGitConfig,
  type GitConfigEntry,
} from '../../../shared/git-config.ts'
import { expandPath } from '../../../shared/home.ts'
import { isInside, listAncestors, resolveSymlinks } from '../../../shared/paths.ts'
import { isGitDirectory } from './discovery.ts'

const MAX_INCLUDE_DEPTH = 10

export interface ProtectedPath {
  path: string
  /** What to create if the path is missing: only an existing path can be made read-only. */
  kind?: 'config' | 'directory' | 'commondir'
}

/** Lists the paths that decide which commands git runs in a repository. Some do not exist. */
export function listProtectedPaths(gitDirectory: string): ProtectedPath[] {
  const paths: ProtectedPath[] = []
  const addConfig = (path: string, depth = 0): GitConfigEntry[] => {
    paths.push({ path, kind: 'config' })
    return parseGitConfig(readSmallFile(path) ?? '').flatMap((entry) =>
      isGitInclude(entry) && depth < MAX_INCLUDE_DEPTH
        ? addConfig(expandPath(decodeGitValue(entry.rawValue), dirname(path)), depth + 1)
        : [entry],
    )
  }
  const config = addConfig(join(gitDirectory, 'config'))
  const getValues = (key: string) =>
    config.filter((entry) => entry.key === key).map(({ rawValue }) => decodeGitValue(rawValue))
  paths.push(
    { path: join(gitDirectory, 'hooks'), kind: 'directory' },
    // This file would redirect git to another directory's config and hooks.
    { path: join(gitDirectory, 'commondir'), kind: 'commondir' },
    // `git submodule update` would adopt a repository that the agent has prepared here.
    { path: join(gitDirectory, 'modules'), kind: 'directory' },
  )

  const worktreeRoot = join(gitDirectory, 'worktrees')
  const worktrees = tryListDirectory(worktreeRoot).map(({ name }) => join(worktreeRoot, name))
  for (const directory of worktrees)
    paths.push({ path: join(directory, 'commondir') }, { path: join(directory, 'gitdir') })
  if (getValues('extensions.worktreeconfig').length > 0)
    for (const directory of [gitDirectory, ...worktrees])
      config.push(...addConfig(join(directory, 'config.worktree')))

  const defaultWorkTree = basename(gitDirectory) === '.git' ? '..' : '.'
  const workTree = resolve(gitDirectory, getValues('core.worktree').at(-1) ?? defaultWorkTree)
  for (const hooksPath of getValues('core.hookspath')) {
    const path = expandPath(hooksPath, workTree)
    if (path !== workTree) paths.push({ path, kind: 'directory' })
  }
  return paths
}

/** For file tools, which need no search of the whole working directory. They may write nothing in a `.git`. */
export function isProtectedGitPath(realPath: string): boolean {
  if (realPath.split('/').includes('.git')) return true
  return listAncestors(realPath)
    .flatMap((directory) =>
      isGitDirectory(directory) ? directory : (resolveGitLink(join(directory, '.git')) ?? []),
    )
    .flatMap(listProtectedPaths)
    .some(({ path }) => isInside(realPath, resolveSymlinks(path)?.realPath ?? path))
}

/** Returns the real path of the git directory that a `.git` directory, file or symlink stands for. */
export function resolveGitLink(dotGit: string): string | undefined {
  const [, pointer = dotGit] = /^gitdir: ([^]*?)[\r\n]*$/.exec(readSmallFile(dotGit) ?? '') ?? []
  return resolveSymlinks(pointer.startsWith('/') ? pointer : `${dirname(dotGit)}/${pointer}`)?.realPath
}
