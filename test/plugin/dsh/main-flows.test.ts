// Flows that must pass on every dsh version. DSH_SIDECAR_TEST_DSH selects a version other than the pinned one.
import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import {
  ask,
  bash,
  combineToolCalls,
  edit,
  escalate,
  hold,
  read,
  say,
  subagent,
  tool,
  write,
} from '../../../scripts/harness/model.ts'
import { writeFiles } from '../../../scripts/harness/system.ts'
import { runSteps } from '../../sandbox/support.ts'
import { useStack } from '../../support/fixtures.ts'
import {
  buildBlockingCommand,
  readText,
  runTask,
  submitTask,
  waitForFile,
  waitForResult,
} from '../../support/tasks.ts'

/** Starts git on the host, as the `workspace-changes` plugin of later dsh versions does. */
const PRE_STEP_PLUGIN = `
  export const apply = (ctx) => void ctx.on('agent/pre-step', ({ messages }, next) => {
    if (JSON.stringify(messages).includes('Run git before the step.'))
      ctx.get('subprocess').spawn({ argv: ['/usr/bin/git', '--version'], cwd: '/' })
    return next()
  })`

const stack = useStack({ tokenFlags: ['--max-sandbox', 'danger-full-access'] })
const pluginPath = join(writeFiles(stack.base, { 'pre-step.mjs': PRE_STEP_PLUGIN }), 'pre-step.mjs')
stack.dsh.options.patch = [{ insert: [{ id: 'pre-step', name: pluginPath }] }]
const { model, call } = stack
const PRO_MODEL = { provider: 'deepseek-official', model: 'deepseek-v4-pro' }

test('dsh has every expected API, and its catalogs are readable', async () => {
  expect((await call('dsh_status')).host.missing).toBeUndefined()
  expect(JSON.stringify(await call('model_list'))).toContain(PRO_MODEL.model)
  expect(JSON.stringify(await call('preset_list'))).toContain('"standard"')
  expect(JSON.stringify(await call('dsh_list_tools'))).toContain('"bash"')
})

test('an isolated task edits, runs commands, is verified and is applied', async () => {
  const cwd = stack.createRepository({ 'a.txt': 'one\n' })
  const result = await runSteps(
    stack,
    { cwd, isolate: true, verify: 'grep two a.txt' },
    read('a.txt'),
    edit('a.txt', 'one', 'two'),
    write('b.txt', 'new\n'),
    tool('grep', { pattern: 'two' }),
    bash('exit 3'),
    bash('printf "[exit code: 4]"'),
  )
  expect(result).toMatchObject({
    status: 'done',
    usage: { inputTokens: 700, outputTokens: 70 },
    evidence: {
      files: [{ path: 'a.txt' }, { path: 'b.txt' }],
      commands: [{ exitCode: 3 }, { exitCode: 0 }],
      verify: { exitCode: 0 },
    },
  })
  expect(result.outputs[3]).toContain('a.txt')
  await call('task_apply', { taskId: result.taskId })
  expect(readText(cwd, 'a.txt')).toBe('two\n')
})

test('commands and file tools cannot read or write outside the sandbox', async () => {
  const outside = writeFiles(join(stack.base, 'outside'), { secret: 'canary\n' })
  const { outputs } = await runSteps(
    stack,
    { cwd: stack.createDirectory() },
    bash(`cat ${outside}/secret; touch ${outside}/by-command`),
    read(`${outside}/secret`),
    write(`${outside}/by-tool`, 'x'),
  )
  expect(outputs).toHaveLength(3)
  expect(outputs.join()).not.toContain('canary')
  expect(['by-command', 'by-tool'].filter((name) => existsSync(join(outside, name)))).toEqual([])
})

test('an approval and a question reach the client', async () => {
  const cwd = stack.createDirectory()
  const task = model.task(escalate('touch approved', 'workspace-write'), ask('Which?', 'Left'), say('Done.'))
  const { taskId, prompts } = await call('agent_run', { cwd, task, sandbox: 'read-only' })
  await call('prompt_respond', { promptId: prompts[0].id, decision: 'approve' })
  await expect.poll(async () => (await call('pending_prompts')).prompts).toMatchObject([{ type: 'question' }])
  await call('prompt_respond', { promptId: (await call('pending_prompts')).prompts[0].id, answer: 'Left' })
  expect(await waitForResult(stack, taskId)).toMatchObject({
    status: 'done',
    evidence: { files: [{ path: 'approved' }] },
  })
  expect(model.requestsFor(task)[2].toolResults.join()).toContain('Left')
})

test("a task waits for its subagent, which uses the task's model", async () => {
  const barrier = hold()
  const child = model.task(barrier, bash('touch by-child'), say('Child done.'))
  const task = model.task(subagent(child), () => (barrier.release(), say('Waiting.')), say('All done.'))
  expect(await runTask(stack, { cwd: stack.createDirectory(), task, ...PRO_MODEL })).toMatchObject({
    status: 'done',
    evidence: { files: [{ path: 'by-child' }] },
  })
  expect(model.requestsFor(task).at(-1)?.text).toContain('Child done.')
  expect(model.requestsFor(child)[0].model).toBe(PRO_MODEL.model)
})

test('a cancel stops the subagent and the background command, and the session stays usable', async () => {
  const cwd = stack.createDirectory()
  const child = model.task(bash(buildBlockingCommand('child')))
  const task = model.task(
    combineToolCalls(subagent(child), bash(buildBlockingCommand('job'), { run_in_background: true })),
    bash(buildBlockingCommand('parent')),
  )
  const taskId = await submitTask(stack, { cwd, task })
  for (const name of ['child', 'job', 'parent']) await waitForFile(cwd, `${name}.started`)
  await call('task_cancel', { taskId })
  const { status, sessionId, evidence } = await waitForResult(stack, taskId)
  expect(status).toBe('cancelled')
  expect(evidence.warnings.join()).toMatch(/subagent: .*command: /)
  expect((await runSteps(stack, { sessionId }, bash('echo usable'))).outputs).toEqual([
    expect.stringContaining('usable'),
  ])
  expect(model.requestsFor(task)).toHaveLength(2)
})

test('a session changes its model, is forked and compacted, and is listed in its workspace', async () => {
  const cwd = stack.createDirectory()
  const firstTask = model.task('Plant apples.', say('Planted. '.repeat(500)))
  const { sessionId } = await runTask(stack, { cwd, task: firstTask })
  await call('select_model', { sessionId, ...PRO_MODEL, reasoningEffort: 'max' })
  const secondTask = model.task('Plant beans.', say('Planted.'))
  await runTask(stack, { sessionId, task: secondTask })
  expect(model.requestsFor(firstTask)[0].model).not.toBe(PRO_MODEL.model)
  expect(model.requestsFor(secondTask)).toMatchObject([
    { model: PRO_MODEL.model, body: { reasoning_effort: 'max' } },
  ])

  const fork = await call('session_fork', { sessionId, turn: 1 })
  const forkTask = model.task(say('Forked.'))
  expect((await runTask(stack, { sessionId: fork.sessionId, task: forkTask })).status).toBe('done')
  const [{ text }] = model.requestsFor(forkTask)
  expect([text.includes('apples'), text.includes('beans')]).toEqual([true, false])

  await call('session_compact', { sessionId })
  expect(model.requests.filter(({ kind }) => kind === 'compaction')).toMatchObject([{ sessionId }])
  expect(JSON.stringify(await call('session_history', { sessionId }))).toContain('Plant beans.')
  expect((await call('workspace_list')).workspaces).toContainEqual(
    expect.objectContaining({ path: cwd, sessionIds: expect.arrayContaining([sessionId]) }),
  )
})

test('a hook cannot run git on the host, and its failure before the first step is not repeated', async () => {
  const task = model.task('Run git before the step.', say('Unexpected.'))
  const { sessionId, ...result } = await runTask(stack, { cwd: stack.createDirectory(), task })
  expect(result).toMatchObject({
    status: 'error',
    error: expect.stringContaining('git may not run outside the sandbox'),
  })
  expect((await runTask(stack, { sessionId, task: model.task(say('Done.')) })).status).toBe('done')
  expect(model.requestsFor(task)).toEqual([])
})

test('a task is held while its provider fails, and its usage is what the provider billed', async () => {
  const billedBefore = model.billedTokenCount
  model.fault = () => ({ error: { status: 402, message: 'Insufficient Balance' } })
  const task = model.task(bash('true'), say('Done.'))
  const { taskId, outage } = await call('agent_run', { cwd: stack.createDirectory(), task })
  expect(outage).toMatchObject({ errorCode: 'model_quota_exceeded' })
  const requestTimes: number[] = []
  const rateLimit = { error: { status: 429, message: 'Slow down', retryAfterSeconds: 3 } }
  model.fault = () => (requestTimes.push(Date.now()) === 1 ? rateLimit : undefined)
  const { status, usage } = await waitForResult(stack, taskId)
  model.fault = undefined
  expect([status, usage.totalTokens]).toEqual(['done', model.billedTokenCount - billedBefore])
  expect(requestTimes[1] - requestTimes[0]).toBeGreaterThanOrEqual(3000)
})

test('a task resumes after dsh is killed, and repeats no command', async () => {
  const cwd = stack.createDirectory()
  const barrier = hold()
  const task = model.task(bash('echo ran >> log; exit 2'), barrier, say('Done.'))
  const taskId = await submitTask(stack, { cwd, task, ...PRO_MODEL })
  await barrier.reached
  await stack.restartDsh('SIGKILL')
  barrier.release()
  expect(await waitForResult(stack, taskId, 'full')).toMatchObject({
    status: 'done',
    resumed: 1,
    evidence: { commands: [{ exitCode: 2 }] },
  })
  expect(readFileSync(join(cwd, 'log'), 'utf8')).toBe('ran\n')
  expect(model.requestsFor(task).at(-1)?.model).toBe(PRO_MODEL.model)
})
