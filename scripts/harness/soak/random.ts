import { createHash } from 'node:crypto'

/** A seeded generator. Each `label` has an independent sequence, so that timing cannot reorder the values. */
export class Random {
  readonly #prefix: string
  #counter = 0

  constructor(seed: number, label: string) {
    this.#prefix = `${seed} ${label}`
  }

  /** Returns an integer in [0, limit). */
  nextInt(limit: number): number {
    return createHash('sha256').update(`${this.#prefix} ${this.#counter++}`).digest().readUInt32BE() % limit
  }

  nextBoolean(percent: number): boolean {
    return this.nextInt(100) < percent
  }

  /** Samples `items` without replacement, in endless cycles, so that short runs cover every item. */
  *generateShuffled<Item>(items: Item[]): Generator<Item, never> {
    for (;;) {
      const remaining = [...items]
      while (remaining.length > 0) yield* remaining.splice(this.nextInt(remaining.length), 1)
    }
  }
}
