import { readFileSync, readlinkSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { git } from '../../scripts/harness/system.ts'
import { readText } from '../support/tasks.ts'
import { ChangesFixture, COMMIT, runShell, useHost } from './fixture.ts'
import { createLines } from './support.ts'
import { readTree } from './tree.ts'

const fixture = new ChangesFixture(useHost().host)
const { changes } = fixture
const runIsolated = async (origin, script, copyFiles?) =>
  fixture.runTask(await fixture.createClone(origin, copyFiles), script)

describe('an update', () => {
  const updateClone = (task) =>
    changes.updateClone({ ...task, id: `${task.id}-update` }, { attempt: 1, isDependencyFile: () => false })

  test("keeps the origin's version of a conflict that has no markers", async () => {
    const origin = fixture.createDirectory({ image: '\0base', edited: '1\n' }, `ln -s base link; ${COMMIT}`)
    const task = await runIsolated(origin, String.raw`printf '\0task' > image; ln -sfn task link; rm edited`)
    runShell(origin, String.raw`printf '\0user' > image; ln -sfn user link; echo 2 > edited`)
    expect((await updateClone(task)).conflicts).toEqual(['edited', 'image', 'link'])
    expect(readFileSync(join(task.workdir, 'image'), 'utf8')).toBe('\0user')
    expect(readlinkSync(join(task.workdir, 'link'))).toBe('user')
    expect(readText(task.workdir, 'edited')).toBe('2\n')
  })

  test('whose conflict a later task resolves leaves no markers in a branch or after a revert', async () => {
    const origin = fixture.createDirectory({ a: 'base\n' }, COMMIT)
    const task = await runIsolated(origin, 'echo task > a')
    runShell(origin, 'echo user > a; git commit -qam user')
    await updateClone(task)
    await changes.measureChanges({ ...task, id: `${task.id}-update` })
    const resolution = await fixture.runTask(task, 'echo both > a')
    await fixture.applyToBranch(resolution)
    expect(git(origin, 'log', '-p', '--format=', 'main..work')).toMatch(/^diff[^<]*-user\n\+both$/)
    await changes.applyChanges(resolution)
    await changes.revertChanges(resolution)
    expect(readText(origin, 'a')).toBe('user\n')
  })

  test('adds a file to a directory that the origin has split', async () => {
    const origin = fixture.createDirectory({ 'old/a': createLines(9), 'old/b': 'b\n' }, COMMIT)
    const task = await runIsolated(origin, 'echo new > old/new')
    runShell(origin, 'mkdir x y; mv old/a x; mv old/b y')
    expect((await updateClone(task)).conflicts).toEqual([])
    expect(Object.keys(readTree(task.workdir)).sort()).toEqual(['old/new', 'x/a', 'y/b'])
  })
})

describe('an apply', () => {
  test('includes what setup wrote only where the task edited it', async () => {
    const origin = fixture.createDirectory({ version: '1\n', list: createLines(3) }, COMMIT)
    const clone = await fixture.createClone(origin)
    await changes.setup.runSetup(clone, {
      runCommand: async () =>
        runShell(clone.workdir, 'echo 1 | tee lock unedited; echo 2 > version; sed -i 1d list'),
    })
    await changes.applyChanges(
      await fixture.runTask(clone, 'echo 2 >> lock; echo 3 > version; echo 4 >> list'),
    )
    expect([readText(origin, 'version'), readText(origin, 'list')]).toEqual(['3\n', createLines(4)])
    expect([readText(origin, 'lock'), readText(origin, 'unedited')]).toEqual(['1\n2\n', undefined])
  })

  test('of a part can be reverted after the rest is discarded', async () => {
    const origin = fixture.createDirectory({ a: '1\n' }, COMMIT)
    const task = await runIsolated(origin, 'echo 2 | tee a b')
    await changes.applyChanges(task, { paths: ['a'] })
    await changes.discardClone(task)
    await changes.revertChanges(task)
    expect(git(origin, 'status', '--porcelain')).toBe('')
  })

  test('takes a path with brackets literally', async () => {
    const task = await runIsolated(
      fixture.createDirectory({ a: '1\n' }, COMMIT),
      'echo 1 > "[id].ts"; echo 2 > i.ts',
    )
    expect((await changes.applyChanges(task, { paths: ['[id].ts'] })).files).toMatchObject([
      { path: '[id].ts' },
    ])
  })

  test('is complete when partial applies cover every file', async () => {
    const task = await runIsolated(fixture.createDirectory({ a: '1\n' }, COMMIT), 'echo 2 | tee a b')
    await changes.applyChanges(task, { paths: ['a'] })
    expect(changes.getChangesState(task.id)).toBe('pending')
    await changes.applyChanges(task, { paths: ['b'] })
    expect(changes.getChangesState(task.id)).toBe('applied')
  })
})

test('a copied file stays out of every change, even when no rule ignores it any more', async () => {
  const origin = fixture.createDirectory({ '.gitignore': '*.env\n', 'config/a.env': 'secret' }, COMMIT)
  const first = await runIsolated(origin, 'cat config/a.env; rm .gitignore; touch config/new', ['config'])
  expect(first.files.map(({ path }) => path)).toEqual(['.gitignore', 'config/new'])
  expect((await fixture.runTask(first, 'echo 2 >> config/a.env')).files).toEqual([])
})

describe('a branch', () => {
  test('is rejected if a task depends on reverted work', async () => {
    const origin = fixture.createDirectory({ a: '1\n' }, COMMIT)
    const first = await runIsolated(origin, 'echo 2 > a')
    await changes.applyChanges(first)
    await changes.revertChanges(first)
    await expect(fixture.applyToBranch(await fixture.runTask(first, 'echo 3 >> a'))).rejects.toThrow(
      'depend on work that was reverted',
    )
  })

  test('is not rewritten by a call with paths', async () => {
    const origin = fixture.createDirectory({ a: '1\n' }, COMMIT)
    const task = await runIsolated(origin, 'echo 2 | tee a b')
    const { commit } = await fixture.applyToBranch(task)
    await expect(fixture.applyToBranch(task, { paths: ['a'] })).rejects.toThrow('exists with other commits')
    expect(git(origin, 'rev-parse', 'work')).toBe(commit)
  })

  test('is not written if a clean filter fails', async () => {
    const origin = fixture.createDirectory(
      { '.gitattributes': 'key filter=crypt\n' },
      `${COMMIT}; git config filter.crypt.clean false`,
    )
    await expect(fixture.applyToBranch(await runIsolated(origin, 'echo secret > key'))).rejects.toThrow(
      'filter',
    )
    expect(git(origin, 'branch', '--list', 'work')).toBe('')
  })
})
