import { expect, onTestFinished } from 'vitest'
import type { Stack } from '../../scripts/harness/stack.ts'
import { RawMcpClient, type RawRequestOptions } from './raw-client.ts'

export const openSession = (stack: Stack, token = stack.token, options?: RawRequestOptions) =>
  new RawMcpClient(stack.endpoint, token, options).initialize()

/** Reloads the daemon with `changes`, and asserts that it logs exactly one line, matching `expectedLog`. */
export async function reloadConfig(
  { daemon }: Stack,
  changes: Record<string, unknown>,
  expectedLog = /config reloaded/,
) {
  const getNewLog = await daemon.reload(changes)
  expect(getNewLog().trim().split('\n')).toEqual([expect.stringMatching(expectedLog)])
}

/** Applies `changes` to the config until the current test finishes. */
export async function overrideConfig(stack: Stack, changes: Record<string, unknown>) {
  await reloadConfig(stack, changes)
  onTestFinished(() =>
    reloadConfig(stack, Object.fromEntries(Object.keys(changes).map((key) => [key, undefined]))),
  )
}
