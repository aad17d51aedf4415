import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { COMMIT, ChangesFixture, runShell, useHost } from './fixture.ts'
import { diffTrees, getFileStatuses, readTree, readTreeWithGit } from './tree.ts'

const FILES = {
  'a.txt': 'one\ntwo\n',
  'gone.txt': 'goes away\n',
  'kept.txt': 'kept\n',
  'sub/a.txt': 'three\n',
  'sub/gone.txt': 'also goes\n',
}
const EDIT_SCRIPT = `echo more >> a.txt; rm -f gone.txt; mkdir -p new; printf '\\0\\1' > new/blob`
const CONFLICT_SCRIPT = `git checkout -qb other; echo theirs > kept.txt; git commit -qam theirs; git checkout -q main
  echo ours > kept.txt; git commit -qam ours; ! git merge -q other`
const buildNestedRepositoryScript = (script: string) =>
  `mkdir inner; (cd inner; echo 1 > x; git init -q; ${script})`

/** Per repository state: the setup script, the working directory, and edits in addition to `EDIT_SCRIPT`. */
const STATES: Record<string, { setup: string; cwd?: string; edit?: string }> = {
  'a plain directory': { setup: '' },
  'a clean repository': { setup: COMMIT },
  'no commit yet': { setup: 'git init -q; git add a.txt' },
  'uncommitted changes and a stash': {
    setup: `${COMMIT}; echo s > a.txt; git stash -q; echo 1 >> a.txt; git add a.txt; echo 2 >> a.txt; echo u > u; git add -N u; echo v > v`,
    edit: 'echo 3 >> u; rm v',
  },
  'a subdirectory': { setup: COMMIT, cwd: 'sub' },
  'an empty subdirectory': { setup: `${COMMIT}; mkdir empty`, cwd: 'empty' },
  'a linked worktree': { setup: `${COMMIT}; git worktree add -q linked`, cwd: 'linked' },
  'a submodule': {
    setup: `${COMMIT}; git -c protocol.file.allow=always submodule -q add "$PWD" module; git commit -qm module`,
    edit: 'echo in >> module/a.txt; echo new > module/new',
  },
  'a nested repository': {
    setup: `${COMMIT}; ${buildNestedRepositoryScript('git add x; git commit -qm x')}`,
    edit: 'echo 2 >> inner/x',
  },
  'a nested repository with no commit': {
    setup: `${COMMIT}; ${buildNestedRepositoryScript('')}`,
    edit: 'echo 2 >> inner/x',
  },
  'a directory that its repository ignores': { setup: `echo sub > .gitignore; ${COMMIT}`, cwd: 'sub' },
  'a split index': { setup: `${COMMIT}; git update-index --split-index` },
  'SHA-256': { setup: `export GIT_DEFAULT_HASH=sha256; ${COMMIT}` },
  'a conflict': { setup: `${COMMIT}; ${CONFLICT_SCRIPT}`, edit: 'echo solved > kept.txt' },
  'a conflict outside the subdirectory': { setup: `${COMMIT}; ${CONFLICT_SCRIPT}`, cwd: 'sub' },
  'assume-unchanged and skip-worktree': {
    setup: `${COMMIT}; git update-index --assume-unchanged a.txt; git update-index --skip-worktree gone.txt; echo local >> a.txt`,
  },
  'a sparse checkout': { setup: `${COMMIT}; git sparse-checkout set --sparse-index elsewhere` },
  'converted line endings': {
    setup: `printf 'one\\r\\ntwo\\r\\n' > a.txt; git init -q; git config core.autocrlf true; ${COMMIT}; git config core.autocrlf false`,
  },
  'a filter that keeps the size': {
    setup: `echo '*.txt filter=rot' > .gitattributes; git init -q; git config filter.rot.clean 'tr a-z b-za'; ${COMMIT}`,
  },
  'a tracked file that is ignored': {
    setup: `${COMMIT}; echo a.txt > .gitignore`,
  },
}

describe.each([
  { runner: 'the namespace sandbox', sandboxBackend: 'namespace', landlock: false },
  { runner: "dsh's bubblewrap", sandboxBackend: 'dsh', landlock: false },
  { runner: "dsh's Landlock", sandboxBackend: 'dsh', landlock: true },
])('under $runner', ({ sandboxBackend, landlock }) => {
  const { host } = useHost({ landlock })

  test('commands run under that sandbox runner', async () => {
    const command = {
      script: 'cat /proc/self/mounts',
      workdir: '/',
      writableRoot: '/var/tmp',
      timeoutMs: 10_000,
    }
    const { stdout } = await host.call('command.run', {
      ...command,
      id: 'mounts',
      sandbox: 'workspace-write',
    })
    expect(stdout === readFileSync('/proc/self/mounts', 'utf8')).toBe(landlock)
  })

  describe.each(['/var/tmp', '/tmp'])('in %s', (root) => {
    const fixture = new ChangesFixture(host, { root })
    Object.assign(fixture.config, { sandboxBackend })

    test.each(Object.entries(STATES))(
      '%s is measured and reverted exactly',
      async (_, { setup, cwd = '', edit = '' }) => {
        const topDirectory = fixture.createDirectory(FILES, setup)
        const directory = join(topDirectory, cwd)
        const [before, beforeWithGit] = [readTree(directory), readTreeWithGit(topDirectory)]

        const task = await fixture.runTask(directory, `${EDIT_SCRIPT}; ${edit}`)
        expect(task.warnings).toEqual([])
        expect(getFileStatuses(task.files)).toEqual(diffTrees(before, readTree(directory)))
        expect(task.files?.length).toBeGreaterThan(1)

        await fixture.changes.revertChanges(task)
        // Also compares the index, the stash, refs and hooks.
        expect(readTreeWithGit(topDirectory)).toEqual(beforeWithGit)
      },
    )
  })

  describe.each([
    { home: '/var/tmp', root: '/var/tmp' },
    { home: '/var/tmp', root: '/tmp' },
    // With sandboxBackend: dsh, the daemon rejects a home in /tmp.
    ...(sandboxBackend === 'dsh' ? [] : ['/var/tmp', '/tmp'].map((root) => ({ home: '/tmp', root }))),
  ])('with the home in $home and the repository in $root', (parentDirectories) => {
    const fixture = new ChangesFixture(host, parentDirectories)
    Object.assign(fixture.config, { sandboxBackend })

    test('a clone matches the working tree, and its changes can be applied to a branch and to that tree', async () => {
      const origin = fixture.createDirectory(FILES, `${COMMIT}; echo dirty >> a.txt; echo mine > untracked`)
      const before = readTreeWithGit(origin)
      const location = await fixture.createClone(origin)
      expect(readTree(location.workdir)).toEqual(readTree(origin))

      // Uses the agent's sandbox: only the clone is writable, and nothing else under /tmp is visible.
      const { stdout, stderr } = await host.call('command.run', {
        id: location.id,
        script: 'git log --format=%s && git status --short && ! git push -q origin HEAD:pushed',
        workdir: location.workdir,
        writableRoot: location.workdir,
        sandbox: 'workspace-write',
        policy: fixture.createAgentPolicy(location),
        timeoutMs: 10_000,
      })
      expect(stdout, stderr).toBe('start\n M a.txt\n?? untracked\n')
      const task = await fixture.runTask(location, EDIT_SCRIPT)
      expect(readTreeWithGit(origin)).toEqual(before)

      await fixture.applyToBranch(task)
      expect(runShell(origin, 'git diff --name-status main work')).toBe('M\ta.txt\nD\tgone.txt\nA\tnew/blob')
      await fixture.changes.applyChanges(task)
      expect(readTree(origin)).toEqual(readTree(location.workdir))

      await fixture.changes.discardClone(task)
      expect(existsSync(location.workdir)).toBe(false)
    })
  })
})
