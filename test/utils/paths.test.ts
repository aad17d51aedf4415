import { existsSync, mkdirSync, realpathSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { resolveSymlinks } from '../../shared/paths.ts'
import { createTestDirectory } from '../support/fixtures.ts'

test('resolveSymlinks agrees with the kernel on every path that exists, and reports a loop', async () => {
  const root = createTestDirectory()
  mkdirSync(join(root, 'a/b'), { recursive: true })
  const links = {
    absolute: join(root, 'a'),
    relative: 'a/b',
    chain: 'relative/..',
    'a/up': '..',
    loop: 'loop',
  }
  for (const [name, content] of Object.entries(links)) symlinkSync(content, join(root, name))
  const components = fc.constantFrom('a', 'b', 'up', 'absolute', 'relative', 'chain', '..', '.', '')
  await fc.assert(
    fc.property(fc.array(components, { maxLength: 4 }), (names) => {
      const path = [root, ...names].join('/')
      fc.pre(existsSync(path))
      expect(resolveSymlinks(path)?.realPath).toBe(realpathSync.native(path))
    }),
    { seed: 1, numRuns: 200 },
  )
  expect(resolveSymlinks(join(root, 'loop/a'))).toBeUndefined()
})
