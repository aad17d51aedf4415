import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'

const { host } = useHost()
const fixture = new ChangesFixture(host)
const SECRET = 'the only copy\n'
const FILES = { '.gitignore': '*.env\n', '.env': SECRET, '-odd\t./\n.env': SECRET, 'old.env': 'older\n' }

test.each([
  ['cp .env found; ln -sf found .env', 'removed .env'],
  ['cp .env found; rm .env; mkdir .env', 'removed .env'],
  ['cp .env found; cp -p old.env .env', 'changed .env'],
  ['cat .env > found; : > .env', 'changed .env'],
  ['cp ./-odd*/*.env found; rm -r ./-odd*', 'removed -odd\t./\n.env'],
])('a revert backs up the content of an ignored file after: %s', async (edit, expectedLoss) => {
  const { losses, keptIn } = await fixture.changes.revertChanges(
    await fixture.runTask(fixture.createDirectory(FILES, COMMIT), edit),
  )
  expect(losses).toEqual([expectedLoss])
  expect(readFileSync(join(keptIn, 'found'), 'utf8')).toBe(SECRET)
})

test('an ignored symlink is not reported as a loss', async () => {
  const origin = fixture.createDirectory(FILES, `${COMMIT}; ln -s .env link.env; ln -s nowhere dangling.env`)
  expect((await fixture.changes.revertChanges(await fixture.runTask(origin, 'echo 1 > new'))).losses).toEqual(
    [],
  )
})

const COMMIT_NESTED = `(cd lib; ${COMMIT})`

test.each([
  ['an untracked repository', `git init -q; ${COMMIT_NESTED}`],
  ['a tracked repository', `${COMMIT_NESTED}; ${COMMIT}`],
  ['a repository in a plain directory', COMMIT_NESTED],
  ['a repository whose files the outer one tracks too', `${COMMIT}; ${COMMIT_NESTED}`],
])('a revert backs up the archive that contains the history of %s', async (_, setupScript) => {
  const origin = fixture.createDirectory({ 'lib/a': 'one\n' }, setupScript)
  expect((await fixture.runTask(origin, 'git -C lib checkout -qb other; touch new')).warnings).toEqual([])
  const task = await fixture.runTask(origin, 'tar czf lib.tgz lib; rm -rf lib')
  expect(task.warnings).toEqual([expect.stringContaining('removed lib/.git.')])
  const { keptIn } = await fixture.changes.revertChanges(task)
  expect(runShell(keptIn, 'tar xf lib.tgz; git -C lib log --format=%s')).toBe('start')
})

test('a nested repository is detected in a subdirectory, and when created after the first snapshot', async () => {
  const subdirectory = join(fixture.createDirectory({ 'pkg/lib/a': 'one\n' }, COMMIT), 'pkg')
  for (const cwd of [subdirectory, fixture.createDirectory({ 'lib/a': 'one\n' })]) {
    await fixture.runTask(cwd, COMMIT_NESTED)
    expect((await fixture.runTask(cwd, 'rm -rf lib/.git')).warnings).toEqual([
      expect.stringContaining('removed lib/.git.'),
    ])
  }
})

test('a revert with no files to back up still reports what it cannot restore', async () => {
  const task = await fixture.runTask(
    fixture.createDirectory({ 'lib/a': 'one\n' }, COMMIT_NESTED),
    'rm -rf lib',
  )
  expect(await fixture.changes.revertChanges(task)).toMatchObject({
    losses: ['removed lib/.git'],
    keptIn: undefined,
  })
})
