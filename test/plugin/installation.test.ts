import { join } from 'node:path'
import { expect, test } from 'vitest'
import { listInstallationDirectories } from '../../plugin/host-info.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { createTestDirectory } from '../support/fixtures.ts'

test("a source checkout's installation has its packages and dependencies, but not its root", () => {
  const checkout = writeFiles(createTestDirectory(), { 'pnpm-workspace.yaml': '' })
  expect(listInstallationDirectories(join(checkout, 'apps/cli'))).toEqual(
    ['apps/cli', 'node_modules', 'packages', 'vendor', 'native'].map((path) => join(checkout, path)),
  )
  expect(listInstallationDirectories(join(checkout, 'node_modules/.pnpm/dsh/node_modules/dsh'))).toEqual([
    join(checkout, 'node_modules'),
  ])
})
