import { chmodSync, existsSync, globSync, readdirSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import { bash, say } from '../../scripts/harness/steps.ts'
import {
  getCleanEnv,
  removeDirectory,
  createScratchDirectory,
  waitUntil,
  writeFiles,
} from '../../scripts/harness/system.ts'
import { runShell } from './fixture.ts'
import { readTree, readTreeWithGit } from './tree.ts'

// Wrappers for git and rm. The git wrapper runs `injectedScript` once in a checkout, after the old files were moved.
const binDirectory = createScratchDirectory()
const injectedScript = join(binDirectory, 'injected-script')
const pauseDeletionFlag = join(binDirectory, 'slow-deletion')
const pauseListingFlag = join(binDirectory, 'slow-listing')
writeFiles(binDirectory, {
  git: `#!/bin/sh
    case "$*" in
      *'ls-files -z --modified') [ -e ${injectedScript} ] && mkdir "$GIT_WORK_TREE/../reached" 2>/dev/null && . ${injectedScript};;
      *bigFileThreshold*) while [ -e ${pauseListingFlag} ]; do touch "$GIT_DIR/../../../paused"; sleep 0.02; done;;
    esac
    exec ${runShell('/', 'command -v git')} "$@"`,
  rm: `#!/bin/sh
    case "$*" in *clones/*.gone) while [ -e ${pauseDeletionFlag} ] && [ -e "$3" ]; do sleep 0.02; done;; esac
    exec ${runShell('/', 'command -v rm')} "$@"`,
})
for (const executable of ['git', 'rm']) chmodSync(join(binDirectory, executable), 0o755)
afterAll(() => removeDirectory(binDirectory))

const stack = useStack({ dsh: { env: { PATH: `${binDirectory}:${getCleanEnv().PATH}` } } })
const FILES = {
  written: 'one\n',
  unwritten: 'two\n',
  missing: 'three\n',
  deleted: 'four\n',
  edited: 'five\n',
}
const EDIT_SCRIPT = 'echo changed | tee written unwritten missing edited added; rm deleted'
/** Takes the checkout further, so that some new files are in place. The script runs in `old`, beside `new`. */
const PARTIAL_WRITE_SCRIPT = 'mv ../new/written ../new/added ../..'
const PAUSE_SCRIPT = `touch ../paused; while [ -e ${injectedScript} ]; do sleep 0.02; done`

async function runIsolatedTask() {
  const cwd = stack.createRepository(FILES)
  const { taskId } = await stack.call('agent_run', {
    task: stack.model.task(bash(EDIT_SCRIPT), say('Done.')),
    cwd,
    isolate: true,
  })
  const expectedDirectory = stack.createDirectory(FILES)
  runShell(expectedDirectory, EDIT_SCRIPT)
  return { cwd, taskId, before: readTreeWithGit(cwd), after: readTree(expectedDirectory) }
}

const hasStagingFile = (cwd: string, name: string) =>
  readdirSync(cwd).some((entry) => existsSync(join(cwd, entry, name)))

/** Starts a tool call and waits until it pauses mid-write. The response is lost when a process is killed. */
async function startPausedCall(
  tool: string,
  { cwd, taskId }: { cwd: string; taskId: string },
  script: string,
) {
  writeFileSync(injectedScript, `${script}; ${PAUSE_SCRIPT}`)
  stack.client.callRaw(tool, { taskId }).catch(() => {})
  await waitUntil(() => hasStagingFile(cwd, 'paused'))
}

const waitForStagingCleanup = (cwd: string) =>
  waitUntil(() => !readdirSync(cwd).some((name) => name.startsWith('.dsh-sidecar')))

test('a file deleted during a snapshot does not fail the measurement', async () => {
  const cwd = writeFiles(stack.createRepository(FILES), { '.edited.swp': '' })
  writeFileSync(pauseListingFlag, '')
  const result = stack.call('agent_run', { task: stack.model.task(bash('rm deleted'), say('Done.')), cwd })
  await waitUntil(() => existsSync(join(stack.home, 'workspace/paused')))
  rmSync(join(cwd, '.edited.swp'))
  rmSync(pauseListingFlag)
  expect((await result).evidence).toMatchObject({ files: [{ path: 'deleted' }], warnings: [] })
})

test('a discard returns once the clone is renamed, and deletes its files in the background', async () => {
  const { taskId } = await runIsolatedTask()
  const listClones = () => readdirSync(join(stack.home, 'workspace/clones'))
  const [clone] = listClones()
  writeFileSync(pauseDeletionFlag, '')
  expect(await stack.call('task_discard', { taskId })).toMatchObject({ changed: true })
  expect(listClones()).toEqual([`${clone}.gone`])
  rmSync(pauseDeletionFlag)
  await waitUntil(() => listClones().length === 0)
})

test('an apply whose write fails is rolled back', async () => {
  const { cwd, taskId, before } = await runIsolatedTask()
  writeFileSync(injectedScript, `${PARTIAL_WRITE_SCRIPT}; echo 'No space left on device' >&2; exit 1`)
  expect((await stack.callError('task_apply', { taskId })).error).toMatch(
    /Nothing was changed.*No space left/,
  )
  expect(readTreeWithGit(cwd)).toEqual(before)
})

test.each(['dsh', 'daemon'])(
  'an apply interrupted by a crash of the %s is rolled back, and can be retried',
  async (processName) => {
    const task = await runIsolatedTask()
    await startPausedCall('task_apply', task, PARTIAL_WRITE_SCRIPT)
    await (processName === 'dsh' ? stack.restartDsh('SIGKILL') : stack.restartDaemon('SIGKILL'))
    await waitForStagingCleanup(task.cwd)
    expect(readTreeWithGit(task.cwd)).toEqual(task.before)

    rmSync(injectedScript)
    expect(await stack.call('task_apply', { taskId: task.taskId })).toMatchObject({ changed: true })
    expect(readTree(task.cwd)).toEqual(task.after)
  },
)

test('an apply that finishes while the daemon is down is recorded as applied', async () => {
  const task = await runIsolatedTask()
  await startPausedCall('task_apply', task, 'true')
  await stack.daemon.kill('SIGKILL')
  rmSync(injectedScript)
  await waitUntil(() => hasStagingFile(task.cwd, 'finished'))
  await stack.restartDaemon()
  expect(await stack.call('task_apply', { taskId: task.taskId })).toMatchObject({ changed: false })
  expect(readTree(task.cwd)).toEqual(task.after)
})

test('the rollback of an interrupted revert preserves later user edits', async () => {
  const task = await runIsolatedTask()
  await stack.call('task_apply', { taskId: task.taskId })
  await startPausedCall('task_revert', task, 'mv ../new/written ../new/edited ../..')
  await stack.daemon.kill('SIGKILL')
  writeFiles(task.cwd, { edited: 'by a person\n' })
  await stack.restartDaemon()
  await waitForStagingCleanup(task.cwd)
  rmSync(injectedScript)
  expect(readTree(task.cwd)).toEqual({
    ...task.after,
    ...readTree(stack.createDirectory({ edited: 'by a person\n' })),
  })
})

test('a file that is saved during an apply is kept, and the apply changes nothing', async () => {
  const { cwd, taskId, before } = await runIsolatedTask()
  writeFileSync(injectedScript, 'echo mine > edited')
  expect((await stack.callError('task_apply', { taskId })).error).toMatch(
    /Nothing was changed.*edited is being edited/,
  )
  rmSync(injectedScript)
  expect(readTreeWithGit(cwd)).toEqual({
    ...before,
    ...readTree(stack.createDirectory({ edited: 'mine\n' })),
  })
})

test('an apply in one directory does not delay the tasks and applies of another', async () => {
  const task = await runIsolatedTask()
  await startPausedCall('task_apply', task, 'true')
  const cwd = stack.createRepository(FILES)
  const { taskId } = await stack.call('agent_run', {
    task: stack.model.task(bash('touch new'), say('Done.')),
    cwd,
    isolate: true,
  })
  expect(await stack.call('task_apply', { taskId })).toMatchObject({ changed: true })
  expect(hasStagingFile(task.cwd, 'journal')).toBe(true)
  rmSync(injectedScript)
  await waitForStagingCleanup(task.cwd)
})

test('an update interrupted by a crash of dsh is rolled back and repeated', async () => {
  const { cwd, taskId, after } = await runIsolatedTask()
  await stack.call('task_apply', { taskId })
  writeFiles(cwd, { edited: 'by a person\n' })
  writeFileSync(injectedScript, PAUSE_SCRIPT)
  const update = await stack.call('task_update', { taskId })
  const clones = join(stack.home, 'workspace/clones')
  await waitUntil(() => globSync('*/tree/*/.dsh-sidecar-*/paused', { cwd: clones }).length > 0)
  const [pausedPath] = globSync('*/tree/*/.dsh-sidecar-*/paused', { cwd: clones })
  await stack.dsh.kill()
  rmSync(injectedScript)
  await stack.restartDsh()
  expect((await stack.call('task_wait', { taskId: update.taskId })).results).toMatchObject([
    { status: 'done', evidence: { files: [] } },
  ])
  expect(readTree(join(clones, pausedPath, '../..'))).toEqual({
    ...after,
    ...readTree(stack.createDirectory({ edited: 'by a person\n' })),
  })
})
