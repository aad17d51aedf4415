import { execFile } from 'node:child_process'
import { mkdirSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import pLimit from 'p-limit'
import { getErrorMessage, type ErrorCode, type SerializedError } from '../../shared/errors.ts'
import type { SandboxPolicy } from '../../shared/sandbox.ts'
import { GitProtection } from './git/protection.ts'
import { MountTable, type ResolvedMount } from './mount-table.ts'
import { Namespaces } from './namespaces.ts'
import { findDiscardedPaths, preparePrivateDirectories } from './private-directories.ts'
import { ReplacedFileDetector } from './replaced-files.ts'
import { findLimitViolation, listCommandLines } from './resource-usage.ts'

const SAMPLE_INTERVAL_MS = 200

export type ConfinedMode = 'read-only' | 'workspace-write'

export interface SandboxOptions {
  policy: SandboxPolicy
  mode: ConfinedMode
  /** A real path that holds the private directories. It is created on first use. */
  stateDirectory: string
  /** Where dsh stores oversized output. The sandbox can read it, at the same path. */
  spillDirectory: string
  /** Shared by all sandboxes of a task. */
  taskDirectory: string
  /** Called once if the sandbox cannot start, exceeds a limit or dies. Its processes are then killed. */
  onError: (error: SerializedError) => void
}

export interface StopReport {
  /** The command lines of the processes that were still running. */
  commandLines: string[]
  warnings: string[]
}

/** One sandbox. Each part is set up on first use, so a task that runs no command starts no process. */
export class Sandbox {
  readonly policy: SandboxPolicy
  readonly mode: ConfinedMode
  /** Not visible in the sandbox. */
  readonly stagingDirectory: string
  /** Without the mounts that protect git's files, which are added when processes start. */
  readonly mountTable: MountTable
  /** Makes the version check and the write of a file tool one step. */
  readonly serializeWrite = pLimit(1)
  readonly #onError: SandboxOptions['onError']
  readonly #namespaces: Namespaces
  readonly #taskDirectory: string
  readonly #directories: string[]
  #isPrepared = false
  #gitProtection: GitProtection | undefined
  #monitor: NodeJS.Timeout | undefined
  #started: Promise<void> | undefined
  #stopped: Promise<StopReport> | undefined

  constructor({ policy, mode, stateDirectory, spillDirectory, taskDirectory, onError }: SandboxOptions) {
    this.#taskDirectory = taskDirectory
    this.policy = policy
    this.mode = mode
    this.#onError = onError
    this.#namespaces = new Namespaces(policy)
    this.#directories = [stateDirectory, spillDirectory]
    this.stagingDirectory = join(stateDirectory, 'staging')
    const mounts = policy.mounts.flatMap((mount): ResolvedMount[] => {
      const statePath = join(stateDirectory, encodeURIComponent(mount.target))
      if (mount.kind === 'private') return [{ ...mount, source: statePath }]
      if (mount.kind === 'hidden') return [{ ...mount, contentPath: mount.content ? statePath : '/dev/null' }]
      if (mount.kind === 'write' && mode === 'read-only') return [{ ...mount, kind: 'read' }]
      return mount.kind === 'file' ? [] : [mount]
    })
    mounts.push({ kind: 'read', source: spillDirectory, target: spillDirectory })
    this.mountTable = new MountTable(mounts)
  }

  /** Creates the private directories. Throws if the sandbox has stopped. */
  prepare(): void {
    if (this.#stopped) throw new Error('The sandbox of this task has stopped.')
    if (this.#isPrepared) return
    for (const directory of this.#directories) mkdirSync(directory, { recursive: true, mode: 0o700 })
    preparePrivateDirectories(this.mountTable, this.policy.mounts)
    this.#isPrepared = true
  }

  /** Rejects if the sandbox cannot start. */
  start(): Promise<void> {
    return (this.#started ??= this.#start())
  }

  /** Returns the command line that runs `argv` in the started sandbox. */
  wrapCommand(argv: string[], workdir: string): string[] {
    return this.#namespaces.wrapCommand(argv, workdir)
  }

  /** Kills all processes, and disables any git hooks and config that they were able to install. */
  stop(): Promise<StopReport> {
    return (this.#stopped ??= this.#stop())
  }

  async #start(): Promise<void> {
    const { protectedGitRoots } = this.policy
    try {
      this.prepare()
      if (this.mode !== 'read-only' && protectedGitRoots.length > 0)
        this.#gitProtection = await GitProtection.create(
          this.mountTable,
          protectedGitRoots,
          this.#taskDirectory,
        )
      const gitMounts = this.#gitProtection?.mounts ?? []
      const hiddenMounts = this.mountTable.mounts.filter(({ kind }) => kind === 'hidden')
      const detector = new ReplacedFileDetector([...gitMounts, ...hiddenMounts].map(({ target }) => target))
      await this.#namespaces.start(new MountTable([...this.mountTable.mounts, ...gitMounts]))
      this.#monitor = setInterval(() => this.#sample(detector), SAMPLE_INTERVAL_MS).unref()
    } catch (cause) {
      const message = `the sandbox could not start (${getErrorMessage(cause)}). \`dsh-sidecar doctor\` checks its requirements`
      this.#fail(message)
      throw new Error(message, { cause })
    }
    void this.#namespaces.exited.then((cause) => this.#fail(`the sandbox exited unexpectedly (${cause})`))
  }

  async #stop(): Promise<StopReport> {
    await Promise.allSettled([this.#started])
    clearInterval(this.#monitor)
    const commandLines = this.#inspect(listCommandLines) ?? []
    await this.#namespaces.stop()
    const disabled = await this.#gitProtection?.release().then(
      (paths) => paths.map((path) => `git hooks or config that could run commands were moved to ${path}`),
      (error: unknown) => [`new git repositories could not be checked for hooks (${getErrorMessage(error)})`],
    )
    const discarded = (this.#isPrepared ? findDiscardedPaths(this.mountTable) : []).map(
      (path) => `${path} was discarded; writing it on the host needs sandboxWritePaths in config.yml`,
    )
    return { commandLines, warnings: [...(disabled ?? []), ...discarded.slice(0, 1)] }
  }

  #sample(detector: ReplacedFileDetector): void {
    const violation = this.#inspect((rootPath) => findLimitViolation(rootPath, this.policy))
    if (violation) return this.#fail(violation, 'resource_limit_exceeded')
    for (const path of detector.findReplacedFiles()) {
      this.#remount(path).catch(() =>
        this.#fail(
          `${path} was replaced during the task, and could not be protected again. Submit the task again`,
        ),
      )
    }
  }

  async #remount(path: string): Promise<void> {
    const source = this.mountTable.locate(path).mount?.kind === 'hidden' ? '/dev/null' : path
    const [executable = '', ...args] = this.#namespaces.buildMountCommand(source, path)
    await promisify(execFile)(executable, args, { env: {}, cwd: '/' })
    if (this.#gitProtection?.isConfigCompromised(path))
      this.#fail(
        `${path} gained a setting that can run commands during the task. Review the warning, and submit the task again`,
      )
  }

  /** Returns undefined if the sandbox is not running, or exits while `read` runs. */
  #inspect<Value>(read: (rootPath: string) => Value): Value | undefined {
    const { rootPath } = this.#namespaces
    try {
      return rootPath === undefined ? undefined : read(rootPath)
    } catch {
      return undefined
    }
  }

  #fail(message: string, code: ErrorCode = 'sandbox_failed'): void {
    if (this.#stopped) return
    this.stop().catch(() => {})
    this.#onError({ code, message })
  }
}
