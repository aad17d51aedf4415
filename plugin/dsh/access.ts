import { AppError, getErrorMessage } from '../../shared/errors.ts'
import type { Agent, Context, Services, ObservedEvents } from './api.ts'

/** Writes to stderr, because dsh's logger has no output by default. */
export function logWarning(error: unknown): void {
  console.error(`dsh-sidecar: ${getErrorMessage(error)}`)
}

export function requireService<Name extends keyof Services>(ctx: Context, name: Name): Services[Name] {
  const service = ctx.get(name)
  if (!service)
    throw new AppError('dsh_unsupported', `Service "${name}" is not available in this dsh profile.`)
  return service
}

export function getLiveAgent(ctx: Context, sessionId = ''): Agent | undefined {
  return requireService(ctx, 'agents').get(sessionId)
}

export const listLiveAgents = (ctx: Context) => requireService(ctx, 'agents').list()

/** Wraps a dsh or timer callback, in which an exception would fail a turn or terminate the process. */
export function withErrorLogging<Args extends unknown[]>(
  callback: (...args: Args) => void,
): (...args: Args) => void {
  return (...args) => {
    try {
      callback(...args)
    } catch (error) {
      logWarning(error)
    }
  }
}

export function subscribeToEvent<Name extends keyof ObservedEvents>(
  ctx: Context,
  name: Name,
  listener: (...args: ObservedEvents[Name]) => void,
): void {
  ctx.on(name, withErrorLogging(listener) as never)
}

/**
 * Overrides methods of service `name` until `scope` is disposed. The `original` argument of `createOverrides`
 * is populated with the replaced methods before any override runs. A method that this dsh lacks is not added.
 */
export function overrideMethods<Name extends keyof Services>(
  scope: Context,
  name: Name,
  createOverrides: (original: Services[Name]) => Partial<Services[Name]> & ThisType<Services[Name]>,
): void {
  const service = requireService(scope, name)
  const original = {} as Services[Name]
  const overrides = createOverrides(original)
  for (const method of Object.keys(overrides) as (keyof Services[Name])[]) {
    if (service[method] === undefined) continue
    original[method] = service[method]
    Object.assign(service, { [method]: overrides[method] })
  }
  scope.effect(() => () => Object.assign(service, original))
}
