import { expect, test } from 'vitest'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { getCleanEnv } from '../../scripts/harness/system.ts'

test('the demo passes its own checks, and states that its model is scripted', async () => {
  const { code, stdout, stderr } = await runProcess({
    command: process.execPath,
    args: ['scripts/demo.ts'],
    cwd: getPackagePath(),
    env: getCleanEnv(),
  })
  expect({ code, stderr }).toEqual({ code: 0, stderr: '' })
  expect(stdout).toContain('The model is scripted')
  expect(stdout).toContain('continued after the crash')
})
