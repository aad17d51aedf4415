import { once } from 'node:events'
import { request } from 'node:http'
import { text } from 'node:stream/consumers'
import { expect, test } from 'vitest'
import { createTestStack } from '../support/fixtures.ts'

test('a token that is revoked before its request body arrives starts no task', async () => {
  const stack = await createTestStack({ dsh: false, tokenFlags: ['--scope', 'admin'] })
  const { token, transport } = await stack.connect(await stack.createToken('leaked'))
  const authorization = `Bearer ${token}`
  const postRequest = request(stack.endpoint, {
    method: 'POST',
    headers: {
      authorization,
      accept: 'application/json, text/event-stream',
      'content-type': 'application/json',
      'mcp-session-id': transport.sessionId,
      expect: '100-continue',
    },
  })
  await once(postRequest, 'continue')
  await stack.cli('token', 'revoke', 'leaked')
  await expect
    .poll(async () => (await stack.fetch('/metrics', { headers: { authorization } })).status)
    .toBe(401)

  const params = { name: 'task_inbox', arguments: { task: 'Too late.' } }
  postRequest.end(JSON.stringify({ jsonrpc: '2.0', id: 1, method: 'tools/call', params }))
  const [response] = await once(postRequest, 'response')
  expect(await text(response)).toContain('revoked')
  expect((await stack.call('task_list')).tasks).toEqual([])
})
