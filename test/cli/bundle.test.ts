import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest'
import { installDsh } from '../../daemon/runtime/install.ts'
import { EXIT_WITH_PARENT_FLAGS, getPackagePath } from '../../daemon/utils/package.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { summary, write } from '../../scripts/harness/model.ts'
import {
  getCleanEnv,
  removeDirectory,
  createScratchDirectory,
  writeFiles,
} from '../../scripts/harness/system.ts'

const stack = useStack({ dsh: false })
const packDirectory = createScratchDirectory()
let tarball: string

beforeAll(() => {
  const args = ['pack', '--silent', '--ignore-scripts', '--pack-destination', packDirectory]
  tarball = join(packDirectory, execFileSync('npm', args, { cwd: getPackagePath(), encoding: 'utf8' }).trim())
  execFileSync('tar', ['-xzf', tarball], { cwd: packDirectory })
})
afterAll(() => removeDirectory(packDirectory))

/** Returns a function that builds launch options for an unmodified dsh with a separate home. */
async function createDshLaunchBuilder() {
  const [bin, home, baseEnv] = [await installDsh(), createTestDirectory(), getCleanEnv()]
  const PATH = `${baseEnv.PATH}:${getPackagePath('node_modules/.bin')}`
  const env = { ...baseEnv, ...stack.model.env, PATH, DSH_HOME: home, DSH_SIDECAR_HOME: stack.home }
  return (...args: string[]) => ({
    command: process.execPath,
    args: [...EXIT_WITH_PARENT_FLAGS, bin, ...args],
    cwd: home,
    env,
  })
}

async function expectTaskSuccess(launch) {
  stack.dsh.spawn(launch)
  onTestFinished(() => stack.dsh.stop())
  await stack.waitUntilReady()
  const cwd = stack.createDirectory()
  const task = stack.model.task(write('hello.txt', 'hi'), summary({ changes: 'greeted' }))
  expect(await stack.call('agent_run', { task, cwd })).toMatchObject({ status: 'done', changes: 'greeted' })
  expect(readFileSync(join(cwd, 'hello.txt'), 'utf8')).toBe('hi')
}

test('the package contains the files that `up` needs to install dsh', () => {
  for (const file of ['package.json', 'pnpm-lock.yaml', 'no-ui.yml', 'exit-with-parent.js']) {
    expect(readFileSync(join(packDirectory, 'package/daemon/runtime/assets', file), 'utf8')).toBe(
      readFileSync(getPackagePath('daemon/runtime/assets', file), 'utf8'),
    )
  }
})

test('works in a stock dsh web after `dsh plugin add`', async () => {
  const buildDshLaunch = await createDshLaunchBuilder()
  expect(await runProcess(buildDshLaunch('plugin', '--profile', 'web', 'add', tarball))).toMatchObject({
    code: 0,
  })
  await expectTaskSuccess(buildDshLaunch('web', '--port', '0', '--no-open'))
})

test('works in a stock dsh web by --patch, with nothing installed', async () => {
  const buildDshLaunch = await createDshLaunchBuilder()
  const patch = `- insert: [{ id: sidecar, name: ${join(packDirectory, 'package/dist/plugin.js')} }]`
  writeFiles(packDirectory, { 'patch.yml': patch })
  await expectTaskSuccess(
    buildDshLaunch('web', '--patch', join(packDirectory, 'patch.yml'), '--port', '0', '--no-open'),
  )
})
