import { relative, resolve } from 'node:path'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { expandPath } from '../../shared/home.ts'
import { isInside } from '../../shared/paths.ts'
import { quoteValue } from './parse.ts'

interface Location {
  cwd: string
  workdir: string
}

/** Whether a task or session works in a clone of its directory. */
export function isIsolated({ cwd, workdir }: Location): boolean {
  return workdir !== cwd
}

/** Makes a path in the working directory or in its clone relative to that directory. */
export function toRelativePath({ cwd, workdir }: Location, path: string): string {
  const absolutePath = path.startsWith('~/') ? expandPath(path) : resolve(cwd, path)
  return relative(isInside(absolutePath, workdir) ? workdir : cwd, absolutePath)
}

/** Makes the path of one file, in the argument `name`, relative to the working directory. */
export function normaliseFilePath(name: string, path: string, location: Location): string {
  const relativePath = toRelativePath(location, path)
  const problem = [
    path.includes('\0') && 'contains a NUL character',
    (relativePath === '' || path.endsWith('/')) && 'names a directory',
    /^\.\.(\/|$)/.test(relativePath) && `is outside ${location.cwd}`,
    /(^|\/)\.git(\/|$)/i.test(relativePath) && 'is in a git directory',
  ].find(Boolean)
  if (!problem) return relativePath
  throw new AppError(
    'invalid_input',
    buildMessage`${quoteValue(path)} in ${apiName(name)} ${problem}. Pass a file's path, relative to the working directory.`,
  )
}

/** Makes the paths or globs of the argument `name` relative to the working directory, without a trailing slash. */
export function normalisePatterns(
  name: string,
  patterns: string[],
  location: Location,
  { allowsParents = false } = {},
): string[] {
  return patterns.map((pattern) => {
    const path = toRelativePath(location, pattern.trim()) || '.'
    const problem = path.startsWith('!')
      ? 'is a negation, which is not supported'
      : !allowsParents && /^\.\.(\/|$)/.test(path) && `is outside ${location.cwd}`
    if (!problem) return path
    throw new AppError(
      'invalid_input',
      buildMessage`${quoteValue(pattern)} in ${apiName(name)} ${problem}. Pass paths or globs relative to the working directory.`,
    )
  })
}
