import { randomUUID } from 'node:crypto'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { removeDirectory, writeFiles } from '../../../scripts/harness/system.ts'
import { useBridge } from '../bridge.ts'

const bridge = useBridge()

/** Creates a file in another project directory that makes dsh's search for `sessionId` throw. */
function createConflictingLog(sessionId: string) {
  const directory = writeFiles(join(bridge.dsh.dshHome, 'sessions/--elsewhere--'), {
    [`${sessionId}.jsonl`]: '',
  })
  return { [Symbol.dispose]: () => removeDirectory(directory) }
}

const createSessionSpec = (sessionId: string, cwd: string) => ({
  sessionId,
  create: { cwd, preset: 'standard', sandbox: 'workspace-write', approval: 'ask' },
})

async function createStoredSession() {
  const sessionId = randomUUID()
  await bridge.call('session.open', createSessionSpec(sessionId, bridge.createDirectory()))
  await bridge.runTurn(sessionId, 'Say hello.')
  await bridge.restart()
  return sessionId
}

test('creates a session without scanning other project directories', async () => {
  await bridge.call('log.list', {})
  const sessionId = randomUUID()
  using _ = createConflictingLog(sessionId)
  await bridge.call('session.open', createSessionSpec(sessionId, bridge.createDirectory()))
  expect((await bridge.runTurn(sessionId, 'Say hello.')).ending).toEqual({ kind: 'completed' })
})

test('scans all project directories for a stored session until it has been listed', async () => {
  const [otherSessionId, sessionId] = [await createStoredSession(), await createStoredSession()]
  await bridge.readEntries(otherSessionId)
  {
    using _ = createConflictingLog(sessionId)
    await expect(bridge.readEntries(sessionId)).rejects.toThrow('flat-file layout')
  }
  await bridge.call('log.list', {})
  using _ = createConflictingLog(sessionId)
  expect(await bridge.readEntries(sessionId, 'turn/end')).toHaveLength(1)
  expect((await bridge.call('session.open', { sessionId })).live.held).toBe(true)
})

test('rejects a listed session id in another directory', async () => {
  const sessionId = await createStoredSession()
  await bridge.call('log.list', {})
  await bridge.call('session.open', createSessionSpec(sessionId, bridge.createDirectory()))
  await expect(bridge.runTurn(sessionId, 'Say hello.')).rejects.toThrow('id collision')
  const { sessions } = await bridge.call('log.list', {})
  expect(sessions.filter(({ header }) => header.sessionId === sessionId)).toHaveLength(1)
})
