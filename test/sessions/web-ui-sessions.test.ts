import { execFileSync } from 'node:child_process'
import { readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { ask, bash, hold, say } from '../../scripts/harness/model.ts'
import { waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { waitForResult } from '../support/tasks.ts'
import { getColumn, FLASH_MODEL, listSessionIds, PRO_MODEL, runScript, sendScript } from './support.ts'

const stack = useStack({ dsh: { web: true } })
const { webUser } = stack.dsh

const getSessionStatus = (sessionId: string) => stack.call('session_status', { sessionId })

/** Creates a session through the web UI, and waits for the model request of its first turn. */
async function createWebUiSession(cwd: string, text = 'Hello', overrides = {}) {
  const sessionId = await webUser.createSession(cwd, overrides)
  const task = stack.model.task(text, say(`You said: ${text}`))
  await webUser.prompt(sessionId, task)
  await waitUntil(() => stack.model.requestsFor(task).length > 0)
  return sessionId
}

const waitForTurnEnd = (sessionId: string, sinceTurn = 1) =>
  stack.call('session_wait', { sessionId, sinceTurn })

test("a user's turn can be observed, awaited and cancelled", async () => {
  const sessionId = await webUser.createSession(stack.createDirectory())
  const pendingWait = stack.call('session_wait', { sessionId })
  const barrier = hold()
  await webUser.prompt(
    sessionId,
    stack.model.task('Look around', bash('echo seen'), barrier, say('Nothing here.')),
  )
  await barrier.reached
  await expect
    .poll(() => getSessionStatus(sessionId))
    .toMatchObject({ phase: 'running', openTurn: { turn: 1 } })
  expect((await stack.call('session_tail', { sessionId, n: 1 })).events).toMatchObject([{ text: 'seen\n' }])
  expect((await stack.call('session_list', { query: 'look around' })).sessions).toMatchObject([
    { sessionId, source: 'live' },
  ])
  expect((await stack.callError('agent_steer', { sessionId, message: 'x' })).error).toContain('is idle')
  barrier.release()
  expect((await pendingWait).status).toMatchObject({
    phase: 'idle',
    lastText: 'Nothing here.',
    changes: null,
  })

  const unreleasedBarrier = hold()
  await webUser.prompt(sessionId, stack.model.task(unreleasedBarrier, say('Never.')))
  await unreleasedBarrier.reached
  expect(await stack.call('session_cancel', { sessionId })).toMatchObject({ cancelled: true })
  expect((await waitForTurnEnd(sessionId, 2)).status.lastTurn.reason.kind).toBe('aborted')
})

test("a turn that a user aborts ends its wait, and does not report the previous task's evidence", async () => {
  const { sessionId } = await runScript(stack, {}, bash('touch a'))
  const unreleasedBarrier = hold()
  await webUser.prompt(sessionId, stack.model.task(unreleasedBarrier, say('Never.')))
  await unreleasedBarrier.reached
  await expect.poll(async () => (await getSessionStatus(sessionId)).phase).toBe('running')
  const firstProgress = Promise.withResolvers()
  const pendingResult = stack.call('session_wait', { sessionId }, { onprogress: firstProgress.resolve })
  await firstProgress.promise
  await webUser.cancel(sessionId)
  const waitResult = await pendingResult
  expect(waitResult).toMatchObject({ timeout: false, status: { phase: 'idle', openTurn: null } })
  expect(waitResult.status.evidence).toBeUndefined()
})

test('sessions outside the roots, also through a symlink, are not found or indexed until a token has that root', async () => {
  const outsideDirectory = writeFiles(join(stack.base, 'outside'), {})
  const link = join(stack.root, 'link')
  symlinkSync(outsideDirectory, link)
  const sessionIds = [
    await createWebUiSession(outsideDirectory, 'Private wombat'),
    await createWebUiSession(link, 'Private wombat'),
  ]
  await waitForTurnEnd(await createWebUiSession(stack.createDirectory(), 'Public numbat'))
  const calls = {
    session_read: {},
    agent_run: { task: 'x', cwd: stack.root },
    rename_session: { title: 'x' },
    attach_session: {},
    select_model: PRO_MODEL,
  }
  for (const sessionId of sessionIds) {
    for (const [tool, args] of Object.entries(calls))
      expect((await stack.callError(tool, { sessionId, ...args })).error, tool).toMatch(
        /session not found for resume.*outside workspaceRoots/,
      )
  }
  expect((await stack.callError('agent_run', { task: 'x', cwd: join(link, 'missing') })).error).toContain(
    'outside workspaceRoots',
  )
  const indexContent = ['index.db', 'index.db-wal']
    .map((name) => readFileSync(join(stack.home, name), 'latin1'))
    .join()
  expect(indexContent).toContain('Public numbat')
  expect(indexContent).not.toContain('Private wombat')

  const outsideClient = await stack.connect(
    await stack.createToken('outside-root', '--root', outsideDirectory),
  )
  await expect.poll(() => listSessionIds(outsideClient, { query: 'wombat' })).toEqual(sessionIds.toReversed())
  expect(await listSessionIds(stack, { query: 'wombat' })).toEqual([])
  await outsideClient.call('attach_session', { sessionId: sessionIds[0] })
  expect(getColumn((await outsideClient.call('workspace_list')).workspaces, 'path')).toEqual([
    outsideDirectory,
  ])
  expect(getColumn((await stack.call('workspace_list')).workspaces, 'path')).not.toContain(outsideDirectory)
})

test("a model switch applies to a user's next turn, keeps their default, and is overridden by their selection", async () => {
  const sessionId = await createWebUiSession(stack.createDirectory())
  await waitForTurnEnd(sessionId)
  await stack.call('session_set_model', { sessionId, model: PRO_MODEL.model })
  const getNextTurnModel = async (id: string) => {
    const task = stack.model.task(say('Yes.'))
    await webUser.prompt(id, task)
    return (await waitUntil(() => stack.model.requestsFor(task)[0])).model
  }
  expect(await getNextTurnModel(sessionId)).toBe(PRO_MODEL.model)
  expect(await getNextTurnModel(await webUser.createSession(stack.createDirectory()))).not.toBe(
    PRO_MODEL.model,
  )

  await waitForTurnEnd(sessionId, 2)
  expect(await getNextTurnModel(sessionId)).toBe(PRO_MODEL.model)
  await waitForTurnEnd(sessionId, 3)
  await stack.dsh.callApi('session.selectModel', { sessionId, ...FLASH_MODEL })
  expect(await getNextTurnModel(sessionId)).toBe(FLASH_MODEL.model)
  await waitForTurnEnd(sessionId, 4)
  // The daemon reads the user's selection from the log, and stores it asynchronously.
  await expect.poll(async () => (await getSessionStatus(sessionId)).model).toMatchObject(FLASH_MODEL)
  await stack.call('rename_session', { sessionId, title: 'Theirs' })
  expect(await getNextTurnModel(sessionId)).toBe(FLASH_MODEL.model)
})

test('a session above the sandbox limit can be read but not controlled', async () => {
  const sessionId = await createWebUiSession(stack.createDirectory())
  await waitForTurnEnd(sessionId)
  const restrictedClient = await stack.connect(
    await stack.createToken('restricted', '--max-sandbox', 'read-only'),
  )
  expect((await restrictedClient.call('session_status', { sessionId })).mode.sandbox).toBe('workspace-write')
  const calls = {
    session_inject: { message: 'Unauthorized input' },
    agent_steer: { message: 'Unauthorized input', mode: 'inject' },
    select_model: PRO_MODEL,
    session_fork: {},
  }
  for (const [tool, args] of Object.entries(calls))
    expect((await restrictedClient.callError(tool, { sessionId, ...args })).error, tool).toContain(
      'sandbox limit',
    )
  expect((await runScript(stack, { sessionId })).request?.text).not.toContain('Unauthorized input')
})

test("in a user's session, a token cannot cancel, steer or see another token's task, and a fork belongs to its creator", async () => {
  const sessionId = await createWebUiSession(stack.createDirectory())
  await waitForTurnEnd(sessionId)
  const otherClient = await stack.connect(await stack.createToken())
  const fork = await stack.call('session_fork', { sessionId })
  expect(await listSessionIds(otherClient)).not.toContain(fork.sessionId)
  expect(await listSessionIds(stack)).toContain(fork.sessionId)

  const { taskId, getRequests } = await sendScript(stack, { sessionId }, ask('Well?'), say('Mine.'))
  const [prompt] = (await stack.call('task_wait', { taskId })).prompts
  const controlCalls = {
    agent_steer: { message: 'Unauthorized input', mode: 'inject' },
    session_inject: { message: 'Unauthorized input', target: 'next-step' },
    select_model: PRO_MODEL,
  }
  for (const [tool, args] of Object.entries(controlCalls))
    expect((await otherClient.callError(tool, { sessionId, ...args })).error, tool).toContain(
      "Another token's task",
    )
  expect(await otherClient.call('session_status', { sessionId })).toMatchObject({
    phase: 'running',
    prompts: [],
  })
  expect(await otherClient.call('session_cancel', { sessionId })).toMatchObject({ cancelled: false })
  expect((await otherClient.callError('agent_steer', { sessionId, message: 'x' })).error).toContain('is idle')
  expect(JSON.stringify(await otherClient.call('session_status', { sessionId }))).not.toContain(taskId)
  await stack.call('prompt_respond', { promptId: prompt.id, answer: 'Yes' })
  expect((await stack.call('session_wait', { sessionId })).status.task).toMatchObject({
    taskId,
    status: 'done',
  })
  expect(getRequests().at(-1)?.text).not.toContain('Unauthorized input')
  expect(getRequests().at(-1)?.model).not.toBe(PRO_MODEL.model)
})

test("a user's session whose directory contains the sidecar's home cannot be controlled", async () => {
  const sessionId = await createWebUiSession(stack.base)
  const baseRootClient = await stack.connect(await stack.createToken('base-root', '--root', stack.base))
  const calls = { session_inject: { message: 'x' }, agent_run: { task: 'x' }, session_fork: {} }
  for (const [tool, args] of Object.entries(calls))
    expect((await baseRootClient.callError(tool, { sessionId, ...args })).error, tool).toContain(
      'belongs to the sidecar',
    )
})

test('on a full disk reads return stale data with a note, and indexing resumes when space is available', async () => {
  const sessionId = await createWebUiSession(stack.createDirectory(), 'Before')
  await waitForTurnEnd(sessionId)
  const setFileSizeLimit = (bytes: string) =>
    execFileSync('prlimit', [`--pid=${stack.daemon.pid}`, `--fsize=${bytes}:`])
  setFileSizeLimit('1')
  try {
    await webUser.prompt(sessionId, stack.model.task(say('Written to a full disk')))
    await expect
      .poll(() => getSessionStatus(sessionId))
      .toMatchObject({ lastText: 'You said: Before', note: expect.stringContaining('disk') })
    expect(await listSessionIds(stack)).toContain(sessionId)
  } finally {
    setFileSizeLimit('unlimited')
  }
  await expect.poll(() => listSessionIds(stack, { query: 'full disk' })).toEqual([sessionId])
})

test("a cancellation after the turn has ended does not change the task's status", async () => {
  const barrier = hold()
  const { sessionId, taskId } = await sendScript(stack, {}, barrier, say('Finished.'))
  await barrier.reached
  await stack.daemon.kill()
  barrier.release()
  // The start of a later turn implies that the task's turn has ended.
  const laterTask = stack.model.task(say('Later.'))
  await webUser.prompt(sessionId, laterTask)
  await waitUntil(() => stack.model.requestsFor(laterTask).length > 0)
  process.kill(stack.dsh.pid, 'SIGSTOP')
  try {
    await stack.daemon.start()
    expect(await stack.call('task_cancel', { taskId })).toMatchObject({ cancelRequested: true })
  } finally {
    process.kill(stack.dsh.pid, 'SIGCONT')
  }
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'done', assistantTail: 'Finished.' })
})

test('a restarted daemon backfills the index, and attaches sessions to workspaces only with reattachOrphans', async () => {
  const cwd = stack.createDirectory()
  const { sessionId: groupedId } = await runScript(stack, { cwd })
  await stack.daemon.kill()
  const orphanId = await createWebUiSession(cwd, 'Unseen echidna')
  await stack.restartDaemon()
  const listWorkspaceSessionIds = async () =>
    (await stack.call('workspace_list')).workspaces.find(({ path }: { path: string }) => path === cwd)
      .sessionIds
  await expect.poll(() => listSessionIds(stack, { query: 'echidna' })).toEqual([orphanId])
  expect(await listWorkspaceSessionIds()).toEqual([groupedId])

  stack.daemon.configure({ reattachOrphans: true })
  await stack.restartDaemon()
  await expect.poll(listWorkspaceSessionIds).toContain(orphanId)
})
