import { Agent } from 'node:http'
import { expect, onTestFinished, test } from 'vitest'
import { ManagedProcess } from '../../scripts/harness/child.ts'
import { buildCliLaunch, createToken } from '../../scripts/harness/cli.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { findProcesses, waitUntil } from '../../scripts/harness/system.ts'
import { buildRequest, RawMcpClient } from './raw-client.ts'

/** Emulates systemd: owns a listening socket, never accepts on it, and restarts the command when it exits. */
const SOCKET_ACTIVATOR_SCRIPT = `
const { spawnSync } = require('node:child_process')
const server = require('node:net').createServer().listen(0, '127.0.0.1', () => {
  require('node:fs').writeSync(1, 'port ' + server.address().port + '\\n')
  const script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@"'
  for (let run = 0; run < 3; run++) spawnSync('sh', ['-c', script, 'sh', ...process.argv.slice(1)], { stdio: [0, 1, 2, server._handle.fd] })
  process.exit()
})`

/** How long a stopping daemon continues to serve a keep-alive connection. */
const LINGER_MS = 250

test('under socket activation, restarts during steady load fail no request', async () => {
  const [home, root] = [createTestDirectory(), createTestDirectory()]
  const token = await createToken(home, 'test')
  const { command, args, ...launch } = buildCliLaunch(home, ['serve', '--root', root, '--port', '0'])
  const activator = new ManagedProcess('the socket activator')
  onTestFinished(async () => {
    await activator.kill()
    for (const pid of findProcesses(root)) process.kill(pid, 'SIGKILL')
    await waitUntil(() => findProcesses(root).length === 0)
  })
  activator.spawn({
    ...launch,
    command,
    args: ['-e', SOCKET_ACTIVATOR_SCRIPT, '--', command, ...args.slice(-6)],
  })
  const [, port] = await activator.waitUntil(() => /port (\d+)/.exec(activator.log), 'it listened')

  const url = `http://127.0.0.1:${port}/mcp`
  const client = await new RawMcpClient(url, token).initialize()
  const stopDaemon = async () => {
    const { pid, endpoint } = await client.call('dsh_status')
    expect(endpoint).toBe(url)
    process.kill(pid, 'SIGTERM')
    return pid
  }
  const outcomes = new Set()
  let isLoading = true
  const loadWorkers = [true, true, false, false].map(async (keepAlive) => {
    const agent = new Agent({ keepAlive })
    for (let previousSentAt = Infinity; isLoading;) {
      const sentAt = performance.now()
      const outcome = await client.post(buildRequest('ping'), { agent }).then(({ status }) => status, String)
      // If the client was delayed by LINGER_MS or more, the daemon may have closed its idle connection.
      const wasDelayed = keepAlive && performance.now() - previousSentAt >= LINGER_MS
      const isExpectedReset = wasDelayed && /hang up|ECONNRESET|EPIPE/.test(String(outcome))
      if (!isExpectedReset) outcomes.add(outcome)
      // A failed request is followed by a new connection, which must not be reset.
      previousSentAt = outcome === 200 ? sentAt : Infinity
    }
    agent.destroy()
  })
  for (let restartCount = 0; restartCount < 2; restartCount++) {
    const stoppedPid = await stopDaemon()
    await waitUntil(async () => (await client.call('dsh_status')).pid !== stoppedPid)
  }
  isLoading = false
  await Promise.all(loadWorkers)
  expect([...outcomes]).toEqual([200])
})
