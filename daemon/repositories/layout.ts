// The paths of mirrors and their work trees: `repositories/<token>/<url>/{mirror.git,<ref>/<name>}` in the home.
import { realpathSync } from 'node:fs'
import { basename, join } from 'node:path'
import { getPathKey } from '../changes/storage-layout.ts'

export const getRepositoriesDirectory = (home: string) => join(realpathSync(home), 'repositories')

/** Each token has its own mirrors, because a clone contains every object of its mirror. */
export const getRepositoryRoot = (repositoriesDirectory: string, identity: string) =>
  join(repositoriesDirectory, getPathKey(identity))

/** The directory has the repository's name, which build tools often use as the project name. */
export function getOriginDirectory(repositoryRoot: string, urlId: string, ref: string): string {
  const name = /\w[\w.-]{0,99}/.exec(basename(urlId, '.git'))?.[0] ?? 'repository'
  return join(repositoryRoot, getPathKey(urlId), getPathKey(ref), name)
}

export const getMirrorDirectory = (originDirectory: string) => join(originDirectory, '../../mirror.git')
