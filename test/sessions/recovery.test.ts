import { existsSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { beforeAll, expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { bash, hold, say, summary } from '../../scripts/harness/model.ts'
import { waitUntil } from '../../scripts/harness/system.ts'
import {
  getColumn,
  listSessionIds,
  readLogBytes,
  listLogFiles,
  PRO_MODEL,
  runScript,
  sendScript,
  waitForTurnStart,
} from './support.ts'

const stack = useStack({ config: { maxResumes: 0 } })
const indexPath = join(stack.home, 'index.db')
const DSH_DOWN_NOTE = { note: expect.stringContaining('dsh is down') }

let sessionId: string
let cwd: string
beforeAll(async () => {
  cwd = stack.createDirectory()
  ;({ sessionId } = await runScript(
    stack,
    { cwd },
    'Feed the platypus',
    bash('echo fed'),
    summary({ changes: 'fed it' }),
  ))
})

const getSessionStatus = (id = sessionId) => stack.call('session_status', { sessionId: id })

async function killDsh() {
  await stack.dsh.kill()
  await waitUntil(async () => !(await stack.fetch('/readyz')).ok)
}

test('with dsh down, and across a daemon restart, every read succeeds with a note', async () => {
  const barrier = hold()
  const interruptedTask = await sendScript(stack, {}, barrier, say('Never.'))
  await barrier.reached
  await waitForTurnStart(stack, interruptedTask.sessionId)
  await stack.call('workspace_list')
  await killDsh()
  expect(await getSessionStatus(interruptedTask.sessionId)).toMatchObject({
    ...DSH_DOWN_NOTE,
    phase: 'interrupted',
    openTurn: { turn: 1 },
  })
  await stack.restartDaemon()

  expect(await getSessionStatus()).toMatchObject({
    ...DSH_DOWN_NOTE,
    live: false,
    phase: 'idle',
    changes: 'fed it',
    context: null,
  })
  expect(await stack.call('session_wait', { sessionId })).toMatchObject({
    live: false,
    timeout: false,
    waitedMs: 0,
  })
  for (const tool of ['session_history', 'session_tail', 'session_read']) {
    const result = await stack.call(tool, { sessionId })
    expect(result).toMatchObject(DSH_DOWN_NOTE)
    expect(JSON.stringify(result)).toContain('fed it')
  }
  expect(await stack.call('session_list', { query: 'platypus' })).toMatchObject({
    ...DSH_DOWN_NOTE,
    sessions: [{ sessionId }],
  })
  const { workspaces, note } = await stack.call('workspace_list')
  expect({ note }).toEqual(DSH_DOWN_NOTE)
  expect(workspaces).toContainEqual(expect.objectContaining({ path: cwd, sessionIds: [sessionId] }))
  expect((await stack.callError('session_inject', { sessionId, message: 'x' })).error).toContain(
    'dsh is down',
  )

  const queuedTask = await sendScript(stack, {}, say('At last.'))
  expect(await getSessionStatus(queuedTask.sessionId)).toMatchObject({ phase: 'queued', live: false })
  expect(await listSessionIds(stack)).toContain(queuedTask.sessionId)
  expect((await stack.call('harness_status')).mcpInFlightTurns.detail).toContainEqual({
    sessionId: queuedTask.sessionId,
    turns: 1,
  })
  const pendingWait = stack.call('session_wait', { sessionId: queuedTask.sessionId })
  await stack.startDsh()
  expect((await pendingWait).status.lastText).toBe('At last.')
  // dsh has now closed the interrupted turn in its log.
  expect((await stack.call('session_wait', { sessionId: interruptedTask.sessionId })).status).toMatchObject({
    phase: 'interrupted',
    lastTurn: { turn: 1, reason: { kind: 'interrupted' } },
  })
})

test('reading a stored session neither resumes it nor writes its log', async () => {
  const expected = readLogBytes(stack, sessionId)
  for (const tool of ['session_history', 'session_tail', 'session_read', 'session_wait'])
    expect((await stack.call(tool, { sessionId })).note).toBeUndefined()
  expect(await stack.call('session_cancel', { sessionId })).toMatchObject({ live: false, cancelled: false })
  expect((await stack.callError('agent_steer', { sessionId, message: 'x' })).error).toContain('no live agent')
  expect(await getSessionStatus()).toMatchObject({ live: false, source: 'persisted' })
  expect(expected.length).toBeGreaterThan(0)
  expect(readLogBytes(stack, sessionId)).toEqual(expected)
})

test('a model switch, an injection and a title survive a restart of both processes; a deleted log is unindexed', async () => {
  await stack.call('select_model', { sessionId, ...PRO_MODEL, reasoningEffort: 'max' })
  await stack.call('session_inject', { sessionId, message: 'It likes shrimp.' })
  await stack.call('rename_session', { sessionId, title: 'Zoo' })
  const deletedSession = await runScript(stack, {}, 'Ephemeral mayfly')
  await Promise.all([stack.dsh.kill(), stack.daemon.kill()])
  for (const path of listLogFiles(stack, deletedSession.sessionId))
    rmSync(dirname(path), { recursive: true, force: true })
  await Promise.all([stack.daemon.start(), stack.dsh.start()])

  const { request } = await runScript(stack, { sessionId })
  expect(request).toMatchObject({ model: PRO_MODEL.model, body: { reasoning_effort: 'max' } })
  expect(request?.text).toContain('It likes shrimp.')
  expect(await getSessionStatus()).toMatchObject({ title: 'Zoo', model: PRO_MODEL })
  await expect.poll(() => listSessionIds(stack)).not.toContain(deletedSession.sessionId)
})

test('after a boot id change, a modified log is reindexed from its start', async () => {
  const { events } = await stack.call('session_tail', { sessionId, n: 200 })
  await stack.daemon.stop()
  {
    // Simulates a previous dsh process that assigned these sequence numbers to other events.
    using db = new DatabaseSync(indexPath)
    db.exec(`UPDATE entries SET entry = json_set(entry, '$.text', 'unflushed');
             UPDATE sessions SET boot_id = 'earlier', revision = 'earlier'`)
  }
  await stack.restartDaemon()
  expect((await stack.call('session_tail', { sessionId, n: 200 })).events).toEqual(events)
})

const CORRUPTIONS = {
  'is not a database': () => writeFileSync(indexPath, 'junk'.repeat(5000)),
  'is corrupt after its first page': () => writeFileSync(indexPath, readFileSync(indexPath).fill(0x5a, 4096)),
  'has another schema': () => {
    using db = new DatabaseSync(indexPath)
    db.exec('DROP TABLE entries; PRAGMA user_version = 999')
  },
}

test.each(Object.entries(CORRUPTIONS))('an index that %s is rebuilt', async (_name, corruptIndex) => {
  const expected = await listSessionIds(stack)
  await stack.daemon.stop()
  corruptIndex()
  await stack.restartDaemon()
  expect(getColumn((await stack.call('session_read', { sessionId })).events, 'text')).toContain('fed\n')
  await expect.poll(() => listSessionIds(stack)).toEqual(expected)
  expect(statSync(indexPath).mode & 0o777).toBe(0o600)
})

test('with queuePersistKey no conversation is stored in plaintext; allowModelOverride covers both model tools', async () => {
  stack.daemon.configure({ queuePersistKey: 'a long passphrase', allowModelOverride: false })
  await stack.restartDaemon()
  await expect.poll(() => listSessionIds(stack, { query: 'platypus' })).toEqual([sessionId])
  expect(existsSync(indexPath)).toBe(false)
  for (const name of readdirSync(stack.home).filter((file) => file.includes('.db')))
    expect(readFileSync(join(stack.home, name), 'latin1'), name).not.toContain('platypus')

  for (const tool of ['select_model', 'session_set_model'])
    expect((await stack.callError(tool, { sessionId, ...PRO_MODEL })).error).toContain('allowModelOverride')
})
