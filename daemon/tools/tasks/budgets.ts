/** Size limits for each detail level, in characters. */
export const BUDGETS = {
  summary: {
    total: 3000,
    field: 300,
    error: 300,
    tail: 1200,
    names: 200,
    files: 600,
    commands: 300,
    command: 100,
    output: 300,
    warning: 160,
  },
  normal: {
    total: 9000,
    field: 400,
    error: 600,
    tail: 1200,
    names: 200,
    files: 1200,
    commands: 600,
    command: 200,
    output: 600,
    warning: 300,
  },
  full: {
    total: 150_000,
    field: 2000,
    error: 2000,
    tail: 8000,
    names: 2000,
    files: 20_000,
    commands: 12_000,
    command: 1000,
    output: 4000,
    warning: 1000,
  },
} as const

/** `calls` and `results` are item counts; `args` and `result` are in characters. */
export const STEP_BUDGETS = {
  normal: { calls: 15, args: 250, results: 6, result: 400 },
  full: { calls: 50, args: 2000, results: 20, result: 2000 },
} as const

export type InlineDetail = keyof typeof BUDGETS

export const getJsonLength = (value: unknown) => JSON.stringify(value).length

/** Returns the longest prefix of `items` whose JSON fits in `maxChars`. */
export function truncateToBudget<T>(items: Iterable<T>, maxChars: number): T[] {
  const prefix: T[] = []
  let remainingChars = maxChars
  for (const item of items) {
    remainingChars -= getJsonLength(item) + 1
    if (remainingChars < 0) break
    prefix.push(item)
  }
  return prefix
}
