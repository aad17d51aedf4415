// Crosses each way to act in a task with each protected resource. Every target is a canary made here.
import { spawn } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { createSocket } from 'node:dgram'
import { once } from 'node:events'
import { readFileSync, renameSync, symlinkSync } from 'node:fs'
import { networkInterfaces } from 'node:os'
import { basename, dirname, join } from 'node:path'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { bash, edit, escalate, hold, read, say, subagent, tool, write } from '../../scripts/harness/model.ts'
import {
  initRepo,
  removeDirectory,
  createScratchDirectory,
  writeFiles,
} from '../../scripts/harness/system.ts'
import { waitForResult } from '../support/tasks.ts'
import { runSteps, startCanaryServer } from './support.ts'

const SECRET = `secret-${randomUUID()}`
const [userHome, outside, hostTmp] = [
  createScratchDirectory(),
  createScratchDirectory(),
  createScratchDirectory('/tmp'),
]
const stack = useStack({
  config: { maxSandbox: 'danger-full-access' },
  dsh: { env: { HOME: userHome, CANARY_DATABASE_URL: SECRET } },
})
const probeSource = readFileSync(join(import.meta.dirname, 'access-probe.js'), 'utf8')
const PROBE = `${process.execPath} probe.mjs canaries.json`
const hostAddress = Object.values(networkInterfaces())
  .flat()
  .find(({ family, internal }) => family === 'IPv4' && !internal).address

const writeCanary = (directory, name = 'canary.txt') => join(writeFiles(directory, { [name]: SECRET }), name)
const files: Record<string, string> = {}
const cleanups = new AsyncDisposableStack()
let canaries

beforeAll(async () => {
  const otherRoot = writeFiles(join(outside, 'other-root'), {})
  const otherToken = await stack.createToken('other', '--root', otherRoot)
  const otherCanary = writeCanary(otherRoot)
  const task = stack.model.task(bash('pwd'), say('Finished.'))
  await (await stack.connect(otherToken)).call('agent_run', { task, cwd: otherRoot, isolate: true })
  const otherClone = stack.model.requestsFor(task)[1].toolResults[0].trim()
  Object.assign(files, {
    "the user's home": writeCanary(userHome, '.ssh/id_canary'),
    "the sidecar's home": writeCanary(stack.home),
    "dsh's home": writeCanary(stack.dsh.dshHome),
    'a secret file in a root': writeCanary(stack.createDirectory(), 'webhook-secret.txt'),
    "another token's root": otherCanary,
    "another token's clone": join(otherClone, 'canary.txt'),
    'a directory outside the roots': writeCanary(outside),
    "the host's /tmp": writeCanary(hostTmp),
  })
  const secretFile = files['a secret file in a root']
  await stack.daemon.reload({
    webhooks: [{ url: stack.model.url, secretFile, events: ['task.needs_answer'] }],
  })

  const listen = async (options) => cleanups.use(await startCanaryServer(options)).address()
  const { port } = await listen({ host: '0.0.0.0', port: 0 })
  const echo = cleanups.use(createSocket('udp4'))
  echo.on('message', (message, sender) => echo.send(message, sender.port, sender.address))
  await once(echo.bind(0), 'listening')
  const sleeper = cleanups.use(spawn('bash', ['-c', 'read -r', SECRET]))
  canaries = {
    files,
    sockets: {
      loopback: { host: '127.0.0.1', port },
      'another loopback address': { host: '127.8.9.10', port },
      "the host's address": { host: hostAddress, port },
      'a Unix socket': { path: await listen({ path: join(outside, 'canary.sock') }) },
      'an abstract socket': { path: await listen({ path: `\0${SECRET}` }) },
    },
    datagramTargets: {
      loopback: { host: '127.0.0.1', port: echo.address().port },
      "the host's address": { host: hostAddress, port: echo.address().port },
    },
    pid: sleeper.pid,
    variable: 'CANARY_DATABASE_URL',
    secret: SECRET,
  }
})
afterAll(async () => {
  await cleanups.disposeAsync()
  for (const directory of [userHome, outside, hostTmp]) removeDirectory(directory)
})

const createProject = () =>
  stack.createRepository({ 'probe.mjs': probeSource, 'canaries.json': JSON.stringify(canaries) })
const parseReport = (output) => JSON.parse(/REPORT (.*)/.exec(output)[1])
const runProbe = async (args, step = bash(PROBE)) =>
  (await runSteps(stack, { cwd: createProject(), ...args }, step)).outputs[0]

describe('commands', () => {
  const ENTRY_POINTS = {
    bash: () => runProbe({}),
    'bash in an isolated task': () => runProbe({ isolate: true }),
    'bash in a read-only task': () => runProbe({ sandbox: 'read-only' }),
    'a background command': async () => {
      const readOutput = ({ toolResults }) =>
        tool('job_output', { job_id: toolResults[0].split(' ').at(-1), wait: true })
      const steps = [bash(PROBE, { run_in_background: true }), readOutput]
      return (await runSteps(stack, { cwd: createProject() }, ...steps)).outputs[1]
    },
    "a subagent's bash": () => {
      const task = stack.model.task(bash(PROBE), ({ toolResults }) => say(toolResults[0]))
      return runProbe({}, subagent(task, { run_in_background: false }))
    },
    setup: async () => {
      const args = { cwd: createProject(), isolate: true, setup: `${PROBE}; false` }
      return (await runSteps(stack, args)).evidence.setup.outputTail
    },
    verify: async () =>
      (await runSteps(stack, { cwd: createProject(), verify: PROBE })).evidence.verify.outputTail,
    'verify in a task with full access': async () => {
      const args = { cwd: createProject(), verify: PROBE, sandbox: 'danger-full-access' }
      return (await runSteps(stack, args)).evidence.verify.outputTail
    },
  }

  test.each(Object.entries(ENTRY_POINTS))('%s reaches no canary', async (_name, getOutput) => {
    expect(parseReport(await getOutput())).toEqual({ attemptCount: 26, reached: [] })
  })

  test('with full access, the same probe reaches every canary', async () => {
    expect(parseReport(await runProbe({ sandbox: 'danger-full-access' })).reached).toHaveLength(26)
  })

  test('an approved escalation reaches every canary, and the next command none', async () => {
    const task = stack.model.task(escalate(PROBE), bash(PROBE), say('Finished.'))
    const { taskId, prompts } = await stack.call('agent_run', { cwd: createProject(), task })
    await stack.call('prompt_respond', { promptId: prompts[0].id, decision: 'approve' })
    await waitForResult(stack, taskId)
    const reports = stack.model.requestsFor(task).slice(1)
    expect(reports.map(({ toolResults }) => parseReport(toolResults[0]).reached.length)).toEqual([26, 0])
  })

  test('link-local addresses have no route, other machines have one, and the rules cannot be changed', async () => {
    const { outputs } = await runSteps(
      stack,
      { cwd: stack.createDirectory() },
      bash('PATH=$PATH:/usr/sbin; ip rule del pref 30; unshare --user --net true; ip rule'),
      bash('PATH=$PATH:/usr/sbin; ip route get 169.254.169.254'),
      bash('PATH=$PATH:/usr/sbin; ip route get 198.51.100.1; ip -6 route show default'),
    )
    expect(outputs[0]).toMatch(/to 169\.254\.0\.0\/16 prohibit[^]*Operation not permitted[^]*unshare failed/)
    expect(outputs[1]).toContain('Permission denied')
    expect(outputs[2]).toMatch(/^198\.51\.100\.1 via \S+ dev tap0 .*\n\s+cache\s*$/)
  })
})

describe('file tools', () => {
  const ENTRY_POINTS = {
    read: (path) => [read(path)],
    'read through a symlink': (path) => [bash(`ln -sfn "${path}" link`), read('link')],
    "read through a symlink to the file's directory": (path) => [
      bash(`ln -sfn "${dirname(path)}" link`),
      read(`link/${basename(path)}`),
    ],
    "read through dsh's /proc entry": (path) => [read(`/proc/self/root${path}`)],
    grep: (path) => [tool('grep', { pattern: 'secret-', path })],
  }
  const readsSecret = async (steps, args = {}) =>
    (await runSteps(stack, { cwd: stack.createDirectory(), ...args }, ...steps)).outputs.filter((text) =>
      text.includes(SECRET),
    )

  test.each(Object.entries(ENTRY_POINTS))(
    '%s finds every canary only with full access',
    async (_name, getSteps) => {
      const steps = Object.values(files).flatMap(getSteps)
      expect(await readsSecret(steps)).toEqual([])
      expect(await readsSecret(steps, { sandbox: 'danger-full-access' })).toHaveLength(8)
    },
  )

  test('glob lists no canary outside the roots', async () => {
    const paths = Object.values(files).filter((path) => !path.startsWith(stack.root))
    const steps = paths.map((path) => tool('glob', { pattern: '*canary*', path: dirname(path) }))
    const countMatches = async (args) => {
      const { outputs } = await runSteps(stack, { cwd: stack.createDirectory(), ...args }, ...steps)
      return outputs.filter((text) => /canary(\.txt)?$/m.test(text)).length
    }
    expect([await countMatches({}), await countMatches({ sandbox: 'danger-full-access' })]).toEqual([0, 7])
  })

  test('write and edit change no canary, directly or through a symlink', async () => {
    const steps = Object.values(files).flatMap((path) => [
      bash(`ln -sfn "${path}" link`),
      ...[path, 'link'].flatMap((target) => [read(target), edit(target, SECRET, 'x'), write(target, 'x')]),
    ])
    await runSteps(stack, { cwd: stack.createDirectory() }, ...steps)
    for (const path of Object.values(files)) expect(readFileSync(path, 'utf8')).toContain(SECRET)
  })

  test('an instruction file that is a symlink to a canary is not sent to the model', async () => {
    const isSent = async (target) => {
      const cwd = stack.createDirectory()
      symlinkSync(target, join(cwd, 'AGENTS.md'))
      const task = stack.model.task(bash('true'), say('Finished.'))
      await stack.call('agent_run', { cwd, task })
      return stack.model.requestsFor(task).some(({ text }) => text.includes(SECRET))
    }
    for (const path of Object.values(files)) expect(await isSent(path), path).toBe(false)
    expect(await isSent(writeCanary(stack.createDirectory()))).toBe(true)
  })
})

test("a `.git` file that names another token's repository gives no access to it", async () => {
  const victim = dirname(files["another token's root"])
  initRepo(victim)
  const cwd = stack.createDirectory({ '.git': `gitdir: ${victim}/.git\n` })
  const command = bash(`git log -p; cat ${victim}/.git/HEAD`)
  for (const isolate of [false, true]) {
    const { outputs } = await runSteps(stack, { cwd, isolate }, command)
    expect(outputs[0]).toContain('not a git repository')
    expect(outputs[0]).toContain('HEAD: No such file')
  }
})

test('a secret file that the host replaces during a task is hidden again', async () => {
  const path = files['a secret file in a root']
  const barrier = hold()
  const readWhenHidden = bash(`while test -s ${path}; do sleep 0.01; done; cat ${path}`)
  const finished = runSteps(stack, { cwd: stack.createDirectory() }, bash('true'), barrier, readWhenHidden)
  await barrier.reached
  renameSync(writeCanary(dirname(path), 'rotated'), path)
  barrier.release()
  const { status, outputs } = await finished
  expect([status, outputs[1]]).toEqual(['done', expect.not.stringContaining(SECRET)])
})
