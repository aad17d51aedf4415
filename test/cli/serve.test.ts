import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { waitUntil } from '../../scripts/harness/system.ts'

const stack = useStack({ dsh: false })

const getHttpStatus = async (token: string) =>
  (await stack.fetch('/mcp', { method: 'DELETE', headers: { authorization: `Bearer ${token}` } })).status

test('token create, rotate and revoke take effect immediately in a running daemon', async () => {
  const originalToken = await stack.createToken('hermes')
  const { taskId } = await (
    await stack.connect(originalToken)
  ).call('task_inbox', { task: stack.model.task() })

  const rotatedToken = (await stack.cli('token', 'rotate', 'hermes')).stdout.trim()
  expect(await getHttpStatus(originalToken)).toBe(401)
  expect(await (await stack.connect(rotatedToken)).call('task_result', { taskId })).toMatchObject({
    status: 'queued',
  })

  await stack.cli('token', 'revoke', 'hermes')
  expect(await getHttpStatus(rotatedToken)).toBe(401)
})

test('a second daemon on the same home fails with a one-line error', async () => {
  const { code, stderr } = await stack.cli('serve', '--port', '0')
  expect(code).toBe(78)
  expect(stderr.trimEnd().split('\n')).toEqual([expect.stringContaining(stack.home)])
})

test('SIGHUP reloads the config, and SIGTERM exits with code 0', async () => {
  stack.daemon.configure({ maxQueue: 77 })
  stack.daemon.sendSignal('SIGHUP')
  await waitUntil(async () => (await stack.call('dsh_status')).config.maxQueue === 77)
  expect(await stack.daemon.kill('SIGTERM')).toBe(0)
})
