// Points package managers at the places that a sandbox can write.
import { existsSync } from 'node:fs'
import { basename, join } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import * as yaml from 'yaml'
import type { Mount } from '../../shared/sandbox.ts'
import { splitSearchPath } from './toolchains.ts'

/** Where a sandbox sees its token's package cache. */
export const CACHE_TARGET = '/var/cache/dsh-sidecar'

/** Symlinks from the home into the package cache. Only downloads are shared, never a directory with settings. */
const CACHE_LINKS = {
  '.npm': 'npm',
  '.yarn/berry': 'yarn',
  '.bun/install/cache': 'bun',
  // A venv links to the Python that uv downloaded in `setup`. The user's own directory replaces this symlink.
  '.local/share/uv/python': 'uv-python',
  '.cargo/registry': 'cargo-registry',
  '.cargo/git': 'cargo-git',
  '.m2/repository': 'maven',
  '.m2/wrapper': 'maven-wrapper',
  '.gradle/caches': 'gradle',
  '.gradle/wrapper': 'gradle-wrapper',
}
/** Cargo's locks, which tasks that share its cache must share too. Cargo creates them. */
const CACHE_FILE_LINKS = {
  '.cargo/.package-cache': 'cargo-download.lock',
  '.cargo/.package-cache-mutate': 'cargo-mutate.lock',
}

/** The directories that the package cache must contain, so that no symlink dangles. */
export const CACHE_DIRECTORIES = [...Object.values(CACHE_LINKS), 'xdg', 'go', 'pnpm']

const NPM_GLOBAL_CONFIG = '.config/npm/global'
const PYENV_HOOK_DIRECTORY = '.config/pyenv-hooks'

/** Makes `corepack enable` write its shims to the prefix, not to Node's read-only `bin`. bash imports the function. */
const COREPACK_FUNCTION = {
  'BASH_FUNC_corepack%%': `() { case $1 in
    enable | disable) mkdir -p "$PYTHONUSERBASE/bin" && command corepack "$1" --install-directory "$PYTHONUSERBASE/bin" "\${@:2}" ;;
    *) command corepack "$@" ;;
  esac; }`,
}

export interface PrivateHomeOptions {
  home: string
  /** The filtered config files, by their path in the home. */
  configFiles: Map<string, string>
  searchPath: string
  /** The host directory for what `setup` installs outside the project, and whether this sandbox runs `setup`. */
  setupPrefix: { source: string; isWritable: boolean } | undefined
}

/**
 * `pip install` outside a virtual environment, `npm install -g`, `cargo install` and `go install` go to a
 * prefix in the home. That of `setup` is kept, and the agent and `verify` can read it.
 */
export function buildPrivateHome({ home, configFiles, searchPath, setupPrefix }: PrivateHomeOptions) {
  const setupTarget = join(home, '.setup-prefix')
  const prefix = setupPrefix?.isWritable ? setupTarget : join(home, '.prefix')
  const files = buildConfigFiles(home, prefix, configFiles)
  const mounts: Mount[] = [
    ...[...files].map(([path, content]) => ({ kind: 'file' as const, target: join(home, path), content })),
    ...Object.entries({ ...CACHE_LINKS, ...CACHE_FILE_LINKS }).map(([path, name]) => ({
      kind: 'symlink' as const,
      target: join(home, path),
      content: join(CACHE_TARGET, name),
    })),
    ...linkPythonPackages(prefix, join(home, '.local'), join(home, '.local')),
  ]
  if (setupPrefix?.isWritable)
    mounts.push({ kind: 'write', source: setupPrefix.source, target: prefix, create: true })
  else if (setupPrefix && existsSync(setupPrefix.source))
    mounts.push(
      { kind: 'read', source: setupPrefix.source, target: setupTarget },
      ...linkPythonPackages(prefix, setupPrefix.source, setupTarget),
    )

  const hasCorepack = splitSearchPath(searchPath).some((directory) => existsSync(join(directory, 'corepack')))
  const environment = {
    HOME: home,
    PATH: [...new Set([join(prefix, 'bin'), join(setupTarget, 'bin'), searchPath])].join(':'),
    XDG_CACHE_HOME: join(CACHE_TARGET, 'xdg'),
    GOMODCACHE: join(CACHE_TARGET, 'go'),
    GOBIN: join(prefix, 'bin'),
    CARGO_INSTALL_ROOT: prefix,
    PYTHONUSERBASE: prefix,
    // PEP 668 protects the system's packages, which are read-only here.
    PIP_BREAK_SYSTEM_PACKAGES: '1',
    PIPX_HOME: join(prefix, 'pipx'),
    PIPX_BIN_DIR: join(prefix, 'bin'),
    PYENV_HOOK_PATH: join(home, PYENV_HOOK_DIRECTORY),
    UV_TOOL_DIR: join(prefix, 'uv-tools'),
    UV_TOOL_BIN_DIR: join(prefix, 'bin'),
    NPM_CONFIG_GLOBALCONFIG: join(home, NPM_GLOBAL_CONFIG),
    GRADLE_USER_HOME: join(home, '.gradle'),
    UV_LINK_MODE: 'copy',
    // Root has no capabilities in the sandbox, and tar would fail to restore the owners in an archive.
    TAR_OPTIONS: '--no-same-owner',
    ...(hasCorepack && COREPACK_FUNCTION),
  }
  return { mounts, environment }
}

/** Adds the sandbox's own settings to the user's `configFiles`. */
function buildConfigFiles(
  home: string,
  prefix: string,
  configFiles: Map<string, string>,
): Map<string, string> {
  const files = new Map(configFiles)
  const appendLines = (path: string, ...lines: string[]) =>
    files.set(path, `${files.get(path) ?? ''}${lines.join('\n')}\n`)
  const binDirectory = join(prefix, 'bin')

  // nvm rejects a prefix in the environment or in ~/.npmrc.
  appendLines(NPM_GLOBAL_CONFIG, `prefix=${prefix}`)
  // npm's logs default to its cache, and record arguments, such as a token in `setup`.
  appendLines(NPM_GLOBAL_CONFIG, `logs-dir=${join(home, '.npm-logs')}`)
  // npm fails if the prefix has no `lib`.
  files.set('.prefix/lib/.keep', '')

  // Without `storeDir`, pnpm finds that it cannot hard-link from the cache, and puts a store in the project.
  const storeDir = join(CACHE_TARGET, 'pnpm')
  const globalDir = join(prefix, 'pnpm')
  appendLines(
    '.config/pnpm/rc',
    `store-dir=${storeDir}`,
    `global-dir=${globalDir}`,
    `global-bin-dir=${binDirectory}`,
  )
  const pnpmSettings = yaml.parse(files.get('.config/pnpm/config.yaml') ?? '') as object | null
  files.set(
    '.config/pnpm/config.yaml',
    yaml.stringify({ ...pnpmSettings, storeDir, globalDir, globalBinDir: binDirectory }),
  )

  appendLines(
    '.yarnrc',
    `prefix ${JSON.stringify(prefix)}`,
    `global-folder ${JSON.stringify(join(prefix, 'yarn'))}`,
  )

  // pyenv's wrapper of pip runs `pyenv-rehash` after an installation, and fails if the shims are read-only.
  appendLines(
    `${PYENV_HOOK_DIRECTORY}/exec/skip-rehash.bash`,
    'pyenv-rehash() { :; }',
    'export -f pyenv-rehash',
  )

  // Java takes the home from /etc/passwd, not from HOME. `mvn` splits MAVEN_OPTS at whitespace.
  if (!/\s/.test(home)) appendLines('.mavenrc', 'MAVEN_OPTS="-Duser.home=$HOME $MAVEN_OPTS"')
  return files
}

/** Makes the Python packages of a read-only prefix, at `source` on the host and at `target` here, importable. */
function linkPythonPackages(prefix: string, source: string, target: string): Mount[] {
  return tryListDirectory(join(source, 'lib'))
    .filter(({ name }) => /^python3\.\d+t?$/.test(name))
    .map(({ name }) => ({
      kind: 'file',
      target: join(prefix, 'lib', name, 'site-packages', `${basename(target).slice(1)}.pth`),
      content: `import site; site.addsitedir(${JSON.stringify(join(target, 'lib', name, 'site-packages'))})\n`,
    }))
}
