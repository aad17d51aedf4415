import type { ToolContext } from './define.ts'

/** Sends `formatLine()` immediately and every progressIntervalMs until `wait` settles, if progress was requested. */
export async function withProgress<T>(
  formatLine: () => string,
  wait: () => Promise<T>,
  { progress, config }: ToolContext,
): Promise<T> {
  if (!progress) return wait()
  progress(formatLine())
  using _timer = setInterval(() => progress(formatLine()), config().progressIntervalMs)
  return await wait()
}
