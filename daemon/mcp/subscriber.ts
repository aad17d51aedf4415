import { hash } from 'node:crypto'
import type { ServerNotifier } from '@modelcontextprotocol/server'
import { createCaller, canSee, hasScope, requireScope, type Caller } from '../auth/caller.ts'
import { AppError, hasErrorCode } from '../../shared/errors.ts'
import type { Config } from '../config/schema.ts'
import type { Invoke } from '../tools/invoke.ts'
import type { ResourceScope, ResourceChanges, Topic } from '../resources/changes.ts'
import { isSidecarUri, matchResource } from '../resources/index.ts'
import { readResource } from '../resources/read.ts'
import type { RequestContext } from './request-context.ts'
import { createThrottle } from '../utils/timers.ts'

const THROTTLE_MS = 100
/** Delay after a read of a volatile resource that found no change. */
const RECHECK_MS = 250
const MAX_URI_CHARS = 2048
/** Fields that change with time or with each read. Quotes inside a JSON string are escaped and cannot match. */
const VOLATILE_FIELDS = /"(uptimeMs|lastActivity|requests|seenAt)":\d+/g

/** A resource on a node that is down can be read again later. */
function ignoreUnavailable(error: unknown): undefined {
  if (!hasErrorCode(error, 'unavailable')) throw error
}

type Notifier = Pick<ServerNotifier, 'resourceUpdated' | 'resourcesChanged'>

interface SubscriberDeps {
  config: () => Config
  invoke: Invoke
  resourceChanges: ResourceChanges
  /** Subscription count of each identity, across all its clients. */
  countsByOwner: Map<string, number>
}

interface Subscription {
  /** Hash of the content at the subscription or the last notification. Undefined after a restart. */
  digest?: string
  unwatch?: () => void
}

/**
 * The resource subscriptions of one client. A resource that may have changed is read again as that client,
 * which is notified only if the content differs. Notifications therefore reveal no activity of other tokens.
 */
export class Subscriber {
  readonly #owner: string
  readonly #deps: SubscriberDeps
  readonly #subscriptions = new Map<string, Subscription>()
  #stream: { context: RequestContext; notifier: Notifier } | undefined
  #isClosed = false

  constructor(owner: string, deps: SubscriberDeps) {
    this.#owner = owner
    this.#deps = deps
  }

  get size(): number {
    return this.#subscriptions.size
  }

  has(uri: string): boolean {
    return this.#subscriptions.has(uri)
  }

  restore(uris: string[]): void {
    for (const uri of uris) this.#addSubscription(uri, {})
  }

  /** Rejects a `dsh://` URI that `caller` cannot read now. Other URIs are accepted and never notify. */
  async add(uri: string, caller: Caller): Promise<void> {
    requireScope(caller, 'read', 'resources/subscribe')
    if (uri.length > MAX_URI_CHARS)
      throw new AppError('invalid_input', `A URI has at most ${MAX_URI_CHARS} characters.`)
    const digest = isSidecarUri(uri)
      ? await this.#computeDigest(uri, caller).catch(ignoreUnavailable)
      : undefined
    if (this.has(uri) || this.#isClosed) return
    this.#requireCapacity(1)
    this.#addSubscription(uri, { digest })
  }

  /** Returns the accepted URIs. */
  async addReadable(uris: unknown[], caller: Caller): Promise<string[]> {
    const requestedUris = new Set(uris.filter((uri) => typeof uri === 'string'))
    this.#requireCapacity(requestedUris.size)
    for (const uri of requestedUris) {
      await this.add(uri, caller).catch((error: unknown) => {
        if (!(error instanceof AppError) || error.code === 'limit_exceeded') throw error
      })
    }
    return [...this.#subscriptions.keys()]
  }

  remove(uri: string): void {
    this.#subscriptions.get(uri)?.unwatch?.()
    if (this.#subscriptions.delete(uri)) this.#adjustCount(-1)
  }

  /** Sends notifications until `context` is released, starting with the changes made while no stream was open. */
  attachStream(context: RequestContext, notifier: Notifier): void {
    const { resourceChanges } = this.#deps
    this.#stream = { context, notifier }
    for (const [uri, subscription] of this.#subscriptions) this.#watchResource(uri, subscription)

    const notifyListChanged = () => {
      notifier.resourcesChanged()
      return THROTTLE_MS
    }
    const scheduleNotification = createThrottle(notifyListChanged, () => context.signal.aborted)
    const onListChanged = (scopes?: ResourceScope[]) => {
      const caller = this.#refreshCaller(context)
      if (hasScope(caller, 'read') && (scopes?.some((scope) => canSee(caller, scope)) ?? true))
        scheduleNotification()
    }
    resourceChanges.on('listChanged', onListChanged)
    context.onRelease(() => {
      resourceChanges.off('listChanged', onListChanged)
      for (const { unwatch } of this.#subscriptions.values()) unwatch?.()
      this.#stream = undefined
    })
  }

  close(): void {
    this.#isClosed = true
    this.#stream?.context.release()
    for (const uri of this.#subscriptions.keys()) this.remove(uri)
  }

  #addSubscription(uri: string, subscription: Subscription): void {
    this.#subscriptions.set(uri, subscription)
    this.#adjustCount(1)
    this.#watchResource(uri, subscription)
  }

  #watchResource(uri: string, subscription: Subscription): void {
    const match = matchResource(uri)
    if (!match || !this.#stream) return
    const { resourceChanges, config } = this.#deps
    const { context, notifier } = this.#stream
    const { resource, variables } = match
    let isStopped = false
    const notifyIfChanged = async () => {
      const digest = await this.#computeDigest(uri, this.#refreshCaller(context)).catch(() => 'unreadable')
      if (digest === subscription.digest || isStopped) return resource.isVolatile ? RECHECK_MS : THROTTLE_MS
      subscription.digest = digest
      notifier.resourceUpdated(uri)
      return resource.isVolatile ? config().progressIntervalMs : THROTTLE_MS
    }
    const scheduleCheck = createThrottle(notifyIfChanged, () => isStopped)
    const topics: Topic[] = ['daemon', ...resource.getTopics(variables)]
    for (const topic of topics) resourceChanges.on(topic, scheduleCheck)
    subscription.unwatch = () => {
      for (const topic of topics) resourceChanges.off(topic, scheduleCheck)
      isStopped = true
    }
    scheduleCheck()
  }

  /** Recreates the caller, because a config change during the stream can restrict the token's roots. */
  #refreshCaller({ request: { caller } }: RequestContext): Caller {
    return createCaller(caller.grant, this.#deps.config(), caller.signal)
  }

  async #computeDigest(uri: string, caller: Caller): Promise<string> {
    const { text } = await readResource(this.#deps.invoke, uri, caller)
    return hash('sha256', text.replace(VOLATILE_FIELDS, ''), 'base64')
  }

  #requireCapacity(count: number): void {
    const { maxSubscriptions } = this.#deps.config()
    if ((this.#deps.countsByOwner.get(this.#owner) ?? 0) + count <= maxSubscriptions) return
    throw new AppError(
      'limit_exceeded',
      `A token may have ${maxSubscriptions} subscriptions (maxSubscriptions). Unsubscribe from some, or wait on many tasks with one task_wait.`,
    )
  }

  #adjustCount(delta: number): void {
    const { countsByOwner } = this.#deps
    countsByOwner.set(this.#owner, (countsByOwner.get(this.#owner) ?? 0) + delta)
  }
}
