import { apiName, AppError, buildMessage } from '../../../shared/errors.ts'
import { isInsideAny } from '../../../shared/paths.ts'
import type { Caller, Grant } from '../../auth/caller.ts'
import type { DirectoryResolver } from '../../auth/directory-resolver.ts'
import { LOCAL_NODE } from '../../config/schema.ts'
import type { RepositoryService } from '../../repositories/service.ts'
import type { SubmitRequest, SubmitResult } from '../../tasks/cluster-port.ts'
import type { TaskService } from '../../tasks/service.ts'
import { isLocal, type Task } from '../../tasks/task.ts'
import { quoteValue } from '../../utils/parse.ts'
import type { NodeEntry } from '../node-directory.ts'
import type { RoutingDependencies } from './dependencies.ts'
import type { SessionLocator } from './session-locator.ts'

interface Dependencies extends RoutingDependencies {
  sessionLocator: SessionLocator
  tasks: TaskService
  directories: DirectoryResolver
  repositories: RepositoryService
  synchronize: () => Promise<void>
}

const mayHaveDirectory = (grant: Grant, { report }: NodeEntry, cwd: string | undefined) =>
  !cwd?.startsWith('/') || isInsideAny(cwd, grant.roots ?? report?.roots ?? [])

/** Sends the submission or cancellation of a task that is not shared to the node that must run it. */
export class SubmissionRouter {
  readonly #dependencies: Dependencies
  readonly #callSubmit
  readonly #callCancel
  readonly #callHasDirectory

  constructor(dependencies: Dependencies) {
    const { peers, tasks, serveCall } = (this.#dependencies = dependencies)
    this.#callSubmit = peers.register({
      name: 'submit',
      handle: ({ grant, request }: { grant: Grant; request: SubmitRequest }) =>
        serveCall(grant, async (caller) => {
          this.#requireNotDraining(request)
          return tasks.submitLocally(caller, request)
        }),
    })
    this.#callCancel = peers.register({
      name: 'cancel',
      handle: ({ grant, taskId }: { grant: Grant; taskId: string }) =>
        serveCall(grant, (caller) => tasks.cancel(caller, taskId)),
    })
    this.#callHasDirectory = peers.register({
      name: 'hasDirectory',
      handle: ({ grant, cwd }: { grant: Grant; cwd?: string }) =>
        serveCall(grant, async (caller) => this.#hasDirectory(caller, cwd)),
    })
  }

  async forwardSubmission(caller: Caller, request: SubmitRequest): Promise<SubmitResult | undefined> {
    const { link, tasks, synchronize } = this.#dependencies
    const node = await this.#selectNode(caller, request)
    if (node === undefined) link.requireAvailable()
    else if (node === link.nodeName) this.#requireNotDraining(request)
    if (node === undefined || node === link.nodeName) return undefined
    const { task, deduplicated } = await this.#callSubmit(node, { grant: caller.grant, request })
    await synchronize()
    if (tasks.events.find(task.id)) return { task: tasks.require(caller, task.id), deduplicated }
    throw new AppError(
      'unavailable',
      buildMessage`Node ${node} has stored the task ${task.id}, but has not published it yet. Do not submit it again; call ${apiName('task_wait')} later.`,
      { taskId: task.id },
    )
  }

  async forwardCancellation({ grant }: Caller, { id, node }: Task): Promise<void> {
    await this.#callCancel(node as string, { grant, taskId: id })
    await this.#dependencies.synchronize()
  }

  /** Returns undefined for a shared task, which any node can accept. */
  async #selectNode(
    caller: Caller,
    { submission, kind, retryOf }: SubmitRequest,
  ): Promise<string | undefined> {
    const { link, nodes, tasks, sessionLocator, repositories } = this.#dependencies
    const { sessionId, repository, cwd, dependsOn = [] } = submission
    const getNode = (task: Task) => task.node ?? link.nodeName
    const requestedNode = submission.node === LOCAL_NODE ? link.nodeName : submission.node
    if (requestedNode !== undefined && requestedNode !== link.nodeName && retryOf === null)
      nodes.require(requestedNode)
    if (sessionId !== undefined) {
      const { node, isShared } = await sessionLocator.locate(caller, sessionId)
      return isShared && kind === 'task' ? undefined : node || link.nodeName
    }
    if (repository !== undefined) {
      // A task from before its node joined has its work only there.
      const { directory } = repositories.resolveOrigin(caller, repository, submission.ref)
      const boundDependency = dependsOn
        .map((id) => tasks.require(caller, id))
        .find((task) => !task.isShared && task.cwd === directory)
      return boundDependency && getNode(boundDependency)
    }
    const original = retryOf === null ? undefined : tasks.events.find(retryOf)
    if (original && (isLocal(original) || nodes.find(getNode(original)))) return getNode(original)
    if (requestedNode !== undefined) return requestedNode
    const node = await this.#findNodeWithDirectory(caller, cwd)
    if (node !== undefined || !original) return node ?? this.#findNodeWithRoot(caller, cwd)
    throw new AppError(
      'conflict',
      `The node ${getNode(original)} was removed, and no other node has ${quoteValue(original.cwd)}. Submit a new task.`,
    )
  }

  /** For a `cwd` that no node has. The validation on the returned node gives the cause. */
  #findNodeWithRoot({ grant }: Caller, cwd: string | undefined): string {
    const { link, nodes } = this.#dependencies
    const names = nodes
      .list()
      .filter((node) => mayHaveDirectory(grant, node, cwd))
      .map(({ name }) => name)
    return names.includes(link.nodeName) ? link.nodeName : (names[0] ?? link.nodeName)
  }

  async #findNodeWithDirectory(caller: Caller, cwd: string | undefined): Promise<string | undefined> {
    const { link, nodes } = this.#dependencies
    const { grant } = caller
    if (nodes.list().length === 0) link.requireAvailable()
    const answers = await Promise.all(
      nodes.list().map(async (node) => ({
        name: node.name,
        hasDirectory:
          node.name === link.nodeName
            ? this.#hasDirectory(caller, cwd)
            : await this.#callHasDirectory(node.name, { grant, cwd }).catch(() =>
                mayHaveDirectory(grant, node, cwd) ? undefined : false,
              ),
      })),
    )
    const matches = answers.filter(({ hasDirectory }) => hasDirectory !== false)
    if (matches.length <= 1) return matches[0]?.name
    const names = matches.map(({ name, hasDirectory }) => (hasDirectory ? name : `${name} (not responding)`))
    throw new AppError(
      'invalid_input',
      buildMessage`${cwd === undefined ? 'The default cwd' : quoteValue(cwd)} is on several nodes: ${names.join(', ')}. Pass one of them as ${apiName('node')}, or pass ${apiName('repository')} to run on any node.`,
      { nodes: matches.map(({ name }) => name) },
    )
  }

  #hasDirectory(caller: Caller, cwd: string | undefined): boolean {
    try {
      return Boolean(this.#dependencies.directories.resolve(caller, cwd))
    } catch (error) {
      if (error instanceof AppError) return false
      throw error
    }
  }

  #requireNotDraining({ kind }: SubmitRequest): void {
    const { link, nodes } = this.#dependencies
    if (kind === 'task' && nodes.find(link.nodeName)?.isDraining)
      throw new AppError(
        'unavailable',
        `This task must run on the node ${link.nodeName}, which is being drained and takes no new tasks. Try again when the operator has resumed it.`,
      )
  }
}
