// Tests for connect, doctor and audit, which also work while the daemon is down.
import { chmodSync, existsSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { parse } from 'yaml'
import type { CheckContext } from '../../daemon/cli/doctor/finding.ts'
import { checkCertificates } from '../../daemon/cli/doctor/machine.ts'
import { checkConfig } from '../../daemon/cli/doctor/settings.ts'
import { checkWebUi } from '../../daemon/cli/doctor/security.ts'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { Config } from '../../daemon/config/schema.ts'
import { tools } from '../../daemon/tools/index.ts'
import { runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory, createTestStack, useStack } from '../support/fixtures.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { createCertificate } from '../system/tls.ts'

describe('connect', () => {
  const stack = useStack({ dsh: false })
  const extractSecret = (text: string) => /dshs_[\w-]+/.exec(text)?.[0] ?? ''
  const getDshStatus = async (secret: string) => (await stack.connect(secret)).call('dsh_status')

  test("prints only the configuration on stdout, and the token's permissions on stderr", async () => {
    const root = stack.createDirectory()
    const { stdout, stderr } = await stack.cli(
      'connect',
      'Hermes',
      '--root',
      root,
      '--max-sandbox',
      'read-only',
    )
    const secret = extractSecret(stdout)
    expect(parse(stdout)).toEqual({
      mcp_servers: {
        dsh: {
          url: `${stack.endpoint}?toolset=core&failures=result`,
          headers: { Authorization: `Bearer ${secret}` },
        },
      },
    })
    expect(stderr).toMatch(new RegExp(`work in ${root}\n.*up to read-only`))
    expect(stderr).not.toContain(secret)
    expect(await getDshStatus(secret)).toMatchObject({
      config: { workspaceRoots: [root], maxSandbox: 'read-only' },
    })
  })

  test('a second run keeps the first token valid and adds no permissions; --rotate replaces the secret', async () => {
    const firstSecret = extractSecret(
      (await stack.cli('connect', 'cursor', '--max-sandbox', 'read-only')).stdout,
    )
    const secondRun = await stack.cli('connect', 'cursor')
    expect(secondRun.stderr).toContain('The token "cursor" exists and is unchanged')
    expect(await getDshStatus(extractSecret(secondRun.stdout))).toMatchObject({
      token: { name: 'cursor-2' },
      config: { maxSandbox: 'read-only' },
    })
    expect(await getDshStatus(firstSecret)).toMatchObject({ token: { name: 'cursor' } })

    const rotatedSecret = extractSecret((await stack.cli('connect', 'cursor', '--rotate')).stdout)
    expect(await getDshStatus(rotatedSecret)).toMatchObject({ token: { name: 'cursor' } })
    await expect(getDshStatus(firstSecret)).rejects.toThrow('Unauthorized')
    expect(await stack.cli('connect', 'cursor', '--rotate', '--name', 'unknown')).toMatchObject({
      code: 1,
      stderr: expect.stringContaining('No token in use is named "unknown"'),
    })
  })

  test('with http disabled, creates no token and suggests --stdio, and the CLI still works', async () => {
    stack.daemon.configure({ http: false })
    await stack.restartDaemon()
    const [rejected, status] = await Promise.all([stack.cli('connect', 'codex'), stack.cli('status')])
    expect(rejected).toMatchObject({
      code: 1,
      stdout: '',
      stderr: expect.stringMatching(/`http` is false in .*config.yml.*--stdio/),
    })
    for (const text of [status.stdout, stack.daemon.log])
      expect(text).toMatch(/Endpoint +none, as `http` is false in .*config.yml/)

    await stack.daemon.stop()
    const { stdout } = await stack.cli('audit')
    expect(stdout).toMatch(/operator +token rotate +name=cursor\n/)
    expect(stdout).not.toContain('codex')
  })
})

test('without a running daemon, commands print a one-line error with the fix and create no home', async () => {
  const home = join(createTestDirectory(), 'mistyped')
  const outcomes = await Promise.all([['status'], ['stdio'], ['run', 'x']].map((args) => runCli(home, args)))
  for (const outcome of outcomes) {
    expect(outcome).toEqual({
      code: 1,
      stdout: '',
      stderr: expect.stringMatching(/^dsh-sidecar: The daemon is not running .*`dsh-sidecar up`.*\n$/),
    })
  }
  expect(existsSync(home)).toBe(false)
})

test('doctor reports each problem and its fix while the daemon is down, and prints no secret', async () => {
  const home = createTestDirectory('/tmp')
  const invalidHome = createTestDirectory()
  const config = {
    authToken: 'hunter2',
    authTokens: ['sha256:00'],
    webhooks: [{ url: 'http://127.0.0.1:1', secret: 'hunter2' }],
    workspaceRoots: ['/absent'],
    tlsCert: 'a.pem',
    tlsKey: 'a.key',
    sandboxBackend: 'dsh',
  }
  writeFileSync(join(home, 'config.yml'), JSON.stringify(config))
  writeFileSync(join(invalidHome, 'config.yml'), 'prot: 1')
  chmodSync(invalidHome, 0o777)
  const outcomes = await Promise.all([
    runCli(home, ['doctor', '--json'], {
      PATH: '/absent',
      XDG_RUNTIME_DIR: writeFiles(createTestDirectory(), { 'systemd/private': '' }),
    }),
    runCli(invalidHome, ['doctor', '--json']),
  ])
  const [homeFindings, invalidHomeFindings] = outcomes.map(({ stdout }) =>
    JSON.parse(stdout).findings.flatMap(({ level, check, message, fix }: Record<string, string>) =>
      level === 'ok' ? [] : `${level} ${check}: ${message} → ${fix}`,
    ),
  )
  expect(outcomes.map(({ code }) => code)).toEqual([1, 1])
  for (const finding of [
    /^fail daemon: .* → Start/,
    /^fail git: .* → Install git/,
    /^fail roots: \/absent/,
    /^fail certificates: Cannot read tlsCert.* → Check/,
    /^fail sandbox: .*under \/tmp/,
    /^warn secrets: authToken is in/,
    /^warn secrets: A webhook's secret is in/,
    /^warn webhooks: The secret of webhooks.0 is shorter than 24 bytes.* → .*openssl rand/,
    /^warn tokens: .*fewer than 16/,
    /^warn systemd: .* → .*--system/,
  ]) {
    expect(homeFindings).toContainEqual(expect.stringMatching(finding))
  }
  expect(homeFindings.join()).not.toMatch(/hunter2|authTokens|undefined/)
  expect(invalidHomeFindings.filter((line: string) => line.startsWith('fail'))).toEqual([
    expect.stringMatching(/^fail daemon/),
    expect.stringMatching(/^fail config: .*did you mean port/),
    expect.stringMatching(/^fail home: .* → Run: chmod 700/),
  ])
})

test('doctor rejects the same configs as serve, and reports a certificate for another host', async () => {
  const createCheckContext = (values: object) =>
    ({ home: writeFiles(createTestDirectory(), { 'config.yml': JSON.stringify(values) }) }) as CheckContext
  const url = 'http://127.0.0.1:1'
  await expect(checkConfig(createCheckContext({ host: '0.0.0.0' }))).rejects.toThrow('Plain HTTP on 0.0.0.0')
  await expect(checkConfig(createCheckContext({ webhooks: [{ url }] }))).rejects.toThrow('no signing secret')
  const secretFileContext = createCheckContext({ webhooks: [{ url, secretFile: 'hook' }] })
  await expect(checkConfig(secretFileContext)).rejects.toThrow("Cannot read a webhook's secret")
  const runningContext = {
    ...secretFileContext,
    status: { config: { workspaceRoots: [] } },
  } as unknown as CheckContext
  expect(await checkConfig(runningContext)).toMatchObject([{ level: 'ok' }])

  const messages = ['localhost', 'other.test'].map((name) => {
    const { cert, key } = createCertificate(createTestDirectory(), name)
    return checkCertificates({ config: Config.parse({ tlsCert: cert, tlsKey: key }) } as CheckContext).message
  })
  expect(messages).toEqual([
    expect.stringContaining('is valid until'),
    expect.stringContaining('is for DNS:other.test, so clients that are sent to 127.0.0.1'),
  ])
})

test('with a dsh that lacks an API, status and doctor name the version and the API, and tasks stay queued', async () => {
  const stack = await createTestStack({ dsh: false })
  stack.dsh.options.patch = [{ id: 'agent-presets', disabled: true }]
  const { taskId } = await stack.call('task_inbox', { task: 'Anything' })
  await stack.dsh.start()
  await expect.poll(async () => (await stack.call('dsh_status')).host.reason).toContain('lacks')

  const [status, doctor] = await Promise.all([stack.cli('status'), stack.cli('doctor')])
  for (const { stdout } of [status, doctor])
    expect(stdout).toContain('dsh 0.1.0-rc.8 lacks agentPresets.mount')
  expect(doctor.code).toBe(1)
  expect(await stack.call('task_result', { taskId })).toMatchObject({ status: 'queued' })
})

test("doctor warns about dsh's web UI only if it is enabled and accessible to agents", () => {
  const countWarnings = (web, config) =>
    checkWebUi({ status: { host: { web } }, config } as CheckContext).length
  const configs = [{}, { sandboxBackend: 'dsh' }, { sandboxNetwork: 'host' }]
  expect(configs.map((config) => countWarnings(true, config))).toEqual([0, 1, 1])
  expect(configs.map((config) => countWarnings(false, config))).toEqual([0, 0, 0])
})

test("the skill meets Hermes's format, and names only tools that every toolset lists", () => {
  const [, header = '', body = ''] =
    /^---\n(.*?)\n---\n(.+)/s.exec(readFileSync(getPackagePath('skills/dsh-delegate/SKILL.md'), 'utf8')) ?? []
  const { name, description } = parse(header)
  expect(name).toBe('dsh-delegate')
  // Hermes truncates the description to 60 characters.
  expect(description.length).toBeLessThanOrEqual(60)
  const mentionedTools = new Set(body.match(/(?<=`)(agent|task|prompt|session)_[a-z]+/g))
  expect(mentionedTools).toEqual(new Set(tools.filter(({ core }) => core).map((tool) => tool.name)))
})
