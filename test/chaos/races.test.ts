// Deterministic reproductions of races that the soak test hits only by chance.
import { execFileSync } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { appendFileSync, globSync, readFileSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { afterAll, beforeAll, beforeEach, expect, onTestFailed, test } from 'vitest'
import { SoakFixture } from '../../scripts/harness/soak/fixture.ts'
import { listProcesses } from '../../scripts/harness/soak/observations.ts'
import type { TestClient } from '../../scripts/harness/client.ts'
import { bash, hold, say, subagent } from '../../scripts/harness/model.ts'
import { initRepo, removeDirectory, writeFiles } from '../../scripts/harness/system.ts'
import {
  buildBlockingCommand,
  waitForFile,
  waitForResult,
  getTaskStatus,
  submitTask,
} from '../support/tasks.ts'

const fixture = await SoakFixture.create()
// With the soak test's short heartbeatMs, a slow dsh would be reported as down.
fixture.daemon.configure({ heartbeatMs: undefined })
const { model } = fixture
let client: TestClient
beforeAll(async () => void (client = await fixture.start()))
beforeEach(() => onTestFailed(() => console.error(fixture.daemon.log, fixture.dsh.log)))
afterAll(async () => {
  await client.close()
  await fixture.stop()
  removeDirectory(fixture.base)
})

const createDirectory = () => writeFiles(join(fixture.root, randomUUID()), {})
const createCountingStep = (text) => (request) => say(`${request.text.split(text).length - 1} of ${text}`)

test('a result delayed by a brief bridge disconnect is not marked as measured late', async () => {
  const cwd = createDirectory()
  const verify = buildBlockingCommand('verify')
  const taskId = await submitTask(client, { cwd, verify, task: model.task(bash('touch a'), say('Done.')) })
  await waitForFile(cwd, 'verify.started')
  fixture.bridge.closeConnections()
  writeFiles(cwd, { 'verify.go': '' })
  expect(await waitForResult(client, taskId)).toMatchObject({ status: 'done', evidence: { warnings: [] } })
})

test.each(['SIGKILL', 'SIGTERM'] as const)(
  'a steering message is delivered once, whether or not it was read before dsh received %s',
  async (signal) => {
    const [unreadBarrier, readBarrier, laterBarrier] = [hold(), hold(), hold()]
    const countingStep = createCountingStep('Go left.')
    const taskIds = [
      await submitTask(client, { cwd: createDirectory(), task: model.task(unreadBarrier, countingStep) }),
      await submitTask(client, {
        cwd: createDirectory(),
        task: model.task(readBarrier, bash('true'), laterBarrier, countingStep),
      }),
    ]
    await Promise.all([unreadBarrier.reached, readBarrier.reached])
    for (const taskId of taskIds) await client.call('agent_steer', { taskId, message: 'Go left.' })
    readBarrier.release()
    await laterBarrier.reached
    await fixture.restart('dsh', signal)
    for (const barrier of [unreadBarrier, laterBarrier]) barrier.release()

    for (const taskId of taskIds)
      expect(await waitForResult(client, taskId)).toMatchObject({
        resumed: 1,
        assistantTail: '1 of Go left.',
      })
  },
)

test('cancelling a task whose subagent was lost in a dsh crash gives the status cancelled', async () => {
  const barrier = hold()
  const task = model.task(subagent(model.task(barrier, say('Never.'))), say('Waiting.'))
  const taskId = await submitTask(client, { cwd: createDirectory(), task })
  const { sessionId } = await getTaskStatus(client, taskId)
  await barrier.reached
  await expect
    .poll(async () => (await client.call('session_tail', { sessionId })).events.at(-1).type)
    .toBe('turn/end')
  fixture.bridge.dropData('requests')
  await client.call('task_cancel', { taskId })
  await fixture.restart('dsh', 'SIGKILL')
  fixture.bridge.closeConnections()
  expect(await waitForResult(client, taskId)).toMatchObject({ status: 'cancelled' })
})

test('tasks whose logs are corrupt or missing after a crash fail without a rerun, and are still measured', async () => {
  const corruptions = [
    // Duplicate sequence numbers, as written by two dsh processes that share a home.
    (logPath) => appendFileSync(logPath, readFileSync(logPath)),
    (logPath) => removeDirectory(dirname(logPath)),
  ]
  const barrier = hold()
  const task = model.task(bash('echo ran >> a'), barrier, say('Never.'))
  const tasks = await Promise.all(
    corruptions.map(() => client.call('task_inbox', { cwd: createDirectory(), task })),
  )
  await expect.poll(() => barrier.requestCount).toBe(corruptions.length)
  fixture.dsh.sendSignal('SIGSTOP')
  for (const [index, { sessionId }] of tasks.entries())
    corruptions[index](globSync(join(fixture.dsh.dshHome, 'sessions', '**', sessionId, '*.zstd'))[0])
  await fixture.restart('dsh', 'SIGKILL')
  barrier.release()

  for (const { taskId } of tasks) {
    expect(await waitForResult(client, taskId)).toMatchObject({
      status: 'error',
      error: expect.stringContaining('could not be opened'),
      evidence: { files: [{ path: 'a', added: 1 }] },
    })
  }
})

test('a cancel aborts clone creation', async () => {
  const cwd = initRepo(createDirectory())
  // git blocks indefinitely when .gitignore is a FIFO.
  const fifoPath = join(cwd, '.gitignore')
  execFileSync('mkfifo', [fifoPath])
  const taskId = await submitTask(client, { cwd, isolate: true, task: 'Never.' })
  await expect.poll(() => listProcesses(fixture, 'git ')).not.toEqual([])
  await client.call('task_cancel', { taskId })
  expect(await waitForResult(client, taskId)).toMatchObject({ status: 'cancelled' })
})
