import { requireActiveToken, requireScope, type Caller } from '../auth/caller.ts'
import { apiName, AppError, buildMessage } from '../../shared/errors.ts'
import { yieldIfBusy } from '../utils/event-loop.ts'
import { parseInput } from '../utils/parse.ts'
import type { CallOptions, ToolContext, Tool } from './define.ts'
import type { DaemonDependencies } from '../dependencies.ts'

/** A tool call, a resource read or a panel call. */
export interface Operation<Output extends object = object> extends Pick<
  Tool,
  'name' | 'scope' | 'input' | 'audit' | 'needs'
> {
  handler(args: Record<string, unknown>, context: ToolContext): Output | Promise<Output>
}

export type Invoke = ReturnType<typeof createInvoke>

const AUDITED_FIELDS = [
  'taskId',
  'sessionId',
  'promptId',
  'decision',
  'branch',
  'push',
  'path',
  'provider',
  'model',
  'reasoningEffort',
]

/** Single entry point for tool, resource, CLI and panel calls, so none bypasses a check. Throws only `AppError`. */
export function createInvoke(dependencies: DaemonDependencies) {
  const { config, log, cluster } = dependencies
  const waitCounts = new Map<string, number>()

  const acquireWaitSlot = ({ identity }: Caller): Disposable => {
    const addWaits = (delta: number) => void waitCounts.set(identity, (waitCounts.get(identity) ?? 0) + delta)
    if ((waitCounts.get(identity) ?? 0) >= config().maxWaiters) {
      throw new AppError(
        'limit_exceeded',
        buildMessage`This token has ${config().maxWaiters} waiting calls (maxWaiters). Wait on many tasks with one ${apiName('task_wait')}, or pass ${apiName('timeoutMs')} 0 to return at once.`,
      )
    }
    addWaits(1)
    return { [Symbol.dispose]: () => addWaits(-1) }
  }

  const runOperation = async <Output extends object>(
    operation: Operation<Output>,
    args: unknown,
    context: ToolContext,
  ) => {
    const { caller } = context
    await yieldIfBusy()
    requireActiveToken(caller)
    requireScope(caller, operation.scope, operation.name)
    // Some clients send a dummy argument to a tool that has no parameters.
    const hasNoParameters = Object.keys(operation.input.shape).length === 0
    const input = parseInput(
      operation.input,
      hasNoParameters ? {} : args,
      buildMessage`Bad arguments for ${apiName(operation.name)}`,
    )
    using _waitSlot = Number(input.timeoutMs) > 0 ? acquireWaitSlot(caller) : undefined
    const forwardedValue = cluster && (await cluster.router.forwardCall({ operation, args, input }, context))
    const value = (forwardedValue as Output | undefined) ?? (await operation.handler(input, context))
    if (operation.audit && !forwardedValue) {
      const fields: Record<string, unknown> = { ...(value as object), ...input }
      const subject = Object.fromEntries(AUDITED_FIELDS.map((field) => [field, fields[field]]))
      await recordCompletedAction(context, operation.name, subject)
    }
    if (cluster) await cluster.publishPending()
    requireActiveToken(caller)
    return value
  }

  return async <Output extends object>(
    operation: Operation<Output>,
    args: unknown,
    caller: Caller,
    call?: CallOptions,
  ) => {
    try {
      return await runOperation(operation, args, { ...dependencies, signal: caller.signal, ...call, caller })
    } catch (err) {
      if (err instanceof AppError) throw err
      log.error({ err, operation: operation.name }, 'call failed')
      throw new AppError(
        'internal_error',
        buildMessage`${apiName(operation.name)} failed inside the sidecar; its log has the cause. Try again, and tell the operator if it persists.`,
      )
    }
  }
}

/** Logs a failed audit write instead of throwing: the action is complete, so a full disk must not fail the call. */
export function recordCompletedAction(
  { audit, caller, log }: Pick<ToolContext, 'audit' | 'caller' | 'log'>,
  action: string,
  subject: Record<string, unknown>,
): Promise<void> {
  return audit
    .record(caller.name, action, subject)
    .catch((err: unknown) =>
      log.error({ err, actor: caller.name, action, subject }, 'could not write the audit log'),
    )
}
