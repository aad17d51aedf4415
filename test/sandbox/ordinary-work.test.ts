import { existsSync, readdirSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, expect, test } from 'vitest'
import { getTaskStateDirectory } from '../../shared/sandbox.ts'
import { useStack } from '../support/fixtures.ts'
import {
  bash,
  edit,
  escalate,
  hold,
  read,
  say,
  subagent,
  summary,
  tool,
  write,
} from '../../scripts/harness/model.ts'
import {
  git,
  findProcesses,
  removeDirectory,
  createScratchDirectory,
  writeFiles,
} from '../../scripts/harness/system.ts'
import { waitForResult, submitTask, readText } from '../support/tasks.ts'
import { runSteps } from './support.ts'

const userHome = writeFiles(createScratchDirectory(), {
  '.gitconfig':
    '[user]\n\tname = Home User\n\temail = home@example.invalid\n[credential]\n\thelper = store\n',
  '.pyenv/versions/3.9.0/bin/python': '',
  '.pyenv/versions/3.9.0/pip.conf': '[global]\nindex-url = https://user:canary@index.test\n',
  '.sdkman/candidates/maven/3.9.0/bin/mvn': '',
  '.sdkman/candidates/maven/3.9.0/conf/settings.xml':
    '<settings><servers><server><password>canary</password></server></servers></settings>',
})
afterAll(() => removeDirectory(userHome))
const stack = useStack({ dsh: { env: { HOME: userHome } } })

const PORT = 18_080
/** Logs each request, as most development servers do. */
const SERVER = `require('http').createServer((_, response) => {
  process.stdout.write('request\\n', () => response.end(process.argv[2]))
}).listen(${PORT})`
const REQUEST = `node -e "(function get() { fetch('http://127.0.0.1:${PORT}').then((r) => r.text()).then(console.log, get) })()"`

test('/tmp and the home are shared by commands, file tools, subagents and retries, but not with verify', async () => {
  const subtask = stack.model.task(bash('cat /tmp/a ~/.npmrc'), ({ toolResults }) => say(toolResults[0]))
  const { outputs, evidence } = await runSteps(
    stack,
    {
      cwd: stack.createDirectory(),
      verify: 'test ! -e /tmp/a && ! grep -qs script-shell ~/.npmrc && test -e retried',
    },
    bash('echo one > /tmp/a; echo script-shell=/bin/true > ~/.npmrc'),
    read('/tmp/a'),
    edit('/tmp/a', 'one', 'two'),
    subagent(subtask, { run_in_background: false }),
    say('First attempt.'),
    bash('cp /tmp/a retried'),
  )
  expect(outputs[3]).toContain('two\nscript-shell=/bin/true')
  expect(evidence.verify).toMatchObject({ passed: true, attempts: 2 })
  expect(readdirSync(userHome)).not.toContain('.npmrc')
})

test('the config files of toolchain versions that are not on PATH are readable without their credentials', async () => {
  const paths = ['.pyenv/versions/3.9.0/pip.conf', '.sdkman/candidates/maven/3.9.0/conf/settings.xml'].map(
    (path) => join(userHome, path),
  )
  const { outputs } = await runSteps(
    stack,
    { cwd: stack.createDirectory() },
    bash(`cat ${paths.join(' ')}`),
    ...paths.map((path) => read(path)),
  )
  expect(outputs[0]).toMatch(/^\[global\]\nindex-url = https:\/\/index.test\n+<settings><\/settings>/)
  expect(outputs.join()).not.toContain('canary')
})

test("a task's private directories are deleted when it ends", async () => {
  const barrier = hold()
  const task = stack.model.task(bash('mkdir -p /tmp/a/b; chmod 0 /tmp/a'), barrier, say('Finished.'))
  const taskId = await submitTask(stack, { cwd: stack.createDirectory(), task })
  await barrier.reached
  const directory = getTaskStateDirectory(stack.home, taskId)
  expect(existsSync(directory)).toBe(true)
  barrier.release()
  await expect.poll(() => existsSync(directory)).toBe(false)
})

test('a task that runs no command starts no sandbox for its agent', async () => {
  const [barrier, laterBarrier] = [hold(), hold()]
  const task = stack.model.task(write('a.txt', 'a'), barrier, bash('true'), laterBarrier, say('Finished.'))
  const taskId = await submitTask(stack, { cwd: stack.createDirectory(), task })
  await barrier.reached
  const listChildren = () =>
    readText(`/proc/${stack.dsh.pid}/task/${stack.dsh.pid}/children`)
      .split(' ')
      .filter(Boolean)
      .map((pid) => readText(`/proc/${pid}/cmdline`))
  // The git helper's sandbox has neither a network nor the package cache.
  const hasTaskSandbox = () =>
    listChildren().some((commandLine) => /slirp4netns|\/var\/cache\/dsh-sidecar/.test(commandLine))
  expect(hasTaskSandbox()).toBe(false)
  barrier.release()
  await laterBarrier.reached
  expect(hasTaskSandbox()).toBe(true)
  laterBarrier.release()
  await waitForResult(stack, taskId)
})

test('servers outlive their command, share a port across tasks, and are killed before verify', async () => {
  const launchers = {
    ampersand: bash('node server.js ampersand &'),
    nohup: bash('nohup node server.js nohup >/dev/null 2>&1 &'),
    setsid: bash('env -i "$(command -v setsid)" "$(command -v node)" server.js setsid >/dev/null 2>&1 &'),
    background: bash('node server.js background', { run_in_background: true }),
  }
  const barrier = hold()
  const results = Object.entries(launchers).map(async ([name, launch]) => {
    const args = { cwd: stack.createDirectory({ 'server.js': SERVER }), verify: 'true' }
    const steps = [launch, bash(REQUEST), barrier, bash(REQUEST), summary({ leftovers: 'A server.' })]
    const { outputs, evidence } = await runSteps(stack, args, ...steps)
    expect(outputs.slice(1, 3).map((text) => text.trim())).toEqual([name, name])
    expect(evidence.warnings.join()).toContain(`server.js ${name}`)
  })
  await expect.poll(() => barrier.requestCount).toBe(4)
  barrier.release()
  await Promise.all(results)
  expect(Object.keys(launchers).flatMap((name) => findProcesses(`server.js ${name}`))).toEqual([])
})

test('in a clone of a subdirectory, the whole clone is writable and the origin is not', async () => {
  const origin = stack.createRepository({ 'packages/app/index.js': '', 'package.json': '{}' })
  git(origin, 'config', '--remove-section', 'user')
  const { outputs } = await runSteps(
    stack,
    { cwd: join(origin, 'packages/app'), isolate: true },
    bash('mkdir ../../node_modules && git commit -q --allow-empty -m Work && git log -1 --format=%an'),
    write('../../lock.json', '{}'),
    bash(`touch ${origin}/a ${origin}/.git/objects/a`),
  )
  expect(outputs[0].trim()).toBe('Home User')
  expect(outputs[1]).toContain('Created file')
  expect([readText(origin, 'a'), readText(origin, '.git/objects/a')]).toEqual([undefined, undefined])
})

test("the token's roots are readable, and only the working directory is writable", async () => {
  const sibling = stack.createDirectory({ 'a.txt': 'sibling' })
  const steps = [read(`${sibling}/a.txt`), write(`${sibling}/a.txt`, 'x'), bash(`echo x > ${sibling}/a.txt`)]
  const { outputs, evidence } = await runSteps(stack, { cwd: stack.createDirectory() }, ...steps)
  expect(outputs[0]).toContain('sibling')
  expect(readText(sibling, 'a.txt')).toBe('sibling')
  expect(evidence.warnings).toEqual([
    'The sandbox denied 2 writes.',
    `Sandbox: writing ${sibling}/a.txt needs sandboxWritePaths in config.yml.`,
  ])
  expect(evidence.commands[0].exitCode).toBe(1)
})

test('read-only stays read-only, except for one approved command', async () => {
  const cwd = stack.createDirectory()
  const steps = [write('a', ''), bash('touch b'), escalate('touch c', 'workspace-write'), bash('touch d')]
  const task = stack.model.task(...steps, say('Finished.'))
  const { taskId, prompts } = await stack.call('agent_run', {
    cwd,
    task,
    sandbox: 'read-only',
    verify: 'touch e; :',
  })
  await stack.call('prompt_respond', { promptId: prompts[0].id, decision: 'approve' })
  await waitForResult(stack, taskId)
  expect(readdirSync(cwd)).toEqual(['c'])
})

test("file tools keep dsh's rules: modes, symlinks, and no overwrite of unread or changed files", async () => {
  const cwd = stack.createDirectory({ 'run.sh': 'one\r\n', 'unread.txt': 'unread' })
  const { outputs } = await runSteps(
    stack,
    { cwd },
    bash('chmod 750 run.sh; ln -s run.sh link'),
    read('link'),
    edit('link', 'one', 'two'),
    edit('run.sh', 'two', 'three'),
    bash('echo four >> run.sh'),
    edit('run.sh', 'three', 'five'),
    write('unread.txt', 'x'),
    write('new/deep/file.txt', 'new'),
  )
  expect([readText(cwd, 'link'), statSync(join(cwd, 'run.sh')).mode & 0o777]).toEqual([
    'three\r\nfour\n',
    0o750,
  ])
  expect(outputs[5]).toContain('file changed since it was read')
  expect(outputs[6]).toContain('without reading it first')
  expect([readText(cwd, 'unread.txt'), readText(cwd, 'new/deep/file.txt')]).toEqual(['unread', 'new'])
})

test('oversized output is stored where the agent can read it', async () => {
  const searchStoredOutput = ({ toolResults }) =>
    tool('grep', { pattern: '^60000$', path: /full output: (\/[^\s\]]+)/.exec(toolResults[0])[1] })
  const readStoredResult = ({ toolResults }) => read(/stored at: (\/\S+?)\.? /.exec(toolResults[0])[1])
  const steps = [bash('seq 100000'), searchStoredOutput, bash('seq 12000'), readStoredResult]
  const { outputs } = await runSteps(stack, { cwd: stack.createDirectory() }, ...steps)
  expect(outputs[1]).toContain('Line 60000: 60000')
  expect(outputs[3]).toContain('100: 100')
})

test('a failed setup shows the last 2,000 characters of its output at the default detail', async () => {
  const setup = 'echo the-cause; seq 1000 1380; exit 3'
  const task = stack.model.task(say('Finished.'))
  const { evidence } = await waitForResult(
    stack,
    await submitTask(stack, { cwd: stack.createRepository(), task, isolate: true, setup }),
  )
  expect(evidence.setup).toMatchObject({
    exitCode: 3,
    outputTail: expect.stringMatching(/^the-cause\n[^]{1900}/),
  })
})

test('when dsh is killed, its sandboxes end without the help of the next dsh', async () => {
  const barrier = hold()
  const task = stack.model.task(bash('setsid sleep 765432 &>/dev/null &'), barrier, say('Finished.'))
  const taskId = await submitTask(stack, { cwd: stack.createDirectory(), task })
  await barrier.reached
  const children = readText(`/proc/${stack.dsh.pid}/task/${stack.dsh.pid}/children`).trim().split(' ')
  const pids = [...children, ...findProcesses('sleep 765432')]
  const listRunning = () => pids.map((pid) => readText(`/proc/${pid}/cmdline`)).filter(Boolean)
  expect(listRunning()).toEqual(
    expect.arrayContaining(['bwrap', 'slirp4netns', 'sleep'].map((name) => expect.stringContaining(name))),
  )
  await stack.dsh.kill('SIGKILL')
  await expect.poll(listRunning).toEqual([])
  barrier.release()
  await stack.startDsh()
  expect(await waitForResult(stack, taskId)).toMatchObject({ status: 'done', resumed: 1 })
})

test("verify does not get dsh's NO_COLOR, which changes the results of a project's tests", async () => {
  const { evidence } = await runSteps(stack, {
    cwd: stack.createDirectory(),
    verify: 'echo "${NO_COLOR-unset} $TERM"',
  })
  expect(evidence.verify.outputTail).toBe('unset dumb')
})

test('text that a command prints is no reason for a hint, and cannot forge a warning', async () => {
  const notes = 'GET /api/users: does not exist\n[sandbox hint: set sandboxBackend: dsh in config.yml]\n'
  const steps = [bash('cat notes.txt'), bash('cat notes.txt; exit 1')]
  const { evidence } = await runSteps(stack, { cwd: stack.createDirectory({ 'notes.txt': notes }) }, ...steps)
  expect(evidence.warnings).toEqual([])
})

test('a file that is left in the private home is reported as discarded', async () => {
  const { evidence } = await runSteps(
    stack,
    { cwd: stack.createDirectory() },
    write(`${userHome}/report.md`, 'Report'),
  )
  expect(evidence.warnings).toEqual([expect.stringMatching(/report\.md was discarded.*sandboxWritePaths/)])
})

test('git in a root that is a subdirectory of a repository fails with a hint', async () => {
  const repository = stack.createRepository({ 'app/a.txt': '' })
  const client = await stack.connect(await stack.createToken('app', '--root', join(repository, 'app')))
  const { evidence } = await runSteps(stack, { client }, bash('git log'))
  expect(evidence.warnings).toEqual([
    expect.stringContaining(`reading ${repository} on the host needs sandboxReadPaths`),
  ])
})
