import { existsSync, readdirSync, readFileSync, statSync, symlinkSync } from 'node:fs'
import { userInfo } from 'node:os'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { runProcess, runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { writeFiles } from '../../scripts/harness/system.ts'

const UNITS = ['dsh-sidecar-dsh.service', 'dsh-sidecar.service', 'dsh-sidecar.socket']
const SYSTEM_FLAGS = ['--system', '--run-as', userInfo().username]

/** Creates a home directory, with functions that run `dsh-sidecar service` and systemd-analyze in it. */
function createUser(homeName = 'sidecar') {
  const base = createTestDirectory()
  const [home, unitDirectory] = [join(base, homeName), join(base, '.config/systemd/user')]
  const env = { HOME: base, XDG_CONFIG_HOME: '', XDG_CACHE_HOME: '', SUDO_USER: '' }
  const runServiceCommand = (...args: string[]) =>
    runCli(home, ['service', ...args, ...(args.includes('--system') ? ['--dir', unitDirectory] : [])], env)
  const runSystemdAnalyze = (args: string[], overrides = {}) =>
    runProcess({
      command: 'systemd-analyze',
      args,
      cwd: unitDirectory,
      env: { PATH: process.env.PATH, HOME: base, XDG_RUNTIME_DIR: base, ...overrides },
    })
  return {
    base,
    home,
    unitDirectory,
    runServiceCommand,
    runSystemdAnalyze,
    readUnit: (name: string) => readFileSync(join(unitDirectory, name), 'utf8'),
  }
}

test.for([
  ['user', [], ['--user']],
  ['system', SYSTEM_FLAGS, []],
] as const)('the %s units verify without a warning', async ([, flags, scope]) => {
  const { base, unitDirectory, runServiceCommand, runSystemdAnalyze } = createUser()
  const key = join(writeFiles(base, { key: 'secret' }), 'key')
  const credentials = ['--credential', `DEEPSEEK_API_KEY=${key}`, '--credential', `queuePersistKey=${key}`]
  expect(await runServiceCommand('install', '--dsh', ...credentials, ...flags)).toMatchObject({
    code: 0,
    stderr: '',
  })
  expect(readdirSync(unitDirectory)).toEqual(UNITS)
  expect(await runSystemdAnalyze([...scope, 'verify', ...UNITS.map((name) => `./${name}`)])).toEqual({
    code: 0,
    stdout: '',
    stderr: '',
  })
  // The install creates the default root, because the hardened daemon cannot.
  expect(statSync(join(base, 'dsh-work')).isDirectory()).toBe(true)
})

test.for([
  ['system', SYSTEM_FLAGS, ['Wants=network-online.target', 'After=network-online.target']],
  ['user', [], []],
] as const)(
  'the %s services have the network dependencies that their manager supports',
  async ([, flags, expectedLines]) => {
    const { runServiceCommand, readUnit } = createUser()
    await runServiceCommand('install', '--dsh', ...flags)
    for (const name of UNITS.filter((unit) => unit.endsWith('.service')))
      expect(readUnit(name).match(/^\w+=network.*/gm) ?? []).toEqual(expectedLines)
  },
)

test("the daemon's system unit scores at most 3.0", async () => {
  const { runServiceCommand, runSystemdAnalyze } = createUser()
  await runServiceCommand('install', ...SYSTEM_FLAGS)
  const { stdout } = await runSystemdAnalyze(['security', '--offline=true', './dsh-sidecar.service'])
  expect(
    Number(/Overall exposure level for dsh-sidecar.service: ([\d.]+)/.exec(stdout)?.[1]),
  ).toBeLessThanOrEqual(3)
})

test('each secret goes only to the service that needs it, and neither service needs the other', async () => {
  const { base, home, runServiceCommand, readUnit } = createUser()
  writeFiles(base, { key: 'secret' })
  writeFiles(home, { 'config.yml': 'webhooks: [{url: "http://127.0.0.1:1", secretFile: hook}]' })
  await runServiceCommand(
    'install',
    '--dsh',
    '--credential',
    'DEEPSEEK_API_KEY=~/key',
    '--credential',
    'hook=~/key',
  )
  const [dsh = '', daemon = ''] = UNITS.map(readUnit)
  expect(dsh.match(/^LoadCredential=.*/gm)).toEqual([`LoadCredential=DEEPSEEK_API_KEY:${base}/key`])
  expect(daemon.match(/^LoadCredential=.*/gm)).toEqual([`LoadCredential=hook:${base}/key`])
  expect((dsh + daemon).match(/^(Requires|Wants|BindsTo|PartOf)=.*/gm)).toEqual([
    'Requires=dsh-sidecar.socket',
  ])
})

test('restarts never reach the start limit, startup failures are logged as errors, and agents cannot reach the user manager', async () => {
  const { runServiceCommand, runSystemdAnalyze, readUnit } = createUser()
  await runServiceCommand('install', '--dsh', ...SYSTEM_FLAGS)
  const daemon = readUnit('dsh-sidecar.service')
  const getNumericValue = (key: string) => Number(new RegExp(`^${key}=(.*)`, 'm').exec(daemon)?.[1])
  expect(getNumericValue('StartLimitIntervalSec') / getNumericValue('RestartSec') + 1).toBeLessThan(
    getNumericValue('StartLimitBurst'),
  )

  expect(daemon).toContain('\nSyslogLevel=err\n')
  const { stdout } = await runSystemdAnalyze(['verify', './dsh-sidecar-dsh.service'], {
    SYSTEMD_LOG_LEVEL: 'debug',
  })
  expect(stdout).toContain('InaccessiblePaths: -/run/user')
})

test('an install without --dsh fails if a dsh unit is already installed', async () => {
  const { runServiceCommand, readUnit } = createUser()
  await runServiceCommand('install', '--dsh', '--port', '9001')
  expect(await runServiceCommand('install')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('Pass --dsh'),
  })
  expect(readUnit('dsh-sidecar.socket')).toContain(':9001')
})

test("special characters in paths round-trip through systemd's parser", async () => {
  const specialCharacters = `a "b" 'c' %h $HOME \\n; 项`
  const { base, home, runServiceCommand, runSystemdAnalyze } = createUser(specialCharacters)
  const root = writeFiles(join(base, `root ${specialCharacters}`), {})
  writeFiles(home, { 'config.yml': 'listenSocket: /run/a b%n.sock' })
  expect(await runServiceCommand('install', '--root', root, ...SYSTEM_FLAGS)).toMatchObject({ code: 0 })

  const { stdout } = await runSystemdAnalyze(['verify', './dsh-sidecar.service', './dsh-sidecar.socket'], {
    SYSTEMD_LOG_LEVEL: 'debug',
  })
  const outputLines = stdout.split('\n').map((line) => line.trim())
  expect(outputLines).toContain(`Environment: DSH_SIDECAR_HOME=${home}`)
  expect(outputLines).toContain('ListenStream: /run/a b%n.sock')
  expect(outputLines).toContain(`ReadWritePaths: ${home} -${base}/.cache/dsh-sidecar/compiled`)
  // systemd prints a command with shell quoting.
  const commandLine = outputLines.find((line) => line.includes(' serve '))
  expect(commandLine).toContain(` serve --quiet "--root=${root.replace(/["\\$]/g, '\\$&')}"`)
})

test('each environment variable that the units do not inherit is reported with a fix', async () => {
  const { base, home } = createUser()
  const env = {
    HOME: writeFiles(base, { key: 'secret' }),
    DEEPSEEK_API_KEY: 'k',
    DEEPSEEK_BASE_URL: 'u',
    DSH_SIDECAR_MAX_QUEUE: '5',
  }
  const flags = ['--print', '--dsh', '--credential', 'DEEPSEEK_API_KEY=~/key']
  const { stderr } = await runCli(home, ['service', 'install', ...flags], env)
  expect(stderr.trimEnd().split('\n')).toEqual([
    expect.stringMatching(/DSH_SIDECAR_MAX_QUEUE. Set maxQueue in .*config.yml/),
    expect.stringMatching(/inherit DEEPSEEK_BASE_URL. .*systemctl --user edit dsh-sidecar-dsh/),
  ])
})

test('--print writes nothing, and the socket follows the config', async () => {
  const { base, home, runServiceCommand } = createUser()
  writeFiles(home, { 'config.yml': 'host: "::1"\r\nport: "9001"\r\n' })
  const { stdout } = await runServiceCommand('install', '--print')
  expect(stdout).toContain('\nListenStream=[::1]:9001\n')
  expect([base, home].map((directory) => readdirSync(directory).filter((name) => name !== '.cache'))).toEqual(
    [['sidecar'], ['config.yml']],
  )
})

test('remove deletes the units and their symlinks, and keeps state and unmanaged units', async () => {
  const { home, unitDirectory, runServiceCommand, readUnit } = createUser()
  await runServiceCommand('install', '--dsh')
  const wantsDirectory = writeFiles(join(unitDirectory, 'sockets.target.wants'), {})
  symlinkSync(join(unitDirectory, 'dsh-sidecar.socket'), join(wantsDirectory, 'dsh-sidecar.socket'))
  expect((await runServiceCommand('remove')).stdout).toContain('systemctl --user stop dsh-sidecar.socket')
  expect(readdirSync(unitDirectory, { recursive: true })).toEqual(['sockets.target.wants'])
  expect(existsSync(home)).toBe(true)

  writeFiles(unitDirectory, { 'dsh-sidecar.service': 'mine' })
  for (const action of ['install', 'remove'])
    expect(await runServiceCommand(action)).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('was not modified'),
    })
  expect([readUnit('dsh-sidecar.service'), existsSync(join(unitDirectory, 'dsh-sidecar.socket'))]).toEqual([
    'mine',
    false,
  ])
})

test.for([
  [['--host', '0.0.0.0', '--print'], 'Plain HTTP on 0.0.0.0'],
  [['--port', '0'], 'needs a fixed port'],
  [['--root', '/var/tmp\nExecStartPre=/bin/false'], 'has a control character'],
  [['--root', '~/absent'], 'does not exist'],
  [['--credential', 'DEEPSEEK_API_KEY=sk-private'], 'names no file'],
  [['--credential', 'sk-private'], 'takes NAME=FILE'],
  [
    ['--credential', 'queuepersistkey=/dev/null'],
    'Name it DEEPSEEK_API_KEY, authToken, authTokens, queuePersistKey',
  ],
  [['--credential', 'DEEPSEEK_API_KEY=/dev/null'], 'Add --dsh'],
  [['--run-as', 'nobody'], 'Add --system'],
  [['--system', '--run-as', 'no such user'], 'There is no user'],
] as const)('install %j fails with a one-line error', async ([flags, expectedMessage]) => {
  const { unitDirectory, runServiceCommand } = createUser()
  const { code, stderr } = await runServiceCommand('install', ...flags)
  expect([code, stderr.trimEnd().split('\n')]).toEqual([1, [expect.stringContaining(expectedMessage)]])
  expect(stderr).not.toContain('sk-private')
  expect(existsSync(unitDirectory)).toBe(false)
})
