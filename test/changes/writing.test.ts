import { existsSync, statSync } from 'node:fs'
import { readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { readText } from '../support/tasks.ts'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'
import { getFileStatuses, readTree, readTreeWithGit } from './tree.ts'

const fixture = new ChangesFixture(useHost().host)
const FILES = { 'a.txt': 'one\n', 'sub/b.txt': 'two\n' }

describe('in a file with identical blocks', () => {
  const buildBlocks = (...values: string[]) =>
    values.map((value) => `a\nb\nc\n${value}\nd\ne\nf\n\n`).join('')

  test('an apply does not patch a duplicate of a block that the user has edited', async () => {
    const origin = fixture.createDirectory({ ...FILES, list: buildBlocks('old', 'old') }, COMMIT)
    const task = await fixture.runTask(
      await fixture.createClone(origin),
      'sed -i 12s/old/new/ list; echo 2 > a.txt',
    )
    runShell(origin, 'sed -i 12s/old/mine/ list')
    const before = readTreeWithGit(origin)
    await expect(fixture.changes.applyChanges(task)).rejects.toMatchObject({
      details: { conflicts: ['list'] },
    })
    expect(readTreeWithGit(origin)).toEqual(before)
  })

  test("an apply follows merge=union as git does, and a revert removes only the task's line", async () => {
    const origin = fixture.createDirectory(
      { 'docs/.gitattributes': 'log merge=union\n', 'docs/log': 'first\n' },
      COMMIT,
    )
    const task = await fixture.runTask(await fixture.createClone(origin), 'echo task >> docs/log')
    runShell(origin, 'echo user >> docs/log')
    await fixture.changes.applyChanges(task)
    expect(readText(origin, 'docs/log')).toBe('first\nuser\ntask\n')
    await fixture.changes.revertChanges(task)
    expect(readText(origin, 'docs/log')).toBe('first\nuser\n')
  })

  test('a revert patches the correct block after inserted lines have shifted it', async () => {
    const origin = fixture.createDirectory({ list: buildBlocks('new', 'old') })
    const task = await fixture.runTask(origin, 'sed -i 12s/old/new/ list')
    runShell(origin, '{ seq 8; cat list; } > next; mv next list')
    await fixture.changes.revertChanges(task)
    expect(readText(origin, 'list')).toBe(`${runShell('/', 'seq 8')}\n${buildBlocks('new', 'old')}`)
  })
})

test('a renamed file and its directory keep their restrictive modes', async () => {
  const origin = fixture.createDirectory({ 'keys/old': 'secret\n' }, 'chmod 700 keys; chmod 600 keys/old')
  const getFileModes = (...names: string[]) => names.map((name) => statSync(join(origin, name)).mode & 0o777)
  const task = await fixture.runTask(await fixture.createClone(origin), 'mv keys/old keys/new')
  await fixture.changes.applyChanges(task)
  expect(getFileModes('keys', 'keys/new')).toEqual([0o700, 0o600])
  await fixture.changes.revertChanges(task)
  expect(getFileModes('keys', 'keys/old')).toEqual([0o700, 0o600])
})

test("a renamed and edited file does not overwrite a user's file at its new path", async () => {
  const origin = fixture.createDirectory({}, 'seq 50 > old')
  const task = await fixture.runTask(await fixture.createClone(origin), 'mv old new; echo 51 >> new')
  runShell(origin, 'echo mine > new')
  await expect(fixture.changes.applyChanges(task)).rejects.toMatchObject({ details: { conflicts: ['new'] } })
  expect(readText(origin, 'new')).toBe('mine\n')
})

test('an apply does not replace a nested repository with a symlink', async () => {
  const origin = fixture.createDirectory(FILES, `cd sub; ${COMMIT}`)
  const task = await fixture.runTask(await fixture.createClone(origin), 'rm -r sub; ln -s elsewhere sub')
  const before = readTreeWithGit(origin)
  await expect(fixture.changes.applyChanges(task)).rejects.toMatchObject({ details: { conflicts: ['sub'] } })
  expect(readTreeWithGit(origin)).toEqual(before)
})

test('an ignored file with a control character in its name survives being unignored and a revert', async () => {
  const origin = fixture.createDirectory({ '.gitignore': 'Icon?\n', 'Icon\r': 'mine' })
  const before = readTree(origin)
  const task = await fixture.runTask(origin, 'rm .gitignore')
  expect(getFileStatuses(task.files)).toEqual({ '.gitignore': 'deleted' })
  await fixture.changes.revertChanges(task)
  expect(readTree(origin)).toEqual(before)
})

describe('a branch', () => {
  test('differs from its base only in the files that the diff shows', async () => {
    const origin = fixture.createDirectory({ ...FILES, '.gitignore': 'ignored\n' }, COMMIT)
    const task = await fixture.runTask(
      await fixture.createClone(origin),
      `echo 2 | tee a.txt sub/b.txt ignored hidden; git add -f .; git commit -qm all; rm hidden; echo two > sub/b.txt`,
    )
    expect(getFileStatuses(task.files)).toEqual({ 'a.txt': 'modified' })
    await fixture.applyToBranch(task)
    expect(runShell(origin, 'git diff --name-only main work')).toBe('a.txt')
  })

  test("receives the output of the origin's filters, never the plaintext of an encrypted file", async () => {
    const origin = fixture.createDirectory(
      { ...FILES, secret: 'password\n', '.gitattributes': 'secret filter=crypt\n' },
      `git init -qb main; git config filter.crypt.clean 'tr a-z b-za'; ${COMMIT}`,
    )
    const edit = 'git config --unset filter.crypt.clean; echo more >> secret; git commit -qam all'
    await fixture.applyToBranch(await fixture.runTask(await fixture.createClone(origin), edit))
    expect(runShell(origin, 'git cat-file blob work:secret')).toBe('qbttxpse\nnpsf')
    expect(runShell(origin, 'git cat-file --batch-all-objects --batch')).not.toContain('password')
  })

  test('has a Git LFS pointer for an edited LFS file, whose object is stored in the origin', async () => {
    const origin = fixture.createDirectory(
      { 'model.bin': 'one\n' },
      `git init -qb main; git lfs install --local; git lfs track '*.bin'; ${COMMIT}`,
    )
    const location = await fixture.createClone(origin)
    const task = await fixture.runTask(
      location,
      'test -z "$(git status --porcelain)"; rm model.bin; git checkout -q model.bin; echo two >> model.bin',
    )
    await fixture.applyToBranch(task)
    expect(runShell(origin, 'git cat-file blob work:model.bin')).toMatch(/^version .*git-lfs[^]*\nsize 8$/)
    runShell(origin, 'git checkout -q work')
    expect(readText(origin, 'model.bin')).toBe('one\ntwo\n')
  })

  test('has line endings as the origin converts them', async () => {
    const origin = fixture.createDirectory(
      { a: 'one\r\n' },
      `git init -qb main; git config core.autocrlf true; ${COMMIT}`,
    )
    await fixture.applyToBranch(
      await fixture.runTask(await fixture.createClone(origin), String.raw`printf 'two\r\n' >> a`),
    )
    expect(runShell(origin, 'git cat-file blob work:a')).toBe('one\ntwo')
  })

  test('is rejected for changes inside a submodule, and the error names the file', async () => {
    const origin = fixture.createDirectory(FILES, `(cd sub; ${COMMIT}); ${COMMIT}`)
    const task = await fixture.runTask(await fixture.createClone(origin), 'echo more >> sub/b.txt')
    await expect(fixture.applyToBranch(task)).rejects.toThrow('sub/b.txt is in a submodule. Leave out')
  })

  test('is committed under the identity that its origin gets from an included file', async () => {
    const identityPath = join(
      fixture.createDirectory({ id: '[user]\nname=At Work\nemail=me@work.invalid\n' }),
      'id',
    )
    const origin = fixture.createDirectory(FILES, `${COMMIT}; git config include.path ${identityPath}`)
    await fixture.applyToBranch(await fixture.runTask(await fixture.createClone(origin), 'echo 2 > a.txt'))
    expect(runShell(origin, 'git log -1 --format="%an %ae" work')).toBe('At Work me@work.invalid')
  })
})

test("a directory's cached object store is never visible in a partially deleted state", async () => {
  const cwd = fixture.createDirectory({ a: '1\n' })
  const slowLocation = fixture.createLocation(cwd)
  await fixture.takeBaseline(slowLocation)
  await fixture.runTask(cwd, 'echo 2 > a')
  const paddingDirectory = join(new StorageLayout(fixture.home).getCachedStore(cwd), 'padding')
  runShell('/', `mkdir ${paddingDirectory}; cd ${paddingDirectory}; touch $(seq 5000)`)

  const entryCounts = new Set([(await readdir(paddingDirectory)).length])
  let isReleased = false
  const pendingRelease = fixture.changes.snapshots
    .releaseSnapshots(slowLocation)
    .then(() => (isReleased = true))
  while (!isReleased) {
    const names = await readdir(paddingDirectory).catch(() => undefined)
    // A readdir that started before the rename continues after it, so check that the path still exists.
    if (names && existsSync(paddingDirectory)) entryCounts.add(names.length)
  }
  await pendingRelease
  expect([...entryCounts]).toEqual([5000])
  expect((await fixture.runTask(cwd, 'echo 3 > a')).files).toMatchObject([{ path: 'a', status: 'modified' }])
})
