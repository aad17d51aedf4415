// No snapshot has ignored files or the history of nested repositories, so their changes are found by file times.
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { encodePath, resolvePath, tryStat } from './files.ts'
import { joinRecords } from './git.ts'
import { toRelativePath, type Snapshot } from './snapshot.ts'

const MAX_LISTED_FILES = 20_000
/** Directories that tools generate. Any other ignored file is assumed to matter. */
const OUTPUT_DIRECTORY = [
  // In a source directory, these are common names of modules.
  String.raw`(?<!(?:^|/)src/.*)(?:build|out|coverage)`,
  String.raw`\.?venv|dist|_build|target|obj|vendor|htmlcov|[^/]*[cC]ache_*|[^/]*\.egg-info`,
  String.raw`\.(next|nuxt|svelte-kit|turbo|gradle|tox|nox|hypothesis|nyc_output|yarn|pnpm-store)`,
].join('|')
const GENERATED_FILE = String.raw`[^/]*\.(log|pyc|o|class|tsbuildinfo|coverage|DS_Store)|\.pnp\.[\w.]+`
const GENERATED_PATH = new RegExp(
  `(^|/)((node_modules|site-packages)(/.*)?|${GENERATED_FILE}|${OUTPUT_DIRECTORY})$`,
  's',
)
const OUTPUT_PARENT = new RegExp(`^(.*/)?(${OUTPUT_DIRECTORY})/(?=.)`, 's')

export interface IgnoredFiles {
  /** The ignored files and directories that git names, without generated ones. */
  roots: string[]
  /** The path, size and time of each file below `roots`. Incomplete if it has `MAX_LISTED_FILES` entries. */
  files: [path: string, signature: string][]
}

export interface IgnoredFileChange {
  path: string
  status: 'added' | 'changed' | 'removed'
  /** The file's current size and time. */
  signature?: string
}

/** `repositories` are nested ones. The config file of each represents its history. */
export async function listIgnoredFiles(
  { git, top, ignored }: Snapshot,
  repositories: string[] = [],
): Promise<IgnoredFiles> {
  // Under a rule such as `dist/*`, git names each entry. They are generated if any other name would be ignored too.
  const getProbe = (path: string) => OUTPUT_PARENT.exec(path)?.[0].replace(/.*/s, './$&any')
  const probes = [...new Set(ignored.flatMap((path) => getProbe(path) ?? []))]
  const options = { input: joinRecords(probes), allowedExitCodes: [1, 128] }
  const ignoredProbes = new Set(
    probes.length > 0 ? await git.readRecords(['check-ignore', '--no-index', '-z', '--stdin'], options) : [],
  )
  const roots = ignored
    .filter((path) => !ignoredProbes.has(getProbe(path) ?? ''))
    .map((path) => path.replace(/\/$/, ''))
    .filter((path) => !GENERATED_PATH.test(path))

  const files: IgnoredFiles['files'] = []
  const visitPath = (path: string) => {
    const stats =
      files.length < MAX_LISTED_FILES && !GENERATED_PATH.test(path)
        ? tryStat(resolvePath(top, path))
        : undefined
    if (stats?.isDirectory())
      for (const name of tryListNames(resolvePath(top, path))) visitPath(`${path}/${name}`)
    else if (stats) files.push([path, readSignature(top, path) ?? 'special'])
  }
  for (const path of [...repositories.map((repository) => `${repository}/.git/config`), ...roots])
    visitPath(path)
  return { roots, files }
}

function tryListNames(directory: Buffer): string[] {
  try {
    return readdirSync(directory, 'latin1')
  } catch {
    return []
  }
}

/** Undefined unless `path` is a regular file. */
function readSignature(top: string, path: string): string | undefined {
  const stats = tryStat(resolvePath(top, path))
  return stats?.isFile() ? `${stats.size}:${stats.mtimeMs}` : undefined
}

/** The paths in the result are decoded, and relative to the snapshot's directory. So are `earlierAdditions`, which count as added while they exist. */
export async function compareIgnoredFiles(
  snapshot: Snapshot,
  before: IgnoredFiles,
  earlierAdditions: string[] = [],
): Promise<IgnoredFileChange[]> {
  const addedPaths = new Set(earlierAdditions.map((path) => join(snapshot.prefix, encodePath(path))))
  const changes = before.files
    .filter(([path]) => !addedPaths.has(path))
    .flatMap(([path, signature]): IgnoredFileChange[] => {
      const current = readSignature(snapshot.top, path)
      if (current === signature || signature === 'special' || signature.startsWith('0:')) return []
      return [
        current
          ? { path, status: 'changed', signature: current }
          : { path: path.replace(/\/\.git\/config$/, '/.git'), status: 'removed' },
      ]
    })
  const after = await listIgnoredFiles(snapshot)
  const isComplete = before.files.length < MAX_LISTED_FILES
  const listPaths = ({ roots, files }: IgnoredFiles) => (isComplete ? files.map(([path]) => path) : roots)
  const knownPaths = new Set(listPaths(before))
  for (const path of listPaths(after))
    if (!knownPaths.has(path) || addedPaths.has(path))
      changes.push({ path, status: 'added', signature: readSignature(snapshot.top, path) })
  return changes.map((change) => ({ ...change, path: toRelativePath(snapshot, change.path) }))
}
