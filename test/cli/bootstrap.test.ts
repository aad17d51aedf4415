import { execFileSync } from 'node:child_process'
import { readdirSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { isSupported } from '../../bin/node-version.js'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { ManagedProcess } from '../../scripts/harness/child.ts'
import { buildCliLaunch, runProcess } from '../../scripts/harness/cli.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { writeFiles } from '../../scripts/harness/system.ts'

function buildNpmStartLaunch(home: string, cwd: string, ...args: string[]) {
  const { env } = buildCliLaunch(home, [])
  return {
    command: 'npm',
    args: ['--prefix', getPackagePath(), '--silent', 'start', '--', ...args],
    cwd,
    env,
  }
}

test.each([
  ['20.20.2', false],
  ['22.19.0', false],
  ['23.11.0', false],
  ['24.0.0', true],
  ['26.1.0', true],
])('Node %s is supported: %s', (version, expected) => {
  expect(isSupported(version)).toBe(expected)
})

test('the test process and `node` on its PATH have a version that dsh supports', () => {
  const childVersion = execFileSync('node', ['-p', 'process.versions.node'], { encoding: 'utf8' })
  expect([process.versions.node, childVersion].map(isSupported)).toEqual([true, true])
})

test("npm start forwards arguments and the exit code, and resolves paths against the caller's directory", async () => {
  const [home, cwd] = [createTestDirectory(), createTestDirectory()]
  writeFiles(join(cwd, 'my project'), {})
  const created = await runProcess(
    buildNpmStartLaunch(home, cwd, 'token', 'create', 'a', '--root', 'my project'),
  )
  expect(created).toMatchObject({ code: 0, stdout: expect.stringMatching(/^dshs_\S+\n$/) })
  const { stdout } = await runProcess(buildCliLaunch(home, ['token', 'list', '--json']))
  expect(JSON.parse(stdout)).toMatchObject([{ roots: [join(cwd, 'my project')] }])

  expect((await runProcess(buildNpmStartLaunch(home, cwd, 'serve', '--root', 'absent'))).code).toBe(78)
})

test("piping npm's banner to a shell executes no command and writes no token to a file", async () => {
  const cwd = createTestDirectory()
  const script = `npm --prefix "$0" start -- token create a | sh`
  await runProcess({
    ...buildNpmStartLaunch(createTestDirectory(), cwd),
    command: 'bash',
    args: ['-c', script, getPackagePath()],
  })
  expect(readdirSync(cwd)).toEqual([expect.stringMatching(/^dsh-sidecar@/)])
})

test("npm start forwards signals, and does not add the checkout's executables to PATH", async () => {
  const launch = buildNpmStartLaunch(
    createTestDirectory(),
    createTestDirectory(),
    'serve',
    '--port',
    '0',
    '--root',
    '.',
  )
  const npm = new ManagedProcess('npm')
  onTestFinished(() => npm.stop())
  const { PATH } = launch.env
  npm.spawn(launch)
  await npm.waitUntil(() => npm.log.includes('Endpoint'), 'the endpoint was printed')

  let pid = String(npm.pid)
  for (let childPid; (childPid = readFileSync(`/proc/${pid}/task/${pid}/children`, 'utf8').trim());)
    pid = childPid
  expect(readFileSync(`/proc/${pid}/environ`, 'utf8').split('\0')).toContain(`PATH=${PATH}`)

  expect(await npm.kill('SIGTERM')).toBe(0)
  expect(() => process.kill(Number(pid), 0)).toThrow(/ESRCH/)
})
