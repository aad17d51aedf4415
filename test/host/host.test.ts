import { once } from 'node:events'
import { createServer } from 'node:http'
import { expect, onTestFinished, test, vi } from 'vitest'
import { WebSocketServer } from 'ws'
import { createLogger } from '../../daemon/utils/log.ts'
import { Host } from '../../daemon/host/host.ts'
import { getBridgeSocketPath } from '../../shared/home.ts'
import { createTestDirectory, createTestStack } from '../support/fixtures.ts'
import { say } from '../../scripts/harness/model.ts'
import { waitForResult, getTaskStatus, submitTask } from '../support/tasks.ts'

test('notifications from a dsh that disconnects before the handshake are dropped, since no `down` event follows', async () => {
  const home = createTestDirectory()
  const httpServer = createServer()
  let connectionCount = 0
  new WebSocketServer({ server: httpServer }).on('connection', (socket) => {
    connectionCount++
    const params = { header: { sessionId: 's', createdAt: 1, subagent: false, format: 0 }, live: null }
    socket.send(JSON.stringify({ jsonrpc: '2.0', method: 'session.changed', params }))
    socket.close()
  })
  await once(httpServer.listen(getBridgeSocketPath(home)), 'listening')
  const log = createLogger('silent')
  const [listener, errorSpy] = [vi.fn(), vi.spyOn(log, 'error')]
  const host = new Host({ home, heartbeatMs: () => 60_000, log }).on('session.changed', listener)
  onTestFinished(() => host.stop().then(() => void httpServer.close()))

  host.start()
  await expect.poll(() => connectionCount).toBeGreaterThan(1)
  expect(errorSpy).not.toHaveBeenCalled()
  expect(listener).not.toHaveBeenCalled()
})

test('a dsh that lacks a required service is reported as down, and tasks stay queued until it is available', async () => {
  const stack = await createTestStack({ dsh: false })
  stack.dsh.options.patch = [{ id: 'agent-presets', disabled: true }]
  const taskId = await submitTask(stack, {
    cwd: stack.createDirectory(),
    task: stack.model.task(say('Ran.')),
  })
  await stack.dsh.start()
  await expect
    .poll(async () => JSON.stringify((await stack.call('dsh_status')).host))
    .toMatch(/lacks agentPresets/)
  expect((await stack.cli('doctor')).stdout).toContain('agentPresets')
  expect(await getTaskStatus(stack, taskId)).toMatchObject({ status: 'queued' })

  stack.dsh.options.patch = []
  await stack.restartDsh('SIGTERM')
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'done' })
})
