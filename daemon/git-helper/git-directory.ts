// Gives a clone a copy of each git directory of its origin, so that git commands mean the same in both.
import { hash, randomUUID } from 'node:crypto'
import { mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import { isRealPath } from '../../shared/paths.ts'
import { stripCredentials } from '../sandbox/credentials.ts'
import { copyPaths, decodePath, tryRename } from './files.ts'
import { Git } from './git.ts'
import { copyObjects, isUserPath, markUsed } from './object-files.ts'
import { findRepository, type Repository } from './repository.ts'
import type { FirstSnapshot } from './snapshot-store.ts'
import { listNestedRepositories } from './snapshot.ts'

export interface ClonePaths {
  /** The clone's work tree. */
  top: string
  /** Holds the clone's snapshots and the objects of its origin. The agent can only read it. */
  store: string
  /** Caches the objects of the origin. */
  mirror: string
  /** False if the agent's sandbox cannot see `store`. The clone then gets its own copy of the objects. */
  isStoreVisible: boolean
}

const SHARED_FILES = /^(refs|packed-refs|reftable|logs|info|hooks|shallow|rr-cache|description|git-crypt)$/
/** Each linked worktree has its own. `info` has its sparse-checkout patterns, and `logs` the reflog of HEAD. */
const WORKTREE_FILES = /^([A-Z_]*HEAD|MERGE_\w+|index|sharedindex\..*|rebase-\w+|sequencer|info|logs)$/
/** Settings that name a path of the origin, or can hold a credential. */
const OMITTED_SETTING =
  /^(core\.(worktree|bare|fsmonitor)|extensions\.worktreeconfig|lfs\.storage|(include(if)?|credential)\..*|.*\.(pushurl|extraheader|cookiefile|[\w-]*(pass|password|token|secret)))$/
const IDENTITY_SETTING = /^user\.(name|email)$/

/** Copies the repository of `origin`, if any, and each nested one. A submodule gets an embedded `.git`. */
export async function copyRepositories(
  origin: FirstSnapshot,
  clone: ClonePaths,
  storageRoot: string,
): Promise<void> {
  if (origin.repository) await copyRepository(origin.repository, clone, storageRoot)
  for (const path of (await listNestedRepositories(origin, origin.topTree)).map(decodePath)) {
    const repository = await findRepository(join(origin.top, path))
    const top = join(clone.top, path)
    if (repository?.top !== join(origin.top, path) || !isRealPath(top)) continue
    const name = `nested/${hash('sha1', path)}`
    await copyRepository(
      repository,
      { ...clone, top, store: join(clone.store, name), mirror: join(clone.mirror, name) },
      storageRoot,
    )
  }
  markUsed(clone.mirror)
}

async function copyRepository(
  repository: Repository,
  { top, store, mirror, isStoreVisible }: ClonePaths,
  storageRoot: string,
) {
  const gitDirectory = join(top, '.git')
  // The directory that an update replaces may have commits or stashes of the agent.
  mkdirSync(store, { recursive: true })
  tryRename(gitDirectory, join(store, `replaced-${randomUUID()}`))
  for (const name of ['objects/info', 'refs']) mkdirSync(join(gitDirectory, name), { recursive: true })

  const copyMatching = (source: string, pattern: RegExp) => {
    const names = tryListDirectory(source).map(({ name }) => name)
    const selected = names.filter((name) => pattern.test(name) && isUserPath(join(source, name), storageRoot))
    return copyPaths(source, selected, gitDirectory, '-H', '--remove-destination')
  }
  await copyMatching(repository.commonDirectory, SHARED_FILES)
  await copyMatching(repository.gitDirectory, WORKTREE_FILES)
  // After the refs, so that the objects of every ref are included. Git LFS finds its own beside the alternates.
  for (const name of ['objects', 'lfs/objects'])
    await copyObjects(
      join(repository.commonDirectory, name),
      join(store, name),
      join(mirror, name),
      storageRoot,
    )
  if (isStoreVisible)
    writeFileSync(join(gitDirectory, 'objects/info/alternates'), `${join(store, 'objects')}\n`)
  else
    await copyPaths(store, ['objects', 'lfs'], gitDirectory).then(() =>
      rmSync(join(gitDirectory, 'objects/info/alternates'), { force: true }),
    )

  const git = new Git(repository.top)
  const [config, entries] = await Promise.all([
    buildConfig(git),
    git.run(['ls-files', '-z', '-t', '--stage']),
  ])
  writeFileSync(join(gitDirectory, 'config'), config)
  // A submodule that is not initialised is an empty directory.
  for (const [, path = ''] of decodePath(entries).matchAll(/(?:^|\0)H 160000 \w+ 0\t([^\0]+)/g))
    if (isRealPath(join(top, path))) mkdirSync(join(top, path), { recursive: true })
}

/** Returns the repository's own settings, with its includes resolved and with pushes disabled. */
async function buildConfig(git: Git): Promise<string> {
  const output = decodePath(await git.run(['config', '--list', '-z', '--show-scope']))
  const settings = [...output.matchAll(/(\w+)\0([^\n\0]+)(?:\n([^\0]*))?\0/g)]
    .map(([, scope, key = '', value = 'true']) => ({ scope, key, value }))
    .filter(({ scope, key }) => scope === 'local' || scope === 'worktree' || IDENTITY_SETTING.test(key))
    .filter(({ key }) => !OMITTED_SETTING.test(key))
    .flatMap(({ key, value }) => [
      { key, value: /url$|proxy$/.test(key) ? stripRemoteCredentials(value) : value },
      ...(/^remote\..+\.url$/.test(key)
        ? [{ key: key.replace(/url$/, 'pushurl'), value: 'use task_apply' }]
        : []),
    ])
  const quoteText = (text: string) => `"${text.replace(/["\\]/g, '\\$&').replaceAll('\n', '\\n')}"`
  return settings
    .map(({ key, value }) => {
      const [, section, subsection, name] = /^([^.]+)(?:\.(.*))?\.([^.]+)$/.exec(key) ?? []
      const header =
        subsection === undefined ? section : `${section} ${quoteText(stripRemoteCredentials(subsection))}`
      return `[${header}]\n\t${name} = ${quoteText(value)}\n`
    })
    .join('')
}

/** The user name of an SSH address is part of the address, and is not a secret. */
function stripRemoteCredentials(url: string): string {
  return /^ssh:|^[^/:]+@[^/:]+:/.test(url) ? url : stripCredentials(url)
}
