import {
  isDelete,
  markEdits,
  tokenize,
  type ChangeData,
  type HunkData,
  type HunkTokens,
} from 'react-diff-view'
import { refractor } from 'refractor'
import docker from 'refractor/docker'
import toml from 'refractor/toml'
import tsx from 'refractor/tsx'
import { groupChanges, interleaveChanges } from './parse.ts'

/** Minified code is unreadable anyway, and a grammar's regular expressions can take seconds on it. */
const MAX_HIGHLIGHTED_LINE_CHARS = 1000

/** The extensions and file names that are not an alias of their grammar. */
const LANGUAGES = new Map(
  Object.entries({
    javascript: ['mjs', 'cjs'],
    typescript: ['mts', 'cts'],
    c: ['h'],
    cpp: ['cc', 'cxx', 'hpp'],
    rust: ['rs'],
    perl: ['pl'],
    markup: ['htm', 'vue', 'svelte'],
    bash: ['zsh'],
  }).flatMap(([language, extensions]) => extensions.map((extension) => [extension, language] as const)),
)

for (const grammar of [docker, toml, tsx]) refractor.register(grammar)

export function findLanguage(path: string): string | undefined {
  const extension = path.split(/[./]/).at(-1)?.toLowerCase() ?? ''
  const language = LANGUAGES.get(extension) ?? extension
  return refractor.listLanguages().includes(language) ? language : undefined
}

/** Returns the syntax tokens of `hunk`, with marks on the edited parts of replaced lines. */
export function tokenizeHunk(hunk: HunkData, language: string | undefined): HunkTokens | undefined {
  if (hunk.changes.some(({ content }) => content.length > MAX_HIGHLIGHTED_LINE_CHARS)) return undefined
  // Lines correspond only if a group has as many insertions as deletions.
  const isPaired = (group: ChangeData[]) => group.filter(isDelete).length * 2 === group.length
  const changes = groupChanges(hunk.changes).filter(isPaired).flatMap(interleaveChanges)
  const enhancers = [markEdits([{ ...hunk, changes }], { type: 'line' })]
  if (language === undefined) return tokenize([hunk], { enhancers })
  // The library expects the children of the tree that refractor returns.
  const highlight = (text: string) => refractor.highlight(text, language).children
  return tokenize([hunk], {
    enhancers,
    highlight: true,
    language,
    refractor: { highlight: highlight as never },
  })
}
