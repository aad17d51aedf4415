// Routine changes to ignored files produce no warning, and real data loss is still reported.
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { writeFiles } from '../../scripts/harness/system.ts'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'

const { host } = useHost()
const fixture = new ChangesFixture(host)

async function collectWarnings(cwd: string, edit: string) {
  const task = await fixture.runTask(cwd, `${edit}; echo 1 > new`)
  const { losses } = await fixture.changes.revertChanges(task)
  return [...task.warnings, ...losses]
}

test.each(['.venv', 'café/.venv', '.pytest_cache', '.mypy_cache', '.ruff_cache', 'htmlcov'])(
  'deleting %s, which has its own .gitignore, produces no warning',
  async (directory) => {
    const cwd = fixture.createDirectory({ a: '1\n' }, COMMIT)
    writeFiles(join(cwd, directory), { '.gitignore': '*\n', 'deep/data': '1\n', tag: '1\n' })
    expect(await collectWarnings(cwd, `rm -r ${directory}`)).toEqual([])
  },
)

test.each([
  ['dist/*', 'dist/index-1a2b.js'],
  ['build/*', 'build/main.js'],
  ['/target', 'target/debug/app'],
  ['*.egg-info/', 'src/app.egg-info/PKG-INFO'],
  ['.svelte-kit', '.svelte-kit/generated/root.js'],
  ['.nuxt', '.nuxt/app.js'],
  ['.turbo', '.turbo/cookies/1.cookie'],
  ['.DS_Store', 'src/.DS_Store'],
])('deleting build output that matches %s produces no warning', async (rule, path) => {
  const cwd = fixture.createDirectory({ '.gitignore': `${rule}\n`, [path]: '1\n' }, COMMIT)
  expect(await collectWarnings(cwd, `rm ${path}`)).toEqual([])
})

test.each(['build', 'dist', 'src/cache'])(
  'deleting an ignored file in the tracked directory %s is reported',
  async (directory) => {
    const files = { '.gitignore': '*.key\n', [`${directory}/a`]: '1\n', [`${directory}/sign.key`]: '1\n' }
    expect(
      await collectWarnings(fixture.createDirectory(files, COMMIT), `rm ${directory}/sign.key`),
    ).toContain(`removed ${directory}/sign.key`)
  },
)

test("loss paths are relative to the task's working directory, like file paths", async () => {
  const files = { '.gitignore': '.env\n', '.env': '1\n', 'app/a': '1\n', 'app/.env': '1\n' }
  expect(await collectWarnings(join(fixture.createDirectory(files, COMMIT), 'app'), 'rm .env')).toEqual([
    expect.stringContaining('removed .env.'),
    'removed .env',
  ])
})

test.each(['lib', 'dist'])(
  'the deleted repository %s is reported once, regardless of the number of earlier snapshots',
  async (name) => {
    const cwd = fixture.createDirectory({ a: '1\n' }, `git init -q ${name}`)
    expect(await collectWarnings(cwd, 'true')).toEqual([])
    expect((await collectWarnings(cwd, `rm -rf ${name}`)).slice(1)).toEqual([`removed ${name}/.git`])
  },
)

test('a commit in a worktree, its submodule or its clone is not reported as a loss', async () => {
  const library = fixture.createDirectory({ '.gitignore': 'dist\n', b: '1\n' }, COMMIT)
  const cwd = join(fixture.createDirectory(), 'tree')
  const git = 'git -c protocol.file.allow=always'
  runShell(
    fixture.createDirectory({ a: '1\n' }, COMMIT),
    `${git} submodule add -q ${library} lib; git commit -qm lib; git worktree add -q ${cwd}
     cd ${cwd}; ${git} submodule update -q --init; mkdir lib/dist; echo 1 > lib/dist/old.js`,
  )
  const edit = 'rm -rf lib/dist; echo 2 | tee -a a lib/b; git commit -qm more a'
  const task = await fixture.runTask(await fixture.createClone(cwd), edit)
  expect(task).toMatchObject({ files: [{ path: 'a' }, { path: 'lib/b' }], warnings: [] })
  expect((await fixture.changes.revertChanges(task)).losses).toEqual([])
  expect(await collectWarnings(cwd, `${edit}; git -C lib commit -qam more`)).toEqual([])
})
