import { readdirSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { tryLock } from '../../daemon/database/lock.ts'
import { createTestDirectory } from '../support/fixtures.ts'

test('a lock is exclusive, and requires no disk space', () => {
  const directory = createTestDirectory()
  const path = join(directory, 'a.lock')
  const releaseFirst = tryLock(path)
  expect(tryLock(path)).toBeUndefined()
  expect(readdirSync(directory).map((name) => statSync(join(directory, name)).size)).toEqual([0])

  releaseFirst?.()
  const releaseSecond = tryLock(path)
  expect(releaseSecond).toBeDefined()
  releaseSecond?.()
})
