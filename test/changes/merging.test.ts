import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { bash, hold } from '../../scripts/harness/steps.ts'
import { git, writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { readText, submitTask, waitForResult } from '../support/tasks.ts'
import { runShell } from './fixture.ts'
import { createLines, getLastMessage, runCommands } from './support.ts'
import { getFileStatuses, readTree } from './tree.ts'

const stack = useStack({ config: { maxClones: 100 } })
const { call, callError, model } = stack
const runIsolated = (cwd, args, ...commands) =>
  runCommands(stack, { cwd, isolate: true, ...args }, ...commands)
const runFollowUp = ({ sessionId }, args, ...commands) =>
  runCommands(stack, { sessionId, ...args }, ...commands)
const runUpdate = async ({ taskId }) =>
  waitForResult(stack, (await call('task_update', { taskId })).taskId, 'full')
const getState = async ({ taskId }) => (await call('task_result', { taskId })).changesState
const listBranchFiles = (cwd) => git(cwd, 'diff', '--name-only', 'main', 'work').split('\n')

describe('task_apply', () => {
  test('merges 12 parallel edits that are two lines apart', async () => {
    const cwd = stack.createRepository({ list: createLines(24) })
    const edits = Array.from({ length: 12 }, (_, index) => `sed -i ${2 * index + 1}s/$/x/ list`)
    for (const { taskId } of await Promise.all(edits.map((edit) => runIsolated(cwd, {}, edit))))
      await call('task_apply', { taskId })
    expect(readText(cwd, 'list')).toBe(createLines(24).replace(/([13579])\n/g, '$1x\n'))
  })

  test('rejects a failed earlier task unless a later one passed verification', async () => {
    const cwd = stack.createRepository({ a: '1\n' })
    const barrier = hold()
    const taskId = await submitTask(stack, {
      cwd,
      isolate: true,
      task: model.task(bash('touch partial'), barrier),
    })
    await barrier.reached
    await call('task_cancel', { taskId })
    const cancelled = await waitForResult(stack, taskId)
    const unverified = await runFollowUp(cancelled, {}, 'touch second')
    expect((await callError('task_apply', { taskId: unverified.taskId })).error).toContain(
      `${taskId}, which ended as cancelled`,
    )
    const verified = await runFollowUp(cancelled, { verify: 'true' }, 'true')
    expect((await callError('task_apply', { taskId: unverified.taskId })).errorCode).toBe('conflict')
    expect(await call('task_apply', { taskId: verified.taskId })).toMatchObject({ fileCount: 2 })
  })

  test('with paths applies a part, which a revert undoes and a later apply completes', async () => {
    const cwd = stack.createRepository({ 'src/old': createLines(9), 'docs/a': '1\n' })
    const before = readTree(cwd)
    const task = await runIsolated(cwd, {}, 'mv src/old src/new; echo 2 > docs/a; echo 1 > .hidden')
    const { taskId } = task
    expect((await callError('task_apply', { taskId, paths: ['src', 'scr'] })).error).toContain(
      'no changed file matches scr',
    )
    expect((await callError('task_apply', { taskId, paths: '../src' })).error).toContain('is outside')
    expect(await call('task_apply', { taskId, paths: `${cwd}/src/new` })).toMatchObject({
      files: [{ from: 'src/old' }],
      changesState: 'pending',
    })
    expect(await call('task_revert', { taskId })).toMatchObject({ directory: cwd, changesState: 'pending' })
    expect(readTree(cwd)).toEqual(before)
    await call('task_apply', { taskId, paths: ['./docs/'] })
    expect(getFileStatuses((await call('task_apply', { taskId })).files)).toEqual({
      '.hidden': 'added',
      'src/old': 'deleted',
      'src/new': 'added',
    })
    expect(await getState(task)).toBe('applied')
  })

  test('to a branch omits a reverted task, even in a file that a follow-up edits', async () => {
    const cwd = stack.createRepository({ list: createLines(9) })
    const first = await runIsolated(cwd, {}, 'touch reverted; sed -i 1s/$/x/ list')
    await call('task_apply', { taskId: first.taskId })
    await call('task_revert', { taskId: first.taskId })
    const { taskId } = await runFollowUp(first, {}, 'sed -i 9s/$/y/ list')
    await call('task_apply', { taskId, branch: 'work' })
    expect(listBranchFiles(cwd)).toEqual(['list'])
    expect(git(cwd, 'show', 'work:list')).toBe(`${createLines(8)}9y`)
  })

  test('changesState follows each operation, in results, lists and the CLI', async () => {
    const cwd = stack.createRepository({ a: '1\n' })
    const [task, other] = await Promise.all([
      runIsolated(cwd, {}, 'touch new'),
      runIsolated(cwd, {}, 'touch other'),
    ])
    expect(task).toMatchObject({ changesState: 'pending', next: expect.stringContaining('task_apply') })
    await call('task_apply', { taskId: task.taskId })
    expect(await call('task_result', { taskId: task.taskId })).toSatisfy(
      ({ changesState, next }) => changesState === 'applied' && !next,
    )
    await call('task_revert', { taskId: task.taskId })
    await call('task_discard', { taskId: other.taskId })
    expect((await call('task_list', { sessionId: task.sessionId })).tasks).toMatchObject([
      { changesState: 'reverted' },
    ])
    expect((await stack.cli('tasks', '--session', other.sessionId)).stdout).toMatch(/done +discarded/)
  })

  test('a revert after a branch says that only the clone changed', async () => {
    const cwd = stack.createRepository({ a: '1\n' })
    const { taskId } = await runIsolated(cwd, {}, 'touch new')
    await call('task_apply', { taskId, branch: 'work' })
    git(cwd, 'merge', 'work')
    expect((await call('task_revert', { taskId })).warning).toMatch(
      /in the clone only.*branch work.*unchanged/,
    )
    expect(existsSync(join(cwd, 'new'))).toBe(true)
  })
})

describe('task_update', () => {
  test("merges the origin without the agent, verifies again, and keeps setup's output out of the apply", async () => {
    const cwd = stack.createRepository({ list: createLines(9), gone: '' })
    const task = await runIsolated(
      cwd,
      { setup: 'touch installed', verify: 'ls; cat list; git log --format=%s' },
      'sed -i 1s/$/x/ list',
    )
    runShell(cwd, 'sed -i 9s/$/y/ list; git rm -q gone; git commit -qam later; touch untracked')
    const update = await runUpdate(task)
    expect(update).toMatchObject({
      status: 'done',
      toolCallCount: 0,
      changesState: 'pending',
      evidence: { files: [{ path: 'list', added: 1 }] },
    })
    expect(update.evidence.verify.outputTail).toMatch(/^installed\nlist\nuntracked\n1x\n[^]*9y\nlater\n/)
    await call('task_apply', { taskId: update.taskId, branch: 'work' })
    expect(git(cwd, 'rev-parse', 'work~')).toBe(git(cwd, 'rev-parse', 'main'))
    expect(await call('task_apply', { taskId: update.taskId })).toMatchObject({ files: [{ path: 'list' }] })
    expect(await getState(task)).toBe('applied')
  })

  test('sends a conflict to the agent in the same session, until no marker remains', async () => {
    const cwd = stack.createRepository({ a: 'base\n' })
    const task = await runIsolated(cwd, {}, 'echo task > a', 'cp a seen', 'echo both > a')
    writeFiles(cwd, { a: 'user\n' })
    expect(await callError('task_apply', { taskId: task.taskId })).toMatchObject({
      conflicts: ['a'],
      error: expect.stringContaining('task_update'),
    })
    const update = await runUpdate(task)
    expect(update).toMatchObject({ status: 'done', sessionId: task.sessionId })
    expect(getLastMessage(stack, task.task)).toContain('still have conflict markers: a')
    expect((await callError('task_revert', { taskId: task.taskId })).error).toContain(update.taskId)
    await call('task_apply', { taskId: task.taskId })
    expect(readText(cwd, 'a')).toBe('both\n')
    expect(readText(cwd, 'seen')).toMatch(/^<{7} HEAD\nuser\n={7}\ntask\n>{7} /)
    await call('task_revert', { taskId: update.taskId })
    expect([readText(cwd, 'a'), await getState(task)]).toEqual(['user\n', 'reverted'])
  })

  test('that leaves a conflict unresolved fails, and so does its apply', async () => {
    const cwd = stack.createRepository({ a: 'base\n' })
    const task = await runIsolated(cwd, {}, 'echo task > a')
    writeFiles(cwd, { a: 'user\n' })
    expect(await runUpdate(task)).toMatchObject({ status: 'error', errorCode: 'verify_failed' })
    expect((await callError('task_apply', { taskId: task.taskId })).error).toContain('force')
    expect((await runUpdate(task)).status).toBe('error')
  })

  test('in a subdirectory also gets the rest of the repository, and runs setup after a manifest changed', async () => {
    const top = stack.createRepository({
      'app/a': '1\n',
      'lib/package.json': '1\n',
      '.gitignore': 'installed\n',
    })
    const args = { setup: 'cp ../lib/package.json installed', verify: 'cat installed ../lib/package.json' }
    const task = await runIsolated(join(top, 'app'), args, 'echo 2 > a')
    writeFiles(top, { 'lib/package.json': '2\n' })
    expect((await runUpdate(task)).evidence).toMatchObject({
      files: [{ path: 'a' }],
      verify: { outputTail: '2\n2' },
    })
  })

  test('works from the CLI, and is rejected without a clone', async () => {
    const cwd = stack.createDirectory({ a: '1\n' })
    const { taskId } = await runIsolated(cwd, {}, 'touch b c')
    const direct = await runCommands(stack, { cwd }, 'echo 2 > a')
    expect((await callError('task_update', { taskId: direct.taskId })).error).toContain('not isolated')
    expect(await stack.cli('update', taskId)).toMatchObject({
      code: 0,
      stdout: expect.stringContaining('are in a clone'),
    })
    expect((await stack.cli('apply', taskId, '--path', 'b', '--force')).code).toBe(0)
    expect(Object.keys(readTree(cwd)).sort()).toEqual(['a', 'b'])
  })
})
