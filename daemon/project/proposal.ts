// Proposes the settings of a project file, from the project's lockfiles and scripts.
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { readSmallFile } from '../../shared/files.ts'
import { parseManifest } from '../git-helper/manifest.ts'
import type { ProjectDefaults } from './project-file.ts'

interface Toolchain {
  setup?: string
  /** The files that `setup` reads. Absent if the dependency cache finds them itself. */
  keyFiles?: string[]
  verify?: string
}

/** In the order in which they run. */
const VERIFY_SCRIPTS = ['typecheck', 'lint', 'test']
/** The `test` script that `npm init` writes. */
const PLACEHOLDER_SCRIPT = /no test specified/
const NODE_LOCKFILES = {
  'pnpm-lock.yaml': 'pnpm',
  'yarn.lock': 'yarn',
  'bun.lock': 'bun',
  'bun.lockb': 'bun',
  'package-lock.json': 'npm',
  'npm-shrinkwrap.json': 'npm',
}

export function proposeProjectDefaults(directory: string): ProjectDefaults {
  const hasFile = (name: string) => existsSync(join(directory, name))
  const readFile = (name: string) => readSmallFile(join(directory, name)) ?? ''
  const toolchains: Toolchain[] = [
    hasFile('package.json') && detectNode(hasFile, readFile),
    detectPython(hasFile, readFile),
    hasFile('Cargo.toml') && { verify: 'cargo test' },
    hasFile('go.mod') && { verify: 'go test ./...' },
    hasFile('pom.xml') && { verify: `${hasFile('mvnw') ? './mvnw' : 'mvn'} --batch-mode test` },
    hasFile('gradlew') && { verify: './gradlew test' },
  ].filter((toolchain) => typeof toolchain === 'object')
  const joinCommands = (name: 'setup' | 'verify') =>
    toolchains.flatMap((toolchain) => toolchain[name] ?? []).join(' && ') || undefined
  const [installer, ...otherInstallers] = toolchains.filter(({ setup }) => setup)
  return {
    setup: joinCommands('setup'),
    setupCacheKey: otherInstallers.length === 0 ? installer?.keyFiles?.filter(hasFile) : undefined,
    verify:
      joinCommands('verify') ?? (/^test\s*:(?!=)/m.test(readFile('Makefile')) ? 'make test' : undefined),
  }
}

function detectNode(hasFile: (name: string) => boolean, readFile: (name: string) => string): Toolchain {
  const { scripts, packageManager, dependencies, devDependencies } =
    parseManifest(readFile('package.json')) ?? {}
  const lockedManagers = Object.entries(NODE_LOCKFILES).flatMap(([name, manager]) =>
    hasFile(name) ? manager : [],
  )
  const declaredManager = /^(npm|pnpm|yarn|bun)(?=@)/.exec(String(packageManager))?.[0]
  const manager = declaredManager ?? lockedManagers[0] ?? 'npm'
  const frozenFlag =
    manager === 'yarn' && readFile('yarn.lock').includes('__metadata:') ? 'immutable' : 'frozen-lockfile'
  const lockedInstall = manager === 'npm' ? 'npm ci' : `${manager} install --${frozenFlag}`
  const unlockedInstall = (dependencies ?? devDependencies) ? `${manager} install` : undefined
  const commands = VERIFY_SCRIPTS.filter(
    (name) => typeof scripts?.[name] === 'string' && !PLACEHOLDER_SCRIPT.test(scripts[name]),
  )
    // `bun test` starts bun's own test runner.
    .map((name) => (name === 'test' && manager !== 'bun' ? `${manager} test` : `${manager} run ${name}`))
  return {
    setup: lockedManagers.includes(manager) ? lockedInstall : unlockedInstall,
    verify: commands.join(' && ') || undefined,
  }
}

function detectPython(
  hasFile: (name: string) => boolean,
  readFile: (name: string) => string,
): Toolchain | undefined {
  const requirementFiles = ['requirements.txt', 'requirements-dev.txt'].filter(hasFile)
  const usesPytest = ['pyproject.toml', ...requirementFiles].some((name) => /\bpytest\b/.test(readFile(name)))
  const buildVerify = (python: string) => (usesPytest ? `${python} -m pytest` : undefined)
  if (hasFile('uv.lock'))
    return {
      setup: 'uv sync --locked',
      keyFiles: ['pyproject.toml', 'uv.lock', '.python-version'],
      verify: buildVerify('uv run python'),
    }
  if (hasFile('poetry.lock'))
    return {
      setup: 'POETRY_VIRTUALENVS_IN_PROJECT=true poetry install',
      keyFiles: ['pyproject.toml', 'poetry.lock'],
      verify: buildVerify('poetry run python'),
    }
  if (requirementFiles.length === 0) return usesPytest ? { verify: buildVerify('python3') } : undefined
  return {
    setup: `python3 -m venv .venv && .venv/bin/pip install ${requirementFiles.map((name) => `-r ${name}`).join(' ')}`,
    keyFiles: requirementFiles,
    verify: buildVerify('.venv/bin/python'),
  }
}
