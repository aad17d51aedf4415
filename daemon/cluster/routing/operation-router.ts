import { apiName, AppError, buildMessage } from '../../../shared/errors.ts'
import type { Caller, Grant } from '../../auth/caller.ts'
import type { TaskService } from '../../tasks/service.ts'
import { isFinished, isLocal, UNASSIGNED, type Task } from '../../tasks/task.ts'
import type { ToolContext } from '../../tools/define.ts'
import type { Invoke, Operation } from '../../tools/invoke.ts'
import { withProgress } from '../../tools/progress.ts'
import { waitUntil } from '../../utils/timers.ts'
import type { SharedChanges } from '../replication/shared-changes.ts'
import type { RoutingDependencies } from './dependencies.ts'
import { NodeUnavailableError } from './peer-channel.ts'
import type { SessionLocator } from './session-locator.ts'

export interface Call {
  operation: Operation
  /** The arguments as the client sent them, and as they were parsed. */
  args: unknown
  input: Record<string, unknown>
}

interface ForwardedCall {
  grant: Grant
  operationKey: string
  args: unknown
}

interface Dependencies extends RoutingDependencies {
  sessionLocator: SessionLocator
  sharedChanges: SharedChanges
  tasks: TaskService
  synchronize: () => Promise<void>
}

/** Forwards a call that needs another node's dsh or files. Every other call is answered from this node's store. */
export class OperationRouter {
  readonly #dependencies: Dependencies
  readonly #operationsByKey = new Map<string, Operation>()
  /** A caller can copy an operation, so its handler identifies it. */
  readonly #keysByHandler = new Map<unknown, string>()
  readonly #callOperation
  #invoke: Invoke | undefined

  constructor(dependencies: Dependencies) {
    this.#dependencies = dependencies
    this.#callOperation = dependencies.peers.register({
      name: 'invoke',
      handle: ({ grant, operationKey, args }: ForwardedCall, signal) =>
        dependencies.serveCall(grant, (caller) => {
          const operation = this.#operationsByKey.get(operationKey)
          if (operation && this.#invoke)
            return this.#invoke(operation, args, caller, { signal, isForwarded: true })
          throw new AppError(
            'unavailable',
            `Node ${dependencies.link.nodeName} lacks ${operationKey}. Ask the operator to upgrade it.`,
          )
        }),
    })
  }

  /** `operations` has a key for each operation that can be forwarded. The keys are the same on every node. */
  serveOperations(invoke: Invoke, operations: (readonly [string, Operation])[]): void {
    this.#invoke = invoke
    for (const [key, operation] of operations) {
      this.#operationsByKey.set(key, operation)
      // oxlint-disable-next-line typescript/unbound-method -- only its identity is used
      this.#keysByHandler.set(operation.handler, key)
    }
  }

  /** Resolves to undefined if this node must run the call. It then has the files that the call needs. */
  async forwardCall(call: Call, context: ToolContext): Promise<object | undefined> {
    const { tasks, sharedChanges } = this.#dependencies
    const { operation, input } = call
    const requireTask = () => tasks.require(context.caller, String(input.taskId))
    switch (operation.needs) {
      case 'rows':
        return undefined
      case 'patch':
        await sharedChanges.downloadTask(requireTask())
        return undefined
      case 'clone':
      case 'objects':
        return this.#forwardChangeCall(call, requireTask(), context)
      case 'prompt': {
        const hasPrompt = (task: Task) => tasks.listPrompts(task).some(({ id }) => id === input.promptId)
        const node = tasks.listAllRunning().find(hasPrompt)?.node
        return node && !context.isForwarded ? this.#sendCall(node, call, context) : undefined
      }
      case undefined:
        return typeof input.sessionId === 'string' && !context.isForwarded
          ? this.#forwardSessionCall(call, context)
          : undefined
    }
  }

  /** Runs a call on each other node that responds. */
  callOtherNodes<Output extends object>(operation: Operation<Output>, args: object, context: ToolContext) {
    const { nodes } = this.#dependencies
    const names = context.isForwarded ? [] : nodes.listOthers().map(({ name }) => name)
    const call = { operationKey: this.#getKey(operation), grant: context.caller.grant, args }
    return Promise.all(
      names.map((node) =>
        this.#callOperation(node, call, context.signal).then(
          (result) => ({ node, result: result as Output, error: undefined }),
          (error: AppError) => ({ node, result: undefined, error }),
        ),
      ),
    )
  }

  /** False for the session of a run that was replaced, and for one that `node` has read but does not run. */
  isCurrentSession(caller: Caller, { sessionId, node }: { sessionId: string; node?: string }): boolean {
    const location = this.#dependencies.sessionLocator.findByTasks(caller, sessionId)
    return !location || (location.sessionId === sessionId && location.node === node)
  }

  /** The task's own node is preferred, because it has the clone. The database has the work of a shared task too. */
  async #forwardChangeCall(call: Call, task: Task, context: ToolContext): Promise<object | undefined> {
    const { link, sharedChanges } = this.#dependencies
    const { needs, scope } = call.operation
    // A node without the database cannot know whether the task was discarded or continued elsewhere.
    if (task.isShared && scope !== 'read') link.requireAvailable()
    if (task.node && !context.isForwarded) {
      try {
        return await this.#sendCall(task.node, call, context)
      } catch (error) {
        if (!task.isShared || !(error instanceof NodeUnavailableError)) throw error
      }
    }
    if (!isLocal(task) && !task.isShared) throw new NodeUnavailableError(task.node as string)
    if (!isFinished(task) || needs === 'clone') return undefined
    await sharedChanges.downloadSession(task)
    await sharedChanges.fetchOrigin(task)
    return undefined
  }

  async #forwardSessionCall(call: Call, context: ToolContext): Promise<object | undefined> {
    const { link, sessionLocator } = this.#dependencies
    const { input } = call
    const requestedId = String(input.sessionId)
    let location = await sessionLocator.locate(context.caller, requestedId)
    if (location.node === UNASSIGNED && call.operation.name === 'session_wait') {
      input.timeoutMs = await this.#waitForAssignment(requestedId, Number(input.timeoutMs), context)
      location = await sessionLocator.locate(context.caller, requestedId)
    }
    input.sessionId = location.sessionId
    if (location.node === link.nodeName) return undefined
    // The parsed arguments of these operations are valid arguments too.
    if (location.node !== UNASSIGNED) return this.#sendCall(location.node, { ...call, args: input }, context)
    if (call.operation.scope === 'read' || call.operation.name === 'session_cancel') return undefined
    throw new AppError(
      'conflict',
      buildMessage`No node has started this session yet. Wait for its task with ${apiName('task_wait')}, then try again.`,
    )
  }

  /** Returns the part of `timeoutMs` that remains. */
  async #waitForAssignment(sessionId: string, timeoutMs: number, context: ToolContext): Promise<number> {
    const { tasks, sessionLocator } = this.#dependencies
    const deadline = Date.now() + timeoutMs
    const isSettled = () => {
      const location = sessionLocator.findByTasks(context.caller, sessionId)
      return location?.node !== UNASSIGNED || tasks.listUnfinishedInSession(location.sessionId).length === 0
    }
    const subscribe = (listener: () => void) => {
      tasks.events.on('changed', listener)
      return () => void tasks.events.off('changed', listener)
    }
    const wait = () => waitUntil(isSettled, { timeoutMs, subscribe, signal: context.signal })
    await withProgress(() => 'queued, waiting for a node', wait, context)
    return Math.max(deadline - Date.now(), 0)
  }

  async #sendCall(node: string, { operation, args }: Call, context: ToolContext): Promise<object> {
    const call = { operationKey: this.#getKey(operation), grant: context.caller.grant, args }
    const send = () => this.#callOperation(node, call, context.signal)
    const result = await withProgress(() => `waiting for node ${node}`, send, context)
    await this.#dependencies.synchronize()
    return result
  }

  // oxlint-disable-next-line typescript/unbound-method -- only its identity is used
  #getKey({ handler, name }: Operation): string {
    return this.#keysByHandler.get(handler) ?? name
  }
}
