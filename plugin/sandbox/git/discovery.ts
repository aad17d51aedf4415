import { basename, join } from 'node:path'
import { setImmediate } from 'node:timers/promises'
import { readSmallFile, tryListDirectory } from '../../../shared/files.ts'

/** The walk is synchronous, which is several times faster, and yields to the event loop at this interval. */
const DIRECTORIES_PER_TICK = 200

export interface GitLocations {
  /** Repositories, bare ones and submodules included. */
  gitDirectories: string[]
  /** Each `.git` that is a file or symlink, and so names a git directory. */
  gitLinks: string[]
}

/** Depends only on what is read-only in a sandbox, so that an agent cannot prevent the detection of a repository. */
export function isGitDirectory(directory: string): boolean {
  return (
    basename(directory) === '.git' ||
    /repositoryformatversion/i.test(readSmallFile(join(directory, 'config')) ?? '')
  )
}

/** Finds the git repositories in and below `roots`. It follows no symlink. */
export async function findGitLocations(roots: string[], skippedNames: string[]): Promise<GitLocations> {
  const locations: GitLocations = { gitDirectories: [], gitLinks: [] }
  const pending = [...roots]
  for (let count = 1, directory; (directory = pending.pop()) !== undefined; count++) {
    if (count % DIRECTORIES_PER_TICK === 0) await setImmediate()
    const entries = tryListDirectory(directory)
    const isDotGit = basename(directory) === '.git'
    if (isDotGit || (entries.some(({ name }) => name === 'config') && isGitDirectory(directory)))
      locations.gitDirectories.push(directory)
    for (const entry of entries) {
      const { name } = entry
      if (!entry.isDirectory()) {
        if (name === '.git') locations.gitLinks.push(join(directory, name))
      } else if (
        isDotGit ? name === 'modules' || name === 'worktrees' : isSearched(directory, name, skippedNames)
      ) {
        pending.push(`${directory}/${name}`)
      }
    }
  }
  return locations
}

/** A submodule's git directory is named after its path, which may contain any of `skippedNames`. */
function isSearched(directory: string, name: string, skippedNames: string[]): boolean {
  return !skippedNames.includes(name) || directory.includes('/.git/')
}
