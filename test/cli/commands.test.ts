import { randomUUID } from 'node:crypto'
import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { useStack } from '../support/fixtures.ts'
import {
  ask,
  bash,
  escalate,
  hold,
  createHttpError,
  say,
  summary,
  combineToolCalls,
} from '../../scripts/harness/steps.ts'
import { findFreePort, git, writeFiles } from '../../scripts/harness/system.ts'
import { findControlCharacters, CONTROL_SEQUENCES, startCli } from './cli-process.ts'

// The CLI must be able to call tools that these settings hide from other clients.
const stack = useStack({ config: { resourceFirst: true, defaultDetail: 'uri' } })

const runCliJson = async (...args: string[]) => JSON.parse((await stack.cli(...args, '--json')).stdout)
const startOnTerminal = (args: string[], env = {}) => startCli(stack.home, args, { terminal: true, env })
const submitTask = (task: string, overrides = {}) =>
  stack.call('task_inbox', { task, cwd: stack.createRepository({ 'a.txt': 'a\n' }), ...overrides })
const waitForTask = (taskId: string) => stack.call('task_wait', { taskId })

describe('run', () => {
  test('uses the current directory, streams each step, and reconnects after the daemon is killed', async () => {
    const barrier = hold()
    const cwd = stack.createRepository({ 'a.txt': 'a\n' })
    const task = stack.model.task(
      bash('echo b >> a.txt'),
      barrier,
      bash('echo new > b.txt'),
      summary({ changes: 'Two files' }),
    )
    const run = startCli(stack.home, ['run', '--verify', 'test -f b.txt'], { cwd })
    run.child.stdin.end(task)
    await run.waitForOutput('▸ bash echo b >> a.txt')
    await stack.daemon.kill()
    await run.waitForOutput('The daemon disconnected')
    barrier.release()
    await stack.daemon.start()

    expect(await run.code, run.stderr).toBe(0)
    expect(run.stderr.match(/^▸ .*/gm)).toEqual(['▸ bash echo b >> a.txt', '▸ bash echo new > b.txt'])
    expect(run.stdout).toContain('│ Changes: Two files')
    expect(run.stdout).toMatch(
      /modified +\+1 +-0 +a.txt\n +added +\+1 +-0 +b.txt\n2 files changed, \+2 -0\nVerify passed/,
    )
    expect(run.stdout).toMatch(/✓ Done \(task \w{8}, .*\)\n$/)
  })

  test('exits with 2 when verify fails, and with 1 when the task is rejected', async () => {
    const flags = ['--verify', 'echo broken; exit 7', '--verify-retries', '0']
    const [failed, rejected, unknownOption] = await Promise.all([
      stack.cli('run', stack.model.task(summary()), '-C', stack.createDirectory(), ...flags),
      stack.cli('run', 'anything', '--json'),
      runCliJson('run', '--bogus'),
    ])
    expect(failed).toMatchObject({
      code: 2,
      stdout: expect.stringMatching(/Verify failed \(exit code 7\).*\n│ broken\n[^]*✗ Failed/),
    })
    expect(rejected).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/^dsh-sidecar: cwd not allowed.*\n$/),
    })
    expect(JSON.parse(rejected.stdout).error).toContain(stack.root)
    expect(unknownOption).toEqual({
      error: expect.stringContaining("unknown option '--bogus'"),
      errorCode: 'invalid_input',
    })
    expect(await runCliJson('tasks', '--status', 'failed')).toMatchObject([{ status: 'error' }])
  })

  test('shows prompts on the terminal, withdraws one answered by another client, and escapes control characters', async () => {
    const getOutsidePath = (name: string) => join(stack.base, name)
    const barrier = hold()
    const task = stack.model.task(
      `Paint ${CONTROL_SEQUENCES}`,
      ask(`Which colour? ${CONTROL_SEQUENCES}`, 'red', `blue`),
      { ...escalate(`touch ${getOutsidePath('allowed')} # ${CONTROL_SEQUENCES}`), text: CONTROL_SEQUENCES },
      escalate(`touch ${getOutsidePath('denied')}`),
      barrier,
      bash(`printf '\\033[2J' | tee "$(printf 'x\\033[2J')"`),
      summary({ changes: CONTROL_SEQUENCES }, CONTROL_SEQUENCES),
    )
    const run = startOnTerminal(['run', task, '-C', stack.createRepository()])
    await run.waitForOutput('A number, or your own answer')
    run.writeInput('2\n')
    await run.waitForOutput('Allow it once?')
    run.writeInput('\nyes\n')
    await run.waitForOutput(`command: touch ${getOutsidePath('denied')}`)
    const { prompts } = await runCliJson('status')
    expect((await stack.cli('deny', prompts[0].id.slice(0, 6), 'Not', 'there')).stdout).toContain('Denied')
    await run.waitForOutput('no longer pending')
    barrier.release()

    expect(await run.code, run.stdout).toBe(0)
    expect([existsSync(getOutsidePath('allowed')), existsSync(getOutsidePath('denied'))]).toEqual([
      true,
      false,
    ])
    const requestText = stack.model.requestsFor(task).at(-1)?.text
    expect(requestText).toContain('"selected":["blue"]')
    expect(requestText).toContain('Not there')

    const id = prompts[0].taskId.slice(0, 8)
    const otherCommands = [['tail', id], ['diff', id], ['tasks'], ['sessions'], ['status', id, '--json']].map(
      (args) => startOnTerminal(args),
    )
    expect(await Promise.all(otherCommands.map(({ code }) => code))).toEqual([0, 0, 0, 0, 0])
    for (const { stdout } of [run, ...otherCommands]) expect(findControlCharacters(stdout)).toEqual([])
    for (const { stdout } of [run, ...otherCommands.slice(0, 2)]) expect(stdout).toContain('\\u001b[2J')
    expect(JSON.parse(otherCommands[4]?.stdout ?? '').changes).toBe(CONTROL_SEQUENCES)
  })

  test('Ctrl-C cancels the task in `run`, but only detaches in `wait`', async () => {
    const task = stack.model.task(bash('touch begun'), ask('Which?', 'one', 'two'), summary())
    const run = startOnTerminal(['run', task, '-C', stack.createRepository()])
    await run.waitForOutput('A number, or your own answer')
    const [{ taskId }] = await runCliJson('tasks', '-n', '1')

    const watcher = startCli(stack.home, ['wait', taskId])
    await watcher.waitForOutput('… waiting for an answer')
    watcher.child.kill('SIGINT')
    expect(await watcher.code).toBe(130)
    expect(watcher.stderr).toContain(
      `The task is still running. Follow it with \`dsh-sidecar wait ${taskId.slice(0, 8)}\``,
    )
    expect(await runCliJson('status', taskId)).toMatchObject({ status: 'running' })

    run.writeInput('\x03')
    expect(await run.code).toBe(130)
    expect(run.stdout).toMatch(/Cancelling the task[^]*begun[^]*✗ Cancelled/)
    expect(run.stdout.split('Cancelling the task')[1]).not.toMatch(/A number, or|no longer pending/)
  })

  test('Ctrl-C before the task is acknowledged cancels it once it is', async () => {
    const run = startCli(stack.home, ['run', '-C', stack.createDirectory()])
    // Exceeds the pipe buffer, so the write completes only after the command has connected and reads stdin.
    await new Promise((resolve) => run.child.stdin.write(' '.repeat(500_000), resolve))
    await stack.daemon.kill()
    run.child.stdin.end(stack.model.task(hold(), summary()))
    await run.waitForOutput('The daemon disconnected')
    run.child.kill('SIGINT')
    await run.waitForOutput('will be cancelled')
    await stack.daemon.start()
    expect(await run.code, run.stderr).toBe(130)
    expect(run.stdout).toContain('✗ Cancelled')
  })
})

test("a user approves an escalation above a token's sandbox limit with approveCommand", async () => {
  const outsidePath = join(stack.base, 'approved')
  const task = stack.model.task(escalate(`touch ${outsidePath}`), ask('Which?', 'one', 'two'), summary())
  const { taskId } = await submitTask(task)
  const [{ approveCommand, id }] = (await waitForTask(taskId)).prompts
  const watcher = startCli(stack.home, ['wait', taskId, '--json'])
  await watcher.waitForOutput(`dsh-sidecar approve ${id.slice(0, 8)}`)

  expect((await stack.cli('approve', taskId)).stderr).toContain(`Its open prompt is ${id.slice(0, 8)}`)
  expect(await stack.cli(...approveCommand.split(' ').slice(1))).toMatchObject({
    code: 0,
    stdout: expect.stringContaining(outsidePath),
  })
  await watcher.waitForOutput('dsh-sidecar answer q-')
  expect((await stack.cli('revert', taskId)).stderr).toContain('Wait for it with `dsh-sidecar wait`')
  expect(await stack.cli('answer', 'q-', 'TWO')).toMatchObject({ code: 0 })

  expect(await watcher.code).toBe(0)
  expect(JSON.parse(watcher.stdout)).toMatchObject({ taskId, status: 'done' })
  expect(existsSync(outsidePath)).toBe(true)
  expect(stack.model.requestsFor(task).at(-1)?.toolResults[0]).toContain('"selected":["two"]')
  expect(await runCliJson('audit', '-n', '2')).toMatchObject([
    { actor: 'cli', subject: { promptId: id, decision: 'approve' } },
    {},
  ])
})

test('piped diff output is a byte-exact patch, and apply and revert update the working directory', async () => {
  const cwd = stack.createRepository({ 'a.txt': 'a\n' })
  const script = String.raw`printf 'caf\351\r\n\033[2J' > a.txt; mkdir sub; printf '\0\1\377' > sub/b.bin; seq 5000 > long.txt`
  const { taskId } = await submitTask(stack.model.task(bash(script), summary()), { cwd, isolate: true })
  await waitForTask(taskId)
  const [fullDiff, partialDiff] = [
    startCli(stack.home, ['diff', taskId.toUpperCase()]),
    startCli(stack.home, ['diff', taskId, './sub/']),
  ]
  const [{ diff }] = await Promise.all([runCliJson('diff', taskId), fullDiff.code, partialDiff.code])
  expect(diff).toContain('+5000\n')
  expect(partialDiff.stdout.match(/^diff --git.*/gm)).toEqual(['diff --git a/sub/b.bin b/sub/b.bin'])

  const copy = writeFiles(stack.createRepository({ 'a.txt': 'a\n' }), { 'the.patch': fullDiff.bytes })
  git(copy, 'apply', 'the.patch')
  expect(readFileSync(join(copy, 'a.txt'), 'latin1')).toBe('caf\xe9\r\n\x1b[2J')
  expect([...readFileSync(join(copy, 'sub/b.bin'))]).toEqual([0, 1, 255])

  expect((await stack.cli('apply', taskId.slice(0, 8))).stdout).toMatch(/3 files changed.*\nApplied in /)
  expect(readFileSync(join(cwd, 'a.txt'))).toEqual(readFileSync(join(copy, 'a.txt')))
  expect((await stack.cli('revert', taskId)).stdout).toContain('Reverted in')
  expect(git(cwd, 'status', '--porcelain')).toBe('')
})

test('diff lists the earlier tasks that apply includes, and a failed task needs --force', async () => {
  const firstTask = await submitTask(stack.model.task(bash('touch one'), summary()), { isolate: true })
  const task = stack.model.task(bash('touch two'), createHttpError(400))
  const { taskId } = await stack.call('task_inbox', { task, sessionId: firstTask.sessionId })
  await waitForTask(taskId)
  expect((await stack.cli('diff', taskId)).stderr).toContain(
    `their diffs too: ${firstTask.taskId.slice(0, 8)}`,
  )
  expect((await stack.cli('apply', taskId)).stderr).toContain('--force')
  expect((await stack.cli('apply', '--force', taskId)).stdout).toMatch(
    /Applied in .*\nWarning: .*ended as error/,
  )
})

test('tail -f prints each event once across pages, and cancel stops the task', async () => {
  const [barrier, endBarrier] = [hold(), hold()]
  const calls = Array.from({ length: 110 }, (_, i) => ({
    calls: [{ name: 'read', args: { file_path: `absent-${i}` } }],
  }))
  const { taskId } = await submitTask(
    stack.model.task(
      bash('echo first'),
      barrier,
      combineToolCalls(...calls),
      bash('echo last'),
      endBarrier,
      say('x'),
    ),
  )
  await barrier.reached
  const tail = startCli(stack.home, ['tail', '-f', '--json', taskId.slice(0, 8)])
  await tail.waitForOutput('echo first')
  tail.child.kill('SIGSTOP')
  barrier.release()
  await endBarrier.reached
  tail.child.kill('SIGCONT')
  await tail.waitForOutput('echo last')
  expect((await stack.cli('cancel', taskId)).stdout).toContain('is cancelled')
  await tail.waitForOutput('turn/end')
  tail.child.kill('SIGINT')

  expect(await tail.code).toBe(0)
  const events = tail.stdout
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line))
  expect(events.filter(({ type }) => type === 'tool/call')).toHaveLength(112)
  expect(events.map(({ seq }) => seq)).toEqual(
    [...new Set(events.map(({ seq }) => seq))].toSorted((a, b) => a - b),
  )
})

test('tables have colour on a terminal, unless NO_COLOR is set', async () => {
  await waitForTask((await submitTask(stack.model.task('修复登录', summary()))).taskId)
  const [colouredRun, plainRun] = [startOnTerminal(['tasks']), startOnTerminal(['tasks'], { NO_COLOR: '1' })]
  const [piped, matchingSessions] = await Promise.all([
    stack.cli('tasks'),
    runCliJson('sessions', '登录'),
    colouredRun.code,
    plainRun.code,
  ])
  expect(colouredRun.stdout).toContain('\x1b[32mdone')
  for (const { stdout } of [plainRun, piped]) expect(stdout).toMatch(/^\w{8} +done .* 修复登录/m)
  expect(plainRun.stdout + piped.stdout).not.toContain('\x1b')
  expect(matchingSessions).toHaveLength(1)
})

test('call invokes any tool, and suggests a fix for an invalid call', async () => {
  const [list, validCall, badTool, badField, malformedJson, unknownTask] = await Promise.all([
    stack.cli('call'),
    stack.cli('call', 'task_list', 'limit=1', '{"status": "done"}'),
    stack.cli('call', 'task_lst'),
    stack.cli('call', 'task_list', 'limit=many'),
    stack.cli('call', 'echo', '{text'),
    stack.cli('cancel', randomUUID()),
  ])
  expect(list.stdout).toMatch(/^agent_run +Run a coding task$/m)
  expect(JSON.parse(validCall.stdout).tasks).toMatchObject([{ status: 'done' }])
  expect([badTool, badField, malformedJson, unknownTask].map(({ code, stderr }) => [code, stderr])).toEqual([
    [1, expect.stringMatching(/^dsh-sidecar: Unknown tool "task_lst". The closest match is task_list.*\n$/)],
    [1, expect.stringMatching(/^dsh-sidecar: .*limit must be a number.\n$/)],
    [1, expect.stringMatching(/^dsh-sidecar: .*neither name=value nor a JSON object.*\n$/)],
    [1, expect.stringMatching(/^dsh-sidecar: No task has an id .* See: dsh-sidecar tasks\n$/)],
  ])
})

test('doctor passes on a healthy stack, and fails once dsh is down', async () => {
  const getCheckLevels = ({ findings }: { findings: { check: string; level: string }[] }) =>
    Object.fromEntries(findings.map(({ check, level }) => [check, level]))
  const healthy = await stack.cli('doctor', '--json')
  expect(healthy.code, healthy.stdout).toBe(0)
  const checks = [
    'node',
    'daemon',
    'dsh',
    'features',
    'bundle',
    'socket',
    'sandbox',
    'git',
    'model key',
    'model',
    'preset',
    'config',
    'roots',
    'certificates',
    'home',
  ]
  expect(getCheckLevels(JSON.parse(healthy.stdout))).toMatchObject(
    Object.fromEntries(checks.map((check) => [check, 'ok'])),
  )

  const webhooks = [{ name: 'closed', url: `http://127.0.0.1:${await findFreePort()}`, secret: 'secret' }]
  stack.daemon.configure({ webhooks })
  await stack.restartDaemon()
  await waitForTask((await submitTask(stack.model.task(summary()))).taskId)
  stack.daemon.configure({ webhooks, model: 'absent', preset: 'absent' })
  await stack.restartDaemon()
  await expect
    .poll(async () => getCheckLevels(await runCliJson('doctor')))
    .toMatchObject({ model: 'fail', preset: 'fail', webhooks: 'warn' })

  await stack.dsh.stop()
  const [unhealthy, status] = await Promise.all([stack.cli('doctor'), stack.cli('status')])
  expect(unhealthy).toMatchObject({
    code: 1,
    stdout: expect.stringMatching(/^fail +dsh +dsh is down.*\n +Fix: /m),
  })
  expect(status).toMatchObject({ code: 0, stdout: expect.stringMatching(/^dsh +down: /m) })
})
