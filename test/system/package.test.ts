import { execFileSync, spawn } from 'node:child_process'
import { once } from 'node:events'
import { chmodSync, cpSync, existsSync, readFileSync, realpathSync, statSync, symlinkSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { TestClient } from '../../scripts/harness/client.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { bash, Model, summary } from '../../scripts/harness/model.ts'
import {
  git,
  initRepo,
  removeDirectory,
  createScratchDirectory,
  waitUntil,
  writeFiles,
} from '../../scripts/harness/system.ts'

const NOBODY_ID = 65_534
const isRoot = process.getuid?.() === 0
const user = isRoot ? { uid: NOBODY_ID, gid: NOBODY_ID } : {}

/** The test user's home. It has copies of Node and npm, because the originals may be readable only by root. */
const home = createScratchDirectory()
const model = new Model()
const sources = { 'npm pack': '', 'a git URL': `git+file://${home}/source` }

beforeAll(async () => {
  await model.start()
  const readCommandOutput = (command: string, ...args: string[]) =>
    execFileSync(command, args, { cwd: getPackagePath(), encoding: 'utf8' }).trim()
  sources['npm pack'] = join(
    home,
    readCommandOutput('npm', 'pack', '--silent', '--ignore-scripts', '--pack-destination', home),
  )
  const files = git(getPackagePath(), 'ls-files', '-z', '--cached', '--others', '--exclude-standard').split(
    '\0',
  )
  for (const file of files.filter((name) => name && existsSync(getPackagePath(name))))
    cpSync(getPackagePath(file), join(home, 'source', file))
  initRepo(join(home, 'source'))

  const npmDirectory = dirname(dirname(realpathSync(readCommandOutput('sh', '-c', 'command -v npm'))))
  cpSync(process.execPath, join(home, 'node/bin/node'))
  // conda-forge's Node loads shared libraries relative to its executable.
  for (const library of readCommandOutput('ldd', process.execPath).match(/\S+\/bin\/\.\.\/lib\/\S+/g) ?? [])
    cpSync(realpathSync(library), join(home, 'node/lib', basename(library)))
  cpSync(npmDirectory, join(home, 'node/lib/node_modules/npm'), { recursive: true })
  symlinkSync('../lib/node_modules/npm/bin/npm-cli.js', join(home, 'node/bin/npm'))
  writeFiles(home, { '.npmrc': `registry=${readCommandOutput('npm', 'config', 'get', 'registry')}\n` })
  // On some machines only root can open /dev/net/tun. `sandbox-setup.test.ts` covers the network.
  writeFiles(home, { '.local/state/dsh-sidecar/config.yml': 'sandboxNetwork: none\n' })
  chmodSync(join(home, '.local/state/dsh-sidecar'), 0o700)
  chmodSync(join(home, '.local/state/dsh-sidecar/config.yml'), 0o600)
  if (isRoot) execFileSync('chown', ['-R', `${NOBODY_ID}:${NOBODY_ID}`, home])
})
afterAll(async () => {
  await model.close()
  removeDirectory(home)
})

test.for(['npm pack', 'a git URL'] as const)(
  'installed from %s, it runs a task for a user who is not root',
  async (source) => {
    const prefix = join(home, source.replaceAll(' ', '-'))
    const networkEnv = Object.entries(process.env).filter(([name]) =>
      /_proxy$|^NODE_EXTRA_CA_CERTS$/i.test(name),
    )
    const env = {
      ...Object.fromEntries(networkEnv),
      ...model.env,
      HOME: home,
      // A copy of conda-forge's Node reads this file from the original installation prefix.
      OPENSSL_CONF: '/dev/null',
      PATH: `${prefix}/bin:${home}/node/bin:/usr/bin:/bin`,
    }
    const spawnAsUser = (command: string, ...args: string[]) => {
      const child = spawn(command, args, { ...user, cwd: home, env })
      const spawned = { child, stdout: '', stderr: '', closed: once(child, 'close') }
      for (const name of ['stdout', 'stderr'] as const)
        child[name].on('data', (text) => (spawned[name] += text))
      return spawned
    }
    const runAsUser = async (command: string, ...args: string[]) => {
      const spawned = spawnAsUser(command, ...args)
      expect(await spawned.closed, spawned.stderr).toEqual([0, null])
      return spawned.stdout.trim()
    }

    await runAsUser('npm', 'install', '--global', '--prefix', prefix, sources[source])
    const token = await runAsUser('dsh-sidecar', 'token', 'create', source.replaceAll(' ', '-'))
    const up = spawnAsUser('dsh-sidecar', 'up', '--port', '0')
    onTestFinished(async ({ task }) => {
      up.child.kill()
      await up.closed
      if (task.result?.state === 'fail') console.error(up.stderr)
    })
    const client = await new TestClient(
      await waitUntil(() => /Endpoint +(\S+)\n/.exec(up.stdout)?.[1]),
      token,
    ).connect()
    onTestFinished(() => client.close())

    const file = `${source}.txt`
    const task = model.task(bash(`echo hi > '${file}'`), summary())
    const result = await client.call('agent_run', { task, timeoutMs: 200_000 }, { timeout: 210_000 })
    expect(result).toMatchObject({ status: 'done', evidence: { files: [{ path: file, status: 'added' }] } })
    expect(statSync(join(home, 'dsh-work', file)).uid).not.toBe(0)
    expect(existsSync(join(prefix, 'lib/node_modules/dsh-sidecar/deploy/nginx.conf'))).toBe(true)
  },
)

test('root installs system units for another user, who owns the state directory', async () => {
  const [unitDirectory, serviceHome] = [createTestDirectory(), join(home, 'service-home')]
  const bin = join(home, 'npm-pack/bin/dsh-sidecar')
  const flags = ['--system', '--run-as', 'nobody', '--root', home, '--dir', unitDirectory]
  const env = {
    PATH: `${home}/node/bin:/usr/bin:/bin`,
    HOME: createTestDirectory(),
    DSH_SIDECAR_HOME: serviceHome,
  }
  const outcome = await runProcess({ command: bin, args: ['service', 'install', ...flags], cwd: '/', env })
  if (!isRoot) return expect(outcome.stderr).toContain('Only root can')
  expect(outcome).toMatchObject({ code: 0 })
  expect(readFileSync(join(unitDirectory, 'dsh-sidecar.service'), 'utf8')).toContain('\nUser=nobody\n')
  expect([serviceHome, join(unitDirectory, 'dsh-sidecar.service')].map((path) => statSync(path).uid)).toEqual(
    [NOBODY_ID, 0],
  )
})
