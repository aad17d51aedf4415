import { homedir } from 'node:os'
import { dirname, join } from 'node:path'
import type { HostInfo } from '../../shared/bridge.ts'
import { isInside, isInsideAny } from '../../shared/paths.ts'
import { resolveRealPath } from '../auth/directory-resolver.ts'
import { filterEnvironment } from './environment.ts'
import { findExecutables, SYSTEM_DIRECTORIES } from './executables.ts'
import { resolveHostPaths } from './mount-list.ts'
import { MINIMAL_SYSTEM_PATHS, SYSTEM_PATHS } from './system-paths.ts'
import { readHostNetwork } from './network.ts'
import { findEndpoints, findReferencedPaths, readInstallationConfig, readToolConfig } from './tool-config.ts'
import {
  describeToolchainFiles,
  findToolchainPaths,
  listInstallationPaths,
  splitSearchPath,
} from './toolchains.ts'

export type HostProfile = ReturnType<typeof readHostProfile>

/** Reads what all sandboxes take from dsh's user. Agents can write `allRoots` and `writePaths`. */
export function readHostProfile(
  { environment, privateDirs, dshHome }: Pick<HostInfo, 'environment' | 'privateDirs' | 'dshHome'>,
  allRoots: string[],
  writePaths: string[],
) {
  const agentDirectories = [...allRoots, ...writePaths]
  const home = environment.HOME || homedir()
  const realHome = resolveRealPath(home)
  // dsh's tools need its installation, which contains ripgrep, and its skills and global instructions.
  const resourcePaths = privateDirs.flatMap((path) =>
    path === dshHome ? [join(path, 'skills'), join(path, 'AGENTS.md')] : path,
  )
  resourcePaths.push(join(home, '.agents/skills'))
  const projectDirectories = agentDirectories.filter((directory) => !isInside(realHome, directory))
  const configFiles = readToolConfig(home, environment)
  const installationFiles = readInstallationConfig(home, environment, agentDirectories)
  const variables = filterEnvironment(environment)
  const settings = [
    ...configFiles.values(),
    ...[...installationFiles].flatMap(([path, text]) => (isInsideAny(path, projectDirectories) ? [] : text)),
    ...Object.entries(variables).map((entry) => entry.join('=')),
  ].join('\n')
  const resolveUserPaths = (paths: string[]) =>
    resolveHostPaths(paths, agentDirectories).filter(
      ({ realPath }) => !isInside(realHome, realPath) && !isInsideAny(realPath, projectDirectories),
    )
  const userPaths = resolveUserPaths([
    ...findToolchainPaths(home, environment),
    ...findReferencedPaths(settings, home),
  ])

  // The sidecar's git commands must not run a `git` that an agent has put on PATH.
  const [git] = resolveUserPaths(splitSearchPath(environment.PATH).map((directory) => join(directory, 'git')))
  const gitDirectory = dirname(git?.realPath ?? '/usr/bin/git')
  const gitFiles = new Map([...configFiles].filter(([path]) => /^\.(gitconfig|config\/git\/)/.test(path)))
  const gitPaths = findReferencedPaths([...gitFiles.values()].join('\n'), home)
  // The git helper runs on the daemon's Node.
  for (const directory of [gitDirectory, dirname(process.execPath)])
    if (!SYSTEM_DIRECTORIES.includes(directory)) gitPaths.push(...listInstallationPaths(directory, home))
  return {
    // A private directory cannot replace the sandbox's root directory.
    home: realHome === '/' ? '/home/sandbox' : realHome,
    homeSymlinks: resolveHostPaths([home], agentDirectories).flatMap(({ symlinks }) => symlinks),
    configFiles,
    variables,
    searchPath: splitSearchPath(environment.PATH).join(':') || '/usr/local/bin:/usr/bin:/bin',
    allRoots,
    toolchain: describeToolchainFiles(home, environment),
    network: readHostNetwork(findEndpoints(settings)),
    executables: findExecutables(),
    readablePaths: [...resolveHostPaths(SYSTEM_PATHS, agentDirectories), ...userPaths],
    /** Not cached with the profile, so that a task sees the skills and instructions created just before it. */
    resolveResourcePaths: () => resolveHostPaths(resourcePaths, agentDirectories),
    git: {
      configFiles: gitFiles,
      searchPath: [gitDirectory, ...SYSTEM_DIRECTORIES].join(':'),
      readablePaths: [...resolveHostPaths(MINIMAL_SYSTEM_PATHS, []), ...resolveUserPaths(gitPaths)],
    },
    installationFiles,
  }
}
