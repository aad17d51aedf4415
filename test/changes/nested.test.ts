import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, expect, test } from 'vitest'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { removeDirectory, createScratchDirectory, writeFiles } from '../../scripts/harness/system.ts'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'
import { getFileStatuses, readTreeWithGit } from './tree.ts'

const userHome = createScratchDirectory()
writeFiles(userHome, { config: `[core]\nexcludesFile = ${userHome}/ignore\n`, ignore: '.env\n' })
afterAll(() => removeDirectory(userHome))
const { host } = useHost({ env: { GIT_CONFIG_GLOBAL: join(userHome, 'config') } })
const fixture = new ChangesFixture(host)

function createProject(outerFiles: Record<string, string>, innerFiles: Record<string, string>) {
  const origin = fixture.createDirectory(outerFiles, COMMIT)
  runShell(writeFiles(join(origin, 'inner'), innerFiles), COMMIT)
  return origin
}

test("files ignored by the global git config are excluded from a nested repository's diff and clone", async () => {
  const origin = createProject({ a: '1\n' }, { b: '1\n' })
  writeFiles(origin, { '.env': 'secret\n', 'inner/.env': 'secret\n' })
  const task = await fixture.runTask(origin, 'echo 2 | tee -a .env inner/.env inner/b')
  expect(getFileStatuses(task.files)).toEqual({ 'inner/b': 'modified' })
  const { workdir } = await fixture.createClone(origin)
  expect(['inner/b', 'inner/.env'].filter((path) => existsSync(join(workdir, path)))).toEqual(['inner/b'])
})

test("a nested repository is measured with its own index, not the outer repository's", async () => {
  const origin = createProject({ 'local.json': '{}\n' }, { '.gitignore': '*.json\n' })
  const task = await fixture.runTask(
    origin,
    'cd inner; echo 1 | tee local.json forced.json; git add -f forced.json',
  )
  expect(getFileStatuses(task.files)).toEqual({ 'inner/forced.json': 'added' })
})

test("a command in a nested repository's config is not executed", async () => {
  const origin = createProject({ a: '1\n' }, { '.gitignore': '*.log\n', 'b.log': '1\n' })
  const markerPath = join(new StorageLayout(fixture.home).getStorageRoot(origin), 'ran')
  runShell(origin, `git -C inner config core.fsmonitor 'touch ${markerPath} #'`)
  expect(getFileStatuses((await fixture.runTask(origin, 'echo 1 > inner/c')).files)).toEqual({
    'inner/c': 'added',
  })
  expect(existsSync(markerPath)).toBe(false)
  runShell(origin, 'git -C inner ls-files --others')
  expect(existsSync(markerPath)).toBe(true)
})

test.each(['mkdir .GIT; echo 1 > .GIT/x', 'git init -q .GIT; echo 1 > .GIT/x', 'ln -s a .gitmodules'])(
  'a warning names a path that git cannot store, after: %s',
  async (edit) => {
    const task = await fixture.runTask(fixture.createDirectory({ a: '1\n' }, COMMIT), `${edit}; echo 2 > a`)
    expect(task).toMatchObject({
      files: [{ path: 'a' }],
      warnings: [expect.stringMatching(/git cannot store.*\.(GIT|gitmodules)/)],
    })
  },
)

test.each([
  ['whose commit is in conflict', '', 'inner/b'],
  ['in conflict outside the directory', 'sub', 'c'],
])('a submodule %s does not stop a measurement', async (_, subdirectory, file) => {
  const origin = createProject({ 'sub/c': '1\n' }, { b: '1\n' })
  const buildSubmoduleCommit = (name: string) =>
    `git -C inner checkout -qb ${name} main; git -C inner commit -q --allow-empty -m ${name}; git commit -qam ${name}`
  runShell(
    origin,
    `git add inner; git commit -qm inner; git checkout -qb other; ${buildSubmoduleCommit('theirs')}
     git checkout -q main; ${buildSubmoduleCommit('ours')}; ! git merge -q other`,
  )
  expect(runShell(origin, 'git status --porcelain')).toBe('UU inner')
  const before = readTreeWithGit(origin)
  const task = await fixture.runTask(join(origin, subdirectory), `echo 2 >> ${file}`)
  expect(task).toMatchObject({ files: [{ path: file }], warnings: [] })
  await fixture.changes.revertChanges(task)
  expect(readTreeWithGit(origin)).toEqual(before)
})
