import { createHmac, randomBytes } from 'node:crypto'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { createServer } from 'node:https'
import type { AddressInfo } from 'node:net'
import { join } from 'node:path'
import { Webhook } from 'standardwebhooks'
import { describe, expect, onTestFinished, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { ask, summary, write } from '../../scripts/harness/model.ts'
import { waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { createCertificate } from '../system/tls.ts'
import { createTestReceiver } from './receiver.ts'

const SECRET = `whsec_${randomBytes(24).toString('base64')}`
const FINISHED = 'task.finished'
const NEEDS_ANSWER = 'task.needs_answer'

const stack = useStack({ config: { queuePersistKey: 'a passphrase' } })

/** Reloads with `changes`, and returns a function that reads the daemon's log since the reload. */
const reloadConfig = (changes: object) =>
  stack.daemon.reload({ maxWebhookBacklog: null, webhookTtlMs: null, ...changes })

const configureReceiver = ({ url }, overrides = {}) =>
  reloadConfig({ webhooks: [{ name: url.slice(7, 22), url, secret: SECRET }], ...overrides })

async function runScript(...script): Promise<string> {
  return (
    await stack.call('agent_run', {
      task: stack.model.task(...script, summary()),
      cwd: stack.createDirectory(),
    })
  ).taskId
}

async function scrapeMetrics() {
  const response = await stack.fetch('/metrics', { headers: { authorization: `Bearer ${stack.token}` } })
  const samples = (await response.text()).matchAll(/^(?:dsh_sidecar_)?([^#\s]+) (\S+)$/gm)
  return Object.fromEntries([...samples].map(([, name, value]) => [name, Number(value)]))
}

async function answerPrompt(taskId: string) {
  const { prompts } = await stack.call('pending_prompts')
  await stack.call('prompt_respond', { promptId: prompts[0].id, answer: 'blue' })
  await stack.call('task_wait', { taskId })
}

test('metrics require a token, start at zero, and track tasks and prompts', async () => {
  expect((await stack.fetch('/metrics')).status).toBe(401)
  await runScript()
  const taskId = await runScript(ask('Which colour?'))
  expect(await scrapeMetrics()).toMatchObject({
    dsh_up: 1,
    prompts_pending: 1,
    mcp_sessions: 1,
    'jobs{status="running"}': 1,
    'jobs_finished_total{status="done"}': 1,
    'jobs_finished_total{status="error"}': 0,
    job_run_seconds_count: 1,
    process_resident_memory_bytes: expect.any(Number),
  })
  await answerPrompt(taskId)
  expect(await scrapeMetrics()).toMatchObject({ prompts_pending: 0, 'jobs_finished_total{status="done"}': 2 })
})

describe('webhooks', () => {
  test('go only to receivers whose callers include the token', async () => {
    const receiver = await createTestReceiver()
    await receiver.listen()
    await reloadConfig({ webhooks: [{ url: receiver.url, secret: SECRET, callers: ['hermes'] }] })
    await answerPrompt(await runScript(ask('Which colour?')))
    const hermes = await stack.connect(await stack.createToken('hermes'))
    const args = { task: stack.model.task(summary()), cwd: stack.createDirectory() }
    const { taskId } = await hermes.call('agent_run', args)
    await receiver.waitForEvent(FINISHED, taskId)
    expect(receiver.listAcceptedEvents()).toEqual([[FINISHED, taskId]])
  })

  test('stop after a 410, also across a restart, until a reload', async () => {
    const [goneReceiver, otherReceiver] = [await createTestReceiver(), await createTestReceiver()]
    goneReceiver.getResponse = () => [410]
    await Promise.all([goneReceiver.listen(), otherReceiver.listen()])
    const getLog = await reloadConfig({
      webhooks: [
        { name: 'gone', url: goneReceiver.url, secret: SECRET },
        { url: otherReceiver.url, secret: SECRET },
      ],
    })
    const firstId = await runScript()
    await waitUntil(() => getLog().includes('HTTP 410'))
    await stack.restartDaemon()
    const secondId = await runScript()
    await otherReceiver.waitForEvent(FINISHED, secondId)
    const { findings } = JSON.parse((await stack.cli('doctor', '--json')).stdout)
    expect(findings.filter(({ check }) => check === 'webhooks')).toMatchObject([
      { level: 'warn', message: 'gone is disabled, because it responded with HTTP 410.' },
    ])
    expect(goneReceiver.requests).toHaveLength(1)

    goneReceiver.getResponse = () => [200]
    await reloadConfig({})
    for (const taskId of [firstId, secondId]) await goneReceiver.waitForEvent(FINISHED, taskId)
  })

  test("contain the task's evidence, signed for Standard Webhooks and for Hermes", async () => {
    const [standardReceiver, hermesReceiver] = [await createTestReceiver(), await createTestReceiver()]
    await Promise.all([standardReceiver.listen(), hermesReceiver.listen()])
    writeFiles(stack.home, { 'hook.secret': '\ufeffpass phrase 密\r\n' })
    await reloadConfig({
      webhooks: [
        { url: standardReceiver.url, secret: SECRET },
        { url: hermesReceiver.url, secretFile: 'hook.secret', events: FINISHED },
      ],
    })
    const taskId = await runScript(
      ask('Which colour?'),
      write('a.txt', 'a\n'),
      summary({ changes: '改'.repeat(5000) }),
    )
    expect((await standardReceiver.waitForEvent(NEEDS_ANSWER, taskId)).event.data).toMatchObject({
      promptId: (await stack.call('pending_prompts')).prompts[0].id,
      questions: [{ question: 'Which colour?' }],
    })
    await answerPrompt(taskId)

    const [first, second] = [
      await standardReceiver.waitForEvent(FINISHED, taskId),
      await hermesReceiver.waitForEvent(FINISHED, taskId),
    ]
    expect(new Webhook(SECRET).verify(first.body, first.headers)).toMatchObject({
      data: {
        status: 'done',
        changes: `${'改'.repeat(999)}…`,
        fileCount: 1,
        files: [{ path: 'a.txt', added: 1 }],
      },
    })
    // Verifies both signature schemes as Hermes does, for a secret without the whsec_ prefix.
    const { headers, body } = second
    const computeHmac = (payload: string) => createHmac('sha256', 'pass phrase 密').update(payload).digest()
    const standardSignature = computeHmac(`${headers['webhook-id']}.${headers['webhook-timestamp']}.${body}`)
    expect(headers['webhook-signature']).toBe(`v1,${standardSignature.toString('base64')}`)
    expect(headers['x-webhook-signature-v2']).toBe(
      computeHmac(`${headers['x-webhook-timestamp']}.${body}`).toString('hex'),
    )
    // Hermes deduplicates by id across all its routes.
    expect(headers['x-request-id']).toBe(headers['webhook-id'])
    expect(headers['webhook-id']).not.toBe(first.headers['webhook-id'])
    expect(hermesReceiver.listAcceptedEvents()).toEqual([[FINISHED, taskId]])
  })

  test('are stored encrypted, survive an outage and SIGKILL, and report a prompt once', async () => {
    const receiver = await createTestReceiver()
    const getNewLog = await configureReceiver(receiver)
    const finishedTaskId = await runScript(summary({ changes: 'confidential-words' }))
    const waitingTaskId = await runScript(ask('Which colour?'))
    const failureMetric = `webhooks_total{receiver="${receiver.url.slice(7, 22)}",outcome="failed"}`
    await waitUntil(async () => (await scrapeMetrics())[failureMetric] >= 2)
    expect(getNewLog().match(/not delivered.*/g)).toEqual([
      expect.stringMatching(/ECONNREFUSED.*Check that it runs/),
    ])
    const visibleOutput =
      stack.daemon.log + JSON.stringify([await stack.call('dsh_status'), await scrapeMetrics()])
    for (const secret of [SECRET, 'private-path']) expect(visibleOutput).not.toContain(secret)

    await stack.daemon.kill('SIGKILL')
    for (const file of ['state.db', 'state.db-wal'])
      expect(readFileSync(join(stack.home, file)).includes('confidential-words')).toBe(false)
    await receiver.listen()
    await stack.restartDaemon()
    expect((await receiver.waitForEvent(FINISHED, finishedTaskId)).event.data.changes).toBe(
      'confidential-words',
    )
    await receiver.waitForEvent(NEEDS_ANSWER, waitingTaskId)

    await waitUntil(
      async () => (await scrapeMetrics())[`webhook_backlog{receiver="${receiver.url.slice(7, 22)}"}`] === 0,
    )
    await stack.restartDaemon('SIGKILL')
    await stack.call('task_wait', { taskId: waitingTaskId })
    await answerPrompt(waitingTaskId)
    await receiver.waitForEvent(FINISHED, waitingTaskId)
    expect(receiver.listAcceptedEvents()).toHaveLength(3)
  })

  test('follow no redirect, keep their id across retries, and are not blocked by a rejected delivery', async () => {
    const [receiver, redirectTarget] = [await createTestReceiver(), await createTestReceiver()]
    await Promise.all([receiver.listen(), redirectTarget.listen()])
    receiver.getResponse = ({ data }) =>
      data.changes === 'moved' ? [307, { location: redirectTarget.url }] : [200]
    const getNewLog = await configureReceiver(receiver)
    const rejectedTaskId = await runScript(summary({ changes: 'moved' }))
    await receiver.waitForEvent(FINISHED, await runScript())
    expect(getNewLog()).toContain('(HTTP 307). Redirects are not followed')

    receiver.getResponse = () => [200]
    await receiver.waitForEvent(FINISHED, rejectedTaskId)
    const attempts = receiver.requests.filter(({ event }) => event.data.taskId === rejectedTaskId)
    expect(attempts.length).toBeGreaterThan(1)
    expect(new Set(attempts.map(({ headers }) => headers['webhook-id'])).size).toBe(1)
    expect(redirectTarget.requests).toEqual([])
  })

  test('are not delayed by the Retry-After of a rejected body', async () => {
    const receiver = await createTestReceiver()
    await receiver.listen()
    receiver.getResponse = ({ data }) => (data.changes === 'large' ? [413, { 'retry-after': '600' }] : [200])
    const getNewLog = await configureReceiver(receiver)
    await runScript(summary({ changes: 'large' }))
    await waitUntil(() => getNewLog().includes('(HTTP 413)'))
    await receiver.waitForEvent(FINISHED, await runScript())
  })

  test('are not sent to a receiver with an untrusted certificate, and the log names the fix', async () => {
    const files = createCertificate(stack.createDirectory(), 'localhost')
    const server = createServer({ cert: readFileSync(files.cert), key: readFileSync(files.key) })
    onTestFinished(() => void server.close())
    await once(server.listen(0, '127.0.0.1'), 'listening')
    const getNewLog = await configureReceiver({
      url: `https://127.0.0.1:${(server.address() as AddressInfo).port}`,
    })
    await runScript()
    expect(await waitUntil(() => /not delivered .\w+_CERT.*/.exec(getNewLog())?.[0])).toMatch(
      /SELF_SIGNED.*NODE_EXTRA_CA_CERTS/,
    )
  })

  test('keep a bounded backlog without answered prompts, which follows a name to its new URL', async () => {
    const [offlineReceiver, onlineReceiver] = [await createTestReceiver(), await createTestReceiver()]
    const buildConfig = ({ url }) => ({
      webhooks: [{ name: 'hermes', url, secret: SECRET }],
      maxWebhookBacklog: 2,
    })
    const getNewLog = await reloadConfig(buildConfig(offlineReceiver))
    await runScript()
    await runScript()
    const retainedTaskIds = [await runScript(), await runScript(ask('Which colour?'))] as const
    await answerPrompt(retainedTaskIds[1])
    expect(getNewLog().match(/being dropped/g)).toHaveLength(1)

    await onlineReceiver.listen()
    await reloadConfig(buildConfig(onlineReceiver))
    for (const taskId of retainedTaskIds) await onlineReceiver.waitForEvent(FINISHED, taskId)
    expect(await scrapeMetrics()).toMatchObject({ 'webhooks_total{receiver="hermes",outcome="dropped"}': 2 })
    expect(onlineReceiver.listAcceptedEvents()).toHaveLength(2)
  })

  test('expire after webhookTtlMs', async () => {
    const getNewLog = await configureReceiver(await createTestReceiver(), { webhookTtlMs: 1 })
    await runScript()
    await waitUntil(() => getNewLog().includes('being dropped'))
    const getBacklogSizes = async () =>
      Object.entries(await scrapeMetrics()).flatMap(([name, count]) =>
        name.startsWith('webhook_backlog') ? count : [],
      )
    await expect.poll(getBacklogSizes).toEqual([0])
  })

  test('an invalid reload logs the cause in one line, and keeps the current settings', async () => {
    const receiver = await createTestReceiver()
    const { url } = receiver
    await receiver.listen()
    await configureReceiver(receiver)
    for (const [webhooks, expectedMessage] of [
      [[{ url }], 'webhooks.0 has no signing secret'],
      [[{ url, secretFile: 'absent' }], `${stack.home}/absent (ENOENT)`],
      [[{ url, secret: 'whsec_private!' }], 'is not base64'],
      [[{ url: url.replace('//', '//me:private@'), secret: SECRET }], 'user or password'],
      [[{ url: 'private', secret: SECRET }], 'webhooks.0.url must be an http or https URL'],
      [[{ url, secret: SECRET, events: ['done'] }], `must be one of ${FINISHED}, ${NEEDS_ANSWER}`],
      [
        [
          { url, secret: SECRET },
          { url, secret: 'other' },
        ],
        'Give each receiver its own name',
      ],
    ] as const) {
      const output = (await reloadConfig({ webhooks, maxQueue: 7 }))()
      expect(output).toMatch(/^dsh-sidecar: Not reloaded, so the previous config remains active\. .*\n$/)
      expect(output).toContain(expectedMessage)
      expect(output).not.toContain('private')
    }
    expect((await stack.call('dsh_status')).config.maxQueue).toBe(10_000)
    await receiver.waitForEvent(FINISHED, await runScript())
  })

  test('read their secret from a systemd credential', async () => {
    const receiver = await createTestReceiver()
    await receiver.listen()
    stack.daemon.options.env = { CREDENTIALS_DIRECTORY: stack.createDirectory({ hook: SECRET }) }
    stack.daemon.configure({ webhooks: [{ url: receiver.url, secretFile: 'hook' }] })
    await stack.restartDaemon()
    const { body, headers, event } = await receiver.waitForEvent(FINISHED, await runScript())
    expect(new Webhook(SECRET).verify(body, headers)).toEqual(event)
  })
})
