// Disables hooks and config that a read-only mount did not cover. Nothing is deleted: files are renamed.
import { lstatSync, renameSync, writeFileSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { readSmallFile, tryListDirectory } from '../../../shared/files.ts'
import { parseGitConfig, type GitConfigEntry } from '../../../shared/git-config.ts'
import { isInsideAny, resolveSymlinks } from '../../../shared/paths.ts'
import { PathHandle } from '../path-handle.ts'
import { resolveGitLink } from './protected-paths.ts'

/** Variables that cannot make git run a command. */
const SAFE_KEY_PATTERN =
  /^(core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf|eol|sparsecheckout\w*)|extensions\.(objectformat|refstorage|worktreeconfig)|remote\.(url|pushurl|fetch|tagopt|mirror|gh-resolved)|submodule\.(url|active)|(branch|user|advice|color|init|pull|push|lfs)\.[\w-]+)$/

const formatEntry = ({ header, key, rawValue }: GitConfigEntry) =>
  `${header}\n\t${key.split('.')[1]} = ${rawValue}\n`

/** A line as git writes it: a section header, a variable or a comment. Git may read any other line differently. */
const PLAIN_LINE = /^[ \t]*(\[[\w-]+( "[^"\\\r\0]*")?\]|[a-z][\w-]* = [^\r\0]*(?<!\\)|[#;][^\r\0]*(?<!\\))?$/i

/** Returns the content that a config file should have, or undefined if it is safe as it is. */
export function findSafeConfig(path: string, trustedText: string): string | undefined {
  const stats = lstatSync(path, { throwIfNoEntry: false })
  const text = stats?.isFile() ? readSmallFile(path) : undefined
  if (!stats || text === trustedText) return undefined
  const trustedEntries = new Set(parseGitConfig(trustedText).map(formatEntry))
  const entries = parseGitConfig(text ?? trustedText)
  const safeEntries = entries.filter(
    (entry) => SAFE_KEY_PATTERN.test(entry.key) || trustedEntries.has(formatEntry(entry)),
  )
  const isSafe =
    text !== undefined &&
    safeEntries.length === entries.length &&
    text.split('\n').every((line) => PLAIN_LINE.test(line))
  return isSafe ? undefined : safeEntries.map(formatEntry).join('')
}

/** Renames `path`, and writes `replacement`, if set, to the original path. Returns the new name. */
function disablePath(path: string, replacement?: string): string[] {
  using directory = PathHandle.open(dirname(path))
  if (!directory) return []
  const entry = `${directory.path}/${basename(path)}`
  const suffix = `.disabled-${crypto.randomUUID().slice(0, 8)}`
  renameSync(entry, entry + suffix)
  if (replacement !== undefined) writeFileSync(entry, replacement, { flag: 'wx' })
  return [path + suffix]
}

/** Removes the variables of a config file that neither match `SAFE_KEY_PATTERN` nor are in `trustedText`. */
export function quarantineConfig(path: string, trustedText = ''): string[] {
  const safeText = findSafeConfig(path, trustedText)
  return safeText === undefined ? [] : disablePath(path, safeText)
}

export interface QuarantineScope {
  roots: string[]
  protectedGitDirectories: string[]
  /** A repository that has not changed since this time is skipped. */
  startedAt: number
}

/**
 * Disables the hooks and config of a repository that the agent could write. The user's `git status` would
 * run them if the agent had added the repository as a submodule. Returns the new names of the disabled paths.
 */
export function quarantineRepository(
  dotGit: string,
  { roots, protectedGitDirectories, startedAt }: QuarantineScope,
): string[] {
  const gitDirectory = resolveGitLink(dotGit) ?? dotGit
  if (protectedGitDirectories.includes(gitDirectory)) return []
  const commonPointer = readSmallFile(join(gitDirectory, 'commondir'))?.replace(/[\r\n]+$/, '') ?? '.'
  const commonPath = commonPointer.startsWith('/') ? commonPointer : `${gitDirectory}/${commonPointer}`
  const commonDirectory = resolveSymlinks(commonPath)?.realPath ?? gitDirectory
  const [config, hooks] = [join(commonDirectory, 'config'), join(commonDirectory, 'hooks')]
  const worktreeConfig = join(gitDirectory, 'config.worktree')
  const hookPaths = tryListDirectory(hooks).flatMap(({ name }) =>
    name.endsWith('.sample') ? [] : join(hooks, name),
  )
  const getChangeTime = (path: string) => lstatSync(path, { throwIfNoEntry: false })?.ctimeMs ?? 0

  const directories = [gitDirectory, commonDirectory]
  if (
    ![dotGit, ...directories, config, worktreeConfig, ...hookPaths].some(
      (path) => getChangeTime(path) >= startedAt,
    )
  )
    return []
  if (!directories.every((directory) => isInsideAny(directory, roots)))
    return getChangeTime(dotGit) >= startedAt ? disablePath(dotGit) : []
  if (protectedGitDirectories.includes(commonDirectory)) return quarantineConfig(worktreeConfig)
  return [
    ...quarantineConfig(worktreeConfig),
    ...quarantineConfig(config),
    ...(hookPaths.length > 0 ? disablePath(hooks) : []),
  ]
}
