import { existsSync, lstatSync } from 'node:fs'
import { basename, dirname, join, resolve } from 'node:path'
import { readSmallFile } from '../../shared/files.ts'
import { isInside, isInsideAny, listAncestors, resolveSymlinks } from '../../shared/paths.ts'

export interface Repository {
  workTree: string
  /** Holds the objects and refs. For a submodule or linked worktree it is outside `workTree`. */
  commonDirectory: string
  /** False if only a file that an agent can write links the two. */
  isVerified: boolean
}

const getRealPath = (path: string) => resolveSymlinks(path)?.realPath ?? path

/**
 * Finds the repository around `directory`. An agent can write a `.git` file that names any repository on the
 * machine, so a git directory outside `roots` counts only if it is verified to belong to the work tree.
 * A repository of dotfiles is ignored: its work tree is the user's whole home.
 */
export function findRepository(directory: string, roots: string[], home: string): Repository | undefined {
  const [workTree, ...superprojects] = [directory, ...listAncestors(directory)].filter(
    (path) => !isInside(home, path) && lstatSync(join(path, '.git'), { throwIfNoEntry: false }),
  )
  if (workTree === undefined) return undefined
  const dotGit = join(workTree, '.git')
  const [, pointer = dotGit] = /^gitdir: (.+)/.exec(readSmallFile(dotGit) ?? '') ?? []
  const gitDirectory = getRealPath(resolve(workTree, pointer))
  const backlink = readSmallFile(join(gitDirectory, 'gitdir'))?.trimEnd()
  const isLinkedWorktree =
    backlink !== undefined &&
    basename(dirname(gitDirectory)) === 'worktrees' &&
    getRealPath(resolve(gitDirectory, backlink)) === dotGit
  const commonDirectory = isLinkedWorktree ? dirname(dirname(gitDirectory)) : gitDirectory
  const isVerified =
    gitDirectory === dotGit ||
    // Inside the roots an agent can forge the backlink, but not the repository two levels above it.
    (isLinkedWorktree && existsSync(join(commonDirectory, 'objects'))) ||
    superprojects.some((superproject) => isInside(gitDirectory, join(superproject, '.git/modules')))
  return isVerified || isInsideAny(commonDirectory, roots)
    ? { workTree, commonDirectory, isVerified }
    : undefined
}
