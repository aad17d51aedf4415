import type { ToolValue } from './api.ts'

/** Matches the suffix that dsh appends to a truncated tool result. */
const SPILL_SUFFIX_PATTERN = /\n\n\([^\n]*Full formatted result stored at: [^\n]*\)$/
const NO_EXIT_CODE_PATTERN =
  /^started background job \S+$|^\[(?:timed out after|killed by signal|still running after|shell (?:killed|exited))/m
/** The persistent shell of the `minimal` preset reports a timeout before the output. */
const SHELL_TIMEOUT_PATTERN = /^Your command timed out after \d+ seconds/
const EXIT_CODE_PATTERN = /\[(?:exit code:|Command finished with exit code) (-?\d+)\]$/

/**
 * Parses the text of a shell tool's result, whose last line is like `[exit code: 3]`, and may be omitted for 0.
 * Returns null if the command did not exit normally. A command can imitate that line, so prefer `getExitCode`.
 */
export function parseExitCode(text: string): number | null {
  const tail = text.slice(-2000).replace(SPILL_SUFFIX_PATTERN, '')
  if (SHELL_TIMEOUT_PATTERN.test(text) || NO_EXIT_CODE_PATTERN.test(tail)) return null
  return Number(EXIT_CODE_PATTERN.exec(tail)?.[1] ?? 0)
}

/**
 * Reads the `value` of a live `tools/result` event, which dsh does not log. Returns undefined if it has no
 * `exitCode`, as for the persistent shell, whose value is text.
 */
export function getExitCode(value: ToolValue | undefined): number | null | undefined {
  // A command can trap the timeout's signal and exit with 0.
  return value?.timedOut ? null : value?.exitCode
}
