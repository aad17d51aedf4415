import { DatabaseSync } from 'node:sqlite'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { withDaemonClient } from '../../daemon/cli/client/daemon-client.ts'
import { useStack } from '../support/fixtures.ts'
import { hold, summary } from '../../scripts/harness/steps.ts'
import { waitUntil } from '../../scripts/harness/system.ts'
import { startCli } from './cli-process.ts'

const stack = useStack()

/** Starts `stdio` and sends the raw JSON-RPC handshake without waiting for responses, as a script would. */
function startBridge(...flags: string[]) {
  const bridge = startCli(stack.home, ['stdio', ...flags])
  const sendMessage = (message: object) =>
    bridge.writeInput(`${JSON.stringify({ jsonrpc: '2.0', ...message })}\r\n`)
  const readMessages = () =>
    bridge.stdout
      .split('\n')
      .slice(0, -1)
      .map((line) => JSON.parse(line))
  const clientInfo = { name: 'test', version: '0' }
  sendMessage({
    id: 'hello',
    method: 'initialize',
    params: { protocolVersion: '2025-06-18', capabilities: {}, clientInfo },
  })
  sendMessage({ method: 'notifications/initialized' })
  return {
    bridge,
    sendMessage,
    readMessages,
    callTool: (id: string, name: string, args: object, _meta = {}) =>
      sendMessage({ id, method: 'tools/call', params: { name, arguments: args, _meta } }),
    waitForResponse: (id: string) =>
      waitUntil(() => readMessages().find((message) => message.id === id), `the response to ${id}`),
  }
}

test('exits after stdin closes and pending responses are sent, and the task continues', async () => {
  const { bridge, sendMessage, callTool, waitForResponse, readMessages } = startBridge('--toolset', 'core')
  const barrier = hold()
  callTool('run', 'agent_run', { task: stack.model.task(barrier, summary()), cwd: stack.createDirectory() })
  // Pending responses time out after 1 s, and the first tools/list is slow, so request it in advance.
  await Promise.all([barrier.reached, stack.client.mcp.listTools()])
  bridge.writeInput('not json\n')
  sendMessage({ id: 'list', method: 'tools/list' })
  callTool('status', 'dsh_status', {})
  bridge.child.stdin.end()

  expect(await bridge.code).toBe(0)
  expect(readMessages()).toContainEqual({ jsonrpc: '2.0', error: expect.objectContaining({ code: -32700 }) })
  expect((await waitForResponse('list')).result.tools).toHaveLength(11)
  expect((await waitForResponse('status')).result.structuredContent).toMatchObject({
    token: { name: 'stdio', scopes: ['read', 'run', 'approve'] },
    config: { maxSandbox: 'workspace-write' },
  })
  barrier.release()
  const [{ taskId }] = JSON.parse((await stack.cli('tasks', '--json')).stdout)
  expect(await stack.cli('wait', taskId)).toMatchObject({ code: 0 })
})

test('killing the daemon loses no response, runs no task twice and preserves subscriptions', async () => {
  const { sendMessage, callTool, waitForResponse, readMessages } = startBridge()
  const barrier = hold()
  const task = stack.model.task(barrier, summary({ changes: 'Once' }), summary({ changes: 'Once' }))
  callTool(
    'run',
    'agent_run',
    { task, cwd: stack.createDirectory(), idempotency_key: null },
    { progressToken: 'p' },
  )
  await barrier.reached
  callTool('running', 'task_list', { status: 'running' })
  const [{ taskId }] = (await waitForResponse('running')).result.structuredContent.tasks
  callTool('wait', 'task_wait', { taskId })
  sendMessage({ id: 'subscribe', method: 'resources/subscribe', params: { uri: `dsh://queue/${taskId}` } })
  await waitForResponse('subscribe')
  // With dsh suspended, this call is still pending when the daemon is killed.
  stack.dsh.sendSignal('SIGSTOP')
  callTool('non-idempotent', 'agent_steer', { taskId, message: 'Hurry' })
  callTool('after', 'echo', { text: 'x' })
  await waitForResponse('after')

  await stack.daemon.kill()
  stack.dsh.sendSignal('SIGCONT')
  callTool('during-restart', 'echo', { text: 'sent while it was down' })
  await stack.daemon.start()
  expect((await waitForResponse('during-restart')).result.structuredContent.text).toBe(
    'sent while it was down',
  )
  expect((await waitForResponse('non-idempotent')).error.message).toContain(
    'may or may not have taken effect',
  )
  const messageCount = readMessages().length
  barrier.release()

  expect((await waitForResponse('run')).result.structuredContent).toMatchObject({
    taskId,
    status: 'done',
    changes: 'Once',
  })
  expect((await waitForResponse('wait')).result.structuredContent).toMatchObject({ status: 'done' })
  expect(stack.model.requestsFor(task).filter(({ step }) => step === 0)).toHaveLength(1)
  expect(readMessages()).toContainEqual(expect.objectContaining({ method: 'notifications/progress' }))
  await waitUntil(() =>
    readMessages()
      .slice(messageCount)
      .some(({ method }) => method === 'notifications/resources/updated'),
  )
})

test('a long-running client renews its token, and times out if the daemon stays unavailable', async () => {
  vi.stubEnv('DSH_SIDECAR_HOME', stack.home)
  onTestFinished(() => void vi.unstubAllEnvs())
  using db = new DatabaseSync(join(stack.home, 'state.db'), { readOnly: true })
  const timeouts = { renewMs: 50, graceMs: 1000, reconnectTimeoutMs: 200 }
  await withDaemonClient(async (client) => {
    const { expiresAt } =
      db
        .prepare("SELECT max(expires_at) AS expiresAt FROM tokens WHERE name = 'cli' AND expires_at < ?")
        .get(Date.now() + 2000) ?? {}
    expect(expiresAt).toBeTypeOf('number')
    await waitUntil(() => Date.now() > Number(expiresAt))
    expect(await client.call('dsh_status')).toMatchObject({ token: { name: 'cli', scopes: ['admin'] } })

    const changes = client.watchResources(['dsh://status'])
    await changes.next()
    await stack.daemon.kill()
    await expect(Array.fromAsync(changes)).rejects.toThrow('The daemon is not running')
  }, timeouts)
})
