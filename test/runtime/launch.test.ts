import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { prepareDshLaunch } from '../../daemon/runtime/launch.ts'
import { getPackagePath } from '../../daemon/utils/package.ts'
import { createTestDirectory } from '../support/fixtures.ts'

test("a failure to write dsh's profile does not break the next start", () => {
  const options = { bin: 'dsh', home: createTestDirectory() }
  const script = `require('${getPackagePath('daemon/runtime/launch.ts')}').prepareDshLaunch(${JSON.stringify(options)})`
  const zeroFileSizeArgs = ['-c', 'ulimit -f 0; exec "$@"', 'sh', process.execPath, '-e', script]
  expect(() => execFileSync('sh', zeroFileSizeArgs, { stdio: 'pipe' })).toThrow('EFBIG')

  const { cwd } = prepareDshLaunch(options)
  expect(readFileSync(join(cwd, 'profiles/sidecar/package.json'), 'utf8')).toContain('dsh-base')
})
