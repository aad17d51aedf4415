import { appendFileSync, copyFileSync, readdirSync, readFileSync, rmSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { expect, test } from 'vitest'
import { getCacheDirectory } from '../../bin/cache-dir.js'
import { useStack } from '../support/fixtures.ts'
import { ask, bash, hold, say, tool } from '../../scripts/harness/model.ts'
import { waitForResult, runTask, submitTask } from '../support/tasks.ts'

const PASSPHRASE = 'a passphrase of the operator'
const stack = useStack({
  env: {
    DSH_SIDECAR_QUEUE_PERSIST_KEY: PASSPHRASE,
    DSH_SIDECAR_AUTH_TOKEN: 'own-token-1',
    DSH_SIDECAR_AUTH_TOKENS: 'own-token-2',
  },
  config: { logLevel: 'debug' },
})
const { model, call, callError } = stack

const createClient = async (name, ...flags) => stack.connect(await stack.createToken(name, ...flags))
const getHttpStatus = async (token) =>
  (await stack.fetch('/metrics', { headers: { authorization: `Bearer ${token}` } })).status

test('configured tokens share one identity, which no other token has', async () => {
  const [first, second] = await Promise.all([stack.connect('own-token-1'), stack.connect('own-token-2')])
  const { taskId, sessionId } = await runTask(first, { task: 'Hello' })
  expect((await second.call('task_result', { taskId })).status).toBe('done')
  expect((await callError('task_result', { taskId })).error).toContain('task not found')
  expect((await call('agent_run', { task: 'Hello' })).sessionId).not.toBe(sessionId)
})

test('revoking a token ends its waits and tasks immediately, and a new token with that name inherits no task', async () => {
  const barrier = hold()
  const [client, admin] = [await createClient('leaked'), await createClient('admin', '--scope', 'admin')]
  const taskId = await submitTask(client, {
    cwd: stack.createDirectory(),
    task: model.task(barrier, say('Never.')),
  })
  const abortController = new AbortController()
  const pendingWait = client
    .callRaw('task_wait', { taskId }, { signal: abortController.signal })
    .catch(() => ({ isError: true }))
  await barrier.reached
  await stack.cli('token', 'revoke', 'leaked')

  expect(await getHttpStatus(client.token)).toBe(401)
  expect((await waitForResult(admin, taskId)).status).toBe('cancelled')
  abortController.abort()
  expect((await pendingWait).isError).toBe(true)
  expect((await (await createClient('leaked')).call('task_list')).tasks).toEqual([])
})

test('a token can be revoked while config.yml is invalid', async () => {
  const token = await stack.createToken('urgent')
  appendFileSync(join(stack.home, 'config.yml'), 'maxConcurent: 2\n')
  expect(await stack.cli('token', 'revoke', 'urgent')).toMatchObject({
    code: 0,
    stderr: expect.stringContaining('maxConcurrent'),
  })
  stack.daemon.configure()
  expect(await getHttpStatus(token)).toBe(401)
})

test('rotation keeps the tasks and invalidates the old secret, and an expired token is rejected', async () => {
  const barrier = hold()
  const oldClient = await createClient('rotating')
  const taskId = await submitTask(oldClient, {
    cwd: stack.createDirectory(),
    task: model.task(barrier, say('Kept.')),
  })
  const rotatedClient = await stack.connect((await stack.cli('token', 'rotate', 'rotating')).stdout.trim())
  expect(await getHttpStatus(oldClient.token)).toBe(401)
  barrier.release()
  expect((await waitForResult(rotatedClient, taskId)).status).toBe('done')

  const expiringToken = await stack.createToken('brief', '--expires', '1h')
  expect(await getHttpStatus(expiringToken)).toBe(200)
  // Move expires_at back by 1 h. A short lifetime could expire before the first request.
  using db = new DatabaseSync(join(stack.home, 'state.db'), { timeout: 30_000 })
  db.exec("UPDATE tokens SET expires_at = expires_at - 3600000 WHERE name = 'brief'")
  expect(await getHttpStatus(expiringToken)).toBe(401)
})

test.each([
  { sandbox: 'danger-full-access' },
  { mode: 'danger-full-access' },
  { preset: 'minimal' },
  { preset: 'code', sandbox: 'read-only' },
  { mode: 'cordis' },
])('the default sandbox limit rejects %j', async (mode) => {
  expect((await callError('agent_run', { task: 'x', ...mode })).error).toContain('sandbox limit')
})

test("a read-only sandbox limit is the token's default sandbox, and full access allows unconfined presets", async () => {
  const cwd = stack.createDirectory()
  const readOnlyClient = await createClient('narrow', '--max-sandbox', 'read-only')
  expect(
    (await runTask(readOnlyClient, { cwd, task: model.task(bash('touch a'), say('Tried.')) })).evidence
      .warnings,
  ).toEqual(['The sandbox denied 1 write.', expect.stringContaining('the task is read-only')])
  expect(readdirSync(cwd)).toEqual([])
  const fullAccessClient = await createClient('wide', '--max-sandbox', 'danger-full-access')
  expect(await runTask(fullAccessClient, { cwd, task: 'Hello', preset: 'minimal' })).toMatchObject({
    status: 'done',
    preset: 'minimal',
  })
})

test('the unconfined workflow tool is denied without full access', async () => {
  const task = model.task(
    tool('workflow', { script: 'return 1', meta: { name: 'w', description: 'd' } }),
    say('Refused.'),
  )
  await runTask(stack, { task })
  expect(model.requestsFor(task)[1].toolResults.join()).toContain('may not leave the sandbox')
})

test("a token's roots override the daemon's, and never grant access to the home", async () => {
  const client = await createClient('rooted', '--root', stack.base)
  for (const cwd of [stack.base, stack.home, stack.dsh.dshHome]) {
    expect((await client.callError('agent_run', { task: 'x', cwd })).error).toContain(
      'belongs to the sidecar or to dsh',
    )
  }
  expect((await client.call('agent_run', { task: 'Hello', cwd: stack.root })).status).toBe('done')
})

test("a token's roots never grant access to the cache, which contains code that the daemon and dsh run", async () => {
  const client = await createClient('cached', '--root', getCacheDirectory())
  const cwd = join(getCacheDirectory(), 'compiled')
  expect((await client.callError('agent_run', { task: 'x', cwd })).error).toContain('belongs to the sidecar')
})

test('the audit log records the actor and task of each start, answer and cancel', async () => {
  const client = await createClient('audited')
  const { taskId, prompts } = await client.call('agent_run', {
    cwd: stack.createDirectory(),
    task: model.task(ask('Well?'), hold()),
  })
  await client.call('prompt_respond', { promptId: prompts[0].id, answer: 'A private answer' })
  await client.call('task_cancel', { taskId })
  using db = new DatabaseSync(join(stack.home, 'state.db'), { readOnly: true })
  const entries = db.prepare("SELECT action, subject FROM audit WHERE actor = 'audited' ORDER BY id").all()
  expect(entries.map(({ action, subject }) => [action, JSON.parse(subject).taskId])).toEqual([
    ['start', taskId],
    ['prompt_respond', taskId],
    ['cancel', taskId],
  ])
  expect(JSON.stringify(entries)).not.toContain('private answer')
})

test("with queuePersistKey, no token, passphrase or task text appears in the sidecar's files, log or status", async () => {
  const text = 'the merger closes on Friday'
  const result = await runTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(text, say(`Noted: ${text}`)),
    idempotencyKey: text,
  })
  await getHttpStatus('a-mistyped-secret')
  const files = readdirSync(stack.home)
    .map((name) => join(stack.home, name))
    .filter((path) => statSync(path).isFile())
  const exposedText = [
    ...files.map((path) => readFileSync(path, 'latin1')),
    stack.daemon.log,
    JSON.stringify(await call('dsh_status')),
  ].join()
  for (const secret of [text, stack.token, 'own-token-1', 'a-mistyped-secret', PASSPHRASE])
    expect(exposedText.includes(secret), secret).toBe(false)

  await stack.restartDaemon()
  expect(await call('task_result', { taskId: result.taskId })).toEqual(result)
})

test('after a restore, sessions created since the backup are visible only with the admin scope', async () => {
  const backupPath = join(stack.base, 'backup.db')
  const [otherClient, admin] = [
    await createClient('other'),
    await createClient('restorer', '--scope', 'admin'),
  ]
  await stack.cli('backup', backupPath)
  const { sessionId } = await runTask(stack, { cwd: stack.createDirectory(), task: 'Hello' })
  await stack.daemon.kill('SIGTERM')
  for (const suffix of ['-wal', '-shm']) rmSync(join(stack.home, `state.db${suffix}`), { force: true })
  copyFileSync(backupPath, join(stack.home, 'state.db'))
  await stack.daemon.start()
  await stack.waitUntilReady()

  expect((await admin.call('session_history', { sessionId })).turns).not.toEqual([])
  expect((await otherClient.callError('session_history', { sessionId })).error).toContain('session not found')
  expect((await otherClient.call('session_list')).sessions).toEqual([])
})
