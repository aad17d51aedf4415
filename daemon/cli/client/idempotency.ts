// Determines which requests can be retried after a daemon crash.
import type { JSONRPCRequest, Tool } from '@modelcontextprotocol/sdk/types.js'
import { foldName } from '../../utils/normalise.ts'
import { createRetryKey } from '../../utils/retry-key.ts'

const START_TOOLS: unknown[] = ['agent_run', 'task_inbox', 'session_send', 'task_update']

const isIdempotencyKey = (name: string) => foldName(name) === 'idempotencykey'

/** Adds a missing idempotency key to a call that starts a task, so that a retry returns the same task. */
export function addIdempotencyKey(request: JSONRPCRequest): JSONRPCRequest {
  const { name, arguments: args } = request.params ?? {}
  if (request.method !== 'tools/call' || !START_TOOLS.includes(name) || !args || typeof args !== 'object')
    return request
  const fields = Object.entries(args).filter(
    ([field, value]) => !isIdempotencyKey(field) || String(value ?? '').trim(),
  )
  if (!fields.some(([field]) => isIdempotencyKey(field))) fields.push(['idempotencyKey', createRetryKey()])
  return { ...request, params: { ...request.params, arguments: Object.fromEntries(fields) } }
}

/** The request must have passed through `addIdempotencyKey`. */
export async function isRepeatable(
  { method, params }: JSONRPCRequest,
  listTools: () => Promise<Tool[]>,
): Promise<boolean> {
  if (method !== 'tools/call' || START_TOOLS.includes(params?.name)) return true
  const annotations = (await listTools()).find(({ name }) => name === params?.name)?.annotations
  return Boolean(annotations?.readOnlyHint || annotations?.idempotentHint)
}
