// The properties that Hermes's loop guard, circuit breaker and tool catalog depend on.
import { Client } from '@modelcontextprotocol/sdk/client/index.js'
import { StdioClientTransport } from '@modelcontextprotocol/sdk/client/stdio.js'
import { StreamableHTTPClientTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js'
import { expect, onTestFinished, test } from 'vitest'
import { parse } from 'yaml'
import { tools } from '../../daemon/tools/index.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { bash, hold, summary } from '../../scripts/harness/steps.ts'
import { waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'

const stack = useStack()

test('successive task_wait results differ, and report the current activity', async () => {
  const barrier = hold()
  const cwd = stack.createDirectory()
  const task = stack.model.task(bash('until [ -e released ]; do sleep 0.05; done'), barrier, summary())
  const { taskId } = await stack.call('task_inbox', { task, cwd })
  const callWait = () => stack.call('task_wait', { taskId, timeoutMs: 5 })
  const getActivity = async () => (await callWait()).unfinished[0].activity
  await expect.poll(getActivity).toBe('running bash')
  writeFiles(cwd, { released: '' })
  await expect.poll(getActivity).toBe('generating')

  const [first, second] = [await callWait(), await callWait()]
  expect(second.elapsedMs).toBeGreaterThan(first.elapsedMs)
  barrier.release()
  const { elapsedMs } = await stack.call('task_wait', { taskId })
  const { createdAt, finishedAt } = (await stack.call('task_list')).tasks.at(-1)
  expect(elapsedMs).toBe(finishedAt - createdAt)
})

/** Connects a client with the configuration that `connect hermes` prints. */
async function connectAsHermes(...flags: string[]) {
  const server = parse((await stack.cli('connect', 'hermes', ...flags)).stdout).mcp_servers.dsh
  const client = new Client({ name: 'hermes', version: '0' })
  await client.connect(
    server.url
      ? new StreamableHTTPClientTransport(new URL(server.url), { requestInit: { headers: server.headers } })
      : new StdioClientTransport(server),
  )
  onTestFinished(() => client.close())
  return client
}

test.for([
  ['HTTP', []],
  ['stdio', ['--stdio']],
] as const)('with `connect hermes` over %s, only an invalid call is a tool error', async ([, flags]) => {
  const client = await connectAsHermes(...flags)
  expect((await client.listTools()).tools).toHaveLength(tools.filter(({ core }) => core).length)
  const args = { task: stack.model.task(summary()), verify: 'echo broken; false', verifyRetries: 0 }
  const callRun = (cwd: string): Promise<Json> =>
    client.callTool({ name: 'agent_run', arguments: { ...args, cwd } })

  const failure = await callRun(stack.createDirectory())
  expect(failure.isError).toBeUndefined()
  expect(failure.structuredContent).toMatchObject({
    status: 'error',
    errorCode: 'verify_failed',
    evidence: { verify: { passed: false, outputTail: expect.stringContaining('broken') } },
  })
  expect(await callRun(stack.base)).toMatchObject({ isError: true })
})

test('over stdio, one task_wait continues across several daemon restarts', async () => {
  const client = await connectAsHermes('--stdio')
  const barrier = hold()
  const task = stack.model.task(barrier, summary())
  const args = { task, cwd: stack.createDirectory(), timeoutMs: 0 }
  const { structuredContent }: Json = await client.callTool({ name: 'agent_run', arguments: args })
  let progressCount = 0
  const wait = client.callTool(
    { name: 'task_wait', arguments: { taskId: structuredContent.taskId } },
    undefined,
    {
      onprogress: () => progressCount++,
      resetTimeoutOnProgress: true,
    },
  )
  for (let restartCount = 0; restartCount < 3; restartCount++) {
    // Each attempt of the call starts with a progress notification.
    await waitUntil(() => progressCount > restartCount)
    await stack.daemon.restart('SIGKILL')
  }
  barrier.release()
  expect(await wait).toMatchObject({ structuredContent: { status: 'done' } })
})

test('an unknown value of failures is rejected', async () => {
  await expect(stack.connect(stack.token, { query: '?failures=none' })).rejects.toThrow(
    'failures must be one of error, result',
  )
})

test('the first sentence of each description fits in 60 characters', () => {
  const firstSentences = tools.map(({ description }) => description.split(/(?<=[.!?])\s/)[0] ?? '')
  expect(firstSentences.filter((sentence) => sentence.length > 60)).toEqual([])
})
