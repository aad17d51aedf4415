// The subset of the DeepSeek chat API that dsh uses.
import { randomUUID } from 'node:crypto'
import type { IncomingMessage, ServerResponse } from 'node:http'
import { json } from 'node:stream/consumers'
import { setTimeout as sleep } from 'node:timers/promises'
import type { Message, ModelRequest, Reply } from './steps.ts'

const MARKER_PATTERN = /\[script \w+\]/g
const DEFAULT_USAGE = { input: 100, output: 10 }

export async function readRequest(incoming: IncomingMessage): Promise<ModelRequest> {
  const { headers } = incoming
  const body = (await json(incoming)) as {
    model: string
    messages: Message[]
    tools?: { function: { name: string } }[]
  }
  const messages = body.messages.map((message) => ({
    ...message,
    content: typeof message.content === 'string' ? message.content : JSON.stringify(message.content ?? ''),
  }))
  const listMessagesAfter = (index: number, role: Message['role']) =>
    messages.slice(index + 1).filter((message) => message.role === role)
  const taskIndex = messages.findLastIndex(
    ({ role, content }) => role === 'user' && content.match(MARKER_PATTERN),
  )
  const lastStepIndex = messages.findLastIndex(({ role }) => role === 'assistant')
  return {
    kind: headers['x-deepseek-harness-compact'] ? 'compaction' : body.tools ? 'turn' : 'title',
    sessionId: String(headers['x-deepseek-harness-session-id']),
    model: body.model,
    tools: body.tools?.map((tool) => tool.function.name) ?? [],
    messages,
    get text() {
      return messages.map(({ content }) => content).join('\n')
    },
    toolResults: listMessagesAfter(lastStepIndex, 'tool').map(({ content }) => content),
    marker: messages[taskIndex]?.content.match(MARKER_PATTERN)?.at(-1),
    step: listMessagesAfter(taskIndex, 'assistant').length,
    body,
    headers,
  }
}

/** Returns the number of tokens that the response reports. */
export async function sendReply(response: ServerResponse, reply: Reply): Promise<number> {
  if (reply.disconnect === 'reset') {
    response.destroy()
    return 0
  }
  if (reply.error) {
    const { status, message, retryAfterSeconds } = reply.error
    if (retryAfterSeconds) response.setHeader('retry-after', retryAfterSeconds)
    response.writeHead(status, { 'content-type': 'application/json' })
    response.end(JSON.stringify({ error: { message } }))
    return 0
  }
  const writeEvent = (data: object) => response.write(`data: ${JSON.stringify(data)}\n\n`)
  const writeDelta = (delta: object) => writeEvent({ choices: [{ index: 0, delta }] })

  response.writeHead(200, { 'content-type': 'text/event-stream' })
  if (reply.reasoning) writeDelta({ reasoning_content: reply.reasoning })
  if (reply.stream) {
    const startedAt = performance.now()
    for (let tokenIndex = 0; tokenIndex < reply.stream.tokens && !response.destroyed; tokenIndex++) {
      // Scheduled from the start time, so that a late timer does not lower the rate.
      const delayMs = startedAt + (tokenIndex * 1000) / reply.stream.perSecond - performance.now()
      if (delayMs > 0) await sleep(delayMs)
      writeDelta({ content: `t${tokenIndex} ` })
    }
  }
  if (reply.openUntil) await reply.openUntil
  if (reply.text) writeDelta({ content: reply.text })
  if (reply.disconnect === 'close') {
    response.end()
    return 0
  }
  for (const [index, { name, args }] of (reply.calls ?? []).entries()) {
    const call = { name, arguments: JSON.stringify(args) }
    writeDelta({ tool_calls: [{ index, id: `call_${randomUUID()}`, type: 'function', function: call }] })
  }

  const {
    input,
    output,
    cached = 0,
    reasoning = 0,
  }: NonNullable<Reply['usage']> = reply.usage ?? DEFAULT_USAGE
  writeEvent({
    choices: [{ index: 0, delta: {}, finish_reason: reply.finish ?? (reply.calls ? 'tool_calls' : 'stop') }],
    usage: {
      prompt_tokens: input + cached,
      completion_tokens: output,
      prompt_cache_hit_tokens: cached,
      completion_tokens_details: { reasoning_tokens: reasoning },
    },
  })
  response.end('data: [DONE]\n\n')
  return input + cached + output
}
