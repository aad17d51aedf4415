import { existsSync, readdirSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { useStack } from '../support/fixtures.ts'
import { bash, hold, say } from '../../scripts/harness/steps.ts'
import { git, waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { readText } from '../support/tasks.ts'
import { runShell } from './fixture.ts'
import { getFileStatuses, readTree, readTreeWithGit } from './tree.ts'

const stack = useStack({ config: { maxClones: 8, maxPatchBytes: 1_500_000 } })
const { call, callError, model } = stack
const FILES = { 'a.txt': 'one\n', 'sub/b.txt': 'two\n' }

/** Runs a task whose agent executes `command`, and expects the status `done`. */
async function runCommandTask(command: string, args: object) {
  const result = await call('agent_run', { task: model.task(bash(command), say('Done.')), ...args })
  expect(result.status).toBe('done')
  return { taskId: result.taskId, sessionId: result.sessionId, files: getFileStatuses(result.evidence.files) }
}

/** Starts a task that executes `command`, then blocks until `finishTask` is called. */
async function startBlockedTask(command: string, args: object) {
  const barrier = hold()
  const { taskId } = await call('task_inbox', {
    task: model.task(bash(command), barrier, say('Done.')),
    ...args,
  })
  await barrier.reached
  const finishTask = () => (barrier.release(), call('task_wait', { taskId }))
  return { taskId, finishTask }
}

async function readFullDiff(args: object) {
  const pages = [await call('task_diff', args)]
  for (let lastPage = pages[0]; lastPage?.nextOffset !== undefined; lastPage = pages.at(-1))
    pages.push(await call('task_diff', { ...args, offset: lastPage.nextOffset }))
  expect(Math.max(...pages.map(({ diff }) => Buffer.byteLength(diff)))).toBeLessThanOrEqual(10_000)
  return pages.map(({ diff }) => diff).join('')
}

const listClones = () =>
  readdirSync(join(stack.home, 'workspace/clones')).map((name) => join(stack.home, 'workspace/clones', name))

test('a turn without tools leaves nothing on disk, and has an empty diff', async () => {
  const { taskId } = await call('agent_run', {
    task: model.task(say('Hello.')),
    cwd: stack.createRepository(FILES),
  })
  expect(readdirSync(join(stack.home, 'workspace'))).toEqual([])
  expect(await call('task_diff', { taskId })).toEqual({ taskId, fileCount: 0, totalBytes: 0, diff: '' })
  expect(await call('task_revert', { taskId })).toMatchObject({ changed: false })
})

describe('task_diff', () => {
  test("pages through every byte of git's own diff", async () => {
    const cwd = stack.createRepository(FILES)
    const { taskId } = await runCommandTask(
      `seq 9000 > a.txt; yes 字 | head -n 9000 | tr -d '\\n' > sub/long; ln -sf a.txt sub/b.txt`,
      { cwd },
    )
    git(cwd, 'add', '--all')
    expect((await readFullDiff({ taskId })).trimEnd()).toBe(git(cwd, 'diff', '--cached'))
    expect((await readFullDiff({ taskId, path: 'sub/' })).trimEnd()).toBe(git(cwd, 'diff', '--cached', 'sub'))
    expect((await callError('task_diff', { taskId, offset: 10_000_000 })).error).toContain('past the end')
  })

  test('accepts relative and absolute paths, and reports binary files', async () => {
    const cwd = stack.createRepository(FILES)
    const { taskId } = await runCommandTask(`printf '\\0\\1' > sub/图.png; echo more >> a.txt`, { cwd })
    for (const path of ['sub/图.png', './sub', join(cwd, 'sub')]) {
      const { diff, fileCount } = await call('task_diff', { taskId, path })
      expect([fileCount, diff.split('\n').at(-2)]).toEqual([1, 'Binary file "sub/图.png" differs'])
    }
    expect((await callError('task_diff', { taskId, path: 'su' })).error).toContain('changed nothing at "su"')
  })
})

describe('task_revert', () => {
  test('reverts one task, preserves later edits, and is idempotent', async () => {
    const cwd = stack.createRepository({ list: runShell('/', 'seq 20') + '\n' })
    const { taskId } = await runCommandTask('sed -i 1s/1/first/ list; echo 1 > new', { cwd })
    await runCommandTask('sed -i 20s/20/last/ list; echo 1 > later', { cwd })
    expect(await call('task_revert', { taskId })).toMatchObject({
      changed: true,
      directory: cwd,
      fileCount: 2,
      files: [
        { path: 'list', status: 'modified' },
        { path: 'new', status: 'deleted', added: 0, removed: 1 },
      ],
    })
    expect(readText(cwd, 'list')).toBe(`${runShell('/', 'seq 19')}\nlast\n`)
    expect(Object.keys(readTree(cwd)).sort()).toEqual(['later', 'list'])

    writeFiles(cwd, { new: '1\n' })
    expect(await call('task_revert', { taskId })).toMatchObject({ changed: false })
    expect(readText(cwd, 'new')).toBe('1\n')
  })

  test('changes nothing when a later edit overlaps, and names the files', async () => {
    const cwd = stack.createDirectory(FILES)
    const { taskId } = await runCommandTask('echo 2 | tee a.txt sub/b.txt new', { cwd })
    writeFiles(cwd, { 'sub/b.txt': 'mine\n', new: 'mine\n' })
    const before = readTreeWithGit(cwd)
    expect(await callError('task_revert', { taskId })).toMatchObject({ conflicts: ['new', 'sub/b.txt'] })
    expect(readTreeWithGit(cwd)).toEqual(before)
  })
})

test('apply and revert are rejected while a task is writing to the directory', async () => {
  const cwd = stack.createRepository(FILES)
  const direct = await runCommandTask('echo 1 > direct', { cwd })
  const isolated = await runCommandTask('echo 1 > isolated', { cwd, isolate: true })
  const running = await startBlockedTask('echo 1 > running', { cwd: join(cwd, 'sub') })
  expect((await callError('task_revert', { taskId: direct.taskId })).error).toContain('a task is running')
  expect((await callError('task_apply', { taskId: isolated.taskId })).error).toContain('a task is running')
  expect((await callError('task_revert', { taskId: running.taskId })).error).toContain('still running')
  expect(await call('task_diff', { taskId: running.taskId })).toMatchObject({ status: 'running' })

  await running.finishTask()
  await Promise.all([
    call('task_revert', { taskId: direct.taskId }),
    call('task_apply', { taskId: isolated.taskId }),
  ])
  expect(Object.keys(readTree(cwd)).sort()).toEqual(['a.txt', 'isolated', 'sub/b.txt', 'sub/running'])
  expect((await callError('task_apply', { taskId: direct.taskId })).error).toContain('not isolated')
  expect((await callError('task_discard', { taskId: direct.taskId })).error).toContain('not isolated')
  await call('task_discard', { taskId: isolated.taskId })
})

describe('isolated tasks', () => {
  test('eight run concurrently and apply sequentially; of two that conflict, exactly one is applied', async () => {
    const cwd = stack.createRepository(FILES)
    const before = readTreeWithGit(cwd)
    const tasks = await Promise.all(
      Array.from({ length: 8 }, (_, i) =>
        startBlockedTask(`echo ${i} | tee own-${i} ${i < 2 ? 'a.txt' : ''}`, { cwd, isolate: true }),
      ),
    )
    await Promise.all(tasks.map(({ finishTask }) => finishTask()))
    expect((await callError('task_inbox', { task: 'More', cwd, isolate: true })).error).toContain(
      'maxClones is 8',
    )
    expect(readTreeWithGit(cwd)).toEqual(before)

    const results = await Promise.all(
      tasks.map(({ taskId }) => stack.client.callRaw('task_apply', { taskId })),
    )
    const rejectedIndex = results.findIndex(({ isError }) => isError)
    expect(results.filter(({ isError }) => isError)).toMatchObject([
      { structuredContent: { conflicts: ['a.txt'] } },
    ])
    expect(readText(cwd, 'a.txt')).toBe(`${1 - rejectedIndex}\n`)
    expect(tasks.map((_, i) => existsSync(join(cwd, `own-${i}`)))).toEqual(
      tasks.map((_, i) => i !== rejectedIndex),
    )

    const ninth = await runCommandTask('echo 9 > own-9', { cwd, isolate: true })
    await expect.poll(listClones).toHaveLength(8)
    await Promise.all([...tasks, ninth].map(({ taskId }) => call('task_discard', { taskId })))
    await expect.poll(listClones).toEqual([])
    expect((await callError('task_apply', { taskId: tasks[rejectedIndex]?.taskId })).error).toContain(
      'was discarded',
    )
  })

  test('follow-ups share the clone, and each apply includes only unapplied changes', async () => {
    const cwd = stack.createRepository(FILES)
    const first = await runCommandTask('echo first >> a.txt', {
      cwd,
      isolate: true,
      setup: 'echo 1 > from-setup',
    })
    const { sessionId } = first
    const [second, third, fourth] = [
      await runCommandTask('echo second >> a.txt', { sessionId }),
      await runCommandTask('echo 1 > mistake', { sessionId }),
      await runCommandTask('cp from-setup copy', { sessionId }),
    ]
    expect(second.files).toEqual({ 'a.txt': 'modified' })
    expect((await call('task_diff', { taskId: second.taskId })).earlierUnapplied).toEqual([first.taskId])

    await call('task_apply', { taskId: second.taskId })
    expect(readTree(cwd)).toEqual(
      readTree(stack.createDirectory({ ...FILES, 'a.txt': 'one\nfirst\nsecond\n' })),
    )
    expect(await call('task_apply', { taskId: first.taskId })).toMatchObject({ changed: false })
    expect((await callError('task_discard', { taskId: second.taskId })).error).toContain(fourth.taskId)

    expect((await call('task_revert', { taskId: third.taskId })).directory).not.toBe(cwd)
    expect(getFileStatuses((await call('task_apply', { taskId: fourth.taskId })).files)).toEqual({
      copy: 'added',
    })
    expect(await call('task_revert', { taskId: second.taskId })).toMatchObject({ directory: cwd })
    expect(readTree(cwd)).toEqual(
      readTree(stack.createDirectory({ ...FILES, 'a.txt': 'one\nfirst\n', copy: '1\n' })),
    )
    await call('task_discard', { taskId: first.taskId })
  })

  test("a branch has one commit for each task, without the user's files, and no other branch is modified", async () => {
    const cwd = stack.createRepository(FILES)
    writeFiles(cwd, { 'private.txt': 'untracked' })
    git(cwd, 'branch', 'taken')
    const before = readTree(cwd)
    const { taskId, sessionId } = await runCommandTask(
      'echo 2 > a.txt; git add -A; git commit -qm "By the agent"; echo 1 > loose',
      { cwd, isolate: true, title: 'Change a' },
    )
    for (const [branch, reason] of [
      ['main', 'exists'],
      ['taken', 'exists'],
      ['a..b', 'does not allow'],
      ['--force', 'does not allow'],
    ])
      expect((await callError('task_apply', { taskId, branch })).error).toContain(reason)

    const branchResult = await call('task_apply', { taskId, branch: 'fix/it' })
    expect(branchResult).toMatchObject({ changed: true, commit: git(cwd, 'rev-parse', 'fix/it') })
    expect(await call('task_apply', { taskId, branch: 'fix/it' })).toEqual({
      ...branchResult,
      changed: false,
    })
    expect(git(cwd, 'log', '--format=%B', 'main..fix/it')).toBe(
      `Change a\n\n- By the agent\n\nTask: ${taskId}`,
    )

    const followUp = await runCommandTask('echo 1 > more', { sessionId })
    await call('task_apply', { taskId: followUp.taskId, branch: 'fix/it', message: '添加 $(more)' })
    expect(git(cwd, 'log', '--format=%s', '-1', 'fix/it')).toBe('添加 $(more)')
    expect(git(cwd, 'rev-parse', 'fix/it~')).toBe(branchResult.commit)
    expect(git(cwd, 'diff', '--name-only', 'main', 'fix/it')).toBe('a.txt\nloose\nmore')
    expect(readTree(cwd)).toEqual(before)
    await call('task_discard', { taskId })
    git(cwd, 'fsck', '--strict')
  })

  test('a branch is rejected in a repository outside the roots', async () => {
    const outsideDirectory = writeFiles(join(stack.base, 'outside'), {})
    const cwd = stack.createRepository(FILES)
    const { taskId } = await runCommandTask('echo 2 > a.txt', { cwd, isolate: true })
    git(cwd, 'init', `--separate-git-dir=${outsideDirectory}/.git`)
    expect((await callError('task_apply', { taskId, branch: 'work' })).error).toContain(
      "outside this token's roots",
    )
    await call('task_discard', { taskId })
  })

  test('a discard is rejected while a task is running, and otherwise ends the session', async () => {
    const { taskId, sessionId } = await runCommandTask('echo 1 > new', {
      cwd: stack.createRepository(FILES),
      isolate: true,
    })
    const running = await startBlockedTask('echo 2 > new', { sessionId })
    expect((await callError('task_discard', { taskId })).error).toContain('still queued or running')
    await running.finishTask()
    expect(await call('task_discard', { taskId })).toMatchObject({ changed: true })
    expect(await call('task_discard', { taskId })).toMatchObject({ changed: false })
    for (const [tool, args] of [
      ['task_inbox', { task: 'More' }],
      ['session_send', { message: 'More' }],
    ] as const)
      expect((await callError(tool, { ...args, sessionId })).error).toMatch(/was discarded.*Start a new task/)
  })

  test('after a clone is deleted manually, new tasks are rejected and finished tasks can still be applied', async () => {
    const cwd = stack.createRepository(FILES)
    const { taskId, sessionId } = await runCommandTask('echo 1 > new', { cwd, isolate: true })
    rmSync(new StorageLayout(stack.home).getCloneDirectory(sessionId, cwd), { recursive: true })
    expect((await callError('task_inbox', { task: 'More', sessionId })).error).toContain('was removed')
    await call('task_apply', { taskId })
    expect(readText(cwd, 'new')).toBe('1\n')
  })
})

test("a token cannot write above its sandbox limit or access another token's task", async () => {
  const cwd = stack.createRepository(FILES)
  const { taskId } = await runCommandTask('echo 1 > new', { cwd })
  const reader = await stack.connect(await stack.createToken('reader', '--max-sandbox', 'read-only'))
  const readerTask = await reader.call('agent_run', { task: model.task(say('Hello.')), cwd })
  for (const tool of ['task_apply', 'task_update', 'task_revert'])
    expect((await reader.callError(tool, { taskId: readerTask.taskId })).error).toContain('sandbox limit')
  const notFoundResult = await reader.callError('task_diff', { taskId: 'unknown' })
  for (const tool of ['task_diff', 'task_apply', 'task_revert', 'task_discard'])
    expect((await reader.callError(tool, { taskId })).error).toBe(
      notFoundResult.error.replace('unknown', taskId),
    )
})

test('changes that failed the verify command are applied only with force, and with a warning', async () => {
  const args = { cwd: stack.createRepository(FILES), isolate: true, verify: 'exit 1', verifyRetries: 0 }
  const { taskId, next } = await callError('agent_run', {
    task: model.task(bash('touch new'), say('Done.')),
    ...args,
  })
  expect(next).toContain('in its clone')
  for (const branch of [undefined, 'work'])
    expect((await callError('task_apply', { taskId, branch })).error).toMatch(/ended as error.*force: true/)
  expect(existsSync(join(args.cwd, 'new'))).toBe(false)
  expect(await call('task_apply', { taskId, force: true })).toMatchObject({
    changed: true,
    warning: expect.stringContaining('ended as error'),
  })
  await call('task_discard', { taskId })
})

test('above maxPatchBytes, the oldest patches are deleted and unapplied patches are retained', async () => {
  const largeFileCommand = 'seq 100000 > large'
  const unapplied = await runCommandTask(largeFileCommand, {
    cwd: stack.createRepository(FILES),
    isolate: true,
  })
  const older = await runCommandTask(largeFileCommand, { cwd: stack.createRepository(FILES) })
  const newer = await runCommandTask(largeFileCommand, { cwd: stack.createRepository(FILES) })
  expect((await callError('task_diff', { taskId: older.taskId })).error).toContain('maxPatchBytes')
  expect(
    [older, newer].map(({ taskId }) => existsSync(new StorageLayout(stack.home).getPatchDirectory(taskId))),
  ).toEqual([false, true])
  for (const { taskId } of [unapplied, newer]) expect((await call('task_diff', { taskId })).fileCount).toBe(1)
  await call('task_discard', { taskId: unapplied.taskId })
})

test('a clone requested during an apply includes all applied changes', async () => {
  const cwd = stack.createRepository(FILES)
  const first = await runCommandTask('for n in $(seq 200); do echo $n > new-$n; done', { cwd, isolate: true })
  const pendingApply = call('task_apply', { taskId: first.taskId })
  await waitUntil(() => readdirSync(cwd).some((name) => /^(\.dsh-sidecar|new)-/.test(name)))
  const second = await runCommandTask('ls new-* | wc -l > count', { cwd, isolate: true })
  await pendingApply
  expect((await call('task_diff', { taskId: second.taskId })).diff).toContain('+200')
  for (const { taskId } of [first, second]) await call('task_discard', { taskId })
})

test('while dsh is down, task_diff succeeds and task_revert reports the cause', async () => {
  const cwd = stack.createRepository(FILES)
  const { taskId } = await runCommandTask('echo 1 > new', { cwd })
  await stack.dsh.kill()
  expect((await call('task_diff', { taskId })).diff).toContain('+++ b/new')
  expect((await callError('task_revert', { taskId })).error).toContain('dsh is down')
  expect(readText(cwd, 'new')).toBe('1\n')
})
