import { once } from 'node:events'
import { existsSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { createServer, type AddressInfo } from 'node:net'
import { join } from 'node:path'
import { afterAll, beforeAll, expect, onTestFailed, onTestFinished, test } from 'vitest'
import { copyPackage } from '../../daemon/runtime/package-copy.ts'
import { PACKAGE_DIR } from '../../daemon/utils/package.ts'
import { runProcess, runCli, type ProcessOutcome } from '../../scripts/harness/cli.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { bash, hold, Model, summary } from '../../scripts/harness/model.ts'
import { findFreePort, findProcesses, waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { readText } from '../support/tasks.ts'
import { UpProcess } from '../../scripts/harness/up.ts'

const model = new Model()
beforeAll(() => model.start())
afterAll(() => model.close())

function createUpProcess(): UpProcess {
  const up = new UpProcess(model)
  onTestFailed(() => console.error(up.log))
  onTestFinished(() => up.close())
  return up
}

async function occupyPort(): Promise<string> {
  const server = createServer()
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => void server.close())
  return String((server.address() as AddressInfo).port)
}

function expectStartupError({ code, stdout, stderr }: ProcessOutcome, expectedError: RegExp): void {
  expect(code).toBeGreaterThan(0)
  expect(stdout).toBe('')
  expect(stderr.trimEnd().split('\n')).toEqual([expect.stringMatching(expectedError)])
}

test('restarts a process that exits, does not restart a suspended dsh, and rejects a second up', async () => {
  const up = createUpProcess()
  up.configure({ heartbeatMs: 200 })
  await up.start()
  const client = await up.connect()
  const firstPids = await up.waitForPids(client)
  expect(up.log).toContain(up.root)
  expect(up.log).toMatch(/none yet; run: dsh-sidecar token create NAME/)
  expect(up.log).not.toMatch(/dshs_|No model key/)

  for (const pid of [firstPids.daemon, firstPids.dsh])
    expect(readFileSync(`/proc/${pid}/cmdline`, 'utf8')).toContain('\0--disable-sigusr1\0')

  expectStartupError(await runProcess(up.buildLaunch()), /already running/)

  process.kill(firstPids.dsh, 'SIGKILL')
  const secondPids = await up.waitForPids(client, firstPids.dsh)
  expect(secondPids.daemon).toBe(firstPids.daemon)

  // The client can reconnect only if the new daemon reuses the port assigned for `--port 0`.
  process.kill(firstPids.daemon, 'SIGKILL')
  const thirdPids = await up.waitForPids(client, firstPids.daemon)
  expect(thirdPids.dsh).toBe(secondPids.dsh)

  process.kill(thirdPids.dsh, 'SIGSTOP')
  await waitUntil(async () => (await client.call('dsh_status')).host.state === 'down')
  process.kill(thirdPids.dsh, 'SIGCONT')
  expect(await up.waitForPids(client)).toEqual(thirdPids)
  expect(await client.call('agent_run', { task: model.task(summary({ changes: 'none' })) })).toMatchObject({
    status: 'done',
  })
})

test('restarts both processes with the same version after the package is replaced', async () => {
  const up = createUpProcess()
  const installation = copyPackage(up.root)
  const launch = up.buildLaunch()
  up.spawn({ ...launch, args: launch.args.map((arg) => arg.replace(PACKAGE_DIR, installation)) })
  up.endpoint = await up.waitUntil(() => /Endpoint +(\S+)\n/.exec(up.log)?.[1] ?? '', 'the endpoint line')
  const client = await up.connect()
  const pids = Object.values(await up.waitForPids(client))

  rmSync(installation, { recursive: true })
  writeFiles(installation, { 'bin/dsh-sidecar.js': 'process.exit(1)', 'dist/plugin.js': 'process.exit(1)' })
  for (const pid of pids) process.kill(pid, 'SIGKILL')
  await up.waitForPids(client, ...pids)
  const task = model.task(bash('touch a'), summary())
  const cwd = writeFiles(join(up.root, 'project'), {})
  expect((await client.call('agent_run', { task, cwd })).evidence.files).toMatchObject([{ path: 'a' }])
  expect((await client.callError('agent_run', { task, cwd: installation })).error).toContain(
    'belongs to the sidecar',
  )
})

test.each([
  ['SIGINT', 0],
  ['SIGKILL', 'SIGKILL'],
] as const)(
  '%s leaves no process, and the running task resumes at the next start',
  async (signal, expectedExit) => {
    const up = await createUpProcess().start()
    const client = await up.connect()
    const sleepCommand = `sleep 600.${process.pid}`
    const task = model.task(bash(`echo once >> log; ${sleepCommand}`), summary({ changes: 'logged' }))
    const { taskId } = await client.call('task_inbox', { task })
    await waitUntil(() => readText(up.root, 'log'))

    expect(await up.kill(signal)).toBe(expectedExit)
    const findRemainingProcesses = () => [up.base, sleepCommand].flatMap(findProcesses)
    if (signal === 'SIGKILL') await waitUntil(() => findRemainingProcesses().length === 0)
    expect(findRemainingProcesses()).toEqual([])

    await up.start()
    const { results } = await (await up.connect(client.token)).call('task_wait', { taskId })
    expect(results).toMatchObject([{ status: 'done', changes: 'logged', resumed: 1 }])
    expect(readFileSync(join(up.root, 'log'), 'utf8')).toBe('once\n')
  },
)

test('reports a missing model key, and --web serves the UI', async () => {
  const port = await findFreePort()
  const up = await createUpProcess().start(['--web', String(port)], { DEEPSEEK_API_KEY: undefined })
  await up.waitForPids(await up.connect())
  expect(up.log).toMatch(/No model key is set.*DEEPSEEK_API_KEY/)
  await waitUntil(() => up.log.includes(`http://127.0.0.1:${port}`))
  expect(await (await fetch(`http://127.0.0.1:${port}`)).text()).toMatch(/<html/i)
})

test('accepts tasks while dsh cannot be installed, and exits when the daemon cannot restart', async () => {
  const up = createUpProcess()
  const invalidRegistryEnv = { npm_config_registry: model.url, npm_config_fetch_retries: '0' }
  await up.start([], { XDG_CACHE_HOME: createTestDirectory(), ...invalidRegistryEnv })
  await waitUntil(() => /Could not install dsh .*Starting again/.test(up.log))
  const client = await up.connect()
  expect(await client.call('task_inbox', { task: model.task(hold()) })).toMatchObject({ status: 'queued' })

  up.configure({ prot: 1 })
  process.kill((await client.call('dsh_status')).pid, 'SIGKILL')
  expect(await up.exited).toBe(78)
  expect(up.log).toMatch(/Bad config.*prot/)
})

test('the first start on a terminal prints a valid token and a human-readable log', async () => {
  const up = createUpProcess()
  const { command, args, cwd, env } = up.buildLaunch()
  const commandLine = [command, ...args].map((word) => `'${word}'`).join(' ')
  up.spawn({ command: 'script', args: ['-qefc', `exec ${commandLine}`, '/dev/null'], cwd, env })
  const token = await up.waitUntil(() => /dshs_\S{43}/.exec(up.log)?.[0], 'a token was printed')
  up.endpoint = String(/http:\S+/.exec(up.log))
  const { daemon } = await up.waitForPids(await up.connect(token))
  process.kill(daemon, 'SIGHUP')
  await waitUntil(() => /^\d\d:\d\d:\d\d info: config reloaded keys=\[\]/m.test(up.log))
  expect(up.log).not.toContain('{"level"')

  // Killing `script` closes the terminal.
  await up.kill()
  await waitUntil(() => findProcesses(up.base).length === 0)
})

test('a startup error is one line, and dsh is not started', async () => {
  const up = createUpProcess()
  expectStartupError(
    await runProcess(up.buildLaunch(['--port', await occupyPort()])),
    /port \d+|:\d+.*in use/i,
  )
  expectStartupError(
    await runProcess(up.buildLaunch(['--web', await occupyPort()])),
    /web UI cannot bind port/,
  )
  expectStartupError(await runProcess(up.buildLaunch(['--port', 'http'])), /A port is a number/)
  expectStartupError(
    await runProcess(up.buildLaunch(['--root', join(up.root, 'absent')])),
    /absent.* does not exist/,
  )
  expectStartupError(
    await runCli(join(up.base, 'x'.repeat(100)), ['up'], model.env),
    /socket path .* too long/,
  )

  expectStartupError(
    await runProcess(up.buildLaunch([], { https_proxy: 'ftp://proxy' })),
    /https_proxy is not/,
  )

  writeFileSync(join(up.home, 'config.yml'), 'maxConcurent: 2\n')
  expectStartupError(await runProcess(up.buildLaunch()), /maxConcurent.*maxConcurrent/)
  expect(existsSync(join(up.home, 'dsh'))).toBe(false)
})
