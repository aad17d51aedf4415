import { readdirSync, readFileSync, statSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { bash, hold, say } from '../../scripts/harness/steps.ts'
import { git, writeFiles } from '../../scripts/harness/system.ts'
import { runShell } from './fixture.ts'
import { getFileStatuses, readTree, readTreeWithGit } from './tree.ts'

const stack = useStack()
const TRACKED_FILES = { '.gitignore': '.env\n*.log\ndata/\ndist/\nnode_modules/\n', 'a.txt': 'one\n' }
const SECRET = 'the only copy\n'

async function runAndRevert(cwd: string, command: string) {
  const { taskId, evidence } = await stack.call('agent_run', {
    task: stack.model.task(bash(command), say('Done.')),
    cwd,
  })
  expect(evidence.commands).toMatchObject([{ exitCode: 0 }])
  return { evidence, ...(await stack.call('task_revert', { taskId })) }
}

test.each([
  ['.env', 'mv .env found', 'removed .env'],
  ['.env', 'mv .env found; sed -i s/^// found', 'removed .env'],
  ['.env', 'mv .env a.txt', 'removed .env', 'a.txt'],
  ['.env', 'cat .env >> a.txt; rm .env', 'removed .env', 'a.txt'],
  ['.env', 'cp .env found; echo new > .env', 'changed .env'],
  ['.env', '(echo moved; cat .env) > found; echo see the other file > .env', 'changed .env'],
  ['data/deep/notes', 'cp data/deep/notes found; rm data/deep/notes', 'removed data/deep/notes'],
  ['data/notes', 'mv data docs', 'removed data/notes', 'docs/notes'],
  ['node_modules/patched', 'mv node_modules/patched found', undefined],
  ['.git/my-hook', 'mv .git/my-hook found', undefined],
])('a revert backs up the content of %s after: %s', async (path, command, cause, backupName = 'found') => {
  const cwd = writeFiles(stack.createRepository(TRACKED_FILES), { [path]: SECRET })
  const { keptIn, warning } = await runAndRevert(cwd, command)
  expect(readFileSync(join(keptIn, backupName), 'utf8')).toContain(SECRET)
  expect(warning).toEqual(cause && expect.stringContaining(cause))
  expect(dirname(keptIn)).toBe(join(stack.home, 'workspace/kept'))
  expect(statSync(dirname(keptIn)).mode & 0o777).toBe(0o700)
  expect(git(cwd, 'status', '--porcelain')).toBe('')
})

test('a revert has no warning after routine changes to ignored files', async () => {
  const cwd = writeFiles(stack.createRepository({ ...TRACKED_FILES, old: 'moved\n', run: 'true\n' }), {
    '.env': SECRET,
    'test.log': 'an earlier run\n',
    'dist/old.js': 'an earlier build\n',
    'node_modules/unused/index.js': 'unused\n',
  })
  const result = await runAndRevert(
    cwd,
    'echo 2 | tee -a test.log dist/new.js a.txt; rm -r node_modules dist/old.js; cp .env copy; mv old new; echo 3 > old; chmod +x run',
  )
  expect(result).toMatchObject({ changed: true, evidence: { warnings: [] } })
  expect(result).not.toHaveProperty('warning')
  expect(readdirSync(cwd).sort()).toEqual('.env .git .gitignore a.txt dist old run test.log'.split(' '))
})

test('the result reports a deleted ignored file, and the CLI prints the backup path', async () => {
  const runCommand = (command) =>
    stack.call('agent_run', {
      task: stack.model.task(bash(command), say('Done.')),
      cwd: writeFiles(stack.createRepository(TRACKED_FILES), { '.env': SECRET }),
    })
  expect((await runCommand('rm .env')).evidence).toMatchObject({
    files: [],
    warnings: [expect.stringContaining('removed .env')],
  })
  const { taskId } = await runCommand('mv .env found')
  const { stdout, stderr } = await stack.cli('revert', taskId)
  expect(stdout + stderr).toMatch(new RegExp(`kept in .*/kept/${taskId}[^]*removed .env`))
})

test('above the ignored file limit, a new ignored path is still reported', async () => {
  const cwd = stack.createRepository(TRACKED_FILES)
  runShell(cwd, 'mkdir data; cd data; seq 20001 | xargs touch')
  const { evidence } = await runAndRevert(cwd, 'echo 1 > .env')
  expect(evidence.warnings).toEqual([expect.stringMatching(/^Added ignored files.*: \.env\.$/)])
})

test('a file that the user creates while the task runs is kept by the revert', async () => {
  const cwd = stack.createRepository(TRACKED_FILES)
  const barrier = hold()
  const { taskId } = await stack.call('task_inbox', {
    task: stack.model.task(bash('echo 2 > a.txt'), barrier, say('Done.')),
    cwd,
  })
  await barrier.reached
  writeFiles(cwd, { 'notes.txt': SECRET })
  barrier.release()
  await stack.call('task_wait', { taskId })
  const { keptIn } = await stack.call('task_revert', { taskId })
  expect(readTree(keptIn)).toEqual(readTree(stack.createDirectory({ 'a.txt': '2\n', 'notes.txt': SECRET })))
})

test('files that a task unignores are not reported as added, regardless of their names', async () => {
  const names = ['.env', 'two\nlines.log', '*.log', 'data/deep/notes']
  const cwd = writeFiles(
    stack.createRepository(TRACKED_FILES),
    Object.fromEntries(names.map((name) => [name, SECRET])),
  )
  const before = readTreeWithGit(cwd)
  const { evidence } = await runAndRevert(cwd, `echo > .gitignore; mkdir '?? data'; touch '?? data/new'`)
  expect(getFileStatuses(evidence.files)).toEqual({ '.gitignore': 'modified', '?? data/new': 'added' })
  expect(readTreeWithGit(cwd)).toEqual(before)
})
