import { homedir } from 'node:os'
import { join, relative } from 'node:path'
import { isInside } from '../../shared/paths.ts'
import { truncateStart } from '../utils/text.ts'

/** Truncates `id` after the first group of its UUID, keeping any prefix. */
export function shortenId(id: string): string {
  return /^.*?[\da-f]{8}(?=-[\da-f]{4}-)/.exec(id)?.[0] ?? id
}

export function formatDuration(ms: number): string {
  const seconds = Math.max(Math.floor(ms / 1000), 0)
  if (seconds < 60) return `${seconds}s`
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m${String(seconds % 60).padStart(2, '0')}s`
  if (seconds < 172_800)
    return `${Math.floor(seconds / 3600)}h${String(Math.floor(seconds / 60) % 60).padStart(2, '0')}m`
  return `${Math.floor(seconds / 86_400)}d`
}

export const formatAge = (time: number) => `${formatDuration(Date.now() - time)} ago`

/** Quotes `text` as a single POSIX shell word. */
export function quoteShellWord(text: string): string {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`
}

const MAX_PATH_LENGTH = 32

/** Abbreviates the user's home directory to `~` and truncates the start of a long path. */
export function shortenPath(path: string): string {
  return truncateStart(
    isInside(path, homedir()) ? join('~', relative(homedir(), path)) : path,
    MAX_PATH_LENGTH,
  )
}
