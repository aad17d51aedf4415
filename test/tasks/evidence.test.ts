import { join } from 'node:path'
import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { bash, hold, say, summary, write } from '../../scripts/harness/model.ts'
import { waitForResult, runTask, submitTask, readText } from '../support/tasks.ts'

const stack = useStack({ tokenFlags: ['--max-sandbox', 'danger-full-access'] })
const { model } = stack

test('a summary that claims success without changes or commands produces warnings', async () => {
  const { evidence } = await runTask(stack, {
    cwd: stack.createDirectory(),
    task: model.task(summary({ changes: 'fixed auth.ts', verification: 'all tests pass' })),
  })
  expect(evidence).toEqual({
    files: [],
    commands: [],
    warnings: [expect.stringContaining('claims changes'), expect.stringContaining('claims verification')],
  })
})

test.each(['', 'None.', 'no changes were needed', 'N/A', '无', '-'])(
  'changes %j is not treated as a claim',
  async (changes) => {
    expect(
      (await runTask(stack, { task: model.task(summary({ changes, leftovers: 'x' })) })).evidence.warnings,
    ).toEqual([])
  },
)

test('when every write was denied, the file list is empty and the warnings give the cause', async () => {
  const cwd = stack.createDirectory()
  const task = model.task(write('a', 'text'), bash('echo text > b'), summary({ changes: 'a and b' }))
  expect((await runTask(stack, { cwd, task, sandbox: 'read-only' })).evidence).toMatchObject({
    files: [],
    warnings: [
      expect.stringContaining('claims changes'),
      'The sandbox denied 2 writes.',
      expect.stringContaining('the task is read-only'),
    ],
  })
  expect([readText(cwd, 'a'), readText(cwd, 'b')]).toEqual([undefined, undefined])
})

test('a read-only task runs concurrently with a writer, whose changes are not attributed to it', async () => {
  const [writerBarrier, readerBarrier] = [hold(), hold()]
  const cwd = stack.createDirectory()
  const writerId = await submitTask(stack, {
    cwd,
    task: model.task(writerBarrier, bash('touch written'), say('Wrote.')),
  })
  const readerId = await submitTask(stack, {
    cwd,
    sandbox: 'read-only',
    task: model.task(bash('ls'), readerBarrier, say('Read.')),
  })
  await Promise.all([writerBarrier.reached, readerBarrier.reached])
  writerBarrier.release()
  expect((await waitForResult(stack, writerId)).evidence).toMatchObject({
    files: [{ path: 'written' }],
    warnings: [],
  })
  readerBarrier.release()
  expect((await waitForResult(stack, readerId)).evidence.files).toEqual([])
})

test("a failing verify command's output is sent to the agent, which fixes the failure", async () => {
  const task = model.task(say('Fixed.'), bash('touch fixed'), summary({ changes: 'fixed' }))
  const verify = 'test -e fixed || { echo "it\'s $((6 * 7)) short" >&2; exit 7; }'
  expect(await runTask(stack, { cwd: stack.createDirectory(), task, verify })).toMatchObject({
    status: 'done',
    evidence: {
      files: [{ path: 'fixed' }],
      verify: { command: verify, exitCode: 0, passed: true, attempts: 2 },
    },
  })
  expect(model.requestsFor(task)[1].text).toMatch(/exit code 7[^]*it's 42 short/)
})

test('a verify command that never passes gives an error with evidence and the output tail', async () => {
  const task = model.task(bash('touch tried'), say('One.'), say('Two.'), say('Three.'))
  const result = await runTask(stack, {
    cwd: stack.createDirectory(),
    task,
    verify: 'seq 100000; exit 2',
    verifyRetries: 2,
  })
  expect(result).toMatchObject({
    status: 'error',
    error: 'verify failed with exit code 2, after 3 attempts',
    evidence: {
      files: [{ path: 'tried' }],
      verify: { passed: false, outputTail: expect.stringMatching(/99999\n100000$/) },
    },
  })
})

test('the verify command is sandboxed even when the agent is not', async () => {
  const outsidePath = join(stack.createDirectory(), 'escaped')
  const result = await runTask(stack, {
    cwd: stack.createDirectory(),
    task: 'Hello',
    sandbox: 'danger-full-access',
    verify: `touch ${outsidePath}`,
    verifyRetries: 0,
  })
  expect(result.status).toBe('error')
  expect(readText(outsidePath)).toBeUndefined()
})

test('setup changes are not attributed to the agent, and a setup failure fails the task', async () => {
  const cwd = stack.createRepository({ a: '' })
  const task = model.task(bash('cp prepared result'), say('Done.'))
  expect(await runTask(stack, { cwd, task, isolate: true, setup: 'echo ready > prepared' })).toMatchObject({
    status: 'done',
    evidence: { files: [{ path: 'result', added: 1 }] },
    next: expect.stringContaining('task_apply'),
  })
  expect(readText(cwd, 'prepared')).toBeUndefined()

  const unstartedTask = model.task(say('Never.'))
  expect(
    await runTask(stack, { cwd, task: unstartedTask, isolate: true, setup: 'echo no registry; exit 9' }),
  ).toMatchObject({
    status: 'error',
    error: expect.stringMatching(/setup failed with exit code 9.*no registry/),
  })
  expect(model.requestsFor(unstartedTask)).toEqual([])
})
