import type { Notification, Payload } from '../../shared/bridge.ts'
import { withErrorLogging } from '../dsh/access.ts'

const THROTTLE_MS = 100
const MAX_BUFFERED_BYTES = 256 * 1024

export interface Peer {
  readonly bufferedAmount: number
  send(text: string, onWritten: () => void): void
}

/** Coalesces notifications by method and subject, and creates each payload only when it can be sent. */
export class NotificationQueue {
  #peer: Peer | undefined
  readonly #queues = { now: new Map<string, () => void>(), throttled: new Map<string, () => void>() }
  #immediate: NodeJS.Immediate | undefined
  #timer: NodeJS.Timeout | undefined

  /** Drops queued notifications: a new peer requests the current state. */
  connect(peer: Peer | undefined): void {
    this.#peer = peer
    this.#queues.now.clear()
    this.#queues.throttled.clear()
  }

  /** `now` also defers to the next event loop iteration, so that the daemon never receives intermediate state. */
  enqueue<N extends Notification>(
    method: N,
    subject: string,
    timing: 'now' | 'throttled',
    createPayload: () => Payload<N> | undefined,
  ): void {
    const peer = this.#peer
    const key = `${method} ${subject}`
    if (!peer || this.#queues.now.has(key)) return
    this.#queues.throttled.delete(key)
    this.#queues[timing].set(key, () => {
      const params = createPayload()
      if (params) peer.send(JSON.stringify({ jsonrpc: '2.0', method, params }), this.scheduleDrain)
    })
    if (timing === 'now') this.scheduleDrain()
    else if (!this.#timer) this.#timer = setTimeout(() => this.#releaseThrottled(), THROTTLE_MS).unref()
  }

  /** Call after every completed write to the peer, when `bufferedAmount` has decreased. */
  readonly scheduleDrain = (): void => {
    if (this.#queues.now.size > 0 && !this.#immediate) this.#immediate = setImmediate(() => this.#drain())
  }

  #releaseThrottled(): void {
    this.#timer = undefined
    for (const [key, send] of this.#queues.throttled) this.#queues.now.set(key, send)
    this.#queues.throttled.clear()
    this.scheduleDrain()
  }

  #drain(): void {
    this.#immediate = undefined
    for (const [key, send] of this.#queues.now) {
      if (!this.#peer || this.#peer.bufferedAmount > MAX_BUFFERED_BYTES) return
      this.#queues.now.delete(key)
      withErrorLogging(send)()
    }
  }
}
