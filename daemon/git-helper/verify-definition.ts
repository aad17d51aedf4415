// Finds the changed files that define what a verify command runs.
import { basename } from 'node:path'
import { expandCommand, readBlob, SCRIPT_RUNNER, selectScripts } from './command-expansion.ts'
import { decodePath } from './files.ts'
import type { Git } from './git.ts'
import { parseManifest } from './manifest.ts'
import { createPathLister, diffTrees, isPresent, type FileVersion, type TreePair } from './trees.ts'

const MANIFEST_KEYS = ['jest', 'mocha', 'ava', 'tap', 'c8', 'nyc', 'config']

interface Definition {
  fileName: RegExp
  /** Matches the commands that read the file. By default, any command can. */
  command?: RegExp
  /** Matches the parts of the file that affect the command. By default, all of it does. */
  relevantText?: RegExp
}

const DEFINITIONS: Definition[] = [
  {
    fileName:
      /^((jest|vitest|playwright|cypress|karma|ava)\.(config|conf|setup|workspace)\..+|\.mocharc.*|\.taprc)$/,
  },
  {
    fileName:
      /^(\.?pytest\.(ini|toml)|(conftest|sitecustomize|pytest|unittest)\.py|tox\.ini|noxfile\.py|\.rspec|phpunit\.xml.*)$/,
  },
  {
    fileName: /^(pyproject\.toml|setup\.cfg)$/,
    relevantText: /^\[tool[.:](pytest|tox|poe|hatch\.envs|pdm\.scripts)[^]*?(?=^\[|(?![^]))/gm,
  },
  { fileName: /^vite\.config\./, command: /\bvitest\b/ },
  {
    fileName: /^\.npmrc$/,
    command: SCRIPT_RUNNER,
    relevantText: /^\s*(script-shell|node-options|if-present).*/gm,
  },
  { fileName: /^((GNU)?[mM]akefile|.*\.mk)$/, command: /\bmake\b/ },
  { fileName: /^\.?[jJ]ustfile$/, command: /\bjust\b/ },
  { fileName: /^Rakefile$/, command: /\brake\b/ },
  { fileName: /^(tsconfig.*\.json)$/, command: /\b(tsc|tsgo)\b/ },
  { fileName: /^(\.oxlintrc\..+|oxlint\.config\..+|biome\.jsonc?)$/, command: /\b(oxlint|biome)\b/ },
  { fileName: /^\.?(ruff\.toml|mypy\.ini|flake8)$/, command: /\b(ruff|mypy|flake8)\b/ },
  { fileName: /^(eslint\.config\..+|\.eslint(rc.*|ignore))$/, command: /\beslint\b/ },
  {
    fileName: /^(Cargo|config)\.toml$/,
    command: /\bcargo\b/,
    relevantText: /^\s*((auto|doc)?tests?|harness|runner|default-members)\s*=.*/gm,
  },
  {
    fileName: /^(pom\.xml|maven\.config|build\.gradle.*)$/,
    command: /\b(mvn|gradle)w?\b/,
    relevantText: /^.*(skip|exclude|include|ignore|enabled).*/gim,
  },
]

/** Returns decoded paths. */
export async function findVerifyDefinitionChanges(
  git: Git,
  change: TreePair,
  verify: string,
  listPaths = createPathLister(git),
): Promise<string[]> {
  const readVersion = async (version: FileVersion) =>
    isPresent(version) ? readBlob(git, version.objectId) : ''
  const { command, executedPaths } = await expandCommand(
    git,
    change.before,
    await listPaths(change.before),
    verify,
  )

  const findExtractor = (path: string): ((text: string) => unknown) | undefined => {
    const name = basename(path)
    if (name === 'package.json') {
      return (text) => {
        const manifest = parseManifest(text)
        return [selectScripts(command, manifest), MANIFEST_KEYS.map((key) => manifest?.[key])]
      }
    }
    const definition = DEFINITIONS.find(
      (entry) => entry.fileName.test(name) && entry.command?.test(command) !== false,
    )
    const pattern = definition?.relevantText
    return definition && ((text) => (pattern ? text.match(pattern)?.map((part) => part.trim()) : text))
  }

  const paths: string[] = []
  for (const { before, after, ...file } of await diffTrees(git, change)) {
    const path = decodePath(file.path)
    const extract = executedPaths.has(path) && isPresent(before) ? String : findExtractor(path)
    if (!extract) continue
    const [oldText, newText] = await Promise.all([readVersion(before), readVersion(after)])
    if (JSON.stringify(extract(oldText)) !== JSON.stringify(extract(newText))) paths.push(path)
  }
  return paths
}
