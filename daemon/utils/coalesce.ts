import pLimit from 'p-limit'

/** Returns a function that resolves after a run of `action` that started after its call. Runs never overlap. */
export function coalesceCalls(action: () => Promise<void>): () => Promise<void> {
  const serialize = pLimit(1)
  let nextRun: Promise<void> | undefined
  return () =>
    (nextRun ??= serialize(() => {
      nextRun = undefined
      return action()
    }))
}
