import { TasksClientExtension } from '@modelcontextprotocol/client/ext/tasks'
import { expect, test } from 'vitest'
import type { Json } from '../../scripts/harness/client.ts'
import { ask, bash, createHttpError, hold, say, summary, type Step } from '../../scripts/harness/steps.ts'
import { waitUntil } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { connectV2, type ConnectOptions } from './clients.ts'

const stack = useStack({ config: { elicitation: true } })
const WITH_FORMS = { capabilities: { elicitation: { form: {} } } }
const FAILING_VERIFY = { verify: 'echo broken; false', verifyRetries: 0 }

/** Connects the SDK's client with its Tasks extension. */
async function connectTasksClient(options: ConnectOptions = {}) {
  const tasks = new TasksClientExtension()
  const client = await connectV2(stack, '2026', { ...options, extensions: [tasks] })
  // The client validates results only for the tools that it has listed.
  await client.listTools()
  const callRun = (task: string, args: Json = {}): Promise<Json> =>
    tasks.callTool({ name: 'agent_run', arguments: { task, cwd: stack.createRepository(), ...args } })
  return {
    client,
    tasks,
    callRun,
    startTask: async (task: string, args?: Json): Promise<string> => (await callRun(task, args)).task.taskId,
    waitForEnd: (id: string): Promise<Json> => tasks.waitFor(id, { pollIntervalMs: 50 }),
    waitForInput: (id: string): Promise<Json> =>
      waitUntil(async () => ((await tasks.get(id)) as Json).inputRequests, 'an input request'),
  }
}

const getStatus = async (taskId: string) => (await stack.call('task_result', { taskId })).status

test('a client gets the result of an MCP task after the daemon is killed, and the task runs once', async () => {
  const { client, tasks, startTask, waitForEnd } = await connectTasksClient()
  expect(client.getServerCapabilities()?.extensions).toHaveProperty(['io.modelcontextprotocol/tasks'])
  const barrier = hold()
  const id = await startTask(stack.model.task(bash('echo run >> runs'), barrier, summary()), {
    verify: 'test "$(cat runs)" = run',
    detail: 'full',
  })
  await barrier.reached
  const snapshot = await tasks.get(id)
  expect(snapshot).toMatchObject({ status: 'working', statusMessage: expect.stringContaining('working') })

  await stack.daemon.kill('SIGKILL')
  barrier.release()
  await stack.daemon.start()

  expect(await waitForEnd(id)).toMatchObject({
    taskId: id,
    status: 'completed',
    createdAt: snapshot.createdAt,
    result: {
      structuredContent: {
        status: 'done',
        detail: 'full',
        evidence: { files: [{ path: 'runs' }], verify: { passed: true } },
      },
    },
  })
})

test('tasks/cancel cancels the task; a closed connection and another token do not', async () => {
  const first = await connectTasksClient()
  const barrier = hold()
  const id = await first.startTask(stack.model.task(barrier, summary()))
  await barrier.reached
  await first.client.close()

  const other = await connectTasksClient({ token: await stack.createToken() })
  for (const unknownId of [id, 'none', `${id}:huge`]) {
    await expect(other.tasks.get(unknownId)).rejects.toMatchObject({ code: -32602 })
    await expect(other.tasks.cancel(unknownId)).rejects.toMatchObject({ code: -32602 })
  }
  expect(await stack.call('task_result', { taskId: id })).not.toHaveProperty('cancelRequested')

  const { tasks, waitForEnd } = await connectTasksClient()
  await tasks.cancel(id)
  expect(await waitForEnd(id)).toMatchObject({ status: 'cancelled' })
  expect(await getStatus(id)).toBe('cancelled')
})

test.for([
  ['', true],
  ['?failures=result', undefined],
] as const)('a failed task completes its MCP task, at /mcp%s with isError %s', async ([query, isError]) => {
  const { startTask, waitForEnd } = await connectTasksClient({ query })
  const { status, result } = await waitForEnd(await startTask(stack.model.task(summary()), FAILING_VERIFY))
  expect([status, result.isError]).toEqual(['completed', isError])
  expect(result.structuredContent).toMatchObject({ status: 'error', errorCode: 'verify_failed' })
})

test('a question is an input request, which tasks/update answers', async () => {
  const { tasks, startTask, waitForInput, waitForEnd } = await connectTasksClient(WITH_FORMS)
  const echoAnswer: Step = ({ toolResults }) => say(toolResults.join())
  const id = await startTask(stack.model.task(ask('Which colour?', 'Red', 'Blue'), echoAnswer))
  const [[key, request]] = Object.entries(await waitForInput(id))
  expect(request.params.message).toContain('Which colour?')
  await tasks.update(id, { unknown: { action: 'decline' } })
  await tasks.update(id, { [key]: { action: 'accept', content: { q1: 'Blue' } } })
  expect((await waitForEnd(id)).result.structuredContent).toMatchObject({
    status: 'done',
    assistantTail: expect.stringContaining('Blue'),
  })
})

test.for([
  ['declines the form', WITH_FORMS],
  ['has no forms', {}],
] as const)(
  'if the client %s, the MCP task completes with the prompt, and stays completed',
  async ([, options]) => {
    const { tasks, startTask, waitForInput, waitForEnd } = await connectTasksClient(options)
    const barrier = hold()
    const id = await startTask(stack.model.task(ask('Go on?'), barrier, summary()))
    if (options === WITH_FORMS)
      await tasks.update(id, { [Object.keys(await waitForInput(id))[0]]: { action: 'decline' } })
    const { status, prompts } = (await waitForEnd(id)).result.structuredContent
    expect([status, prompts.length]).toEqual(['running', 1])

    await stack.call('prompt_respond', { promptId: prompts[0].id, answer: 'Yes' })
    await barrier.reached
    await tasks.cancel(id)
    expect(await tasks.get(id)).toMatchObject({ status: 'completed' })
    barrier.release()
    expect(await stack.call('task_wait', { taskId: id })).toMatchObject({ status: 'done' })
  },
)

test('timeoutMs 0, an invalid call and a repeat of a finished task get ordinary results', async () => {
  const { callRun } = await connectTasksClient()
  const task = stack.model.task(summary())
  const args = { cwd: stack.createDirectory(), idempotencyKey: 'repeat' }
  const { kind, result } = await callRun(task, { ...args, timeoutMs: '0' })
  expect(kind).toBe('result')
  await stack.call('task_wait', { taskId: result.structuredContent.taskId })
  expect(await callRun(task, args)).toMatchObject({
    result: { structuredContent: { status: 'done', deduplicated: true } },
  })
  expect(await callRun(task, { detail: 'huge' })).toMatchObject({
    result: { isError: true, structuredContent: { errorCode: 'invalid_input' } },
  })
})

test('a rejected model key completes the MCP task with the cause, and the task is kept', async () => {
  const { startTask, waitForEnd } = await connectTasksClient()
  const { result } = await waitForEnd(await startTask(stack.model.task(createHttpError(401))))
  expect(result.structuredContent).toMatchObject({
    status: 'running',
    outage: { errorCode: 'model_auth_failed', needsOperator: true },
  })
})
