import { isDelete, isInsert, isNormal, parseDiff, type ChangeData } from 'react-diff-view'
import { escapeControlCharacters } from '../control-characters.ts'

export interface DiffFile {
  path: string
  /** The old path of a renamed file. */
  from?: string
  status: 'added' | 'modified' | 'deleted' | 'renamed'
  isBinary: boolean
  /** Such as `100644 → 100755`. For an added file, set only if it is not a regular file. */
  mode?: string
  added: number
  removed: number
  /** Set if only one side ends with a newline. */
  missingNewline?: 'old' | 'new'
  hunks: { header: string; changes: ChangeData[] }[]
}

const REGULAR_FILE_MODE = '100644'
const C_ESCAPES: Record<string, string> = { a: '\x07', b: '\b', f: '\f', n: '\n', r: '\r', t: '\t', v: '\v' }

/** Decodes git's C-style quoting. The sidecar sets `core.quotePath=false`, so escapes are ASCII. */
function unquotePath(path: string): string {
  if (!path.startsWith('"')) return path
  return path
    .slice(1, -1)
    .replace(/\\([0-7]{3}|.)/g, (_, escape: string) =>
      escape.length === 3 ? String.fromCharCode(parseInt(escape, 8)) : (C_ESCAPES[escape] ?? escape),
    )
}

/** The library parses the hunks. It misreads paths with spaces or quotes, so the header is parsed here. */
function parseSection(section: string): DiffFile {
  const headerLines = (section.split('\n@@', 1)[0] ?? '').split('\n')
  const readHeader = (prefix: string) =>
    headerLines.find((line) => line.startsWith(prefix))?.slice(prefix.length)
  const [from, to] = [readHeader('rename from '), readHeader('rename to ')]
  // Except in a rename, the two paths of this line differ only in their prefixes, `a/` and `b/`.
  const pathPair = readHeader('diff --git ') ?? ''
  const path =
    to === undefined ? unquotePath(pathPair.slice(0, (pathPair.length - 1) / 2)).slice(2) : unquotePath(to)
  const [newFileMode, oldMode] = [readHeader('new file mode '), readHeader('old mode ')]
  const isDeleted = readHeader('deleted file mode ') !== undefined

  const [parsed] = parseDiff(section)
  // Carriage returns are shown only next to lines without one, where they may be the only change.
  const hasLfLine = section.slice(section.indexOf('\n@@')).search(/\n[ +-][^\n]*(?<!\r)\n(?!\\)/) >= 0
  const formatLine = (line: string) => escapeControlCharacters(hasLfLine ? line : line.replace(/\r$/, ''))
  const hunks = (parsed?.hunks ?? []).map(({ content, changes }) => ({
    header: formatLine(content),
    changes: changes.map((change) => ({ ...change, content: formatLine(change.content) })),
  }))
  const changes = hunks.flatMap((hunk) => hunk.changes)
  return {
    path: escapeControlCharacters(path),
    from: from && escapeControlCharacters(unquotePath(from)),
    status: newFileMode ? 'added' : isDeleted ? 'deleted' : from ? 'renamed' : 'modified',
    isBinary: readHeader('Binary file') !== undefined,
    mode: oldMode
      ? `${oldMode} → ${readHeader('new mode ')}`
      : newFileMode?.replace(REGULAR_FILE_MODE, '') || undefined,
    added: changes.filter(isInsert).length,
    removed: changes.filter(isDelete).length,
    missingNewline:
      parsed?.oldEndingNewLine === parsed?.newEndingNewLine
        ? undefined
        : parsed?.oldEndingNewLine
          ? 'new'
          : 'old',
    hunks,
  }
}

export function parseFiles(diff: string): DiffFile[] {
  return diff === '' ? [] : diff.split(/(?<=\n)(?=diff --git )/).map(parseSection)
}

/** Splits `changes` into runs of deletions and insertions, and single context lines. */
export function groupChanges(changes: ChangeData[]): ChangeData[][] {
  const groups: ChangeData[][] = []
  for (const change of changes) {
    const group = groups.at(-1)
    if (group?.[0] && !isNormal(group[0]) && !isNormal(change)) group.push(change)
    else groups.push([change])
  }
  return groups
}

/** Puts the nth insertion of `group` after its nth deletion, which is how the library pairs lines. */
export function interleaveChanges(group: ChangeData[]): ChangeData[] {
  const [deletions, insertions] = [group.filter(isDelete), group.filter((change) => !isDelete(change))]
  return group.flatMap((_, index) => [deletions[index] ?? [], insertions[index] ?? []].flat())
}
