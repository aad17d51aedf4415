import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import type { Json } from '../../scripts/harness/client.ts'
import type { Barrier, Step } from '../../scripts/harness/model.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { waitUntil } from '../../scripts/harness/system.ts'

export const FLASH_MODEL = { provider: 'deepseek-official', model: 'deepseek-flash' }
export const PRO_MODEL = { provider: 'deepseek-official', model: 'deepseek-v4-pro' }

type Script = (string | Step | Barrier)[]

/** Runs a task to completion. Without `sessionId` or `cwd`, it runs in a new directory. */
export async function runScript(stack: Stack, args: Json, ...script: Script) {
  const task = stack.model.task(...script)
  const result = await stack.call('agent_run', {
    task,
    cwd: args.sessionId ? undefined : stack.createDirectory(),
    ...args,
  })
  const [request] = stack.model.requestsFor(task)
  return { sessionId: result.sessionId as string, taskId: result.taskId as string, request }
}

/** Calls session_send without waiting for the turn. */
export async function sendScript(stack: Stack, args: Json, ...script: Script) {
  const message = stack.model.task(...script)
  const sendResult = await stack.call('session_send', {
    message,
    cwd: args.sessionId ? undefined : stack.createDirectory(),
    ...args,
  })
  const getRequests = () => stack.model.requestsFor(message)
  return { sessionId: sendResult.sessionId as string, taskId: sendResult.taskId as string, getRequests }
}

export const getColumn = (rows: Json[], key: string) => rows.map((row) => row[key])

export async function listSessionIds(client: Pick<Stack, 'call'>, args: Json = {}) {
  return getColumn((await client.call('session_list', args)).sessions, 'sessionId')
}

export function listLogFiles(stack: Stack, sessionId: string): string[] {
  return readdirSync(join(stack.dsh.dshHome, 'sessions'), { recursive: true, withFileTypes: true })
    .filter((entry) => entry.isFile())
    .map((entry) => join(entry.parentPath, entry.name))
    .filter((path) => path.includes(sessionId))
}

export const readLogBytes = (stack: Stack, sessionId: string) =>
  Buffer.concat(listLogFiles(stack, sessionId).map((path) => readFileSync(path)))

/** Waits until the session index has an open turn. Polls, because during a task a read waits only briefly for dsh. */
export const waitForTurnStart = ({ call }: Stack, sessionId: string) =>
  waitUntil(async () => {
    const { openTurn } = await call('session_status', { sessionId })
    const { events } = await call('session_tail', { sessionId, n: 200 })
    return openTurn && getColumn(events, 'type').includes('turn/start')
  })
