import { expect, test } from 'vitest'
import { ask, bash, createHttpError, hold, say, summary } from '../../scripts/harness/model.ts'
import { git } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { getTaskStatus, readText, runTask, submitTask, waitForResult } from '../support/tasks.ts'

const stack = useStack({ config: { maxConcurrent: 3 } })
const { model, call, callError } = stack
const COUNT_SCHEMA = { type: 'object', properties: { count: { type: 'integer' } }, required: ['count'] }

const submitCommand = (cwd, command, args = {}) =>
  submitTask(stack, {
    task: model.task(bash(command), summary()),
    cwd,
    isolate: true,
    title: command,
    ...args,
  })
const listPaths = ({ evidence }) => evidence.files.map(({ path }) => path)

test('a task waits for its dependency without a slot, and is given its summary and output', async () => {
  const barrier = hold()
  const first = model.task(barrier, summary({ changes: 'counted the files' }, '{"count":7}'))
  const firstId = await submitTask(stack, {
    task: first,
    cwd: stack.createDirectory(),
    outputSchema: COUNT_SCHEMA,
  })
  const [task, cwd] = [model.task(summary()), stack.createDirectory()]
  const dependentIds = await Promise.all(
    [1, 2, 3].map(() => submitTask(stack, { task, cwd, dependsOn: [firstId.slice(0, 8).toUpperCase()] })),
  )
  expect(await getTaskStatus(stack, dependentIds[0])).toMatchObject({
    status: 'queued',
    waitingFor: `task ${firstId}, which it depends on`,
    dependsOn: [firstId],
  })
  expect((await runTask(stack, { task: model.task(summary()), cwd })).status).toBe('done')
  expect(model.requestsFor(task)).toEqual([])

  await stack.restartDaemon('SIGKILL')
  barrier.release()
  for (const taskId of dependentIds) expect((await waitForResult(stack, taskId)).status).toBe('done')
  expect(model.requestsFor(task)[0].text).toMatch(/counted the files.*\nOutput: \{"count":7\}/)
  expect((await waitForResult(stack, firstId)).output).toEqual({ count: 7 })
})

test("another token's task cannot be a dependency", async () => {
  const { taskId } = await runTask(stack, { task: model.task(summary()) })
  const other = await stack.connect(await stack.createToken())
  for (const id of [taskId, taskId.slice(0, 8)])
    expect(await other.callError('task_inbox', { task: 'x', dependsOn: [id] })).toMatchObject({
      errorCode: 'not_found',
    })
})

test('a diamond starts from the merge of its dependencies, and each change is applied once', async () => {
  const cwd = stack.createRepository({ list: 'base\n' })
  const a = await submitCommand(cwd, 'echo a >> list')
  const b = await submitCommand(cwd, 'sed -i s/^a$/b/ list', { dependsOn: [a] })
  const c = await submitCommand(cwd, 'cp list c', { dependsOn: [a] })
  const d = await submitCommand(cwd, 'cat list c > d', { dependsOn: [b, c] })
  expect(listPaths(await waitForResult(stack, d))).toEqual(['d'])
  expect((await call('task_diff', { taskId: d })).earlierUnapplied.sort()).toEqual([a, b, c].sort())

  await call('task_apply', { taskId: d, branch: 'plan' })
  expect(git(cwd, 'log', '--format=%s', 'main..plan').split('\n')).toEqual([
    'cat list c > d',
    'sed -i s/^a$/b/ list',
    'cp list c',
    'echo a >> list',
  ])
  expect(git(cwd, 'show', 'plan:d')).toBe('base\nb\nbase\na')

  // `b` has changed the line of `a`, so applying `a` a second time would conflict.
  await call('task_apply', { taskId: b })
  expect(readText(cwd, 'list')).toBe('base\nb\n')
  await call('task_discard', { taskId: c })
  await call('task_apply', { taskId: d })
  expect([readText(cwd, 'list'), readText(cwd, 'c'), readText(cwd, 'd')]).toEqual([
    'base\nb\n',
    'base\na\n',
    'base\nb\nbase\na\n',
  ])
  expect(await call('task_apply', { taskId: a })).toMatchObject({ changed: false, changesState: 'applied' })
})

test('the agent resolves a conflict between its dependencies, and autoApply brings all of them along', async () => {
  const cwd = stack.createRepository({ value: '0\n' })
  const dependsOn = [
    await submitCommand(cwd, 'echo 1 > value; touch one'),
    await submitCommand(cwd, 'echo 2 > value; touch two'),
  ]
  const task = model.task(bash('grep -c "<<<<<<<" value && echo 3 > value'), summary())
  const result = await runTask(stack, {
    task,
    cwd,
    isolate: true,
    dependsOn,
    verify: 'test -e one -a -e two',
    autoApply: true,
  })
  expect(result).toMatchObject({ status: 'done', changesState: 'applied' })
  expect(model.requestsFor(task)[0].text).toMatch(/conflicts in these files.*\nvalue/)
  expect(readText(cwd, 'value')).toBe('3\n')
  expect(git(cwd, 'ls-files', '--others')).toBe('one\ntwo')
  for (const taskId of dependsOn) expect((await getTaskStatus(stack, taskId)).changesState).toBe('applied')
})

test('a task that cannot have the work of a dependency warns, or fails if that work is gone', async () => {
  const cwd = stack.createRepository({ a: '' })
  const dependsOn = [await submitCommand(cwd, 'touch b')]
  const { evidence } = await runTask(stack, { task: model.task(summary()), cwd, dependsOn })
  expect(evidence.warnings).toEqual([
    expect.stringContaining(`without the unapplied work of ${dependsOn[0]}`),
  ])
  await call('task_discard', { taskId: dependsOn[0] })
  expect(await waitForResult(stack, await submitCommand(cwd, 'true', { dependsOn }))).toMatchObject({
    errorCode: 'dependency_failed',
    error: expect.stringContaining('discarded'),
  })
})

test('a failure ends its dependents without running them, and task_retry resubmits them once', async () => {
  let isFailing = true
  const cwd = stack.createDirectory()
  const submitStep = (step, ...dependsOn) => submitTask(stack, { task: model.task(step), cwd, dependsOn })
  const [left, right] = await Promise.all(
    [1, 2].map(() => submitStep(() => (isFailing ? createHttpError(400) : summary()))),
  )
  const joinTask = model.task(summary())
  const join = await submitTask(stack, { task: joinTask, cwd, dependsOn: [left] })
  const last = await submitStep(summary(), join, right)
  expect(await waitForResult(stack, join)).toMatchObject({
    status: 'error',
    errorCode: 'dependency_failed',
    error: expect.stringContaining(left),
  })
  for (const taskId of [right, last]) await waitForResult(stack, taskId)
  expect(model.requestsFor(joinTask)).toEqual([])

  isFailing = false
  const retry = await call('task_retry', { taskId: left })
  expect(Object.keys(retry.taskIds)).toEqual([left, join, last])
  expect(await call('task_retry', { taskId: left })).toMatchObject({
    taskId: retry.taskId,
    taskIds: retry.taskIds,
    deduplicated: true,
  })
  expect((await waitForResult(stack, retry.taskIds[last])).error).toContain(right)
  const { taskIds } = await call('task_retry', { taskId: right })
  expect(await waitForResult(stack, taskIds[last])).toMatchObject({ status: 'done' })
  expect(model.requestsFor(joinTask)).toHaveLength(1)
  expect(await callError('task_retry', { taskId: retry.taskId })).toMatchObject({ errorCode: 'conflict' })
})

test("a task that the operator retries stays its token's, in its own directory", async () => {
  const cwd = stack.createDirectory()
  const client = await stack.connect(await stack.createToken('narrow', '--root', cwd))
  const replies = [createHttpError(400), bash('touch retried')]
  const { taskId } = await runTask(client, { task: model.task(() => replies.shift(), summary()) })
  expect((await stack.cli('retry', taskId)).code).toBe(0)
  expect(readText(cwd, 'retried')).toBe('')
  expect((await client.call('task_list')).tasks).toMatchObject([
    { status: 'error' },
    { status: 'done', caller: 'narrow' },
  ])
})

test('a follow-up can depend on work that builds on its own', async () => {
  const cwd = stack.createRepository({ a: '' })
  const first = await waitForResult(stack, await submitCommand(cwd, 'echo 1 > file'))
  const dependsOn = [await submitCommand(cwd, 'echo 2 > file', { dependsOn: [first.taskId] })]
  const taskId = await submitCommand(cwd, 'echo 3 >> file', { sessionId: first.sessionId, dependsOn })
  expect((await waitForResult(stack, taskId)).status).toBe('done')
  await call('task_apply', { taskId })
  expect(readText(cwd, 'file')).toBe('2\n3\n')
})

test('an invalid output is sent back with its errors, twice at most', async () => {
  const task = model.task(say('{"count":"many"}'), say('{"count":3}'))
  expect(
    await runTask(stack, { task, outputSchema: JSON.stringify(COUNT_SCHEMA), newSession: true }),
  ).toMatchObject({ status: 'done', output: { count: 3 } })
  expect(model.requestsFor(task)[1].text).toContain('/count must be integer')

  const invalidTask = model.task(say('No JSON.'))
  expect(
    await runTask(stack, { task: invalidTask, outputSchema: COUNT_SCHEMA, newSession: true }),
  ).toMatchObject({ errorCode: 'output_invalid' })
  expect(model.requestsFor(invalidTask)).toHaveLength(3)
  expect(await callError('task_inbox', { task, outputSchema: { type: 'thing' } })).toMatchObject({
    errorCode: 'invalid_input',
  })
})

test('with questions: never, the agent is told to decide, and a question does not wait', async () => {
  const task = model.task(ask('Which colour?'), summary({ leftovers: 'assumed blue' }))
  expect(await call('agent_run', { task, questions: 'never', newSession: true })).toMatchObject({
    status: 'done',
    leftovers: 'assumed blue',
  })
  const [first, second] = model.requestsFor(task)
  expect(first.text).toContain('decide for yourself')
  expect(second.toolResults.join()).toContain('assumption')
})

test('task_list filters by directory, text, time and changesState, and usage sums tokens', async () => {
  const since = Date.now()
  const cwd = stack.createRepository({ a: '' })
  const pending = await waitForResult(stack, await submitCommand(cwd, 'touch zebra'))
  const plain = await runTask(stack, {
    task: model.task('Rename it. Mind the ÜBER flag.', summary({ changes: 'okapi' })),
    cwd,
  })
  expect(pending.title).toBe('touch zebra')
  const listIds = async (filter) => (await call('task_list', filter)).tasks.map(({ taskId }) => taskId)
  expect(await listIds({ cwd: `${cwd}/` })).toEqual([pending.taskId, plain.taskId])
  expect(await listIds({ cwd, changesState: 'pending' })).toEqual([pending.taskId])
  expect(await listIds({ text: 'über OKAPI' })).toEqual([plain.taskId])
  expect(await listIds({ since })).toEqual([pending.taskId, plain.taskId])
  expect(await listIds({ cwd, until: new Date(since).toISOString() })).toEqual([])
  expect((await callError('task_list', { since: 'yesterday' })).error).toContain('ISO date')
  expect(
    JSON.parse(
      (
        await stack.cli(
          'tasks',
          '--text',
          'zebra',
          '--changes',
          'pending',
          '-C',
          cwd,
          '--since',
          '1h',
          '--json',
        )
      ).stdout,
    ),
  ).toMatchObject([{ taskId: pending.taskId }])
  expect(
    JSON.parse((await stack.cli('usage', '--by', 'token,model', '--since', String(since), '--json')).stdout),
  ).toEqual([
    {
      token: 'test',
      model: plain.model.model,
      tasks: 2,
      tokens: pending.usage.totalTokens + plain.usage.totalTokens,
    },
  ])
})
