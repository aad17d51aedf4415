import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect } from 'vitest'
import type { Json, TestClient } from '../../scripts/harness/client.ts'

type ToolCaller = Pick<TestClient, 'call'>

export const submitTask = async ({ call }: ToolCaller, args: Json): Promise<string> =>
  (await call('task_inbox', args)).taskId

export const getTaskStatus = ({ call }: ToolCaller, taskId: string) =>
  call('task_result', { taskId, detail: 'status' })

export async function waitForResult({ call }: ToolCaller, taskId: string, detail?: string): Promise<Json> {
  await expect
    .poll(async () => (await call('task_wait', { taskId, timeoutMs: 5000, detail: 'status' })).results)
    .toHaveLength(1)
  return call('task_result', { taskId, detail })
}

/** Submits a task and returns its result, whatever the final status. */
export const runTask = async (client: ToolCaller, args: Json, detail?: string) =>
  waitForResult(client, await submitTask(client, args), detail)

/** Returns undefined if the file does not exist. */
export function readText(...path: string[]): string | undefined {
  return existsSync(join(...path)) ? readFileSync(join(...path), 'utf8') : undefined
}

export const waitForFile = (...path: string[]) => expect.poll(() => existsSync(join(...path))).toBe(true)

/** Builds a shell command that creates `<name>.started`, then blocks until `<name>.go` exists. */
export const buildBlockingCommand = (name: string) =>
  `touch ${name}.started; until [ -e ${name}.go ]; do sleep 0.02; done`
