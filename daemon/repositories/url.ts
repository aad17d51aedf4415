// Normalises repository URLs, and matches them against globs.
import { existsSync } from 'node:fs'
import { pathToFileURL } from 'node:url'
import picomatch from 'picomatch'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { expandPath } from '../../shared/home.ts'
import { resolveRealPath } from '../auth/directory-resolver.ts'

export interface RepositoryUrl {
  /** The normalised URL, which identifies the repository. */
  id: string
  /** What git connects to. It keeps a `.git` suffix and the `user@host:path` form, on which a server can depend. */
  address: string
}

const SCP_PREFIX = /^([^/:]+):(?!\/\/)\/?/
const USER_NAME = /^(\w[\w.-]*)?$/
/** git would parse `host:-x` as an option, and `host::x` as the name of a remote helper. */
const RESERVED_PATH_START = /^\/[-:/]/
const HOST_NAME = /^(\w[\w.-]*|\[[\da-f:]+\])$/i
/** A server can decode these again, or treat them as separators, and leave the directory that a glob allows. */
const AMBIGUOUS_PATH = /[\p{Cc}%\\;]|(^|\/)\.\.?(\/|$)/u

const removeGitSuffix = (url: string) => url.replace(/\/?\.git$/, '')

/** Rewrites a path or `user@host:path` as a URL, in the same way for a repository and for a glob. */
function toUrlText(text: string): string {
  if (/^~?\//.test(text)) return `file://${expandPath(text)}`
  return text.replace(SCP_PREFIX, 'ssh://$1/')
}

/** An error never quotes `input`, which can contain a password. */
export function parseRepositoryUrl(input: string): RepositoryUrl {
  const createError = (predicate: string) =>
    new AppError('invalid_input', buildMessage`${apiName('repository')} ${predicate}.`)
  const text = input.trim()
  const url = URL.parse(toUrlText(text))
  if (!url || !['https:', 'ssh:', 'file:'].includes(url.protocol))
    throw createError('must be an https, ssh or file URL, such as https://example.com/team/project.git')
  if (url.password || (url.username && url.protocol !== 'ssh:'))
    throw createError("must not contain credentials. Configure git for the daemon's user instead")
  if (url.search || url.hash) throw createError('must not have a query or a fragment. Pass a branch as ref')
  const pathname = url.pathname.replace(/\/+/g, '/').replace(/\/$/, '')
  const path = tryDecodePath(pathname)
  const isFile = url.protocol === 'file:'
  const isValidHost = isFile ? url.host === '' : HOST_NAME.test(url.hostname) && USER_NAME.test(url.username)
  if (!isValidHost || !path || AMBIGUOUS_PATH.test(path) || RESERVED_PATH_START.test(path))
    throw createError('has an invalid host or path. Pass the URL that git clone takes')

  if (isFile) {
    // git adds the suffix too, if the path does not exist.
    const realPath = resolveRealPath(existsSync(path) || !existsSync(`${path}.git`) ? path : `${path}.git`)
    return { id: `file://${realPath}`, address: pathToFileURL(realPath).href }
  }
  const port = url.protocol === 'ssh:' && url.port === '22' ? '' : url.port
  const authority = `${url.username && `${url.username}@`}${url.hostname.toLowerCase()}${port && `:${port}`}`
  const isRelativeToHome = /^[^/:]+:(?!\/)/.test(text)
  return {
    id: removeGitSuffix(`${url.protocol}//${authority}${path}`),
    address: isRelativeToHome ? `${authority}:${path.slice(1)}` : `${url.protocol}//${authority}${pathname}`,
  }
}

function tryDecodePath(pathname: string): string | undefined {
  try {
    return decodeURIComponent(pathname)
  } catch {
    return undefined
  }
}

function normaliseGlob(glob: string): string {
  return toUrlText(glob.trim())
    .replace(/^(\w+:\/\/)([^/@]*@)?([^/]*)/, (_, scheme: string, user = '', host: string) =>
      [scheme.toLowerCase(), user, host.toLowerCase()].join(''),
    )
    .replace(/^(https:\/\/[^/]*):443(?=\/)|^(ssh:\/\/[^/]*):22(?=\/)/, '$1$2')
    .replace(/\/+$/, '')
}

/** `*` matches within one path segment, and `**` across segments. */
export function matchesAnyGlob({ id }: RepositoryUrl, globs: string[]): boolean {
  // A server has one repository for both names. On disk, they are different directories.
  const names = id.startsWith('file:') ? [id, removeGitSuffix(id)] : [id, `${id}.git`]
  const isMatch = picomatch(globs.map(normaliseGlob).filter(Boolean), { dot: true, nonegate: true })
  return names.some((name) => isMatch(name))
}
