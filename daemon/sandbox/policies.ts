import { totalmem } from 'node:os'
import { join } from 'node:path'
import { LRUCache } from 'lru-cache'
import type { HostInfo } from '../../shared/bridge.ts'
import { isInside, isInsideAny } from '../../shared/paths.ts'
import type { SandboxPolicy } from '../../shared/sandbox.ts'
import type { Config } from '../config/schema.ts'
import { addCloneMounts, type CloneAccess } from './clone-mounts.ts'
import { readHostProfile, type HostProfile } from './host-profile.ts'
import { MountList, resolveHostPaths, type HostPath } from './mount-list.ts'
import { createNetworkPolicy } from './network.ts'
import { buildPrivateHome, CACHE_TARGET } from './private-home.ts'
import { findRepository } from './repositories.ts'
import { findPrivateSystemPaths } from './system-paths.ts'

const HOST_PROFILE_TTL_MS = 1000
const SYSTEM_SCAN_TTL_MS = 60_000
const MAX_GIT_PROCESS_COUNT = 4096

export interface PolicyDependencies {
  config: () => Config
  getHostInfo: () => HostInfo | undefined
  /** The roots of the config and of every token. */
  listAllRoots: () => string[]
  /** Real paths that no agent may read, even inside a root. */
  listSecretPaths: () => string[]
}

export interface TaskAccess {
  /** `repeated_setup` follows a merge. It runs code that the agent has edited, so it gets no `sandboxSetupEnv`. */
  role: 'agent' | 'setup' | 'repeated_setup' | 'verify'
  /** The roots of the task's token. */
  roots: string[]
  /** The directory that the caller named. */
  cwd: string
  clone?: CloneAccess
  cacheDirectory: string
}

interface GitAccess {
  /** Readable, with the repository around it as far as `roots` allow. */
  directory: string
  roots: string[]
  /** The sidecar's storage root for `directory`. It is readable, and is created if it is `writable`. */
  storageRoot: string
  writable: string
}

/** Computes sandbox policies. With `sandboxBackend: dsh` there is none, and each method returns undefined. */
export class SandboxPolicies {
  readonly #dependencies: PolicyDependencies
  readonly #profiles = new LRUCache<string, HostProfile, () => HostProfile>({
    max: 1,
    ttl: HOST_PROFILE_TTL_MS,
    memoMethod: (_key, _stale, { context: readProfile }) => readProfile(),
  })
  readonly #privateSystemPaths = new LRUCache<string, string[]>({
    max: 1,
    ttl: SYSTEM_SCAN_TTL_MS,
    memoMethod: findPrivateSystemPaths,
  })

  constructor(dependencies: PolicyDependencies) {
    this.#dependencies = dependencies
  }

  get isEnabled(): boolean {
    return this.#dependencies.config().sandboxBackend === 'namespace'
  }

  /** The policy for a task's agent, or for its `setup` or `verify` command. */
  createTaskPolicy({ role, roots, cwd, clone, cacheDirectory }: TaskAccess): SandboxPolicy | undefined {
    if (!this.isEnabled) return undefined
    const config = this.#dependencies.config()
    const profile = this.#getHostProfile()
    const setupPrefix = clone && {
      source: clone.setupPrefix,
      isWritable: role === 'setup' || role === 'repeated_setup',
    }
    const privateHome = buildPrivateHome({ ...profile, setupPrefix })
    const mounts = new MountList([profile.home, '/tmp', '/var/tmp'])
    mounts.add(privateHome.mounts)
    this.#addReadablePaths(
      mounts,
      profile,
      [...profile.readablePaths, ...profile.resolveResourcePaths()],
      roots,
    )
    const writePaths = resolveHostPaths(config.sandboxWritePaths, profile.allRoots)
    mounts.addHostPaths('write', writePaths)
    if (clone) addCloneMounts(mounts, clone, profile, roots)
    else mounts.addRealPath('write', cwd)
    mounts.add([{ kind: 'write', source: cacheDirectory, target: CACHE_TARGET }])

    const protectedGitRoots = clone ? [] : [cwd]
    const repository = clone ? undefined : findRepository(cwd, roots, profile.home)
    if (repository?.workTree === cwd && !isInside(repository.commonDirectory, cwd)) {
      const { commonDirectory, isVerified } = repository
      const isWritable = isVerified && isInsideAny(commonDirectory, roots)
      mounts.addRealPath(isWritable ? 'write' : 'read', commonDirectory)
      protectedGitRoots.push(commonDirectory)
    }

    const { sandboxEnv, sandboxSetupEnv } = config
    return {
      executables: profile.executables,
      environment: { ...profile.variables, ...privateHome.environment },
      mounts: this.#hideSecrets(mounts, profile, [...roots, ...writePaths.map(({ realPath }) => realPath)]),
      inheritedVariables: role === 'setup' ? [...sandboxEnv, ...sandboxSetupEnv] : sandboxEnv,
      network: createNetworkPolicy(config, profile.network),
      protectedGitRoots,
      hiddenRepository:
        repository && !isInsideAny(repository.workTree, roots) ? repository.workTree : undefined,
      maxMemoryBytes: config.maxTaskMemoryBytes ?? Math.floor(totalmem() / 2),
      maxProcessCount: config.maxTaskProcesses,
    }
  }

  /** The policy for the git helper, which reads files that agents have written. */
  createGitPolicy({ directory, roots, storageRoot, writable }: GitAccess): SandboxPolicy | undefined {
    if (!this.isEnabled) return undefined
    const profile = this.#getHostProfile()
    const { home, git, variables } = profile
    const gitVariables = Object.entries(variables).filter(([name]) => /^(GIT_|EMAIL$|TZ$)/.test(name))
    const mounts = new MountList([home, '/tmp'])
    for (const [path, content] of git.configFiles)
      mounts.add([{ kind: 'file', target: join(home, path), content }])
    this.#addReadablePaths(mounts, profile, git.readablePaths, roots)
    const repository = findRepository(directory, roots, profile.home)
    const readable = [repository?.workTree, repository?.commonDirectory, directory].flatMap((realPath) =>
      realPath === undefined || realPath === storageRoot ? [] : { realPath, symlinks: [] },
    )
    mounts.addHostPaths('read', readable)
    const mountArray = this.#hideSecrets(mounts, profile, roots)
    // Added last, because the storage root is inside a secret path.
    mountArray.push(
      { kind: 'read', source: storageRoot, target: storageRoot },
      { kind: 'write', source: writable, target: writable, create: writable === storageRoot },
    )
    return {
      executables: profile.executables,
      mounts: mountArray,
      environment: { ...Object.fromEntries(gitVariables), HOME: home, PATH: git.searchPath },
      inheritedVariables: [],
      network: { mode: 'none', hostPorts: [] },
      protectedGitRoots: [],
      maxMemoryBytes: totalmem(),
      maxProcessCount: MAX_GIT_PROCESS_COUNT,
    }
  }

  /** Describes the tools and settings that a command gets. It changes when one of them does. */
  describeToolchain(): string {
    const { toolchain, variables, configFiles, installationFiles } = this.#getHostProfile()
    const { sandboxBackend, sandboxEnv, sandboxSetupEnv } = this.#dependencies.config()
    const { bootId, environment = {} } = this.#dependencies.getHostInfo() ?? {}
    // The daemon does not know the values of secret variables, which change only when dsh restarts.
    const passedValues = [...sandboxEnv, ...sandboxSetupEnv].map((name) => environment[name] ?? bootId)
    const settings = sandboxBackend === 'dsh' ? bootId : [variables, passedValues]
    return JSON.stringify([toolchain, settings, ...configFiles, ...installationFiles])
  }

  #addReadablePaths(mounts: MountList, profile: HostProfile, systemPaths: HostPath[], roots: string[]): void {
    mounts.addSymlinks(profile.homeSymlinks)
    mounts.addHostPaths('read', systemPaths)
    for (const root of roots) mounts.addRealPath('read', root)
    mounts.addHostPaths(
      'read',
      resolveHostPaths(this.#dependencies.config().sandboxReadPaths, profile.allRoots),
    )
  }

  /** Another token's root is visible only inside this token's own directories or `sandboxReadPaths`. */
  #hideSecrets(mounts: MountList, profile: HostProfile, ownDirectories: string[]) {
    const { config, listSecretPaths } = this.#dependencies
    const allowed = [...ownDirectories, ...config().sandboxReadPaths]
    const isHiddenByDefault = (path: string) => !isInsideAny(path, allowed)
    const defaults = [
      ...this.#privateSystemPaths.memo('/etc'),
      ...profile.installationFiles.keys(),
      ...profile.allRoots,
    ]
    mounts.addHidden([...listSecretPaths(), ...defaults.filter(isHiddenByDefault)], profile.installationFiles)
    return mounts.toArray()
  }

  #getHostProfile(): HostProfile {
    const { config, getHostInfo, listAllRoots } = this.#dependencies
    const { bootId, environment = {}, privateDirs = [], dshHome } = getHostInfo() ?? {}
    const [allRoots, writePaths] = [listAllRoots(), config().sandboxWritePaths]
    return this.#profiles.memo(JSON.stringify([bootId, allRoots, writePaths]), {
      context: () => readHostProfile({ environment, privateDirs, dshHome }, allRoots, writePaths),
    })
  }
}
