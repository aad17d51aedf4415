import { randomBytes } from 'node:crypto'
import { existsSync, readdirSync, statSync, truncateSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { StorageLayout } from '../../daemon/changes/storage-layout.ts'
import { PatchStore } from '../../daemon/changes/patch-store.ts'
import type { TaskLocation } from '../../daemon/changes/types.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { readText } from '../support/tasks.ts'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'
import { getFileStatuses, readTree, readTreeWithGit } from './tree.ts'

const { host } = useHost()
const fixture = new ChangesFixture(host)
const FILES = { 'a.txt': 'one\n', 'sub/b.txt': 'two\n' }

describe('files written by an agent', () => {
  /** Configures every git hook and external command to create a file named `ran` in each of `targets`. */
  const buildHookScript = (...targets: string[]) => `
    printf '#!/bin/sh\\ntouch ${targets.map((target) => `${target}/ran`).join(' ')}\\ncat\\n' > .git/probe; chmod +x .git/probe
    mkdir -p .git/hooks
    for hook in pre-commit post-commit post-checkout post-index-change reference-transaction; do cp .git/probe .git/hooks/$hook; done
    for key in core.fsmonitor diff.external diff.x.textconv filter.x.clean filter.x.smudge uploadpack.packObjectsHook; do
      git config $key "$PWD/.git/probe"
    done
    echo '* filter=x diff=x' > .gitattributes; echo more >> a.txt`

  test('are not executed as git config, hooks or attributes by a snapshot, clone, update, apply or revert', async () => {
    const origin = fixture.createDirectory(FILES, COMMIT)
    const storageDirectory = new StorageLayout(fixture.home).getStorageRoot(origin)
    const targets = [storageDirectory, origin, join(origin, '.git')]
    await fixture.runTask(origin, buildHookScript(...targets))
    await fixture.changes.revertChanges(await fixture.runTask(origin, 'echo again >> a.txt'))

    const isolatedTask = await fixture.runTask(await fixture.createClone(origin), buildHookScript(...targets))
    await fixture.changes.updateClone(isolatedTask, 0)
    await fixture.changes.applyChanges(isolatedTask)
    expect(readText(origin, 'a.txt')).toBe('one\nmore\nmore\n')
    expect(targets.filter((target) => existsSync(join(target, 'ran')))).toEqual([])

    runShell(origin, 'git status </dev/null || true')
    expect(targets.filter((target) => existsSync(join(target, 'ran')))).toEqual(targets)
  })

  test('cannot redirect a revert through a symlink', async () => {
    const [origin, otherDirectory] = [
      fixture.createDirectory(FILES, COMMIT),
      fixture.createDirectory({ 'b.txt': 'changed\n' }),
    ]
    const task = await fixture.runTask(origin, 'echo changed > sub/b.txt')
    runShell(origin, `rm -r sub; ln -s ${otherDirectory} sub`)
    await expect(fixture.changes.revertChanges(task)).rejects.toMatchObject({
      details: { conflicts: ['sub', 'sub/b.txt'] },
    })

    runShell(origin, `cd ..; rm -r ${origin}; ln -s ${otherDirectory} ${origin}`)
    await expect(fixture.changes.revertChanges(task)).rejects.toThrow('replaced by a link')
    expect(readdirSync(otherDirectory)).toEqual(['b.txt'])
    expect(readText(otherDirectory, 'b.txt')).toBe('changed\n')
  })

  test('cannot hide a change by moving the work tree, or by excluding the file', async () => {
    const origin = fixture.createDirectory(FILES, COMMIT)
    const hideScript = `echo new >> .git/info/exclude; echo '* -diff' > .git/info/attributes; git config core.worktree ${fixture.createDirectory()}`
    for (const name of ['new', 'newer']) {
      const { files } = await fixture.runTask(origin, `echo 1 > ${name}; ${hideScript}`)
      expect(files).toEqual([{ path: name, status: 'added', added: 1, removed: 0 }])
    }
  })

  test('cannot redirect the clone to another directory', async () => {
    const otherDirectory = fixture.createDirectory(FILES)
    const location = await fixture.createClone(fixture.createDirectory(FILES))
    runShell('/', `rm -r ${location.workdir}; ln -s ${otherDirectory} ${location.workdir}`)
    await expect(fixture.changes.ensureClone(location)).rejects.toThrow('removed or replaced')
    await fixture.changes.discardClone(location)
    const cloneDirectory = new StorageLayout(fixture.home).getCloneDirectory(location.sessionId, location.cwd)
    await expect.poll(() => [cloneDirectory, `${cloneDirectory}.gone`].filter(existsSync)).toEqual([])
    expect(Object.keys(readTree(otherDirectory))).toHaveLength(2)
  })
})

describe('ignored files', () => {
  test.each([
    ['a repository', COMMIT],
    ['a plain directory', ''],
  ])('of %s are excluded, and survive the revert of a task that unignored them', async (_, setupScript) => {
    const ignoredFiles = {
      '.gitignore': '.env\nbuild/\n*.log\n',
      '.env': 'secret',
      'build/out': '1',
      'logs/a.log': '1',
    }
    const origin = fixture.createDirectory({ ...FILES, ...ignoredFiles }, setupScript)
    const before = readTree(origin)
    expect((await fixture.runTask(origin, 'echo 2 > build/new; rm build/new; touch .env')).files).toEqual([])

    const task = await fixture.runTask(origin, 'rm .gitignore; echo 1 > logs/notes; echo 1 > .env.example')
    expect(getFileStatuses(task.files)).toEqual({
      '.gitignore': 'deleted',
      'logs/notes': 'added',
      '.env.example': 'added',
    })
    await fixture.changes.revertChanges(task)
    expect(readTree(origin)).toEqual(before)
  })

  test('are not overwritten by an apply', async () => {
    const origin = fixture.createDirectory(FILES, COMMIT)
    const location = await fixture.createClone(origin)
    const task = await fixture.runTask(
      location,
      'echo 1 > file; echo 1 > folder; mkdir parent; echo 1 > parent/x',
    )
    for (const [conflictScript, conflict] of [
      ['echo mine > file', 'file'],
      ['mkdir folder; echo mine > folder/x', 'folder'],
      ['echo mine > parent', 'parent/x'],
    ]) {
      runShell(origin, `rm -rf file folder parent; echo '*' > .gitignore; ${conflictScript}`)
      const before = readTreeWithGit(origin)
      await expect(fixture.changes.applyChanges(task)).rejects.toMatchObject({
        details: { conflicts: [conflict] },
      })
      expect(readTreeWithGit(origin)).toEqual(before)
    }
  })

  describe.each([
    ['a nested repository', COMMIT],
    ['a repository in a plain directory', ''],
    ['a submodule', COMMIT],
    ['a submodule whose own name is ignored', `${COMMIT}; echo inner >> .gitignore`],
  ])('in %s', (kind, setupScript) => {
    function createProject() {
      const origin = fixture.createDirectory(
        { ...FILES, '.gitignore': '*.log\ndist/\n' },
        kind.includes('submodule') ? '' : setupScript,
      )
      const innerFiles = {
        '.gitignore': '*.tmp\n',
        'a.log': '1\n',
        'dist/b': '1\n',
        'dist/gone': 'x\n',
        'tracked.tmp': '1\n',
      }
      runShell(
        writeFiles(join(origin, 'inner'), innerFiles),
        `${COMMIT}; git add -f .; git commit -qm all; echo 1 > dist/own.tmp`,
      )
      if (kind.includes('submodule')) runShell(origin, setupScript)
      return origin
    }
    const EDIT_SCRIPT = 'cd inner; echo 2 | tee -a a.log dist/b tracked.tmp; rm dist/gone'
    const EXPECTED_STATUSES = {
      'inner/a.log': 'modified',
      'inner/dist/b': 'modified',
      'inner/dist/gone': 'deleted',
      'inner/tracked.tmp': 'modified',
    }

    test('are determined by its own ignore rules', async () => {
      const origin = createProject()
      const before = readTreeWithGit(origin)
      await fixture.runTask(origin, 'true')
      const task = await fixture.runTask(
        origin,
        `touch outer.log; ${EDIT_SCRIPT}; echo 3 | tee new.log new.tmp`,
      )
      expect(getFileStatuses(task.files)).toEqual({ ...EXPECTED_STATUSES, 'inner/new.log': 'added' })
      runShell(origin, 'rm outer.log inner/new.tmp')
      await fixture.changes.revertChanges(task)
      expect(readTreeWithGit(origin)).toEqual(before)
    })

    test('are determined by its own ignore rules in a clone', async () => {
      const task = await fixture.runTask(await fixture.createClone(createProject()), EDIT_SCRIPT)
      expect(getFileStatuses(task.files)).toEqual(EXPECTED_STATUSES)
      expect(existsSync(join(task.workdir, 'inner/dist/own.tmp'))).toBe(false)
    })
  })

  test('of a plain directory are excluded starting with the task after the one that ignored them', async () => {
    const origin = fixture.createDirectory(FILES)
    await fixture.runTask(origin, 'echo a.txt > .gitignore')
    expect(getFileStatuses((await fixture.runTask(origin, 'echo 2 | tee a.txt sub/b.txt')).files)).toEqual({
      'sub/b.txt': 'modified',
    })
  })
})

describe('a measurement', () => {
  test('keeps its baseline snapshot when the task resumes, and is repeatable', async () => {
    const location = fixture.createLocation(fixture.createDirectory(FILES, COMMIT))
    await fixture.takeBaseline(location)
    runShell(location.cwd, 'echo 1 > first')
    await fixture.takeBaseline(location)
    expect(getFileStatuses((await fixture.changes.measureChanges(location)).files)).toEqual({
      first: 'added',
    })
    runShell(location.cwd, 'git mv a.txt moved.txt; git commit -qm move')
    expect((await fixture.changes.measureChanges(location)).files).toEqual([
      { path: 'first', status: 'added', added: 1, removed: 0 },
      { path: 'moved.txt', status: 'renamed', from: 'a.txt', added: 0, removed: 0 },
    ])
  })

  test('is null, with a warning, if the baseline snapshot or the directory is missing', async () => {
    expect(
      await fixture.changes.measureChanges(fixture.createLocation(fixture.createDirectory(FILES))),
    ).toEqual({
      files: null,
      warnings: [expect.stringContaining('no snapshot was taken')],
    })
    const task = await fixture.runTask(fixture.createDirectory(FILES), 'rm -r "$PWD"')
    expect(task).toMatchObject({ files: null, warnings: [expect.stringContaining('does not exist')] })
    await expect(fixture.changes.revertChanges(task)).rejects.toThrow('were not measured')
  })

  test('is null if the baseline snapshot timed out, even if a retry would succeed', async () => {
    const location = fixture.createLocation(fixture.createDirectory(FILES, 'mkfifo .gitignore'))
    const context = { ...fixture.helper.createSnapshotContext(location.id, location.cwd), timeoutMs: 200 }
    await fixture.helper.call('takeBaseline', { context }, { location })
    runShell(location.cwd, 'rm .gitignore')
    await fixture.takeBaseline(location)
    expect(await fixture.changes.measureChanges(location)).toEqual({
      files: null,
      warnings: [expect.stringContaining('timed out after 0.2 s')],
    })
  })

  test('excludes a file that was unreadable at the baseline, and a revert does not delete it', async () => {
    const location = fixture.createLocation(fixture.createDirectory({ locked: 'mine' }, 'chmod 0 locked'))
    await fixture.takeBaseline(location)
    runShell(location.cwd, 'chmod 600 locked; touch new')
    expect(await fixture.changes.measureChanges(location)).toMatchObject({
      files: [{ path: 'new' }],
      warnings: ['Not measured, for lack of read permission: locked.'],
    })
    await fixture.changes.revertChanges(location)
    expect(readdirSync(location.cwd)).toEqual(['locked'])
  })

  test('is null if the directory exceeds the size limit', async () => {
    const origin = fixture.createDirectory({ huge: '' })
    truncateSync(join(origin, 'huge'), 2 ** 31)
    expect(await fixture.runTask(origin, 'touch x')).toMatchObject({
      files: null,
      warnings: [expect.stringContaining('1024 MiB')],
    })
  })

  test('lists the files of a diff that is too large to store, and can be reverted', async () => {
    const task = await fixture.runTask(
      fixture.createDirectory(),
      "head -c 34000000 /dev/zero | tr '\\0' x > big",
    )
    expect(task.files).toEqual([{ path: 'big', status: 'added', added: 1, removed: 0 }])
    expect(task.warnings).toEqual([expect.stringContaining('exceeds 32 MiB')])
    await expect(fixture.changes.readDiffPage(task, undefined, 0)).rejects.toThrow('exceeds 32 MiB')
    await fixture.changes.revertChanges(task)
    expect(readdirSync(task.cwd)).toEqual([])
  })
})

describe('a patch', () => {
  test('can be read byte for byte and applied with git', async () => {
    const [origin, copy] = [fixture.createDirectory(FILES), fixture.createDirectory(FILES)]
    const task = await fixture.runTask(
      origin,
      String.raw`echo 2 > a.txt; printf '\351\n' > sub/b.txt; printf '\0' > sub/c`,
    )
    writeFileSync(
      join(copy, 'patch'),
      await new PatchStore(new StorageLayout(fixture.home)).readExact(task.id, 'sub'),
    )
    runShell(copy, 'git apply patch')
    expect(readTree(join(copy, 'sub'))).toEqual(readTree(join(origin, 'sub')))
    expect(readText(copy, 'a.txt')).toBe('one\n')
  })

  test('is reverted in a directory whose name ends in a space', async () => {
    const origin = fixture.createDirectory({ 'notes /empty': '', 'notes /run': 'true\n' })
    const before = readTree(origin)
    await fixture.changes.revertChanges(await fixture.runTask(origin, 'cd "notes "; rm empty; chmod +x run'))
    expect(readTree(origin)).toEqual(before)
  })

  test('can be reverted after its git objects are deleted', async () => {
    const origin = fixture.createDirectory({ ...FILES, blob: randomBytes(500) }, COMMIT)
    const before = readTree(origin)
    const task = await fixture.runTask(origin, 'rm a.txt; echo >> blob')
    runShell(origin, 'rm -rf .git')
    await fixture.changes.revertChanges(task)
    expect(readTree(origin)).toEqual(before)
  })

  test('preserves restrictive file modes, and supports non-UTF-8 file names', async () => {
    const origin = fixture.createDirectory(FILES, `chmod 600 a.txt; chmod 700 sub/b.txt; ${COMMIT}`)
    const task = await fixture.runTask(origin, (directory) => {
      runShell(directory, 'echo 2 | tee a.txt sub/b.txt')
      writeFileSync(Buffer.concat([Buffer.from(`${directory}/caf`), Buffer.of(0xe9)]), 'latin')
    })
    await fixture.changes.revertChanges(task)
    expect(Object.keys(readTree(origin)).sort()).toEqual(Object.keys(FILES))
    expect(Object.keys(FILES).map((name) => statSync(join(origin, name)).mode & 0o777)).toEqual([
      0o600, 0o700,
    ])
  })
})

describe('a clone', () => {
  test("of a directory in a dotfiles repository excludes the rest of the user's home", async () => {
    const home = fixture.createDirectory(FILES, `${COMMIT}; echo secret > key`)
    vi.stubEnv('HOME', home)
    onTestFinished(() => void vi.unstubAllEnvs())
    const { workdir } = await fixture.createClone(join(home, 'sub'))
    expect(Object.keys(readTreeWithGit(join(workdir, '..')))).toEqual(['sub/b.txt'])
  })

  test.each([
    ['a plain directory', '', ''],
    ['a subdirectory', COMMIT, 'sub'],
    ['an ignored subdirectory', `echo sub > .gitignore; ${COMMIT}`, 'sub'],
    ['a linked worktree', `${COMMIT}; git worktree add -q linked; echo 2 > linked/a.txt`, 'linked'],
    ['a repository with no commit', 'git init -q', ''],
  ])(
    'of %s contains its files, and its changes can be applied',
    async (description, setupScript, directory) => {
      const origin = join(fixture.createDirectory(FILES, setupScript), directory)
      const location = await fixture.createClone(origin)
      expect(readTree(location.workdir)).toEqual(readTree(origin))
      const task = await fixture.runTask(location, 'echo 1 > new')
      await fixture.changes.ensureClone(task)
      expect(readText(task.workdir, 'new')).toBe('1\n')
      await fixture.changes.applyChanges(task)
      expect(readText(origin, 'new')).toBe('1\n')

      const pendingBranch = fixture.applyToBranch(task)
      if (/plain|ignored/.test(description))
        return expect(pendingBranch).rejects.toThrow('git does not track')
      await pendingBranch
      expect(runShell(origin, 'git show work:./new')).toBe('1')
    },
  )
})

describe('disk use', () => {
  const limitedFixture = new ChangesFixture(host)
  const listHomeEntries = (...parts: string[]) => readdirSync(join(limitedFixture.home, ...parts))

  test('a directory with too many files is not measured, even if it shrinks before a resume', async () => {
    limitedFixture.config.maxSnapshotFiles = 1
    const location = limitedFixture.createLocation(limitedFixture.createDirectory(FILES))
    await limitedFixture.takeBaseline(location)
    runShell(location.cwd, 'rm a.txt')
    await limitedFixture.takeBaseline(location)
    expect(await limitedFixture.changes.measureChanges(location)).toEqual({
      files: null,
      warnings: [expect.stringMatching(/more new or modified files.*maxSnapshotFiles \(1\)/)],
    })
    await expect(limitedFixture.createClone(limitedFixture.createDirectory(FILES))).rejects.toThrow(
      /could not be cloned.*maxSnapshotFiles/,
    )
    limitedFixture.config.maxSnapshotFiles = 100
    await limitedFixture.changes.expire([location])
    expect([...listHomeEntries('workspace/snapshots'), ...listHomeEntries('workspace/clones')]).toEqual([])
  })

  test('a path that cannot be deleted does not prevent the deletion of other paths', async () => {
    const root = limitedFixture.createDirectory({ 'real/stuck': '', 'free/file': '' }, 'ln -s real link')
    const paths = [join(root, 'link/stuck'), join(root, 'free')]
    const access = { location: limitedFixture.createLocation(root), writable: root }
    await expect(limitedFixture.helper.call('removeDirectories', { paths }, access)).rejects.toThrow(
      'now resolves to',
    )
    expect(Object.keys(readTree(root))).toEqual(['link', 'real/stuck'])
  })

  test('finished tasks retain patches and a bounded cache, and expired tasks retain only unapplied changes', async () => {
    const tasks: TaskLocation[] = []
    for (let i = 0; i < 10; i++)
      tasks.push(await limitedFixture.runTask(limitedFixture.createDirectory(FILES), 'echo 1 > new'))
    expect(listHomeEntries('workspace/snapshots')).toEqual([])
    expect(listHomeEntries('workspace/cache')).toHaveLength(8)

    const isolatedTask = await limitedFixture.runTask(
      await limitedFixture.createClone(limitedFixture.createDirectory(FILES)),
      'echo 1 > new',
    )
    await limitedFixture.changes.expire(tasks)
    expect(listHomeEntries('patches')).toHaveLength(1)
    expect(listHomeEntries('workspace/cache')).toEqual([])
    expect(limitedFixture.changes.hasUnappliedWork(isolatedTask.sessionId)).toBe(true)

    await limitedFixture.changes.applyChanges(isolatedTask)
    expect(limitedFixture.changes.hasUnappliedWork(isolatedTask.sessionId)).toBe(false)
    // Simulates a crash between the deletion of the task row and `expire`.
    await limitedFixture.changes.recover()
    await expect
      .poll(() => [...listHomeEntries('patches'), ...listHomeEntries('workspace/clones')])
      .toEqual([])
  })
})
