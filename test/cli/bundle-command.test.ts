import { chmodSync, readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { installDsh } from '../../daemon/runtime/install.ts'
import { EXIT_WITH_PARENT_FLAGS } from '../../daemon/utils/package.ts'
import { runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory, createTestStack } from '../support/fixtures.ts'
import { summary } from '../../scripts/harness/model.ts'
import { getCleanEnv, writeFiles } from '../../scripts/harness/system.ts'

test('bundle add and remove work on a stock dsh, for a user without pnpm', async () => {
  const [stack, bin, dshHome] = [
    await createTestStack({ dsh: false }),
    await installDsh(),
    createTestDirectory(),
  ]
  const binDirectory = writeFiles(createTestDirectory(), { dsh: `#!/bin/sh\nexec node '${bin}' "$@"\n` })
  chmodSync(join(binDirectory, 'dsh'), 0o755)
  symlinkSync(process.execPath, join(binDirectory, 'node'))
  const runBundleCommand = (action: string) =>
    runCli(stack.home, ['bundle', action], { PATH: binDirectory, DSH_HOME: dshHome })
  const readBundles = () =>
    JSON.parse(readFileSync(join(dshHome, 'profiles/web/package.json'), 'utf8')).dsh.profile.bundles
  const defaultBundles = ['@deepseek-ai/dsh-base', '@deepseek-ai/dsh-web-app']

  expect(await runBundleCommand('add')).toMatchObject({
    code: 0,
    stderr: expect.stringContaining(stack.home),
  })
  expect(readBundles()).toEqual([...defaultBundles, 'dsh-sidecar'])
  stack.dsh.spawn({
    command: process.execPath,
    args: [...EXIT_WITH_PARENT_FLAGS, bin, 'web', '--port', '0', '--no-open'],
    cwd: dshHome,
    env: { ...getCleanEnv(), ...stack.model.env, DSH_HOME: dshHome, DSH_SIDECAR_HOME: stack.home },
  })
  onTestFinished(() => stack.dsh.stop())
  await stack.waitUntilReady()
  expect(await stack.call('agent_run', { task: stack.model.task(summary()) })).toMatchObject({
    status: 'done',
  })
  await stack.dsh.stop()

  const withoutDsh = await runCli(stack.home, ['bundle', 'remove', '--dsh', './absent'], {
    DSH_HOME: dshHome,
  })
  expect(withoutDsh.stderr).toMatch(/Pass the executable with --dsh.\n$/)
  expect(await runBundleCommand('remove')).toMatchObject({ code: 0 })
  expect(readBundles()).toEqual(defaultBundles)
  expect(await runBundleCommand('remove')).toMatchObject({
    code: 0,
    stderr: expect.stringContaining('does not have the plugin'),
  })
})

test.each([
  [['--dsh', './absent'], /^dsh-sidecar: Cannot run .* Pass the executable with --dsh.*\n$/],
  [['--profile', 'wbe'], /^dsh-sidecar: dsh has no profile "wbe".*\n$/],
])('bundle add %j fails with a one-line error', async (flags, expectedError) => {
  const { code, stderr } = await runCli(createTestDirectory(), ['bundle', 'add', ...flags], {
    DSH_HOME: createTestDirectory(),
  })
  expect([code, stderr]).toEqual([1, expect.stringMatching(expectedError)])
})
