import { randomUUID } from 'node:crypto'
import { expect, test } from 'vitest'
import { useBridge } from '../bridge.ts'

const bridge = useBridge()

test('replaces the cached directory of a session whose creation failed', async () => {
  const sessionId = randomUUID()
  const openSession = (preset: string) =>
    bridge.call('session.open', {
      sessionId,
      create: { cwd: bridge.createDirectory(), preset, sandbox: 'workspace-write', approval: 'ask' },
    })
  await expect(openSession('no-such-preset')).rejects.toThrow('no-such-preset')
  await openSession('standard')
  await bridge.runTurn(sessionId, 'Say hello.')
  await bridge.call('session.release', { sessionId })
  expect(await bridge.getLiveSession(sessionId)).toBeUndefined()
  expect(await bridge.readEntries(sessionId, 'turn/end')).toHaveLength(1)
})
