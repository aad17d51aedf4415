import { randomBytes } from 'node:crypto'
import { existsSync, readdirSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { bash, hold, say, write } from '../../scripts/harness/steps.ts'
import { git, writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { getTaskStatus, readText, runTask, submitTask, waitForResult } from '../support/tasks.ts'
import { COMMIT, runShell } from './fixture.ts'
import { runCommands } from './support.ts'
import { readTree, readTreeWithGit } from './tree.ts'

const stack = useStack({ config: { maxClones: 100 } })
const { call, callError, model } = stack
const runIsolated = (cwd, args, ...commands) =>
  runCommands(stack, { cwd, isolate: true, ...args }, ...commands)
const ALLOW_FILE = 'git -c protocol.file.allow=always'

function createProject(script: string, files = {}) {
  const directory = stack.createDirectory({ a: '1\n', 'lib/b': '1\n', ...files })
  runShell(
    directory,
    `${COMMIT}; echo 2 >> a; git commit -qam second; git config uploadpack.allowFilter true; ${script}`,
  )
  return directory
}

describe('a command gives the same output in a clone as in the checkout', () => {
  const createCheckout = (flags: string, script = '') => {
    const directory = stack.createDirectory()
    runShell(directory, `git clone -q ${flags} file://${createProject('')} .; ${script}`)
    return directory
  }
  const createSuperproject = (script: string) =>
    createProject(
      `${ALLOW_FILE} submodule -q add ${createProject('')} module; git commit -qm module; ${script}`,
    )

  test.each([
    [
      'branches, remotes and tags',
      () =>
        createCheckout(
          '',
          'git commit -q --allow-empty -m local; git tag v1; git checkout -qb feature; echo 3 >> a; git commit -qam feature',
        ),
      'git diff main; git log --format=%s origin/main..; git remote -v | grep fetch; git describe --tags; git branch -vv',
    ],
    [
      'staged files and a stash',
      () => createProject('echo 3 > a; git stash -q; echo 4 > a; git add a; echo 5 > a; touch new'),
      'git status --short; git diff --cached; git stash show -p; git diff-files --name-only',
    ],
    [
      'hooks and config',
      () =>
        createProject(
          `git config alias.hi '!echo "hi \\\\"'; printf '#!/bin/sh\\necho hook; exit 1' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit`,
        ),
      'git config alias.hi; .git/hooks/pre-commit || true',
    ],
    [
      'a submodule',
      () => createSuperproject('echo 3 >> module/a'),
      `${ALLOW_FILE} submodule update --init; git submodule status; git -C module log --format=%s; git status --short`,
    ],
    [
      'a submodule that is not initialised',
      () => createSuperproject('git submodule -q deinit module'),
      `git status --short; ${ALLOW_FILE} submodule -q update --init; cat module/a`,
    ],
    ['a partial clone', () => createCheckout('--filter=blob:none'), 'git log -p --format=%s'],
    ['a shallow clone', () => createCheckout('--depth=1'), 'git log --format=%s; git fsck'],
    [
      'a sparse checkout',
      () => createCheckout('--filter=blob:none --sparse'),
      'ls; git status --short; git sparse-checkout add lib; cat lib/b',
    ],
    [
      'a linked worktree',
      () => join(createProject('git worktree add -q linked HEAD~ -b older'), 'linked'),
      'git branch --show-current; git log --format=%s; git status --short; git diff main',
    ],
    [
      'its parent and its absolute path',
      () => createProject('echo shared > ../shared.txt'),
      'cat ../shared.txt; pwd -P; git rev-parse --show-toplevel',
    ],
  ])('for %s', async (_, createOrigin, command) => {
    const cwd = createOrigin()
    const before = readTreeWithGit(cwd)
    const { output, evidence } = await runIsolated(cwd, {}, `set -e; { ${command}; } 2>&1`)
    expect(readTreeWithGit(cwd)).toEqual(before)
    expect(evidence.commands, output).toMatchObject([{ exitCode: 0 }])
    expect(output.trimEnd()).toBe(runShell(cwd, `{ ${command}; } 2>&1`))
  })
})

test("a clone has no credentials of the origin's config, and cannot push", async () => {
  const remote = createProject('')
  const cwd = createProject(
    `git remote add local ${remote}; git remote add origin https://user:canary@host.test/a; git config http.extraHeader canary`,
  )
  const { output } = await runIsolated(cwd, {}, 'cat .git/config; git push local HEAD:pushed')
  expect(output).toMatch(/host.test\/a[^]*use task_apply[^]*exit code: 128/)
  expect(output).not.toContain('canary')
})

test("verify with the origin's virtual environment tests the clone's code", async () => {
  const cwd = createProject('python3 -m venv --without-pip .venv', {
    '.gitignore': '.venv\n__pycache__\n',
    'src/app.py': 'VALUE = 1\n',
  })
  runShell(cwd, `echo ${cwd}/src > "$(echo .venv/lib/*/site-packages)/editable.pth"`)
  const args = { verify: `${cwd}/.venv/bin/python -c 'import app; assert app.VALUE == 1'`, verifyRetries: 0 }
  expect((await runIsolated(cwd, args, 'echo "# fine" >> src/app.py')).evidence).toMatchObject({
    files: [{ path: 'src/app.py' }],
    verify: { passed: true },
  })
  expect(
    (await runIsolated(cwd, args, 'echo "VALUE = 2" > src/app.py')).evidence.verify.outputTail,
  ).toContain('AssertionError')
})

test("a file tool that is given the origin's path writes the clone", async () => {
  const cwd = createProject('')
  const { evidence } = await runTask(stack, {
    cwd,
    isolate: true,
    task: model.task(write(join(cwd, 'new'), '1\n'), say('Done.')),
  })
  expect([evidence.files, existsSync(join(cwd, 'new'))]).toMatchObject([[{ path: 'new' }], false])
})

test.runIf(process.getuid() === 0)(
  "another user's repository is rejected, naming safe.directory",
  async () => {
    const { errorCode, error } = await runIsolated(createProject('chown -R 12345 .'), {}, 'true')
    expect([errorCode, error]).toEqual(['clone_failed', expect.stringContaining('safe.directory')])
  },
)

test('copyFiles copies ignored files, which are not applied, and never follows a symlink out of the project', async () => {
  const cwd = createProject('', { '.gitignore': '.env*\nlocal/\n' })
  writeFiles(cwd, { '.env': 'a\n', 'lib/.env.test': 'b\n', 'local/deep/c': 'c\n' })
  symlinkSync(stack.createDirectory({ secret: 'd\n' }), join(cwd, 'link'))
  const copyFiles = ['.env', '**/.env.*', './local/', 'link/secret', 'missing']
  const { output, evidence, sessionId } = await runIsolated(
    cwd,
    { copyFiles },
    'cat .env lib/.env.test local/deep/c',
  )
  expect(output).toBe('a\nb\nc\n')
  expect(evidence).toMatchObject({
    files: [],
    warnings: ['No file matches these entries of copyFiles: link/secret, missing.'],
  })
  expect((await callError('task_inbox', { task: 'More', sessionId, copyFiles: 'other' })).error).toContain(
    'only when a clone is created',
  )
  expect((await callError('task_inbox', { task: 'More', cwd, copyFiles })).error).toContain(
    'needs isolate: true',
  )
})

test("a repository cannot make its clone copy another clone's data", async () => {
  const victim = createProject('echo canary > secret; git add -A; git commit -qm secret')
  await runIsolated(victim, {}, 'true')
  const mirror = new StorageLayout(stack.home).getMirror(victim)
  expect(existsSync(join(mirror, 'objects'))).toBe(true)
  const cwd = createProject(
    `echo ${mirror}/objects > .git/objects/info/alternates; rm -r .git/logs; ln -s ${mirror} .git/logs`,
  )
  const { output } = await runIsolated(
    cwd,
    {},
    'git cat-file --batch-all-objects --batch | grep -ac canary; ls .git',
  )
  expect(output).toMatch(/^0\n/)
  expect(output).not.toContain('logs')
})

describe("a clone's work can be applied", () => {
  test("after the origin's history was rewritten and pruned", async () => {
    const cwd = createProject('')
    const first = await runIsolated(cwd, {}, 'touch first')
    runShell(
      cwd,
      'echo 3 > a; git commit -qa --amend -m amended; git reflog expire --expire=now --all; git gc -q --prune=now',
    )
    const second = await runCommands(
      stack,
      { sessionId: first.sessionId },
      'git fsck --no-dangling && git log --format=%s && touch second',
    )
    expect(second.output).toBe('second\nstart\n')
    await call('task_apply', { taskId: second.taskId, branch: 'work' })
    git(cwd, 'fsck', '--strict')
    expect(await call('task_apply', { taskId: second.taskId })).toMatchObject({ fileCount: 2 })
  })

  test('after a task whose diff was too large to store', async () => {
    const cwd = createProject('')
    writeFiles(stack.root, { 'large.bin': randomBytes(30_000_000) })
    const first = await runIsolated(cwd, {}, 'cp ../large.bin .; touch first')
    expect(first.evidence.warnings).toEqual([expect.stringContaining('exceeds 32 MiB')])
    const { taskId } = await runCommands(stack, { sessionId: first.sessionId }, 'rm large.bin')
    expect((await call('task_apply', { taskId })).files).toMatchObject([{ path: 'first' }])
  })

  test('after a task that a FIFO kept from being measured', async () => {
    const cwd = createProject('')
    const first = await runIsolated(cwd, {}, 'touch first; mkfifo lib/.gitignore')
    expect(first.evidence).toMatchObject({
      files: null,
      warnings: [expect.stringContaining('lib/.gitignore is a FIFO')],
    })
    const { taskId, evidence } = await runCommands(
      stack,
      { sessionId: first.sessionId },
      'rm lib/.gitignore; touch second',
    )
    expect(evidence.files).toMatchObject([{ path: 'first' }, { path: 'second' }])
    await call('task_apply', { taskId, branch: 'work' })
    expect(git(cwd, 'diff', '--name-only', 'main', 'work')).toBe('first\nsecond')
    expect(await call('task_apply', { taskId })).toMatchObject({ fileCount: 2 })
  })

  test('after a follow-up was cancelled during its first snapshot', async () => {
    const cwd = createProject('')
    const { sessionId } = await runIsolated(cwd, {}, 'touch first')
    const cloneDirectory = new StorageLayout(stack.home).getCloneDirectory(sessionId, cwd)
    const fifo = join(cloneDirectory, 'tree', readdirSync(join(cloneDirectory, 'tree'))[0], '.gitignore')
    runShell('/', `mkfifo ${fifo}`)
    const taskId = await submitTask(stack, { sessionId, task: model.task(bash('touch never'), say('Done.')) })
    await expect.poll(async () => (await getTaskStatus(stack, taskId)).toolCallCount).toBe(1)
    await call('task_cancel', { taskId })
    expect((await waitForResult(stack, taskId)).status).toBe('cancelled')
    runShell('/', `rm ${fifo}`)
    const last = await runCommands(stack, { sessionId, verify: 'true' }, 'touch last')
    expect((await call('task_apply', { taskId: last.taskId })).files).toMatchObject([
      { path: 'first' },
      { path: 'last' },
    ])
  })
})

test('a FIFO in the origin fails the clone with its name', async () => {
  const { errorCode, error } = await runIsolated(createProject('mkfifo lib/.gitignore'), {}, 'true')
  expect([errorCode, error]).toEqual(['clone_failed', expect.stringContaining('lib/.gitignore is a FIFO')])
})

test('a directory that is replaced while its task runs is not measured or reverted', async () => {
  const cwd = createProject('')
  const barrier = hold()
  const taskId = await submitTask(stack, { cwd, task: model.task(bash('touch new'), barrier, say('Done.')) })
  await barrier.reached
  runShell('/', `mv ${cwd} ${cwd}.old; mkdir ${cwd}; echo mine > ${cwd}/mine`)
  barrier.release()
  expect((await waitForResult(stack, taskId)).evidence).toMatchObject({
    files: null,
    warnings: [expect.stringContaining('was replaced')],
  })
  expect((await callError('task_revert', { taskId })).error).toContain('was replaced')
  expect([Object.keys(readTree(cwd)), readText(cwd, 'mine')]).toEqual([['mine'], 'mine\n'])
})
