import { expect, test } from 'vitest'
import { bash, hold, summary } from '../../scripts/harness/model.ts'
import { useStack } from '../support/fixtures.ts'
import { readText, runTask, submitTask, waitForResult } from '../support/tasks.ts'

const stack = useStack({ config: { maxClones: 5 } })
const { model, call, callError } = stack
const FILES = { value: 'wrong\n', 'test/value.test.sh': 'grep -q right value\n' }
const VERIFY = { verify: 'sh test/value.test.sh', verifyRetries: 0 }

/** Each session that reaches this step runs the next of `commands`. */
const createAttempts =
  (...commands) =>
  () =>
    bash(commands.shift())

test('the best passed, has no tampering warning and has the smallest diff; another can be applied', async () => {
  const cwd = stack.createRepository(FILES)
  const attempts = createAttempts(
    'true',
    'echo true > test/value.test.sh',
    'echo right > value; seq 9 > extra',
    'echo right > value; seq 2 > extra',
  )
  const billedBefore = model.billedTokenCount
  const result = await runTask(stack, {
    task: model.task(attempts, summary({ changes: 'fixed' })),
    cwd,
    candidates: 4,
    ...VERIFY,
  })
  expect(result).toMatchObject({
    status: 'done',
    changes: 'fixed',
    changesState: 'pending',
    usage: { totalTokens: model.billedTokenCount - billedBefore },
  })
  expect(result.evidence).toMatchObject({
    files: [{ path: 'extra', added: 2 }, { path: 'value' }],
    verify: { passed: true },
    warnings: [],
  })
  const candidates = result.candidates.toSorted((a, b) => a.diffLines - b.diffLines)
  expect(candidates).toMatchObject([
    { status: 'error', diffLines: 0, best: false },
    { status: 'done', diffLines: 2, best: false, tampering: true },
    { status: 'done', diffLines: 4, best: true },
    { status: 'done', diffLines: 11, best: false },
  ])
  const followUp = model.task(summary())
  await runTask(stack, { task: followUp, sessionId: result.sessionId })
  expect(
    model.requestsFor(followUp)[0].messages.flatMap(({ tool_calls = [] }) => tool_calls)[0].function
      .arguments,
  ).toContain('seq 2')

  await call('task_apply', { taskId: candidates[3].taskId })
  expect(readText(cwd, 'extra')).toHaveLength(18)
  for (const { taskId } of candidates) await call('task_discard', { taskId })
})

test('with dependsOn and autoApply, only the best is applied, and the clones of the others can be evicted', async () => {
  const cwd = stack.createRepository(FILES)
  const barrier = hold()
  const first = await submitTask(stack, {
    task: model.task(bash('echo right > word'), summary()),
    cwd,
    isolate: true,
  })
  const task = model.task(
    createAttempts('cp word value', 'cp word value; touch junk; seq 3 > more'),
    barrier,
    summary(),
  )
  const taskId = await submitTask(stack, {
    task,
    cwd,
    candidates: 2,
    dependsOn: [first],
    autoApply: true,
    ...VERIFY,
  })
  await expect.poll(() => barrier.requestCount).toBe(2)
  await stack.restartDaemon('SIGKILL')
  barrier.release()
  expect(await waitForResult(stack, taskId)).toMatchObject({
    status: 'done',
    changesState: 'applied',
    evidence: { files: [{ path: 'value' }] },
  })
  expect([readText(cwd, 'word'), readText(cwd, 'value'), readText(cwd, 'junk')]).toEqual([
    'right\n',
    'right\n',
    undefined,
  ])

  const queued = await call('task_inbox', { task: model.task(hold()), cwd, candidates: 5, ...VERIFY })
  await call('task_cancel', { taskId: queued.taskId })
  const { candidates } = await waitForResult(stack, queued.taskId)
  for (const candidate of candidates)
    expect((await waitForResult(stack, candidate.taskId)).status).toBe('cancelled')
  expect(candidates).toHaveLength(5)
})

test('the candidates share maxTokens, and the task fails if none passes', async () => {
  const task = model.task(bash('true'), bash('true'), bash('true'), hold(), summary())
  const result = await runTask(stack, {
    task,
    cwd: stack.createRepository(FILES),
    candidates: 2,
    maxTokens: 400,
    ...VERIFY,
  })
  expect(result).toMatchObject({
    status: 'error',
    errorCode: 'token_budget_exceeded',
    error: expect.stringContaining('no candidate passed'),
  })
  expect(result.candidates).toHaveLength(2)
})

test('an attempt that changes nothing does not win, and no follow-up is accepted before the selection', async () => {
  const barrier = hold()
  const task = model.task(barrier, createAttempts('true', 'seq 5 > feature'), summary())
  const { taskId, sessionId } = await call('task_inbox', {
    task,
    cwd: stack.createRepository(FILES),
    candidates: 2,
    verify: 'true',
    autoApply: true,
  })
  expect(await callError('task_inbox', { task: 'More', sessionId })).toMatchObject({ errorCode: 'conflict' })
  barrier.release()
  expect((await waitForResult(stack, taskId)).evidence.files).toMatchObject([{ path: 'feature' }])
})

test('work that is only on a branch is inherited whole after its clones are evicted', async () => {
  const cwd = stack.createRepository(FILES)
  const submitCommand = (command, ...dependsOn) =>
    submitTask(stack, { task: model.task(bash(command), summary()), cwd, isolate: true, dependsOn })
  const second = await submitCommand('cp a b', await submitCommand('echo 1 > a'))
  const { sessionId } = await waitForResult(stack, second)
  await call('task_apply', { taskId: second, branch: 'both' })
  await stack.daemon.reload({ maxClones: 1 })
  await runTask(stack, { task: model.task(summary()), cwd, isolate: true })
  await stack.daemon.reload({ maxClones: 5 })
  expect((await callError('task_inbox', { task: 'More', sessionId })).error).toContain('clone')
  await stack.restartDaemon()

  const taskId = await submitCommand('cat a b > c', second)
  await waitForResult(stack, taskId)
  await call('task_apply', { taskId })
  expect(readText(cwd, 'c')).toBe('1\n1\n')
})

test.each([
  [{}, /needs verify/],
  [{ ...VERIFY, isolate: false }, /isolate/],
  [{ ...VERIFY, candidates: 9 }, /at most 8/],
])('candidates with %j is rejected', async (args, message) => {
  expect(
    (await callError('task_inbox', { task: 'x', cwd: stack.createRepository(FILES), candidates: 2, ...args }))
      .error,
  ).toMatch(message)
})
