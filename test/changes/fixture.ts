import { execFileSync } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { once } from 'node:events'
import { join } from 'node:path'
import { afterAll, beforeAll } from 'vitest'
import { createLogger } from '../../daemon/utils/log.ts'
import { Config } from '../../daemon/config/schema.ts'
import { Host } from '../../daemon/host/host.ts'
import { SandboxPolicies } from '../../daemon/sandbox/policies.ts'
import { openStore } from '../../daemon/database/open.ts'
import type { Store } from '../../daemon/database/store.ts'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { ChangeService } from '../../daemon/changes/change-service.ts'
import { getClonePaths } from '../../daemon/changes/clone-manager.ts'
import { HelperClient } from '../../daemon/changes/helper-client.ts'
import type { AuthorizedLocation } from '../../daemon/changes/types.ts'
import { Dsh, type DshOptions } from '../../scripts/harness/dsh.ts'
import { Model } from '../../scripts/harness/model.ts'
import {
  removeDirectory,
  createScratchDirectory,
  writeFiles,
  type Files,
} from '../../scripts/harness/system.ts'

const log = createLogger('error')

/** Runs shell commands in a directory, with a git identity and none of the user's git config. */
export function runShell(cwd: string, script: string): string {
  const identity = ['AUTHOR', 'COMMITTER'].flatMap((role) => [
    [`GIT_${role}_NAME`, 'Test'],
    [`GIT_${role}_EMAIL`, 'test@example.invalid'],
  ])
  const env = {
    ...process.env,
    ...Object.fromEntries(identity),
    GIT_CONFIG_GLOBAL: '/dev/null',
    // Since git 2.47, maintenance continues after a commit returns and creates a transient lock file.
    GIT_CONFIG_PARAMETERS: "'maintenance.auto=false'",
  }
  return execFileSync('bash', ['-ec', script], { cwd, env, encoding: 'utf8', stdio: 'pipe' }).trimEnd()
}

/** Starts dsh and its bridge for all tests of the enclosing block. */
export function useHost(options: Partial<DshOptions> = {}): { host: Host; dsh: Dsh } {
  const home = createScratchDirectory()
  const model = new Model()
  const dsh = new Dsh({ ...options, home, model })
  const host = new Host({ home, heartbeatMs: () => 30_000, log })
  beforeAll(async () => {
    await model.start()
    host.start()
    await Promise.all([once(host, 'up'), dsh.start()])
  })
  afterAll(async () => {
    await Promise.all([host.stop(), dsh.stop()])
    await model.close()
    removeDirectory(home)
  })
  return { host, dsh }
}

export type Edit = string | ((directory: string) => void)

/** A standalone `ChangeService`. The test acts as the task executor and the agent. */
export class ChangesFixture {
  readonly home: string
  readonly root: string
  readonly config = Config.parse({})
  readonly changes: ChangeService
  readonly helper: HelperClient
  readonly store: Store
  readonly #sandboxPolicies: SandboxPolicies

  constructor(host: Host, parentDirectories: { home?: string; root?: string } = {}) {
    const home = (this.home = createScratchDirectory(parentDirectories.home))
    this.root = createScratchDirectory(parentDirectories.root)
    const store = (this.store = openStore(join(home, 'state.db')))
    const getConfig = () => this.config
    const sandboxPolicies = new SandboxPolicies({
      config: getConfig,
      getHostInfo: () => host.info,
      listAllRoots: () => [this.root],
      listSecretPaths: () => [home],
    })
    this.changes = new ChangeService({ home, store, host, config: getConfig, log, sandboxPolicies })
    this.#sandboxPolicies = sandboxPolicies
    const layout = new StorageLayout(home)
    this.helper = new HelperClient({ host, layout, sandboxPolicies, config: getConfig })
    const storageDirectory = layout.getStorageRoot(this.root)
    afterAll(() => {
      store.close()
      for (const directory of [storageDirectory, home, this.root]) removeDirectory(directory)
    })
  }

  createAgentPolicy({ cwd, workdir, roots }: AuthorizedLocation) {
    const clone = { ...getClonePaths(this.changes.clones.require(workdir)), isAliased: true, commands: [] }
    return this.#sandboxPolicies.createTaskPolicy({
      role: 'agent',
      roots,
      cwd,
      clone,
      cacheDirectory: this.createDirectory(),
    })
  }

  applyToBranch(task: AuthorizedLocation, options = {}) {
    return this.changes.applyToBranch(task, {
      name: 'work',
      describeCommit: () => ({ message: 'Work', time: 0 }),
      ...options,
    })
  }

  /** Creates a directory containing `files`, then runs `script` in it. */
  createDirectory(files: Files = {}, script = ''): string {
    const directory = writeFiles(join(this.root, randomUUID().slice(0, 8)), files)
    if (script) runShell(directory, script)
    return directory
  }

  createLocation(cwd: string): AuthorizedLocation {
    return { id: randomUUID(), sessionId: randomUUID(), cwd, workdir: cwd, roots: [this.root] }
  }

  async createClone(cwd: string, copyFiles?: string[]): Promise<AuthorizedLocation> {
    const location = this.createLocation(cwd)
    location.workdir = this.changes.clones.reserve(location.sessionId, cwd, {
      owner: 'owner',
      isDeferred: false,
    })
    await this.changes.ensureClone(location, copyFiles)
    return location
  }

  takeBaseline(location: AuthorizedLocation) {
    return this.changes.snapshots.takeBaseline(location)
  }

  /** Simulates a task: takes the baseline snapshot, applies `edit` and measures the changes. */
  async runTask(target: string | AuthorizedLocation, edit: Edit) {
    const location =
      typeof target === 'string' ? this.createLocation(target) : { ...target, id: randomUUID() }
    await this.takeBaseline(location)
    if (typeof edit === 'string') runShell(location.workdir, edit)
    else edit(location.workdir)
    const measurement = await this.changes.measureChanges(location)
    await this.changes.snapshots.releaseSnapshots(location)
    return { ...location, ...measurement }
  }
}

/** Commits all files, with an old mtime so that git does not treat their index entries as racily clean. */
export const COMMIT =
  'find . -type f -exec touch -d 2020-01-01 {} +; git init -qb main; git add -A; git commit -qm start'
