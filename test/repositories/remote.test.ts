import { execFileSync } from 'node:child_process'
import { hash } from 'node:crypto'
import { existsSync, readdirSync, rmSync } from 'node:fs'
import { dirname, join } from 'node:path'
import { afterAll, expect, onTestFinished, test } from 'vitest'
import { RepositoryService } from '../../daemon/repositories/service.ts'
import { createCaller } from '../../daemon/auth/caller.ts'
import { CloneRepository } from '../../daemon/changes/clone-repository.ts'
import { Config } from '../../daemon/config/schema.ts'
import { openStoreWithKey } from '../../daemon/database/open.ts'
import { bash, say } from '../../scripts/harness/steps.ts'
import {
  createScratchDirectory,
  git,
  initRepo,
  removeDirectory,
  writeFiles,
} from '../../scripts/harness/system.ts'
import { runCommands } from '../changes/support.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { readText, waitForFile, waitForResult } from '../support/tasks.ts'
import { startGitServer } from './git-server.ts'

const PASSWORD = 'git-password-5c1e'
const serverDirectory = createScratchDirectory()
const server = await startGitServer(serverDirectory, `user:${PASSWORD}`)
afterAll(() => {
  server.close()
  removeDirectory(serverDirectory)
})
writeFiles(serverDirectory, {
  credentials: `username=user\npassword=${PASSWORD}\n`,
  gitconfig: `[credential]
helper = "!cat ${serverDirectory}/credentials #"
[url "https://user:wrong-${PASSWORD}@${server.host}/team/denied"]
insteadOf = https://${server.host}/team/denied
[filter "blocking"]
smudge = "cd ${serverDirectory}; if mv checkout.block checkout.started; then while [ -e checkout.started ]; do sleep 0.02; done; kill -9 $PPID; fi; cat"
`,
  // Replaces ssh: records the destination, and runs the remote command on this machine.
  'ssh.sh': `echo "$1" > ${serverDirectory}/ssh.log; cd ${serverDirectory}; exec sh -c "$2"`,
})

const allowedRepositories = [
  `https://${server.host}/team/*`,
  `file://${serverDirectory}/team/*`,
  'git@git.test:team/*',
]
const stack = useStack({
  config: { allowedRepositories },
  env: {
    GIT_CONFIG_GLOBAL: join(serverDirectory, 'gitconfig'),
    GIT_SSL_CAINFO: server.cert,
    GIT_SSH_COMMAND: `sh ${serverDirectory}/ssh.sh`,
    GIT_SSH_VARIANT: 'simple',
    no_proxy: 'localhost',
  },
})
const { call, callError } = stack

const readOriginDirectory = async (client, sessionId) =>
  (await client.call('session_list')).sessions.find((session) => session.sessionId === sessionId).cwd

let remoteCount = 0

function createRemote(files = {}) {
  const path = `team/app-${++remoteCount}.git`
  const bareDirectory = join(serverDirectory, path)
  const workTree = initRepo(writeFiles(createTestDirectory(), { 'a.txt': '1\n', ...files }))
  git(workTree, 'clone', '--quiet', '--bare', '.', bareDirectory)
  const pushCommit = (newFiles, branch = 'main') => {
    git(writeFiles(workTree, newFiles), 'add', '--all')
    git(workTree, 'commit', '--quiet', '--message=Upstream')
    git(workTree, 'push', '--quiet', '--force', bareDirectory, `HEAD:refs/heads/${branch}`)
    return git(workTree, 'rev-parse', 'HEAD')
  }
  return {
    path,
    repository: `https://${server.host}/${path}`,
    fileUrl: `file://${bareDirectory}`,
    pushCommit,
    runGit: (...args) => git(bareDirectory, ...args),
  }
}

test('a task works in a clone of an https remote, pushes a new branch, and never sees the credentials', async () => {
  const { repository, runGit } = createRemote({ '.dsh-sidecar.yml': 'verify: grep -q 2 a.txt' })
  const command = `echo 2 > a.txt; git log --format=%s; git config --list; env; cat ${serverDirectory}/credentials`
  const result = await runCommands(stack, { repository }, command)
  const { taskId, sessionId } = result
  expect(result).toMatchObject({
    status: 'done',
    changesState: 'pending',
    evidence: { verify: { passed: true } },
  })
  expect(result.output).toMatch(/^Start\n[^]*credentials: No such file/)
  expect((await call('task_file', { taskId, path: 'a.txt' })).content).toBe('2\n')
  expect((await call('session_list')).sessions).toMatchObject([{ sessionId }])

  expect((await callError('task_apply', { taskId })).error).toContain('no working tree')
  expect(await call('task_apply', { taskId, branch: 'fix' })).toMatchObject({
    pushed: false,
    changesState: 'pending',
  })
  expect(runGit('branch', '--list', 'fix')).toBe('')
  const pushArgs = { taskId, branch: 'fix', push: true }
  const pushed = await call('task_apply', pushArgs)
  expect(pushed).toMatchObject({
    pushed: true,
    changed: true,
    changesState: 'applied',
    commit: runGit('rev-parse', 'fix'),
  })
  expect(await call('task_apply', pushArgs)).toEqual({ ...pushed, changed: false })

  const followUp = await runCommands(stack, { sessionId, repository }, 'touch b.txt')
  await call('task_apply', { ...pushArgs, taskId: followUp.taskId })
  expect(runGit('rev-parse', 'fix~', 'fix~2')).toBe(`${pushed.commit}\n${runGit('rev-parse', 'main')}`)

  const denied = await callError('task_inbox', {
    task: 'Hello',
    repository: `https://${server.host}/team/denied`,
  })
  expect(denied.error).toContain('Authentication failed')
  expect(JSON.stringify([result.output, result.evidence, denied]) + stack.logs).not.toContain(PASSWORD)
  expect(() => execFileSync('grep', ['-rqF', PASSWORD, stack.home])).toThrow(
    expect.objectContaining({ status: 1 }),
  )
})

test('a push never changes a branch that has other commits, and a rejected push stays pending', async () => {
  const { fileUrl, pushCommit, runGit } = createRemote()
  const { taskId } = await runCommands(stack, { repository: fileUrl }, 'touch b.txt')
  pushCommit({ 'c.txt': '' }, 'taken')
  const refs = runGit('show-ref')
  const expectedCodes = {
    main: 'conflict',
    taken: 'conflict',
    'a..b': 'invalid_input',
    '+a:b': 'invalid_input',
    'main/a': 'operation_failed',
  }
  for (const [branch, errorCode] of Object.entries(expectedCodes))
    expect({ branch, ...(await callError('task_apply', { taskId, branch, push: true })) }).toMatchObject({
      branch,
      errorCode,
    })
  expect(runGit('show-ref')).toBe(refs)
  expect((await call('task_result', { taskId })).changesState).toBe('pending')
})

test('ref selects a branch, tag, commit or other ref, and each submission fetches again', async () => {
  const { repository, pushCommit, runGit } = createRemote()
  runGit('tag', 'v1', 'main')
  const commit = pushCommit({ 'a.txt': '2\n' }, 'topic/一')
  runGit('update-ref', 'refs/pull/7/head', pushCommit({ 'a.txt': '3\n' }, 'other'))
  const readVersion = async (ref, url = repository) => {
    const { taskId, sessionId } = await call('agent_run', { task: 'Hello', repository: url, ref })
    const cwd = await readOriginDirectory(stack, sessionId)
    return { cwd, content: (await call('task_file', { taskId, path: 'a.txt' })).content }
  }
  const versions = await Promise.all(
    ['main', 'v1', 'topic/一', commit.slice(0, 8), 'refs/pull/7/head'].map((ref) => readVersion(ref)),
  )
  expect(versions.map(({ content }) => content).join('')).toBe('1\n1\n2\n2\n3\n')
  pushCommit({ 'a.txt': '4\n' })
  expect(await readVersion('main', `${repository}/`)).toEqual({
    cwd: versions[0].cwd,
    content: '4\n',
  })
  expect((await callError('task_inbox', { task: 'Hello', repository, ref: 'missing' })).errorCode).toBe(
    'not_found',
  )
})

test('task_update merges new commits of the remote, over ssh and with the CLI', async () => {
  const { path, pushCommit, runGit } = createRemote()
  const task = stack.model.task(bash('touch b.txt'), say('Done.'))
  const runJson = async (...args) => JSON.parse((await stack.cli(...args, '--json')).stdout)
  const { taskId } = await runJson('run', task, '--repository', `git@git.test:${path}`, '--ref', 'main')
  const upstreamCommit = pushCommit({ 'c.txt': '' })
  const update = await runJson('update', taskId)
  expect((await stack.cli('apply', update.taskId, '--branch', 'fix', '--push')).stdout).toContain(
    'remote branch fix',
  )
  expect(runGit('rev-parse', 'fix~')).toBe(upstreamCommit)
  expect(runGit('ls-tree', '--name-only', 'fix')).toBe('a.txt\nb.txt\nc.txt')
  expect(readText(serverDirectory, 'ssh.log')).toBe('git@git.test\n')
})

test('a push uploads the Git LFS objects of new files', async () => {
  const { fileUrl, path, runGit } = createRemote({ '.gitattributes': '*.bin filter=lfs -text' })
  const { taskId } = await runCommands(stack, { repository: fileUrl }, 'printf large > new.bin')
  await call('task_apply', { taskId, branch: 'fix', push: true })
  const objectId = hash('sha256', 'large')
  expect(runGit('show', 'fix:new.bin')).toContain(`oid sha256:${objectId}`)
  expect(
    readText(serverDirectory, path, 'lfs/objects', objectId.slice(0, 2), objectId.slice(2, 4), objectId),
  ).toBe('large')
})

test('the config and the token must both allow the URL, and tokens share no origin', async () => {
  const { repository, fileUrl } = createRemote()
  const connect = async (...flags) => stack.connect(await stack.createToken(undefined, ...flags))
  const [rootClient, grantedClient] = await Promise.all([
    connect('--root', stack.root),
    connect('--root', stack.root, '--repository', `https://${server.host}/**`),
  ])
  for (const [client, url] of [
    [stack, `file://${serverDirectory}/team/../other.git`],
    [rootClient, repository],
    [grantedClient, fileUrl],
    [grantedClient, `https://${server.host}/other/app.git`],
  ])
    expect((await client.callError('task_inbox', { task: 'Hello', repository: url })).errorCode).toBe(
      'forbidden',
    )

  const args = { task: 'Hello', repository }
  const [own, other] = await Promise.all([grantedClient.call('agent_run', args), call('agent_run', args)])
  const otherOrigin = await readOriginDirectory(stack, other.sessionId)
  expect(await readOriginDirectory(grantedClient, own.sessionId)).not.toBe(otherOrigin)
  expect((await grantedClient.call('task_list')).tasks).toMatchObject([{ taskId: own.taskId }])
  expect((await callError('task_inbox', { task: 'Hello', cwd: otherOrigin })).errorCode).toBe('forbidden')
})

test('arguments that contradict repository are rejected', async () => {
  const { repository } = createRemote()
  for (const args of [
    { cwd: stack.root },
    { isolate: false },
    { autoApply: true, verify: 'true' },
    { ref: '--all' },
    { repository: undefined, ref: 'main' },
  ])
    expect((await callError('task_inbox', { task: 'Hello', repository, ...args })).errorCode).toBe(
      'invalid_input',
    )
  const { taskId } = await runCommands(stack, { cwd: stack.createRepository(), isolate: true }, 'touch a')
  expect((await callError('task_apply', { taskId, branch: 'fix', push: true })).error).toContain('push needs')
})

test('a crash during a checkout or a push is repaired by the next call', async () => {
  const { repository, pushCommit, runGit } = createRemote({ '.gitattributes': 'm.txt filter=blocking' })
  const first = await runCommands(stack, { repository }, 'touch b.txt')
  pushCommit({ 'a.txt': '2\n', 'm.txt': '2\n', 'z.txt': '2\n' })
  writeFiles(serverDirectory, { 'checkout.block': '' })
  void stack.client.callRaw('task_inbox', { task: 'Hello', repository }).catch(() => {})
  await waitForFile(serverDirectory, 'checkout.started')
  await stack.restartDaemon('SIGKILL')
  rmSync(join(serverDirectory, 'checkout.started'))
  const second = await runCommands(stack, { repository }, 'cat ?.txt; git status --short')
  expect(second.output).toBe('2\n2\n2\n')

  const restart = Promise.withResolvers()
  server.hooks.afterPush = () => stack.restartDaemon('SIGKILL').then(restart.resolve, restart.reject)
  const pushArgs = { taskId: first.taskId, branch: 'fix', push: true }
  void stack.client.callRaw('task_apply', pushArgs).catch(() => {})
  await restart.promise
  server.hooks.afterPush = undefined
  expect((await waitForResult(stack, first.taskId)).changesState).toBe('pending')
  expect(await call('task_apply', pushArgs)).toMatchObject({
    commit: runGit('rev-parse', 'fix'),
    changesState: 'applied',
  })
})

test('an origin without tasks is deleted, and the mirror with its last origin', async () => {
  const { fileUrl, runGit } = createRemote()
  runGit('tag', 'v1', 'main')
  const home = createTestDirectory()
  const store = openStoreWithKey(join(home, 'state.db'), undefined)
  onTestFinished(() => store.close())
  const config = Config.parse({ allowedRepositories })
  const service = new RepositoryService({
    home,
    store,
    config: () => config,
    lockOrigin: async () => new DisposableStack(),
  })
  const caller = createCaller({ identity: 'test', name: 'test', scopes: [] }, config)
  const [unused, used] = ['main', 'v1'].map((ref) => service.resolveOrigin(caller, fileUrl, ref))
  await Promise.all([unused, used].map((origin) => service.refreshOrigin(caller, origin)))
  const clones = new CloneRepository(store)
  await store.write(() =>
    clones.insert({
      deferred: 0,
      shared: 0,
      workdir: '/clone',
      sessionId: 's',
      origin: used.directory,
      source: used.directory,
      cloneDirectory: '/clone',
    }),
  )

  await service.removeUnreferenced()
  expect(existsSync(unused.directory)).toBe(true)
  await service.removeUnreferenced(Date.now() + 1)
  expect([existsSync(unused.directory), git(used.directory, 'status', '--short')]).toEqual([false, ''])
  await store.write(() => clones.remove('/clone'))
  await service.removeUnreferenced(Date.now() + 1)
  expect(readdirSync(dirname(dirname(dirname(used.directory))))).toEqual([])
})
