import { once } from 'node:events'
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import type { AddressInfo } from 'node:net'
import { text } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'
import type { Json } from '../../scripts/harness/client.ts'

export interface ToolCall {
  name: string
  args: object
}

const getCallId = (index: number) => `call_scripted_${index}`

/** Builds the stream events that make `calls`, in each API and with its client's tool names. Keyed by path. */
const EVENT_BUILDERS: Record<string, (calls: ToolCall[]) => Json[]> = {
  '/v1/messages': (calls) => [
    {
      type: 'message_start',
      message: {
        id: 'message',
        role: 'assistant',
        content: [],
        usage: { input_tokens: 1, output_tokens: 1 },
      },
    },
    ...calls.flatMap(({ name, args }, index) => [
      {
        type: 'content_block_start',
        index,
        content_block: { type: 'tool_use', id: getCallId(index), name: `mcp__dsh__${name}`, input: {} },
      },
      {
        type: 'content_block_delta',
        index,
        delta: { type: 'input_json_delta', partial_json: JSON.stringify(args) },
      },
      { type: 'content_block_stop', index },
    ]),
    { type: 'message_delta', delta: { stop_reason: 'tool_use' }, usage: { output_tokens: 1 } },
    { type: 'message_stop' },
  ],
  '/responses': (calls) => [
    ...calls.map(({ name, args }, index) => ({
      type: 'response.output_item.done',
      item: {
        type: 'function_call',
        call_id: getCallId(index),
        namespace: 'mcp__dsh',
        name,
        arguments: JSON.stringify(args),
      },
    })),
    { type: 'response.completed', response: { id: 'response' } },
  ],
  '/chat/completions': (calls) => {
    const toolCalls = calls.map(({ name, args }, index) => ({
      index,
      id: getCallId(index),
      type: 'function',
      function: { name: `dsh_${name}`, arguments: JSON.stringify(args) },
    }))
    return [{ choices: [{ index: 0, delta: { tool_calls: toolCalls }, finish_reason: 'tool_calls' }] }]
  },
}

/**
 * Mocks a client's model API. It responds to the first request that has tools with `calls`, and to the others
 * with 400, which ends the run. `requests` has the body of each request that has tools.
 */
export async function startMockModel(calls: ToolCall[]) {
  const requests: Json[] = []
  const handleRequest = async (request: IncomingMessage, response: ServerResponse) => {
    const body = JSON.parse((await text(request)) || '{}')
    const buildEvents = EVENT_BUILDERS[request.url?.split('?')[0] ?? '']
    if (buildEvents && body.tools?.length && requests.push(body) === 1) {
      response.writeHead(200, { 'content-type': 'text/event-stream' })
      for (const event of buildEvents(calls))
        response.write(`event: ${event.type ?? 'message'}\ndata: ${JSON.stringify(event)}\n\n`)
      return void response.end()
    }
    response.writeHead(400, { 'content-type': 'application/json' })
    response.end(
      JSON.stringify({ error: { type: 'invalid_request_error', message: 'The mock model ends the run.' } }),
    )
  }
  const server = createServer((request, response) => void handleRequest(request, response))
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => void server.close())
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, requests }
}
