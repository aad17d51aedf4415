import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { reloadConfig } from '../http/daemon.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { useStack } from '../support/fixtures.ts'
import { ask, escalate, createHttpError, say, tool, type Step } from '../../scripts/harness/steps.ts'
import { connectV2, PROTOCOL_VERSIONS, type ProtocolVersion } from './clients.ts'

const stack = useStack({ config: { elicitation: true, maxSandbox: 'danger-full-access' } })
const echoLastToolResult: Step = (request) =>
  say(JSON.stringify(request.messages.findLast(({ role }) => role === 'tool')))
const buildAcceptReply = (content: Json) => ({ action: 'accept', content })

/** Connects a client that responds to elicitations with `replies`, in order. An Error reply is thrown. */
async function connectElicitingClient(protocolVersion: ProtocolVersion, replies: unknown[], token?: string) {
  const client = await connectV2(stack, protocolVersion, {
    token,
    capabilities: { elicitation: { form: {} } },
  })
  const forms: Json[] = []
  client.setRequestHandler('elicitation/create', ({ params }) => {
    const reply = replies[forms.push(params) - 1]
    if (reply instanceof Error) throw reply
    return reply as never
  })
  const callTool = async (name: string, args: Json): Promise<Json> => {
    const { structuredContent, isError } = await client.callTool({ name, arguments: args })
    return { ...(structuredContent as Json), isError }
  }
  const runSteps = (...steps: Step[]) =>
    callTool('agent_run', {
      task: stack.model.task(...steps),
      cwd: stack.createDirectory(),
      sandbox: 'workspace-write',
    })
  return { forms, callTool, runSteps }
}

describe.each(PROTOCOL_VERSIONS)('in %s', (protocolVersion) => {
  test('one agent_run elicits an approval and an answer, and returns the result', async () => {
    const markerPath = join(stack.base, `approved-${protocolVersion}`)
    const { forms, runSteps } = await connectElicitingClient(protocolVersion, [
      buildAcceptReply({ decision: 'approve' }),
      buildAcceptReply({ q1: 'Blue' }),
    ])
    const result = await runSteps(
      escalate(`touch ${markerPath}`),
      ask('Which colour?', 'Red', 'Blue'),
      echoLastToolResult,
    )
    expect(result).toMatchObject({ status: 'done', assistantTail: expect.stringContaining('Blue') })
    expect(forms.map(({ message }) => message)).toEqual([
      expect.stringContaining(`touch ${markerPath}`),
      expect.stringContaining('Which colour?'),
    ])
    expect(existsSync(markerPath)).toBe(true)
    expect((await stack.call('task_list', { sessionId: result.sessionId })).tasks).toHaveLength(1)
  })

  test('task_wait also elicits, with multiple choice and free text', async () => {
    const { callTool } = await connectElicitingClient(protocolVersion, [
      buildAcceptReply({ q1_1: true, q1_2: false, q1_3: true, q2_text: 'Soon' }),
    ])
    const options = ['Ant', 'Bee', 'Cat'].map((label) => ({ label }))
    const questions = [
      { id: 'a', question: 'Which?', options, multi_select: true },
      { id: 'b', question: 'When?' },
    ]
    const { taskId } = await callTool('task_inbox', {
      task: stack.model.task(tool('ask_user_question', { questions }), echoLastToolResult),
      cwd: stack.createDirectory(),
    })
    const { assistantTail } = (await callTool('task_wait', { taskId })).results[0]
    expect(assistantTail).toMatch(/Ant.*Cat.*Soon/)
    expect(assistantTail).not.toContain('Bee')
  })

  test('a declined, cancelled or invalid reply returns the prompt, still pending', async () => {
    const replies = [
      { action: 'decline' },
      { action: 'cancel' },
      buildAcceptReply({}),
      buildAcceptReply({ decision: 'maybe' }),
      ...(protocolVersion === '2025' ? [new Error('No dialog')] : []),
    ]
    const { forms, callTool, runSteps } = await connectElicitingClient(protocolVersion, replies)
    const results = [await runSteps(escalate('true'), say('Done'))]
    const { taskId } = results[0] ?? {}
    while (results.length < replies.length) results.push(await callTool('task_wait', { taskId }))
    expect(forms).toHaveLength(replies.length)
    for (const result of results)
      expect(result).toMatchObject({ status: 'running', prompts: [{ type: 'approval' }], isError: undefined })
    await callTool('task_cancel', { taskId })
  })
})

test('a task that fails after an answer is an error of agent_run', async () => {
  const { runSteps } = await connectElicitingClient('2025', [buildAcceptReply({ q1_text: 'Yes' })])
  expect(await runSteps(ask('Go on?'), createHttpError(400))).toMatchObject({
    status: 'error',
    isError: true,
  })
})

test('there is no elicitation above the sandbox limit, without the capability, or with elicitation: false', async () => {
  const restricted = await connectElicitingClient(
    '2025',
    [],
    await stack.createToken('restricted', '--max-sandbox', 'workspace-write'),
  )
  expect((await restricted.runSteps(escalate('true'))).prompts).toMatchObject([{ canApprove: false }])
  const { taskId, prompts } = await stack.call('agent_run', {
    task: stack.model.task(ask('Go on?')),
    cwd: stack.createDirectory(),
  })
  expect(prompts).toHaveLength(1)
  await reloadConfig(stack, { elicitation: false })
  const capable = await connectElicitingClient('2026', [])
  expect((await capable.callTool('task_wait', { taskId })).prompts).toEqual(prompts)
  expect([...restricted.forms, ...capable.forms]).toEqual([])
})
