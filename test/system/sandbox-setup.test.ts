// Tests the first start as an unprivileged user with missing prerequisites. Under root, the user is `nobody`.
import { execFileSync } from 'node:child_process'
import { existsSync, mkdirSync, realpathSync, symlinkSync } from 'node:fs'
import { basename, dirname, join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { getInstallDirectory } from '../../daemon/runtime/install.ts'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { listAncestors } from '../../shared/paths.ts'
import { readPort, startCanaryServer } from '../sandbox/support.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { bash, say, startModel } from '../../scripts/harness/model.ts'
import { initRepo, writeFiles } from '../../scripts/harness/system.ts'
import { UpProcess } from '../../scripts/harness/up.ts'

const NOBODY_ID = 65_534
const isRoot = process.getuid() === 0
const findExecutable = (name) =>
  realpathSync(
    execFileSync('sh', ['-c', `PATH=$PATH:/usr/sbin; command -v ${name}`], { encoding: 'utf8' }).trim(),
  )

/** Runs in a separate mount namespace, so that each test can hide executables and devices. */
class UnprivilegedUp extends UpProcess {
  readonly userHome = writeFiles(join(this.base, 'user'), { '.ssh/id_canary': 'canary' })
  readonly project = initRepo(writeFiles(join(this.root, 'project'), { 'a.txt': 'a\n' }))
  /** Additional bubblewrap arguments. */
  mounts = []
  /** A command prefix, executed as the unprivileged user. */
  wrapper = []

  buildLaunch() {
    const env = {
      HOME: this.userHome,
      XDG_CACHE_HOME: '',
      MAMBA_ROOT_PREFIX: '',
      PATH: '/usr/local/bin:/usr/bin:/bin',
    }
    const { command, args, ...launch } = super.buildLaunch([], env)
    const cache = join(this.userHome, '.cache/dsh-sidecar')
    mkdirSync(cache, { recursive: true })
    symlinkSync(getInstallDirectory(), join(cache, basename(getInstallDirectory())))
    const prefix = ['--dev-bind', '/', '/', ...this.mounts, ...(isRoot ? this.#preparePrivilegeDrop() : [])]
    return {
      ...launch,
      command: 'bwrap',
      args: ['--die-with-parent', ...prefix, ...this.wrapper, command, ...args],
    }
  }

  #preparePrivilegeDrop() {
    const tun = join(this.base, 'tun')
    execFileSync('chown', ['-R', `${NOBODY_ID}:${NOBODY_ID}`, this.base])
    execFileSync('mknod', ['-m', '666', tun, 'c', '10', '200'])
    // Other users cannot read root's home, so a tmpfs that contains only the installations replaces it.
    const installations = [dirname(dirname(process.execPath)), getInstallDirectory(), getPackagePath()]
    const parents = installations.flatMap((path) => listAncestors(path).reverse())
    return [
      ['--dev-bind', tun, '/dev/net/tun', '--tmpfs', process.env.HOME],
      parents.flatMap((path) => ['--dir', path]),
      installations.flatMap((path) => ['--ro-bind', path, path]),
      ['setpriv', `--reuid=${NOBODY_ID}`, `--regid=${NOBODY_ID}`, '--clear-groups', '--pdeathsig=TERM'],
    ].flat()
  }
}

async function createUp({ hiddenExecutables = [], ...options }) {
  const up = new UnprivilegedUp(await startModel())
  const mounts = hiddenExecutables.flatMap((name) => ['--ro-bind', '/dev/null', findExecutable(name)])
  onTestFinished(() => up.close().then(() => up.model.close()))
  return Object.assign(up, { mounts, ...options })
}

test.each([
  ['that are preinstalled', []],
  ['from apt', ['bwrap', 'slirp4netns', 'ip', 'micromamba']],
  ['from conda-forge', ['bwrap', 'slirp4netns', 'apt-get']],
])('an unprivileged user runs a task with sandbox executables %s', async (_name, hiddenExecutables) => {
  const up = await createUp({ hiddenExecutables })
  up.configure({ authToken: 'a-token-for-this-test' })
  up.spawn(up.buildLaunch())
  await expect.poll(() => up.log).toMatch(/Endpoint +\S+\n/)
  up.endpoint = /Endpoint +(\S+)/.exec(up.log)[1]
  await using server = await startCanaryServer({ host: '127.0.0.1', port: 0 })
  const probe = `id -u; grep CapEff /proc/self/status; cat ~/.ssh/id_canary; ${readPort(server.address().port)}`
  const task = up.model.task(bash(`${probe}; touch .git/hooks/a; echo b >> a.txt`), say('Finished.'))
  const client = await up.connect('a-token-for-this-test')

  const result = await client.call('agent_run', { cwd: up.project, task, verify: 'grep b a.txt' })
  expect(result, up.log).toMatchObject({ status: 'done', evidence: { files: [{ path: 'a.txt' }] } })
  const [output] = up.model.requestsFor(task)[1].toolResults
  expect(output).toMatch(
    /^[1-9]\d*\nCapEff:\t0+\n[^]*No such file[^]*Connection refused[^]*Read-only file system/,
  )
  expect(existsSync(join(up.userHome, '.cache/dsh-sidecar/sandbox/bin/bwrap'))).toBe(
    hiddenExecutables.length > 0,
  )
})

test.each([
  [
    'no installer for the executables',
    { hiddenExecutables: ['bwrap', 'slirp4netns', 'apt-get', 'micromamba'] },
    /Run: sudo apt-get install bubblewrap slirp4netns/,
  ],
  [
    'no user namespaces',
    { wrapper: ['bwrap', '--dev-bind', '/', '/', '--unshare-user', '--disable-userns'] },
    /does not let this user create the sandbox's namespaces.*`sandboxBackend: dsh`/,
  ],
  [
    'no tun device',
    { wrapper: ['bwrap', '--dev-bind', '/', '/', '--tmpfs', '/dev/net'] },
    /Run: sudo modprobe tun/,
  ],
])('with %s, the start fails and prints the fix', async (_name, options, expectedMessage) => {
  const up = await createUp(options)
  expect(await runProcess(up.buildLaunch())).toMatchObject({
    code: 78,
    stderr: expect.stringMatching(expectedMessage),
  })
})
