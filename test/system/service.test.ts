// Emulates systemd's handling of the units with its command-line tools, because systemd is not PID 1 here.
import { execFileSync } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync, statSync } from 'node:fs'
import { get } from 'node:http'
import { userInfo } from 'node:os'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { EXIT_WITH_PARENT_FLAGS } from '../../daemon/utils/package.ts'
import { ManagedProcess } from '../../scripts/harness/child.ts'
import { buildCliLaunch } from '../../scripts/harness/cli.ts'
import { createTestDirectory, createTestStack } from '../support/fixtures.ts'
import { summary, write } from '../../scripts/harness/model.ts'
import type { Stack } from '../../scripts/harness/stack.ts'
import { waitUntil, writeFiles } from '../../scripts/harness/system.ts'
import { createTestReceiver } from '../webhooks/receiver.ts'

/** Installs the system units for `stack`, and returns a unit file parser. The test paths need no quoting. */
async function installUnits(stack: Stack) {
  const unitDirectory = createTestDirectory()
  const flags = ['--system', '--run-as', userInfo().username, '--dsh', '--dir', unitDirectory]
  expect(await stack.cli('service', 'install', ...flags)).toMatchObject({ code: 0 })
  return (name: string) => {
    const text = readFileSync(join(unitDirectory, name), 'utf8')
    const getValues = (key: string) =>
      [...text.matchAll(new RegExp(`^${key}=(.*)`, 'gm'))].map(([, value = '']) => value)
    const [command = '', ...args] = getValues('ExecStart').join().slice(1).split(' ')
    const env = Object.fromEntries(
      getValues('Environment').map((pair) => pair.replaceAll('"', '').split('=')),
    )
    return {
      getValues,
      command,
      args,
      cwd: '/',
      env: { PATH: '/usr/bin:/bin', HOME: process.env.HOME, ...env },
    }
  }
}

function spawnTestProcess(name: string, launch) {
  const child = new ManagedProcess(name)
  child.spawn(launch)
  onTestFinished(() => child.stop())
  return child
}

/** Creates an sd_notify socket, whose process logs each received message. */
async function createNotifySocket() {
  const path = join(createTestDirectory(), 'notify')
  const args = ['--datagram', '--listen', path, 'sh', '-c', 'exec cat <&3']
  const listener = spawnTestProcess('the notify socket', {
    command: 'systemd-socket-activate',
    args,
    cwd: '/',
  })
  await listener.waitUntil(() => listener.log.includes('Listening'), 'it listened')
  return { path, countMessages: (message: string) => listener.log.split(message).length - 1 }
}

const runTask = (stack: Stack, cwd = stack.createRepository()) =>
  stack.call('agent_run', { task: stack.model.task(write('a.txt', 'a'), summary()), cwd })
const EXPECTED_RESULT = { status: 'done', evidence: { files: [{ path: 'a.txt' }] } }

test('under socket activation, restarts during steady load reject no connection', async () => {
  const stack = await createTestStack()
  const readUnit = await installUnits(stack)
  const [{ command, args, env }, notifySocket] = [readUnit('dsh-sidecar.service'), await createNotifySocket()]
  await stack.daemon.stop()

  // The loop keeps the socket open and restarts the daemon, as the service manager does.
  const restartLoop = `trap 'kill $!; wait; exit' TERM; while :; do sh -c 'LISTEN_PID=$$ exec "$@"' sh "$@" & wait $!; done`
  const envFlags = Object.entries({ ...env, NOTIFY_SOCKET: notifySocket.path }).map(
    ([name, value]) => `--setenv=${name}=${value}`,
  )
  const listenFlag = `--listen=${readUnit('dsh-sidecar.socket').getValues('ListenStream').join()}`
  const manager = spawnTestProcess('the manager', {
    command: 'systemd-socket-activate',
    args: [listenFlag, ...envFlags, 'sh', '-c', restartLoop, 'sh', command, ...args],
    cwd: '/',
  })
  await manager.waitUntil(() => manager.log.includes('Listening'), 'it listened')

  let outcomes: (number | string)[] = []
  let isLoading = true
  const loadWorkers = Array.from({ length: 4 }, async () => {
    while (isLoading) {
      const request = get(new URL('/healthz', stack.endpoint), { agent: false })
      const outcome = await once(request, 'response').then(
        ([response]) => response.resume().statusCode,
        (error) => error.code,
      )
      outcomes.push(outcome)
    }
  })
  onTestFinished(() => void (isLoading = false))
  const restartDaemon = async (signal: NodeJS.Signals) => {
    const startCount = notifySocket.countMessages('READY=1')
    process.kill((await stack.call('dsh_status')).pid, signal)
    await waitUntil(() => notifySocket.countMessages('READY=1') > startCount)
    const outcomeCount = outcomes.length
    await waitUntil(() => outcomes.length > outcomeCount + 100)
  }

  await waitUntil(() => notifySocket.countMessages('READY=1') === 1)
  for (let round = 0; round < 3; round++) await restartDaemon('SIGTERM')
  expect(new Set(outcomes)).toEqual(new Set([200]))

  // SIGKILL resets the connections that the daemon had accepted, at most one per client.
  outcomes = []
  await restartDaemon('SIGKILL')
  isLoading = false
  await Promise.all(loadWorkers)
  const failures = outcomes.filter((outcome) => outcome !== 200)
  expect(failures.filter((code) => code !== 'ECONNRESET')).toEqual([])
  expect(failures.length).toBeLessThanOrEqual(loadWorkers.length)
  expect(await runTask(stack)).toMatchObject(EXPECTED_RESULT)
})

test("the daemon reports readiness, notifies the watchdog, and logs in the journal's format", async () => {
  const [home, notifySocket] = [createTestDirectory(), await createNotifySocket()]
  const journal = join(writeFiles(createTestDirectory(), { journal: '' }), 'journal')
  const { dev, ino } = statSync(journal)
  const env = { NOTIFY_SOCKET: notifySocket.path, WATCHDOG_USEC: '300000', JOURNAL_STREAM: `${dev}:${ino}` }
  const launch = buildCliLaunch(home, ['serve', '--port', '0', '--root', createTestDirectory()], env)
  const args = ['-c', `exec "$@" 2>>${journal}`, 'sh', launch.command, ...launch.args]
  const daemon = spawnTestProcess('the daemon', { ...launch, command: 'sh', args })
  // Each message is sent by a separate process, so their order is undefined.
  await daemon.waitUntil(
    () => notifySocket.countMessages('WATCHDOG=1') >= 3 && notifySocket.countMessages('READY=1'),
    'it notified the watchdog',
  )
  expect([
    notifySocket.countMessages('READY=1'),
    notifySocket.countMessages('STATUS=Serving http://127.0.0.1:'),
  ]).toEqual([1, 1])

  daemon.sendSignal('SIGHUP')
  const line = await waitUntil(() => /^.*config reloaded.*$/m.exec(readFileSync(journal, 'utf8'))?.[0])
  expect(line).toMatch(/^<6>/)
  expect(line).not.toContain('"time"')
})

test("dsh's unit runs only dsh, with the API key from a credential", async () => {
  const stack = await createTestStack({ dsh: false })
  const { command, args, cwd, env } = (await installUnits(stack))('dsh-sidecar-dsh.service')
  const { DEEPSEEK_API_KEY: _, ...model } = stack.model.env
  const CREDENTIALS_DIRECTORY = writeFiles(createTestDirectory(), { DEEPSEEK_API_KEY: 'key-from-systemd\n' })
  stack.dsh.spawn({ command, args, cwd, env: { ...env, ...model, CREDENTIALS_DIRECTORY } })
  await stack.waitUntilReady()
  expect(await runTask(stack)).toMatchObject(EXPECTED_RESULT)
  expect(stack.model.requests[0]?.headers.authorization).toBe('Bearer key-from-systemd')
  expect((await stack.call('dsh_status')).host.pid).toBe(stack.dsh.pid)
})

test('the daemon needs no path and no system call that its unit denies', async () => {
  const [receiver, notifySocket] = [await createTestReceiver(), await createNotifySocket()]
  await receiver.listen()
  const tmpDirectory = createTestDirectory('/tmp')
  const stack = await createTestStack({ config: { webhooks: [{ url: receiver.url, secret: 'secret' }] } })
  stack.daemon.configure({ workspaceRoots: [stack.root, tmpDirectory] })
  const { command, args, env, getValues } = (await installUnits(stack))('dsh-sidecar.service')
  await stack.daemon.stop()

  const trace = join(stack.home, 'trace')
  const writable = getValues('ReadWritePaths')
    .join()
    .split(' ')
    .map((path) => path.replace(/^-/, ''))
  const mounts = [
    '--ro-bind',
    '/',
    '/',
    '--dev',
    '/dev',
    ...writable.flatMap((path) => ['--bind', path, path]),
  ]
  // Uses a non-root uid, because under root SQLite calls fchown on its files.
  const userFlags = ['--unshare-user', '--uid', '1000', '--gid', '1000']
  stack.daemon.spawn({
    command: 'bwrap',
    args: [...mounts, ...userFlags, 'strace', '-f', '-o', trace, command, ...EXIT_WITH_PARENT_FLAGS, ...args],
    cwd: '/',
    env: { ...env, NOTIFY_SOCKET: notifySocket.path },
  })
  await stack.waitUntilReady()
  for (const cwd of [stack.createRepository(), tmpDirectory]) {
    const result = await runTask(stack, cwd)
    expect(result).toMatchObject(EXPECTED_RESULT)
    await receiver.waitForEvent('task.finished', result.taskId)
    await stack.call('task_revert', { taskId: result.taskId })
  }
  await stack.fetch('/metrics', { headers: { authorization: `Bearer ${stack.token}` } })
  process.kill((await stack.call('dsh_status')).pid, 'SIGTERM')
  expect(await stack.daemon.exited).toBe(0)

  const traceOutput = readFileSync(trace, 'utf8')
  const [allowed = [], denied = []] = getValues('SystemCallFilter').map((sets) =>
    listSyscalls(sets.replace('~', '').split(' ')),
  )
  const usedSyscalls = new Set([...traceOutput.matchAll(/^\d+ +(\w+)\(/gm)].map(([, name = '']) => name))
  expect(usedSyscalls).toContain('fsync')
  expect([...usedSyscalls].filter((name) => !allowed.includes(name) || denied.includes(name))).toEqual([])
  expect(traceOutput.match(/^.*EROFS.*$/gm)).toBeNull()
  const families = new Set(
    [...traceOutput.matchAll(/socket(?:pair)?\((AF_\w+)/g)].map(([, family]) => family),
  )
  expect(getValues('RestrictAddressFamilies').join().split(' ')).toEqual(
    expect.arrayContaining([...families]),
  )
})

/** Expands systemd's system call `sets` recursively. */
function listSyscalls(sets: string[]): string[] {
  return sets.flatMap((set) => {
    const listing = execFileSync('systemd-analyze', ['syscall-filter', set], {
      encoding: 'utf8',
      stdio: 'pipe',
    })
    const members = listing.match(/(?<=^ +)[@\w-]+$/gm) ?? []
    return members.flatMap((member) => (member.startsWith('@') ? listSyscalls([member]) : member))
  })
}
