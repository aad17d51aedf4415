import { cpSync, existsSync, mkdirSync, renameSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { getStorageRoots } from '../../daemon/changes/relocation.ts'
import { openStore } from '../../daemon/database/open.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { bash, hold, say } from '../../scripts/harness/model.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { git, removeDirectory, waitUntil } from '../../scripts/harness/system.ts'
import { createTestDirectory, createTestStack, useStack } from '../support/fixtures.ts'
import { readText, runTask, submitTask, waitForResult } from '../support/tasks.ts'

const runCommand = (stack: Stack, command: string, args: Json) =>
  runTask(stack, { task: stack.model.task(bash(command), say('Done.')), ...args })

function readClonePath(home: string, sessionId: string): string {
  const store = openStore(join(home, 'state.db'))
  try {
    return store.get<Json>('SELECT workdir FROM clones WHERE session_id = :sessionId', { sessionId })?.workdir
  } finally {
    store.close()
  }
}

test.each([
  ['moved', true],
  ['copied', false],
])('a home that is %s works at its new path', { timeout: 180_000 }, async (_name, isMoved) => {
  const tmpRoot = createTestDirectory('/tmp')
  const stack = await createTestStack()
  await stack.daemon.reload({
    workspaceRoots: [stack.root, tmpRoot],
    allowedRepositories: [`file://${stack.root}/*`],
  })
  const home = join(stack.base, 'new home')
  for (const path of [stack.home, home]) {
    mkdirSync(path, { recursive: true })
    const { tmp } = getStorageRoots(path)
    onTestFinished(() => removeDirectory(tmp))
  }
  rmSync(home, { recursive: true })

  const origins = [stack.createRepository({ a: 'a\n' }), join(tmpRoot, 'project')]
  cpSync(origins[0], origins[1], { recursive: true })
  const firstTasks = await Promise.all(
    origins.map((cwd) => runCommand(stack, 'echo 1 > first', { cwd, isolate: true })),
  )
  const oldPaths = firstTasks.map(({ sessionId }) => readClonePath(stack.home, sessionId))
  const repository = `file://${origins[0]}`
  const remoteTask = await runCommand(stack, 'touch remote', { repository })
  const barrier = hold()
  const interruptedId = await submitTask(stack, {
    task: stack.model.task(bash('touch before'), barrier, bash('touch after'), say('Done.')),
    cwd: origins[0],
    isolate: true,
  })
  await barrier.reached

  await stack.daemon.stop()
  await stack.dsh.stop()
  barrier.release()
  if (isMoved) renameSync(stack.home, home)
  else
    cpSync(stack.home, home, {
      recursive: true,
      verbatimSymlinks: true,
      filter: (path) => !path.endsWith('.sock'),
    })
  stack.daemon.options.home = stack.dsh.options.home = home
  await stack.daemon.start()
  await stack.startDsh()

  expect(await waitForResult(stack, interruptedId)).toMatchObject({
    status: 'done',
    evidence: { files: [{ path: 'after' }, { path: 'before' }] },
  })
  for (const [index, { sessionId }] of firstTasks.entries()) {
    const task = stack.model.task(bash('git log --format=%s > second'), say('Done.'))
    const { taskId, status } = await runTask(stack, { task, sessionId })
    expect(status).toBe('done')
    // The conversation has the first task's tool result and answer.
    expect(stack.model.requestsFor(task)[0].text).toContain('(no output)\nDone.')
    await stack.call('task_apply', { taskId })
    expect(['first', 'second'].map((name) => readText(origins[index], name))).toEqual(['1\n', 'Start\n'])

    const newPath = readClonePath(home, sessionId)
    expect(readText(newPath, 'second')).toBe('Start\n')
    await stack.call('task_discard', { taskId })
    expect(existsSync(newPath)).toBe(false)
    expect(readText(oldPaths[index], 'first')).toBe(isMoved ? undefined : '1\n')
    expect(readText(oldPaths[index], 'second')).toBeUndefined()
  }
  await stack.call('task_apply', { taskId: remoteTask.taskId, branch: 'pushed', push: true })
  expect(git(origins[0], 'ls-tree', '--name-only', 'pushed')).toBe('a\nremote')
})

describe('missing data', () => {
  const stack = useStack()

  /** Repeats, because `rmSync` stops early if the daemon deletes a finished task's snapshot at the same time. */
  const removeWorkspace = (path = join(stack.home, 'workspace')) =>
    waitUntil(() => {
      removeDirectory(path)
      return !existsSync(path)
    })

  test('without patches/, task_diff names the cause, and task_apply works', async () => {
    const cwd = stack.createRepository()
    const { taskId } = await runCommand(stack, 'echo 1 > a', { cwd, isolate: true })
    rmSync(join(stack.home, 'patches'), { recursive: true })
    expect(await stack.callError('task_diff', { taskId })).toMatchObject({
      errorCode: 'operation_failed',
      error: expect.stringMatching(/diff is missing: .*patches.* restored from a backup/),
    })
    await stack.call('task_apply', { taskId })
    expect(readText(cwd, 'a')).toBe('1\n')
    await stack.call('task_revert', { taskId })
    expect(readText(cwd, 'a')).toBeUndefined()
  })

  test('after workspace/ is deleted, errors name the cause, and later tasks are measured', async () => {
    const cwd = stack.createRepository()
    const direct = await runCommand(stack, 'touch a', { cwd })
    const isolated = await runCommand(stack, 'touch b', { cwd, isolate: true })
    await removeWorkspace()

    const missingChanges = /stored changes are missing: .*workspace was deleted/
    expect((await stack.callError('task_revert', { taskId: direct.taskId })).error).toMatch(missingChanges)
    expect((await stack.callError('task_apply', { taskId: isolated.taskId })).error).toMatch(missingChanges)
    const followUp = await stack.callError('task_inbox', { task: 'More', sessionId: isolated.sessionId })
    expect(followUp.error).toContain('was removed or replaced')
    expect((await stack.call('task_diff', { taskId: isolated.taskId })).fileCount).toBe(1)
    await stack.call('task_discard', { taskId: isolated.taskId })

    for (const isolate of [false, true]) {
      await removeWorkspace()
      const { evidence } = await runCommand(stack, `touch ${isolate}`, { cwd, isolate })
      expect(evidence.files).toMatchObject([{ path: String(isolate) }])
    }
  })

  test('with an empty state.db, the daemon and doctor report the clones, which are kept', async () => {
    const { sessionId } = await runCommand(stack, 'echo 1 > a', {
      cwd: stack.createRepository(),
      isolate: true,
    })
    const clonePath = readClonePath(stack.home, sessionId)
    await stack.restartDaemon('SIGTERM')
    expect(stack.daemon.log).not.toContain('has no record')

    await stack.daemon.stop()
    writeFileSync(join(stack.home, 'state.db'), '')
    await stack.daemon.start()
    await stack.waitUntilReady()
    const expectedWarning = /state.db has no record of \d+ clones? on disk/
    expect(stack.daemon.log).toMatch(expectedWarning)
    expect((await stack.cli('doctor')).stdout).toMatch(expectedWarning)
    expect(readText(clonePath, 'a')).toBe('1\n')
  })
})
