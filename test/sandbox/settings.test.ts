import { readdirSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { afterEach, describe, expect, onTestFinished, test } from 'vitest'
import { runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { bash, hold, read, say, write } from '../../scripts/harness/model.ts'
import { findProcesses, writeFiles } from '../../scripts/harness/system.ts'
import { readText } from '../support/tasks.ts'
import { readPort, runSteps, startCanaryServer } from './support.ts'

describe('with a running daemon', () => {
  const stack = useStack({ dsh: { env: { REGISTRY_TOKEN: 'for-setup', DATABASE_URL: 'for-all' } } })
  const runCommand = async (command, args = {}) =>
    runSteps(stack, { cwd: stack.createDirectory(), ...args }, bash(command))
  let changedKeys = []
  const reloadSettings = async (settings) => {
    changedKeys.push(...Object.keys(settings))
    return (await stack.daemon.reload(settings))()
  }
  afterEach(async () => {
    await stack.daemon.reload(Object.fromEntries(changedKeys.map((key) => [key, undefined])))
    changedKeys = []
  })
  async function listenOnHost() {
    const server = await startCanaryServer({ host: '127.0.0.1', port: 0 })
    onTestFinished(() => void server.close())
    return server.address().port
  }

  test.each(['outbound', 'none'])(
    'with %s, sandboxHostPorts allows one port, which the denial hint names',
    async (mode) => {
      const [port, otherPort] = [await listenOnHost(), await listenOnHost()]
      await reloadSettings({ sandboxNetwork: mode })
      const denied = await runCommand(readPort(port))
      expect(denied.outputs[0]).toContain(`sandboxHostPorts: [${port}]`)
      expect(denied.evidence.warnings).toEqual([expect.stringContaining(`sandboxHostPorts: [${port}]`)])

      await reloadSettings({ sandboxHostPorts: [port] })
      const { outputs, evidence } = await runCommand(readPort(otherPort), {
        verify: readPort(port, 'localhost'),
      })
      expect(outputs[0]).toContain('Connection refused')
      expect(evidence.verify).toMatchObject({ passed: true, outputTail: 'canary' })
    },
  )

  test("sandboxNetwork: none has no route, and host has the host's ports", async () => {
    await reloadSettings({ sandboxNetwork: 'none' })
    const { outputs } = await runCommand('PATH=$PATH:/usr/sbin; ip route get 198.51.100.1')
    expect(outputs[0]).toMatch(/Network is unreachable[^]*sandboxNetwork: outbound/)
    await reloadSettings({ sandboxNetwork: 'host' })
    expect((await runCommand(readPort(await listenOnHost()))).outputs[0].trim()).toBe('canary')
  })

  test('sandboxReadPaths and sandboxWritePaths allow paths, which the denial hint names', async () => {
    const [readable, writable] = [
      writeFiles(createTestDirectory(), { 'a.txt': 'shared data' }),
      createTestDirectory(),
    ]
    const steps = [
      read(`${readable}/a.txt`),
      write(`${writable}/b`, 'b'),
      bash(`cp ${readable}/a.txt ${writable}`),
    ]
    expect((await runSteps(stack, { cwd: stack.createDirectory() }, ...steps)).evidence.warnings).toEqual([
      `Sandbox: reading ${readable}/a.txt on the host needs sandboxReadPaths in config.yml.`,
    ])
    expect(readdirSync(writable)).toEqual([])

    await reloadSettings({ sandboxReadPaths: [`${readable}/`], sandboxWritePaths: [writable] })
    await runSteps(stack, { cwd: stack.createDirectory() }, ...steps, bash(`touch ${readable}/c`))
    await runCommand(`touch ${writable}/d`, { sandbox: 'read-only' })
    expect([readdirSync(readable), readdirSync(writable)]).toEqual([['a.txt'], ['a.txt', 'b']])
    expect(readText(writable, 'a.txt')).toBe('shared data')
  })

  test('an entry of sandboxReadPaths that an agent has made a symlink is not followed', async () => {
    const [secretDirectory, link] = [
      writeFiles(createTestDirectory(), { 'a.txt': 'secret' }),
      join(stack.createDirectory(), 'data'),
    ]
    symlinkSync(secretDirectory, link)
    await reloadSettings({ sandboxReadPaths: [link] })
    expect((await runCommand(`cat ${link}/a.txt`)).outputs[0]).toContain('No such file')
  })

  test('sandboxEnv is passed to every command, and sandboxSetupEnv only to setup', async () => {
    expect((await runCommand('set -u; echo $DATABASE_URL')).evidence.warnings).toEqual([
      'Sandbox: the variable DATABASE_URL needs sandboxEnv: [DATABASE_URL] in config.yml.',
    ])
    await reloadSettings({ sandboxEnv: ['DATABASE_URL'], sandboxSetupEnv: ['REGISTRY_TOKEN'] })
    const printCommand = 'echo "$DATABASE_URL,$REGISTRY_TOKEN"'
    const args = { isolate: true, setup: `${printCommand} > from-setup`, verify: printCommand }
    const { outputs, evidence } = await runCommand(`cat from-setup; ${printCommand}`, args)
    expect([outputs[0].trim(), evidence.verify.outputTail]).toEqual([
      'for-all,for-setup\nfor-all,',
      'for-all,',
    ])
  })

  const OVER_LIMIT_COMMANDS = [
    ['maxTaskProcesses', 20, 'for i in {1..40}; do sleep 987654 & done; wait'],
    ['maxTaskMemoryBytes', 2 ** 26, 'node -e "a = Buffer.alloc(2 ** 27, 1); setInterval(() => {}, 987654)"'],
    ['maxTaskMemoryBytes', 2 ** 26, 'head -c 70M /dev/zero > /dev/shm/a; sleep 987654'],
  ]
  test.each(OVER_LIMIT_COMMANDS)(
    '%s: %d stops the task that runs `%s`, and no other',
    async (key, limit, command) => {
      await reloadSettings({ [key]: limit })
      const barrier = hold()
      const unaffectedTask = runSteps(
        stack,
        { cwd: stack.createDirectory() },
        bash('echo kept > /tmp/a'),
        barrier,
        bash('cat /tmp/a'),
      )
      await barrier.reached
      const error = expect.stringMatching(new RegExp(`limit of ${limit} .*\\(${key}\\)`))
      const agentResult = await runSteps(
        stack,
        { cwd: stack.createDirectory() },
        bash(command),
        hold(),
        say('Unreachable.'),
      )
      expect(agentResult).toMatchObject({ status: 'error', errorCode: 'resource_limit_exceeded', error })
      expect(await runCommand('true', { verify: command })).toMatchObject({ status: 'error', error })
      expect(await runCommand('true', { isolate: true, setup: command })).toMatchObject({
        status: 'error',
        error,
      })
      expect(findProcesses('987654')).toEqual([])
      barrier.release()
      expect(await unaffectedTask).toMatchObject({ status: 'done', outputs: [expect.anything(), 'kept\n'] })
    },
  )

  test("a token's package cache persists across tasks, is not shared, and is cleared above maxPackageCacheBytes", async () => {
    const listCache = async (args?) => (await runCommand('ls ~/.npm/', args)).outputs[0].trim()
    await runCommand('head -c 2M /dev/zero > ~/.npm/download')
    expect(await listCache()).toBe('download')
    expect(await listCache({ client: await stack.connect(await stack.createToken()) })).toBe('(no output)')
    await reloadSettings({ maxPackageCacheBytes: 2 ** 20 })
    await expect.poll(() => listCache()).toBe('(no output)')
    const cacheDirectory = join(stack.home, 'sandboxes/caches')
    await expect.poll(() => readdirSync(cacheDirectory, { recursive: true }).join()).not.toContain('download')
  })

  test("with sandboxBackend: dsh, dsh's sandbox confines writes only, and orphaned processes are killed", async () => {
    await reloadSettings({ sandboxBackend: 'dsh' })
    const directory = writeFiles(createTestDirectory(), { 'a.txt': 'readable' })
    const { outputs } = await runCommand(
      `cat ${directory}/a.txt; touch ${directory}/b; sleep 876543 &>/dev/null &`,
    )
    expect(outputs[0]).toMatch(/^readable[^]*Read-only file system/)
    expect(findProcesses('sleep 876543')).toEqual([])
  })

  test("a reload that would let agents write the sidecar's home is rejected", async () => {
    expect(await reloadSettings({ sandboxWritePaths: [stack.base] })).toMatch(/Not reloaded.*overlaps/)
  })
})

test.each([
  ['sandboxBackend: dsh', '/tmp', {}, /is under \/tmp.*Set DSH_SIDECAR_HOME/],
  ['sandboxBackend: dsh', '/var/tmp', { XDG_CACHE_HOME: '/tmp' }, /is under \/tmp.*Set XDG_CACHE_HOME/],
  ['sandboxWritePaths: [/var/tmp]', '/var/tmp', {}, /in sandboxWritePaths overlaps/],
  ['sandboxReadPaths: [~/no-such-directory]', '/var/tmp', {}, /in sandboxReadPaths does not exist/],
  ['sandboxWritePaths: [/etc/passwd]', '/var/tmp', {}, /in sandboxWritePaths is a file/],
  ['sandboxEnv: [A=b]', '/var/tmp', {}, /must be the name of a variable/],
])('serve and doctor reject `%s` with a home in %s and %j', async (config, parent, env, message) => {
  const home = writeFiles(createTestDirectory(parent), {
    'config.yml': `${config}\nworkspaceRoots: [${createTestDirectory()}]`,
  })
  expect(await runCli(home, ['serve'], env)).toMatchObject({
    code: 78,
    stderr: expect.stringMatching(message),
  })
  const { findings } = JSON.parse((await runCli(home, ['doctor', '--json'], env)).stdout)
  const failures = findings
    .filter(({ level }) => level === 'fail')
    .map(({ message, fix }) => `${message} ${fix}`)
  expect(failures).toContainEqual(expect.stringMatching(message))
})
