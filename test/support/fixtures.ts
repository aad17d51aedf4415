// Binds the harness, which scripts also use, to vitest's lifecycle hooks.
import { afterAll, beforeAll, beforeEach, onTestFailed, onTestFinished } from 'vitest'
import { Stack, startStack, type StackOptions } from '../../scripts/harness/stack.ts'
import { removeDirectory, createScratchDirectory } from '../../scripts/harness/system.ts'

/** One stack for all the tests of a file or `describe` block. */
export function useStack(options?: StackOptions): Stack {
  const stack = new Stack(options)
  beforeAll(() => stack.start())
  beforeEach(() => onTestFailed(() => console.error(stack.logs)))
  afterAll(() => stack.close())
  return stack
}

/** Starts a stack that is closed when the current test finishes. */
export async function createTestStack(options?: StackOptions): Promise<Stack> {
  const stack = await startStack(options)
  onTestFailed(() => console.error(stack.logs))
  onTestFinished(() => stack.close())
  return stack
}

/** Creates a directory that is removed when the current test finishes. */
export function createTestDirectory(parent?: string): string {
  const directory = createScratchDirectory(parent)
  onTestFinished(() => removeDirectory(directory))
  return directory
}
