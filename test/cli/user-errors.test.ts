// Common user errors: each is detected, and the message states the fix.
import { execSync } from 'node:child_process'
import { readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { getPackagePath, describeVersionMismatch, VERSION } from '../../daemon/utils/package.ts'
import { getTurnFailure } from '../../daemon/tasks/outcomes.ts'
import { buildCliLaunch, runProcess, runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { bash, escalate, summary, tool } from '../../scripts/harness/steps.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { startCli } from './cli-process.ts'

const stack = useStack()

test.each([
  ['--verify', ['run', 'hi', '--verify', '']],
  ['--setup', ['run', 'hi', '--setup=']],
  ['--session', ['run', 'hi', '-s', ' ']],
  ['run', ['run', '']],
  ['--branch', ['apply', '3f2a', '--branch', '']],
  ['--cwd', ['sessions', '--cwd', '']],
])('an empty value after %s is rejected', async (precedingArgument, args) => {
  const { code, stdout } = await stack.cli(...args, '--json')
  expect(code).toBe(1)
  expect(JSON.parse(stdout).error).toContain(`after "${precedingArgument}" is empty`)
})

test('optional text may be empty, as from `--context "$(git diff)"`', async () => {
  const flags = ['-C', stack.createDirectory(), '--context', '', '--title=']
  expect(await stack.cli('run', stack.model.task(summary()), ...flags)).toMatchObject({ code: 0 })

  const task = stack.model.task(escalate('touch out'), summary())
  const { taskId } = await stack.call('task_inbox', { task, cwd: stack.createDirectory() })
  const [prompt] = (await stack.call('task_wait', { taskId })).prompts
  expect((await stack.cli('deny', '')).stderr).toContain('is empty')
  expect(await stack.cli('deny', prompt.id, '')).toMatchObject({ code: 0 })
  expect((await stack.call('task_wait', { taskId })).results).toMatchObject([{ status: 'done' }])
})

test('an error message replaces argument names with flags, but leaves command output unchanged', async () => {
  const runWithFlags = (...flags: string[]) =>
    stack.cli('run', 'hi', '-C', stack.createRepository({ a: '' }), ...flags)
  expect((await runWithFlags('--setup', 'ls')).stderr).toContain('needs --isolate. Add that')
  const { stdout } = await runWithFlags('--isolate', '--setup', 'echo no sessionId here; false')
  expect(stdout).toContain('no sessionId here')
  const id = /\(task (\w+)/.exec(stdout)?.[1] ?? ''
  await stack.cli('discard', id)
  expect((await stack.cli('run', '-s', id, 'hi')).stderr).toContain('with --isolate, and no --session.')
})

test('an out-of-range option number is rejected or prompted again, and the submitted answer is printed', async () => {
  const questions = [
    { id: 'a', question: 'Which?', options: [{ label: 'SQLite' }, { label: 'Postgres' }] },
    { id: 'b', question: 'Port?' },
  ]
  const task = stack.model.task(tool('ask_user_question', { questions }), summary())
  const run = startCli(stack.home, ['run', task, '-C', stack.createDirectory()], { terminal: true })
  await run.waitForOutput('A number, or your own answer:')
  run.writeInput('7\n')
  await run.waitForOutput('There is no option 7')
  run.writeInput('1\n')
  await run.waitForOutput('Your answer:')

  expect(await stack.cli('answer', 'q-', '7', '5432')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('There is no option 7; the last is 2.'),
  })
  expect((await stack.cli('answer', 'q-', '2', '5432')).stdout).toContain('Answered: Postgres; "5432".')
  expect(await run.code).toBe(0)
})

test('the documented command applies the patch of a task in a subdirectory', async () => {
  const cwd = join(stack.createRepository({ 'sub directory/a': 'a\n' }), 'sub directory')
  const task = stack.model.task(bash('echo b >> a'), summary())
  const { taskId } = await stack.call('agent_run', { task, cwd, isolate: true })
  writeFiles(cwd, { 'cart.patch': (await stack.cli('diff', taskId)).stdout })
  execSync(/^git apply .*/m.exec(readFileSync(getPackagePath('docs/cli.md'), 'utf8'))?.[0] ?? '', { cwd })
  expect(readFileSync(join(cwd, 'a'), 'utf8')).toBe('a\nb\n')
})

test('run and doctor report that a new root requires a reload', async () => {
  const addedRoot = writeFiles(join(stack.base, 'added'), {})
  const getConfigFinding = async () =>
    JSON.parse((await stack.cli('doctor', '--json')).stdout).findings.find(({ check }) => check === 'config')
  stack.daemon.configure({ workspaceRoots: [stack.root, addedRoot] })
  expect((await stack.cli('run', 'hi', '-C', addedRoot)).stderr).toContain('reloaded (SIGHUP)')
  expect(await getConfigFinding()).toMatchObject({
    level: 'warn',
    fix: expect.stringContaining(`-HUP ${stack.daemon.pid}`),
  })
  await stack.daemon.reload()
  expect(await getConfigFinding()).toMatchObject({ level: 'ok' })
})

test.each(['TRANSPORT', 'TIMEOUT'])('a model request that fails with %s suggests what to check', (code) => {
  const outcome = getTurnFailure({ ending: { kind: 'error', code, message: 'request failed' }, text: '' })
  expect(outcome?.error).toMatch(/request failed\. Check .*DEEPSEEK_BASE_URL/)
})

test('a daemon is outdated by another version, or by a build that is newer than its start', () => {
  expect(describeVersionMismatch({ version: VERSION, startedAt: Date.now() })).toBeUndefined()
  expect(describeVersionMismatch({ version: '0.0.1', startedAt: Date.now() })).toContain('It runs 0.0.1')
  expect(describeVersionMismatch({ version: VERSION, startedAt: 0 })).toContain('before this build')
})

test('on an unsupported Node version, the error names the downloaded Node', async () => {
  const cache = writeFiles(createTestDirectory(), {
    'old.cjs': "Object.defineProperty(process.versions, 'node', { value: '20.0.0' })",
    'dsh-sidecar/env/bin/node': '',
  })
  const env = { XDG_CACHE_HOME: cache, NODE_OPTIONS: `--require ${cache}/old.cjs` }
  const getErrorOutput = async () => (await runCli(stack.home, ['status'], env)).stderr
  expect(await getErrorOutput()).toContain('Install a newer Node.')
  symlinkSync('env/bin/node', join(cache, 'dsh-sidecar/node-24'))
  expect(await getErrorOutput()).toContain(`export PATH="${cache}/dsh-sidecar/env/bin:$PATH"`)
})

test("npm start does not pass --silent to the sidecar, whose agents need npm's error output", async () => {
  const cwd = writeFiles(createTestDirectory(), {
    'spy.cjs': "if (process.argv[1].endsWith('dsh-sidecar.js')) console.log(process.env.npm_config_loglevel)",
  })
  const { env } = buildCliLaunch(stack.home, [], { NODE_OPTIONS: `--require ${cwd}/spy.cjs` })
  const args = ['--prefix', getPackagePath(), 'start', '--silent', '--', '--version']
  expect((await runProcess({ command: 'npm', args, cwd, env })).stdout).toBe(`undefined\n${VERSION}\n`)
})
