import { randomUUID } from 'node:crypto'
import { readFileSync } from 'node:fs'
import type { Command } from '../../shared/commands.ts'
import { AppError } from '../../shared/errors.ts'
import type { Config } from '../config/schema.ts'
import type { HelperResponse, Input, Operation, Output } from '../git-helper/operations.ts'
import type { SnapshotContext } from '../git-helper/snapshot-store.ts'
import { HostError } from '../host/errors.ts'
import type { Host } from '../host/host.ts'
import type { SandboxPolicies } from '../sandbox/policies.ts'
import { getPackagePath } from '../utils/package.ts'
import type { StorageLayout } from './storage-layout.ts'
import type { AuthorizedLocation, TaskLocation } from './types.ts'

const OPERATION_TIMEOUT_MS = 600_000
const SNAPSHOT_TIMEOUT_MS = 60_000
/** What git needs of dsh's environment with `sandboxBackend: dsh`. A policy has its own environment. */
const GIT_VARIABLE = /^(HOME|PATH|XDG_CONFIG_HOME|TZ|EMAIL|GIT_.*)$/

/** A failed operation. `reason` is a lower-case clause, for use after a colon. */
export class HelperError extends AppError {
  readonly reason: string
  /** Set if the operation changed nothing because of these paths. */
  readonly conflicts: string[] | undefined

  constructor(reason: string, conflicts?: string[]) {
    super('operation_failed', reason)
    this.reason = reason
    this.conflicts = conflicts
  }
}

/** For `catch`: returns a `HelperError`, and rethrows any other error, such as an outage of dsh. */
export function catchHelperError(error: unknown): HelperError {
  if (error instanceof HelperError) return error
  throw error
}

/**
 * Deterministic, so that a restarted daemon joins the running command. A shared task that starts again has a new
 * session, so it gets no result of its earlier run.
 */
export const formatCommandId = ({ id, sessionId }: TaskLocation, name: string) => `${id}:${sessionId}:${name}`

export interface HelperAccess extends Partial<Pick<Command, 'id' | 'taskId'>> {
  /** The helper can read the repository around `cwd`, and the storage root for it. */
  location: Pick<AuthorizedLocation, 'cwd' | 'roots'>
  /** The only writable directory. Defaults to that storage root. */
  writable?: string
}

interface Dependencies {
  host: Host
  layout: StorageLayout
  sandboxPolicies: SandboxPolicies
  config: () => Config
}

/** Calls the git helper, which dsh runs in a sandbox. The daemon itself starts no process in a working directory. */
export class HelperClient {
  readonly #dependencies: Dependencies
  /** Sent with each command, so that an upgrade of the package does not affect a running daemon. */
  readonly #source = readFileSync(getPackagePath('dist/git-helper.cjs'), 'utf8')

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
  }

  /** `name` identifies the context's temporary directory. */
  createSnapshotContext(name: string, directory: string): SnapshotContext {
    const { layout, config } = this.#dependencies
    return {
      storageRoot: layout.getStorageRoot(directory),
      contextDirectory: layout.getContextDirectory(name, directory),
      directory,
      cachedStore: layout.getCachedStore(directory),
      maxFiles: config().maxSnapshotFiles,
      timeoutMs: SNAPSHOT_TIMEOUT_MS,
    }
  }

  createCommand<Name extends Operation>(operation: Name, input: Input<Name>, access: HelperAccess): Command {
    const { host, layout, sandboxPolicies } = this.#dependencies
    const { location, id = randomUUID(), taskId } = access
    layout.ensureHomeStorageRoot()
    const storageRoot = layout.getStorageRoot(location.cwd)
    const writable = access.writable ?? storageRoot
    const policy = sandboxPolicies.createGitPolicy({
      directory: location.cwd,
      roots: location.roots,
      storageRoot,
      writable,
    })
    const hostVariables = Object.entries(policy ? {} : (host.info?.environment ?? {}))
    return {
      id,
      taskId,
      script: 'exec "$SIDECAR_NODE" -e "eval(process.env.SIDECAR_SOURCE)"',
      env: {
        ...Object.fromEntries(hostVariables.filter(([name]) => GIT_VARIABLE.test(name))),
        SIDECAR_NODE: process.execPath,
        SIDECAR_SOURCE: this.#source,
      },
      workerRequest: JSON.stringify({ operation, input }),
      workdir: '/',
      sandbox: 'workspace-write',
      writableRoot: layout.getWritableRoot(writable),
      policy,
      timeoutMs: OPERATION_TIMEOUT_MS,
    }
  }

  /** Throws a `HelperError` if the operation fails. */
  async call<Name extends Operation>(
    operation: Name,
    input: Input<Name>,
    access: HelperAccess,
  ): Promise<Output<Name>> {
    const { exitCode, timedOut, stdout, stderr } = await this.#dependencies.host
      .call('command.run', this.createCommand(operation, input, access))
      .catch((error: unknown) => {
        throw error instanceof HostError ? new HelperError(error.message) : error
      })
    if (exitCode !== 0) throw new HelperError(stderr.trim() || 'it was interrupted')
    const { output, failure } = JSON.parse(stdout) as HelperResponse
    if (!failure) return output as Output<Name>
    throw new HelperError(
      timedOut ? `it timed out after ${OPERATION_TIMEOUT_MS / 1000} s` : failure.reason,
      failure.conflicts,
    )
  }

  async cancel(id: string): Promise<void> {
    await this.#dependencies.host.call('command.cancel', { id })
  }
}
