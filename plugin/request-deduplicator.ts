import { LRUCache } from 'lru-cache'

const MAX_RESULTS = 512
const MAX_RESULT_CHARS = 16_000_000

/** Runs an operation once per request id. Failures are not cached, and pending requests are never evicted. */
export class RequestDeduplicator<T> {
  readonly #pending = new Map<string, Promise<T>>()
  readonly #completed = new LRUCache<string, Promise<T>>({ max: MAX_RESULTS, maxSize: MAX_RESULT_CHARS })

  get(id: string): Promise<T> | undefined {
    return this.#pending.get(id) ?? this.#completed.get(id)
  }

  run(id: string, operation: () => Promise<T>): Promise<T> {
    const existingRequest = this.get(id)
    if (existingRequest) return existingRequest
    const promise = operation()
    this.#pending.set(id, promise)
    // The cache would drop an entry larger than `maxSize`, and a retry would run the operation again.
    const getSize = (result: T) => Math.min(JSON.stringify(result).length, MAX_RESULT_CHARS)
    const removePending = () => this.#pending.delete(id)
    promise
      .then((result) => this.#completed.set(id, promise, { size: getSize(result) }))
      .then(removePending, removePending)
    return promise
  }
}
