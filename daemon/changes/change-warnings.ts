// Turns a measurement into warnings, in particular about changes that can hide a failure from the verify command.
import type { IgnoredFileChange } from '../git-helper/ignored-files.ts'
import type { Output } from '../git-helper/operations.ts'
import { isProjectFile } from '../project/file-name.ts'
import { formatCount, truncateEnd } from '../utils/text.ts'
import { getEntryPaths, toChangedFile } from './patch-format.ts'
import type { ChangedFile } from './types.ts'

/** Keeps each warning within the smallest budget of a result, so that no name is truncated. */
const MAX_WARNING_CHARS = 150
const MAX_WARNINGS_PER_LABEL = 6

const TEST_PATH = new RegExp(
  [
    String.raw`(^|/)(tests?|__tests__|specs?|e2e|__snapshots__|testdata)/`,
    String.raw`(^|/)(tests?|spec)([._-][^/]*)?\.\w+$`,
    String.raw`[._-](tests?|spec|cy)\.(?!json|ya?ml)\w+$`,
    String.raw`[a-z0-9](Tests?|IT)\.(java|kt|scala|cs|php|swift)$`,
  ].join('|'),
)

const DOCUMENT_FILE = /\.(md|rst|adoc)$/i
const DOTENV_FILE = /(^|\/)\.env[^/]*$/
const SOURCE_FILE = /\.([cm]?[jt]sx?|py|rb|go|rs|java|kt|scala|php|cs|swift|c|cc|cpp|h|hpp|sh|lua|exs?)$/

const isTestPath = (path: string) => TEST_PATH.test(path) && !DOCUMENT_FILE.test(path)

/** The signature of each ignored file that the verify command wrote, by path. */
export type VerifyOutputs = Record<string, string | undefined>

export function omitVerifyOutputs(
  changes: IgnoredFileChange[],
  outputs: VerifyOutputs = {},
): IgnoredFileChange[] {
  return changes.filter(({ path, signature }) => signature === undefined || outputs[path] !== signature)
}

/** Lists `paths` after `label`, in as many warnings as they need. */
export function formatPathWarnings(label: string, paths: string[]): string[] {
  const groups: string[][] = []
  const formatGroup = (group: string[]) => `${label}: ${group.join(', ')}.`
  for (const [index, path] of paths.entries()) {
    const group = groups.at(-1)
    if (group && formatGroup([...group, path]).length <= MAX_WARNING_CHARS) group.push(path)
    else if (groups.length < MAX_WARNINGS_PER_LABEL) groups.push([path])
    else return [...groups, [formatCount(paths.length - index, 'more file')]].map(formatGroup)
  }
  return groups.map(formatGroup)
}

function classifyTestChanges(files: ChangedFile[]) {
  const tests = files.filter(({ status, path, from }) => status !== 'added' && isTestPath(from ?? path))
  const listPaths = (status: ChangedFile['status']) => [
    ...new Set(tests.filter((file) => file.status === status).map(({ path, from }) => from ?? path)),
  ]
  return { deleted: listPaths('deleted'), renamed: listPaths('renamed'), edited: listPaths('modified') }
}

/** Clauses that follow "The task", such as `removed .env`. No revert can undo these changes. */
export function listIrreversibleChanges(ignoredChanges: IgnoredFileChange[]): string[] {
  return (['removed', 'changed'] as const)
    .flatMap((status) => ignoredChanges.filter((change) => change.status === status))
    .slice(0, 5)
    .map(({ status, path }) => `${status} ${path}`)
}

/** `requiresReview` is set if the changes must not be applied automatically. */
export function reviewMeasurement(output: Output<'measureChanges'>, isIsolated: boolean) {
  const { ignoredChanges, verifyDefinitionPaths, outerPaths } = output
  const files = [...output.entries.map(toChangedFile), ...output.pendingFiles]
  const tests = classifyTestChanges(files)
  const projectFiles = [
    ...new Set([...files.flatMap(getEntryPaths), ...ignoredChanges.map(({ path }) => path)]),
  ].filter(isProjectFile)
  const listIgnored = (status: string) =>
    ignoredChanges.filter((change) => change.status === status).map(({ path }) => path)
  const listIgnoredSources = (status: string) => listIgnored(status).filter((path) => SOURCE_FILE.test(path))
  const removals = listIrreversibleChanges(ignoredChanges).filter(
    (_, index) => index < listIgnored('removed').length,
  )
  const warnings = [
    ...formatPathWarnings('Changed the defaults of later tasks', projectFiles),
    ...formatPathWarnings('Deleted tests', tests.deleted),
    ...formatPathWarnings('Renamed tests, which may no longer run', tests.renamed),
    ...formatPathWarnings('Changed what the verify command runs', verifyDefinitionPaths),
    ...formatPathWarnings('Edited existing tests', tests.edited),
    ...formatPathWarnings('Added ignored files, which no diff or apply includes', listIgnored('added')),
    ...formatPathWarnings(
      'Edited ignored files, which no diff or apply includes',
      isIsolated ? listIgnored('changed') : listIgnoredSources('changed'),
    ),
    ...formatPathWarnings('Changed outside cwd, which no diff or apply includes', outerPaths),
    ...formatPathWarnings(
      'No file matches these entries of protectedPaths',
      output.unmatchedPatterns.filter((pattern) => !isProjectFile(pattern)),
    ),
    ...formatPathWarnings('Not measured, for lack of read permission', output.unreadablePaths),
    ...formatPathWarnings('Not measured, because git cannot store these paths', output.invalidPaths),
  ]
  if (removals.length > 0 && !isIsolated)
    warnings.push(
      `The task ${truncateEnd(removals.join(', '), 200)}. No snapshot contains that, so no revert restores it.`,
    )
  // Verification may depend on files that an apply omits.
  const omittedPaths = [
    ...listIgnoredSources('added'),
    ...listIgnored('changed').filter((path) => SOURCE_FILE.test(path) || DOTENV_FILE.test(path)),
    ...outerPaths,
  ]
  return {
    warnings,
    editsTests: tests.edited.length > 0,
    requiresReview:
      [tests.deleted, tests.renamed, verifyDefinitionPaths, omittedPaths, projectFiles].flat().length > 0,
  }
}
