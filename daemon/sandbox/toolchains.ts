import { existsSync, realpathSync, statSync } from 'node:fs'
import { basename, dirname, isAbsolute, join } from 'node:path'
import { tryListDirectory } from '../../shared/files.ts'
import { isInside } from '../../shared/paths.ts'

/** Where version managers install, relative to the home. */
const HOME_TOOLCHAINS = [
  ['.nvm', '.config/nvm', '.fnm', '.local/share/fnm', '.volta', '.nodenv', '.bun/bin', '.deno/bin'],
  ['.local/share/pnpm/global', '.local/share/pnpm/nodejs', '.local/share/pnpm/.tools'],
  ['.pyenv', '.local/share/uv/python', '.local/share/uv/tools', '.local/share/pypoetry'],
  ['.local/pipx/venvs', '.local/share/pipx/venvs', '.conda/envs'],
  ['miniconda3', 'anaconda3', 'miniforge3', 'mambaforge', 'micromamba', '.local/share/mamba'],
  [
    '.rustup',
    '.cargo/bin',
    '.goenv',
    '.gvm',
    'sdk',
    '.sdkman/candidates',
    '.jdks',
    '.jenv',
    '.rbenv',
    '.rvm',
  ],
  ['.asdf', '.tool-versions', '.local/share/mise', '.nix-profile'],
].flat()

/** Variables that name a toolchain's installation. They are passed into the sandbox too. */
export const TOOLCHAIN_VARIABLES = [
  ['NVM_DIR', 'FNM_DIR', 'VOLTA_HOME', 'PYENV_ROOT', 'VIRTUAL_ENV', 'CONDA_PREFIX', 'MAMBA_ROOT_PREFIX'],
  ['RUSTUP_HOME', 'GOROOT', 'JAVA_HOME', 'M2_HOME', 'MAVEN_HOME', 'GRADLE_HOME', 'ASDF_DATA_DIR'],
  ['MISE_DATA_DIR', 'ANDROID_HOME', 'CUDA_HOME', 'DOTNET_ROOT', 'PLAYWRIGHT_BROWSERS_PATH'],
].flat()

/** Executables whose symlink on `PATH` is followed to its installation. */
const COMMON_EXECUTABLES = [
  'git',
  'node',
  'npm',
  'pnpm',
  'yarn',
  'python3',
  'uv',
  'cargo',
  'go',
  'java',
  'mvn',
]

/** The parts of an installation prefix. The rest of it may be anything, such as a project with a `bin`. */
const PREFIX_ENTRIES = ['lib', 'lib64', 'libexec', 'include', 'pyvenv.cfg']
/** Files that identify a prefix as a conda environment, a Go distribution and a JDK. */
const DISTRIBUTION_MARKERS = ['conda-meta', 'pkg/tool', 'lib/jrt-fs.jar']

export function splitSearchPath(searchPath = ''): string[] {
  return [...new Set(searchPath.split(':').filter((directory) => isAbsolute(directory)))]
}

function listManagerDirectories(home: string, environment: Record<string, string>): string[] {
  return [
    ...HOME_TOOLCHAINS.map((path) => join(home, path)),
    ...TOOLCHAIN_VARIABLES.flatMap((name) => environment[name] ?? []),
  ]
}

/** Lists the real paths of the `COMMON_EXECUTABLES` that are on `PATH`. */
function findCommonExecutables(environment: Record<string, string>): string[] {
  return COMMON_EXECUTABLES.flatMap((name) => {
    const path = splitSearchPath(environment.PATH)
      .map((directory) => join(directory, name))
      .find(existsSync)
    return path === undefined ? [] : realpathSync.native(path)
  })
}

/** The files in which version managers store the default version that their shims run. */
const DEFAULT_VERSION_FILES = [
  ['.tool-versions', '.pyenv/version', '.nodenv/version', '.rbenv/version', '.rustup/settings.toml'],
  ['.volta/tools/user/platform.json', '.config/mise/config.toml'],
].flat()

/** Identifies the installed versions of common tools, by the path and time of their files. */
export function describeToolchainFiles(home: string, environment: Record<string, string>): string[] {
  const paths = [
    ...findCommonExecutables(environment),
    ...DEFAULT_VERSION_FILES.map((path) => join(home, path)),
  ]
  return paths.filter(existsSync).map((path) => `${path} ${statSync(path).ctimeMs}`)
}

function listExecutableDirectories(environment: Record<string, string>): string[] {
  const searchDirectories = splitSearchPath(environment.PATH).filter(existsSync)
  return [...new Set([...searchDirectories, ...findCommonExecutables(environment).map(dirname)])]
}

/** Lists the paths that dsh's user needs to read to run the toolchains in `environment`. Some do not exist. */
export function findToolchainPaths(home: string, environment: Record<string, string>): string[] {
  return [
    ...listManagerDirectories(home, environment),
    ...listExecutableDirectories(environment).flatMap((directory) => listInstallationPaths(directory, home)),
  ]
}

export function listInstallationPaths(executableDirectory: string, home: string): string[] {
  const prefix = dirname(executableDirectory)
  if (!['bin', 'sbin', 'condabin'].includes(basename(executableDirectory))) return [executableDirectory]
  // `share` holds an application's data, keyrings included, in the home and in ~/.local.
  const isPersonal = isInside(home, prefix) || prefix === join(home, '.local')
  if (!isPersonal && DISTRIBUTION_MARKERS.some((marker) => existsSync(join(prefix, marker)))) return [prefix]
  const entries = isPersonal ? PREFIX_ENTRIES : [...PREFIX_ENTRIES, 'share']
  return [executableDirectory, ...entries.map((name) => join(prefix, name))]
}

/** Where version managers keep one installation prefix for each version, relative to their own directory. */
const VERSION_DIRECTORIES = [
  ['.', 'versions', 'versions/node', 'envs', 'maven'],
  ['installs/python', 'installs/nodejs', 'installs/node', 'installs/maven'],
].flat()

/** Lists the directories that may be an installation prefix, including versions that are not on `PATH`. */
export function listInstallationPrefixes(home: string, environment: Record<string, string>): string[] {
  const managerDirectories = listManagerDirectories(home, environment).filter(existsSync)
  const versionPrefixes = managerDirectories
    .flatMap((manager) => VERSION_DIRECTORIES.map((path) => join(manager, path)))
    .filter(existsSync)
    .flatMap(tryListDirectory)
    .map(({ parentPath, name }) => join(parentPath, name))
    .filter((prefix) => existsSync(join(prefix, 'bin')))
  return [
    ...new Set([
      ...listExecutableDirectories(environment).map(dirname),
      ...managerDirectories,
      ...versionPrefixes,
    ]),
  ]
}
