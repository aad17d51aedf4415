// Parses git's output. Paths and content can have any encoding, so strings here are latin1: one byte per character.
import type { ChangedFile } from './types.ts'

const STATUSES: Record<string, ChangedFile['status']> = { A: 'added', D: 'deleted', R: 'renamed' }

export interface PatchEntry extends ChangedFile {
  /** A change between file and symlink, which the patch represents as a deletion and an addition. */
  changedType?: true
}

/** Parses `git diff-tree -z --raw --numstat`: every raw record, then every count in the same order. */
export function parseListing(listing: Buffer): PatchEntry[] {
  const fields = listing.toString('latin1').split('\0').values()
  const readField = () => fields.next().value ?? ''
  const entries: PatchEntry[] = []
  let field = readField()
  for (; field.startsWith(':'); field = readField()) {
    const statusCode = field.charAt(field.lastIndexOf(' ') + 1)
    const from = statusCode === 'R' ? readField() : undefined
    entries.push({
      path: readField(),
      status: STATUSES[statusCode] ?? 'modified',
      ...(from !== undefined && { from }),
      added: null,
      removed: null,
      ...(statusCode === 'T' && { changedType: true }),
    })
  }
  for (const entry of entries) {
    const [added, removed] = field.split('\t', 2)
    if (added !== '-') Object.assign(entry, { added: Number(added), removed: Number(removed) })
    // A rename has two additional fields, for its paths.
    for (let skipCount = entry.from === undefined ? 1 : 3; skipCount > 0; skipCount--) field = readField()
  }
  return entries
}

function decodePath(bytes: string): string {
  return Buffer.from(bytes, 'latin1').toString()
}

export function toChangedFile({ path, status, from, added, removed }: PatchEntry): ChangedFile {
  return {
    path: decodePath(path),
    status,
    ...(from !== undefined && { from: decodePath(from) }),
    added,
    removed,
  }
}

export function getEntryPaths({ path, from }: ChangedFile): string[] {
  return from === undefined ? [path] : [from, path]
}

/** Returns the sections of `patch` for each entry. */
export function splitSections(patch: Buffer, entries: PatchEntry[]): string[][] {
  const sections = patch.toString('latin1').split(/(?<=\n)(?=diff --git )/)
  let end = 0
  return entries.map(({ changedType }) => sections.slice(end, (end += changedType ? 2 : 1)))
}

/** Returns the display diff of each entry, with abbreviated hashes and without binary content. */
export function getReadableParts(patch: Buffer, entries: PatchEntry[]): string[] {
  const formatSection = (section: string, path?: string) =>
    section
      .replace(/(?<=\nindex )(\w{7})\w+\.\.(\w{7})\w+/, '$1..$2')
      .replace(/(?<=\n)GIT binary patch\n.*/s, () => `Binary file ${JSON.stringify(path)} differs\n`)
  return splitSections(patch, entries).map((sections, index) =>
    sections.map((section) => formatSection(section, entries[index]?.path)).join(''),
  )
}
