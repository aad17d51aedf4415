import { relative } from 'node:path'
import type { Command } from '../../shared/commands.ts'
import { AppError } from '../../shared/errors.ts'
import { isOverlapping } from '../../shared/paths.ts'
import { formatHint, type SandboxPolicy } from '../../shared/sandbox.ts'
import type { Sandbox } from '../../shared/sessions.ts'
import { createCaller } from '../auth/caller.ts'
import { getEffectiveSandbox, getNarrowerSandbox } from '../auth/sandbox-limit.ts'
import type { DirectoryResolver } from '../auth/directory-resolver.ts'
import type { ChangeService } from '../changes/change-service.ts'
import { formatPathWarnings } from '../changes/change-warnings.ts'
import { getClonePaths } from '../changes/clone-manager.ts'
import { formatCommandId } from '../changes/helper-client.ts'
import type { AuthorizedLocation } from '../changes/types.ts'
import type { Config } from '../config/schema.ts'
import type { Host } from '../host/host.ts'
import type { RepositoryService } from '../repositories/service.ts'
import type { SandboxPolicies, TaskAccess } from '../sandbox/policies.ts'
import type { SandboxStorage } from '../sandbox/storage.ts'
import type { SessionRegistry } from '../sessions/registry.ts'
import { createPathMatcher } from '../utils/globs.ts'
import { isIsolated } from '../utils/paths.ts'
import { truncateStart } from '../utils/text.ts'
import type { TaskEvents } from './events.ts'
import { isLocal, type Task } from './task.ts'
import type { CommandOutcome, TaskRequest } from './documents.ts'

const OUTPUT_TAIL_CHARS = 4000
const MAX_INHERITANCE_WARNINGS = 5
const COMMAND_NOT_FOUND = 127
const GLOBAL_TOOL_HINT =
  'verify does not see tools that the agent installs globally; install them in the project, or in setup with isolate: true'

interface Dependencies {
  config: () => Config
  host: Host
  directories: DirectoryResolver
  registry: SessionRegistry
  changes: ChangeService
  events: TaskEvents
  repositories: RepositoryService
  sandboxPolicies: SandboxPolicies
  sandboxStorage: SandboxStorage
}

const DEPENDENCY_FILE =
  /(^|\/)(package\.json|[\w-]+[.-]lock(b|\.json|\.yaml)?|requirements[^/]*\.txt|pyproject\.toml|go\.(mod|sum)|pom\.xml)$/

export interface CommandContext {
  task: Task
  request: TaskRequest
  mode: Sandbox
  /** With the task's `attempt`, it distinguishes the runs of a command. */
  mergeCount: number
  /** Aborts when the task must stop. */
  signal: AbortSignal
}

/** Only a clone of the same directory receives the unapplied work of a dependency. */
const canInherit = (task: Task, dependency: Task) =>
  isIsolated(task) && dependency.cwd === task.cwd && (isLocal(dependency) || dependency.isShared)

const getCommandId = ({ task, mergeCount }: CommandContext, name: string) =>
  formatCommandId(task, `${name}:${task.attempt}:${mergeCount}`)

/** Manages the working directories, sandbox policies and `setup` and `verify` commands of tasks. */
export class TaskEnvironment {
  readonly #dependencies: Dependencies

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** Validates the directory again, creates a missing clone, and writes `files` before a turn. Returns warnings. */
  async ensureWorkingDirectory(task: Task, request: TaskRequest, signal?: AbortSignal): Promise<string[]> {
    const { repositories, changes, config } = this.#dependencies
    const origin = repositories.findOrigin(task.cwd)
    if (origin) repositories.resolveOrigin(createCaller(request.grant, config()), origin.address, origin.ref)
    else this.#requireAllowedDirectory(task, request)
    // Another node may have accepted a shared task, and fetched its repository.
    if (
      task.isShared &&
      task.phase === 'preparing' &&
      (request.isUpdate || !changes.clones.findCreated(task.workdir))
    )
      await repositories.ensureFetched(task.cwd, request.placement?.originCommit)
    await repositories.ensureCheckout(task.cwd)
    const unmatchedPatterns = isIsolated(task)
      ? await changes.ensureClone(this.getLocation(task, request), request.copyFiles, signal)
      : []
    if (task.phase === 'working') await this.#writeInputFiles(task, request)
    return formatPathWarnings('No file matches these entries of copyFiles', unmatchedPatterns)
  }

  getLocation({ id, sessionId, cwd, workdir }: Task, request: TaskRequest): AuthorizedLocation {
    return {
      id,
      sessionId,
      cwd,
      workdir,
      roots: createCaller(request.grant, this.#dependencies.config()).roots,
    }
  }

  createBaselineCommand(task: Task, request: TaskRequest): Command {
    return this.#dependencies.changes.snapshots.createBaselineCommand(this.getLocation(task, request))
  }

  takeBaseline(task: Task, request: TaskRequest): Promise<void> {
    return this.#dependencies.changes.snapshots.takeBaseline(this.getLocation(task, request))
  }

  inspectChanges(context: CommandContext, name: 'before' | 'after', previousTree?: string) {
    const location = this.getLocation(context.task, context.request)
    return this.#dependencies.changes.snapshots.inspectChanges(
      location,
      getCommandId(context, name),
      previousTree,
    )
  }

  /** Returns undefined if the dependency cache had the command's result. */
  runSetup(
    context: CommandContext,
    command: string,
    { usesCache }: { usesCache: boolean },
  ): Promise<CommandOutcome | undefined> {
    const { changes, sandboxPolicies, sandboxStorage } = this.#dependencies
    const { task, request, mode, signal } = context
    // Some package managers install into the token's package cache, which can be replaced.
    const packageCache = sandboxStorage.ensureCacheDirectory(task)
    return changes.setup.runSetup(this.getLocation(task, request), {
      command,
      usesCache,
      keyPatterns: request.setupCacheKey,
      context: JSON.stringify([
        task.owner,
        task.cwd,
        mode,
        this.#isConfined(task),
        packageCache,
        sandboxPolicies.describeToolchain(),
      ]),
      runCommand: () => this.runCommand(context, 'setup', command),
      signal,
    })
  }

  mergeOrigin({ task, request, signal }: CommandContext, dependencyTasks?: Task[]) {
    const cacheKey = request.sessionSetup?.cacheKey
    const isKeyFile = cacheKey?.length ? createPathMatcher(cacheKey) : () => false
    return this.#dependencies.changes.updateClone(this.getLocation(task, request), {
      attempt: task.attempt,
      isDependencyFile: (path) => DEPENDENCY_FILE.test(path) || isKeyFile(relative(task.workdir, path)),
      dependencyTasks,
      includesDependencies: request.isSelector,
      signal,
    })
  }

  /** Brings the work of the task's dependencies into its clone. Returns the conflicts, or undefined if it has none to merge. */
  async mergeDependencies(context: CommandContext): Promise<string[] | undefined> {
    const { task, request } = context
    const { events, changes } = this.#dependencies
    const hasMerged = changes.clones.findCreated(task.workdir)?.trees.lastUpdate !== undefined
    const predecessorIds =
      hasMerged && !this.hasMergedDependencies(task) ? [] : request.placement?.predecessorIds
    const dependencies = [
      ...(predecessorIds ?? []).flatMap((id) => events.find(id) ?? []),
      ...(request.isSelector ? [] : events.listDependencies(task.id)),
    ].filter((other) => canInherit(task, other))
    if (dependencies.length === 0) return undefined
    for (const dependency of dependencies) await events.cluster?.downloadChanges(dependency)
    const { conflicts } = await this.mergeOrigin(context, dependencies)
    if (conflicts.length === 0) await this.repeatStaleSetup(context)
    return conflicts
  }

  /** True after a restart that followed `mergeDependencies`. */
  hasMergedDependencies({ id, workdir }: Task): boolean {
    return this.#dependencies.changes.clones.findCreated(workdir)?.trees.lastUpdate?.taskId === id
  }

  /** Names the dependencies in the task's project whose unapplied work it does not have. */
  listInheritanceWarnings(task: Task): string[] {
    const { events, changes } = this.#dependencies
    return events
      .listDependencies(task.id)
      .filter((other) => !canInherit(task, other) && isOverlapping(task.cwd, other.cwd))
      .filter(({ id }) => changes.getChangesState(id) === 'pending')
      .slice(0, MAX_INHERITANCE_WARNINGS)
      .map(
        ({ id }) =>
          `Ran without the unapplied work of ${id}: that needs isolate and the same cwd${events.cluster ? ' and node' : ''}.`,
      )
  }

  /** Runs the session's `setup` again if a merge changed its dependency files. A failure shows in the verification. */
  async repeatStaleSetup(context: CommandContext): Promise<void> {
    const command = context.request.sessionSetup?.command
    if (command !== undefined)
      await this.#dependencies.changes.setup.repeatIfStale(context.task.workdir, () =>
        this.runCommand(context, 'repeated_setup', command),
      )
  }

  /** Returns undefined with `sandboxBackend: dsh`. */
  createSandboxPolicy(task: Task, request: TaskRequest, role: TaskAccess['role']): SandboxPolicy | undefined {
    const { sandboxPolicies, sandboxStorage, changes } = this.#dependencies
    if (!sandboxPolicies.isEnabled) return undefined
    const commands =
      task.locking === 'none' ? [] : [request.verify ?? '', request.sessionSetup?.command ?? '']
    return sandboxPolicies.createTaskPolicy({
      role,
      roots: this.getLocation(task, request).roots,
      cwd: task.cwd,
      clone: isIsolated(task)
        ? {
            ...getClonePaths(changes.clones.require(task.workdir)),
            isAliased: this.#isConfined(task),
            commands,
          }
        : undefined,
      cacheDirectory: sandboxStorage.ensureCacheDirectory(task),
    })
  }

  /** Runs a `setup` or `verify` command, never with more than `workspace-write`. */
  async runCommand(
    context: CommandContext,
    role: Exclude<TaskAccess['role'], 'agent'>,
    command: string,
  ): Promise<CommandOutcome> {
    const { host, config, sandboxPolicies } = this.#dependencies
    const { task, request, mode, signal } = context
    const { verifyTimeoutMs } = config()
    signal.throwIfAborted()
    const result = await host.call('command.run', {
      id: getCommandId(context, role),
      taskId: task.id,
      // dsh's own sandbox starts a command in the user's home if it cannot see the working directory.
      // With -P, what `setup` installs has no path of this clone, so other clones can use it.
      script: `exec 2>&1 </dev/null; cd ${role === 'verify' ? '-L' : '-P'} -- "$SIDECAR_WORKDIR" && exec bash -c "$SIDECAR_COMMAND"`,
      env: { SIDECAR_WORKDIR: task.workdir, SIDECAR_COMMAND: command },
      workdir: task.workdir,
      sandbox: getNarrowerSandbox(mode, 'workspace-write'),
      writableRoot: task.workdir,
      policy: this.createSandboxPolicy(task, request, role),
      timeoutMs: verifyTimeoutMs,
    })
    const { exitCode, timedOut, stdout, stderr, sandboxError, sandboxHints = [] } = result
    const lines = [(stdout || stderr).trimEnd(), ...sandboxHints.map(formatHint)]
    if (exitCode === COMMAND_NOT_FOUND && role === 'verify' && sandboxPolicies.isEnabled)
      lines.push(formatHint(GLOBAL_TOOL_HINT))
    if (sandboxError) lines.push(`[${sandboxError.message}]`)
    if (timedOut) lines.push(`[timed out after ${verifyTimeoutMs}ms (verifyTimeoutMs)]`)
    return { command, exitCode, outputTail: truncateStart(lines.join('\n'), OUTPUT_TAIL_CHARS), sandboxError }
  }

  /** Cancels the commands of any phase but `working`, where `turn.stop` does. A measurement always completes. */
  async cancelCommands(task: Task): Promise<void> {
    if (task.phase !== 'working') await this.#dependencies.host.call('command.cancel', { taskId: task.id })
  }

  /** Frees the snapshots and private directories of a task that has stopped. Never rejects. */
  async release(task: Task, request: TaskRequest, hasRunCommands: boolean): Promise<void> {
    const { changes, sandboxStorage } = this.#dependencies
    await Promise.all([
      changes.snapshots.releaseSnapshots(this.getLocation(task, request)),
      sandboxStorage.release(task, hasRunCommands),
    ])
  }

  /** Roots and symlinks can change after the submission. */
  #requireAllowedDirectory({ cwd }: Task, request: TaskRequest): void {
    const { directories, config } = this.#dependencies
    const realPath = directories.resolveWritable(createCaller(request.grant, config()), cwd)
    if (realPath === cwd) return
    throw new AppError(
      'forbidden',
      `The directory ${cwd} has become a link to ${realPath}. Submit the task again with the directory that you mean.`,
    )
  }

  /** The stored list is emptied before the first message, so that a restart cannot undo an edit of the agent. */
  async #writeInputFiles(task: Task, request: TaskRequest): Promise<void> {
    const { events, changes } = this.#dependencies
    const files = events.repository.readText(task.id, 'inputFiles')
    if (!files?.length) return
    await changes.writeInputFiles(this.getLocation(task, request), files)
    await events.commit('progress', () => {
      events.repository.writeTexts(task.id, { inputFiles: [] })
      return undefined
    })
  }

  /** Whether the session's agent runs in the sandbox. */
  #isConfined({ sessionId }: Task): boolean {
    const mode = this.#dependencies.registry.get(sessionId)?.mode
    return (
      mode !== undefined && getEffectiveSandbox(mode, this.#dependencies.config()) !== 'danger-full-access'
    )
  }
}
