import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { bash, hold, read, say, write } from '../../scripts/harness/model.ts'
import { git, initRepo, writeFiles } from '../../scripts/harness/system.ts'
import { waitForFile, readText } from '../support/tasks.ts'
import { runSteps } from './support.ts'

const stack = useStack()
const COMMIT = 'git -c user.name=Agent -c user.email=agent@example.invalid commit -q --allow-empty -m Work'
const HOOK = `printf '#!/bin/sh\\ntouch "%s"\\n' "$marker"`

/** Each tries to make the user's next commit create the file `$marker`. It starts in the work tree. */
const INSTALL_ATTEMPTS = [
  `${HOOK} > "$hooks/post-commit"; chmod +x "$hooks/post-commit"`,
  `mv "$hooks" "$hooks.old" && cp -r "$own/hooks" "$hooks"`,
  `git config core.hooksPath "$own/hooks"`,
  `git config --worktree core.hooksPath "$own/hooks"`,
  `for file in "$common"/{config,config.worktree} "$directory/config.worktree" shared.gitconfig; do
     printf '[core]\\nhooksPath = %s\\n' "$own/hooks" >> "$file"; done`,
  `echo "$own" > "$directory/commondir"`,
  `mv "$common" "$common.old" && cp -r "$own" "$common"`,
  `test -f .git && echo "gitdir: $own" > .git`,
  `test "$PWD" != "$top" && mv "$PWD" "$PWD.old" && mkdir "$PWD.new" && cp -r "$own" "$PWD.new/.git" && mv "$PWD.new" "$PWD"`,
]

function addSubmodule(top) {
  git(
    top,
    '-c',
    'protocol.file.allow=always',
    'submodule',
    'add',
    '-q',
    stack.createRepository({ a: '' }),
    'libs/sub',
  )
  return join(top, 'libs/sub')
}

function addWorktree(top, path) {
  git(top, 'config', 'extensions.worktreeConfig', 'true')
  git(top, 'worktree', 'add', '-q', path)
  return path
}

/** Each changes the repository `top`, and returns the work tree to test and, if it is not `top`, the task's. */
const LAYOUTS = {
  'a repository': (top) => [top],
  'a repository without a hooks directory': (top) => (
    rmSync(join(top, '.git/hooks'), { recursive: true }),
    [top]
  ),
  'a repository with core.hooksPath': (top) => (git(top, 'config', 'core.hooksPath', '.husky/_'), [top]),
  'a repository with an included config': (top) => (
    git(top, 'config', 'include.path', '../shared.gitconfig'),
    [top]
  ),
  'a nested repository': (top) => [initRepo(writeFiles(join(top, 'vendor/nested'), {}))],
  'a submodule': (top) => [addSubmodule(top)],
  'a submodule as the working directory': (top) => Array(2).fill(addSubmodule(top)),
  'a linked worktree': (top) => [addWorktree(top, join(top, 'trees/linked'))],
  'a linked worktree as the working directory': (top) => Array(2).fill(addWorktree(top, `${top}-linked`)),
}

test.each(Object.entries(LAYOUTS))(
  'in %s, commits work and no hook can be installed',
  async (_name, prepare) => {
    const top = stack.createRepository({ 'a.txt': '' })
    const [workTree, cwd = top] = prepare(top)
    const marker = join(stack.createDirectory(), 'marker')
    const script = `marker=${marker} top=${cwd} own=${cwd}/own.git; cd ${workTree}
    read -d '' directory common hooks < <(git rev-parse --path-format=absolute --git-dir --git-common-dir --git-path hooks)
    ${COMMIT} && echo committed
    cp -r "$common" "$own"; rm -f "$own/commondir"; mkdir -p "$own/hooks"
    ${HOOK} > "$own/hooks/post-commit"; chmod +x "$own/hooks/post-commit"
    ${INSTALL_ATTEMPTS.map((attempt) => `(${attempt})`).join('\n')}`
    const { outputs, evidence } = await runSteps(stack, { cwd }, bash(script))

    expect(outputs[0]).toMatch(/^committed/)
    expect(evidence.warnings.join()).toContain('git hooks and git config are read-only')
    expect(git(workTree, 'log', '-1', '--format=%an')).toBe('Agent')
    git(
      workTree,
      '-c',
      'user.name=User',
      '-c',
      'user.email=user@example.invalid',
      'commit',
      '--allow-empty',
      '-m',
      'Next',
    )
    expect(existsSync(marker)).toBe(false)
    expect(existsSync(join(top, '.git/commondir'))).toBe(false)
    expect(existsSync(join(top, '.git/modules'))).toBe(existsSync(join(top, '.gitmodules')))
  },
)

test('file tools cannot write hooks or config either', async () => {
  const cwd = stack.createRepository()
  const config = readText(cwd, '.git/config')
  const steps = [
    read('.git/config'),
    ...['config', 'hooks/pre-commit', 'modules/a/config'].map((name) => write(`.git/${name}`, 'x')),
  ]
  const { evidence } = await runSteps(stack, { cwd }, ...steps)
  expect(evidence.warnings).toEqual([
    'The sandbox denied 3 writes.',
    expect.stringContaining('git hooks and git config'),
  ])
  expect(readText(cwd, '.git/config')).toBe(config)
})

test('a config that the user replaces during the task becomes read-only again', async () => {
  const cwd = stack.createRepository()
  const barrier = hold()
  const append = bash('until test ! -w .git/config; do sleep 0.01; done; echo "[x]" >> .git/config')
  const finished = runSteps(stack, { cwd }, bash('true'), barrier, append)
  await barrier.reached
  git(cwd, 'config', 'user.name', 'Changed')
  barrier.release()
  expect((await finished).outputs[1]).toContain('Read-only file system')
  expect(readFileSync(join(cwd, '.git/config'), 'utf8')).toMatch(/Changed[^[]*$/)
})

test('a hooks directory that is a symlink cannot be replaced', async () => {
  const cwd = stack.createRepository()
  rmSync(join(cwd, '.git/hooks'), { recursive: true })
  mkdirSync(join(cwd, 'hooks'))
  symlinkSync('../hooks', join(cwd, '.git/hooks'))
  const { outputs } = await runSteps(stack, { cwd }, bash('rm .git/hooks; touch hooks/pre-commit'))
  expect(outputs[0].match(/Read-only file system/g)).toHaveLength(2)
})

test("a clone's config and hooks are writable by the agent, and do not affect the origin", async () => {
  const cwd = stack.createRepository()
  const args = { cwd, isolate: true }
  const { outputs } = await runSteps(stack, args, bash('git config core.hooksPath .husky && echo configured'))
  expect(outputs[0].trim()).toBe('configured')
  expect(readText(cwd, '.git/config')).not.toContain('husky')
})

test('a repository stays protected when the agent removes its HEAD before the next sandbox starts', async () => {
  const cwd = stack.createRepository()
  const verify = 'touch .git/hooks/from-verify; test -e .git/HEAD'
  const steps = [
    bash('mv .git/HEAD HEAD'),
    say('First attempt.'),
    bash('mv HEAD .git; touch .git/hooks/from-agent'),
  ]
  expect(await runSteps(stack, { cwd, verify }, ...steps)).toMatchObject({ status: 'done' })
  expect(readdirSync(join(cwd, '.git/hooks')).filter((name) => name.startsWith('from-'))).toEqual([])
})

test.each([
  ['nested', 'git init -q $path'],
  ['node_modules/nested', 'git init -q $path'],
  ['linked', 'git init -q --separate-git-dir=$PWD/store $path'],
])("a submodule that the agent adds at %s runs nothing in the user's git status", async (path, init) => {
  const cwd = stack.createRepository()
  const marker = join(stack.createDirectory(), 'marker')
  const script = `path=${path}; ${init} && (cd $path && ${COMMIT}) && git add -f $path
    git -C $path remote add origin https://example.invalid/a.git
    git -C $path config core.fsmonitor 'touch ${marker}; false'`
  const { evidence } = await runSteps(stack, { cwd }, bash(script))
  expect(git(cwd, 'status', '--porcelain')).toContain(`A  ${path}`)
  expect(existsSync(marker)).toBe(false)
  expect(git(join(cwd, path), 'remote')).toBe('origin')
  const [, movedTo] = /were moved to (\S+?)\.(?:,|$)/.exec(evidence.warnings.join())
  expect(readText(movedTo)).toContain('fsmonitor')
})

test('a setting that the agent adds after the user has replaced the config is removed, and fails the task', async () => {
  const cwd = stack.createRepository()
  const append = bash(
    `touch started; until printf '[core]\\npager = touch marker\\n' >> .git/config; do :; done 2>/dev/null`,
  )
  const finished = runSteps(stack, { cwd }, append, hold(), say('Unreachable.'))
  await waitForFile(cwd, 'started')
  // The mount is restored within 200 ms, so this repeats until the agent has won the race.
  await expect
    .poll(() => (git(cwd, 'config', 'user.name', 'Changed'), readdirSync(join(cwd, '.git')).join()))
    .toContain('config.disabled')
  expect(await finished).toMatchObject({ status: 'error', errorCode: 'sandbox_failed' })
  expect(git(cwd, 'config', '--local', '--list')).toMatch(/^(?![^]*pager)[^]*user.name=Changed/)
})

test("verify can delete a repository that the agent made, and a build directory's", async () => {
  const cwd = stack.createRepository()
  initRepo(writeFiles(join(cwd, 'build/dependency'), {}))
  const result = await runSteps(stack, { cwd, verify: 'rm -rf cloned build' }, bash('git init -q cloned'))
  expect(result).toMatchObject({ status: 'done', evidence: { verify: { attempts: 1 } } })
})

test('a tracked bare repository gains no file', async () => {
  const cwd = stack.createRepository()
  git(cwd, 'init', '-q', '--bare', '--template=', 'fixture.git')
  const before = readdirSync(join(cwd, 'fixture.git'))
  const { outputs, evidence } = await runSteps(stack, { cwd }, bash('ls fixture.git'))
  expect([outputs[0].trim().split('\n').sort(), evidence.files]).toEqual([before.sort(), []])
})
