import { rmSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { installDsh } from '../../daemon/runtime/install.ts'
import { createTestDirectory, createTestStack } from '../support/fixtures.ts'

test('connects to a dsh whose entry script was deleted by an upgrade', async () => {
  const bin = join(createTestDirectory(), 'dsh.js')
  symlinkSync(await installDsh(), bin)
  const stack = await createTestStack({ dsh: { bin } })
  rmSync(bin)
  await stack.restartDaemon()
  expect((await stack.call('dsh_status')).host).toMatchObject({ state: 'up', version: '0.1.0-rc.8' })
})
