import { readdirSync, watch } from 'node:fs'
import { expect, onTestFinished, test } from 'vitest'
import { bash, hold, say } from '../../scripts/harness/steps.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { getTaskStatus, readText, submitTask, waitForResult } from '../support/tasks.ts'
import { getLastMessage, runCommands } from './support.ts'
import { readTree } from './tree.ts'

const stack = useStack({ config: { maxClones: 100, maxConcurrent: 6 } })
const { call, callError, model } = stack
const AUTO_APPLY = { isolate: true, autoApply: true }

test('autoApply needs a clone and a verify command', async () => {
  const args = { task: 'Work', cwd: stack.createRepository(), autoApply: true }
  expect((await callError('task_inbox', { ...args, verify: 'true' })).error).toContain('needs isolate: true')
  expect((await callError('task_inbox', { ...args, isolate: true })).error).toContain('needs verify')
})

test(
  '30 tasks, some conflicting and some incompatible, leave a passing tree after every apply',
  { timeout: 240_000 },
  async () => {
    // Each `a-N` is incompatible with `b-N`, and `log` must have no conflict markers.
    const verify = 'for a in a-*; do test ! -e "b-${a#a-}" || exit 1; done; ! grep -q "^[<=>]" log'
    const cwd = stack.createRepository({ log: 'start\n' })
    const isPassing = () =>
      !readdirSync(cwd).some(
        (name, _, names) => name.startsWith('a-') && names.includes(`b-${name.slice(2)}`),
      ) && !/^[<=>]/m.test(readText(cwd, 'log') ?? '')
    const observations: boolean[] = []
    const watcher = watch(cwd, () => observations.push(isPassing()))
    onTestFinished(() => watcher.close())
    const resolveLog = "sed -i '/^[<=>]/d' log"
    const scripts = Array.from({ length: 30 }, (_, index) => {
      if (index < 8) return [`echo ${index} >> log`, resolveLog, resolveLog, resolveLog]
      return index < 18 ? [`touch ${'ab'[index % 2]}-${index >> 1}`] : [`touch own-${index}`]
    })
    const results = await Promise.all(
      scripts.map(async (commands) => {
        const task = model.task(...commands.flatMap((command) => [bash(command), say('Done.')]))
        const taskId = await submitTask(stack, { cwd, verify, task, ...AUTO_APPLY })
        while ((await call('task_wait', { taskId })).results.length === 0);
        return call('task_result', { taskId })
      }),
    )

    const outcomes = results.map(
      ({ status, errorCode, changesState }) => `${errorCode ?? status} ${changesState}`,
    )
    expect([...outcomes.slice(0, 8), ...outcomes.slice(18)]).toEqual(Array(20).fill('done applied'))
    for (let index = 8; index < 18; index += 2)
      expect(outcomes.slice(index, index + 2).sort()).toEqual(['done applied', 'verify_failed pending'])
    expect(results.find(({ error }) => error).error).toContain('on the merge with the origin')
    expect(readText(cwd, 'log').trim().split('\n').sort()).toEqual('0 1 2 3 4 5 6 7 start'.split(' '))
    expect(readdirSync(cwd)).toHaveLength(2 + 5 + 12)
    expect(observations.length).toBeGreaterThanOrEqual(25)
    expect(new Set(observations)).toEqual(new Set([true]))
  },
)

test('a failure in the merged state is returned to the agent, whose fix is then applied', async () => {
  const cwd = stack.createRepository({ name: 'old\n' })
  const barrier = hold()
  const task = model.task(bash('cp name usage'), barrier, say('Done.'), bash('cp name usage'), say('Fixed.'))
  const taskId = await submitTask(stack, {
    cwd,
    task,
    verify: 'cmp name usage',
    verifyRetries: 0,
    ...AUTO_APPLY,
  })
  await barrier.reached
  writeFiles(cwd, { name: 'new\n' })
  barrier.release()
  expect(await waitForResult(stack, taskId)).toMatchObject({
    status: 'done',
    changesState: 'applied',
    evidence: { files: [{ path: 'usage' }] },
  })
  expect(getLastMessage(stack, task)).toMatch(/have been merged[^]*differ/)
  expect(readText(cwd, 'usage')).toBe('new\n')
})

test('in a subdirectory, the rest of the repository is part of what is verified', async () => {
  const top = stack.createRepository({ 'lib/name': 'old\n', 'app/usage': '' })
  const args = { cwd: `${top}/app`, verify: 'cmp ../lib/name usage', verifyRetries: 0, ...AUTO_APPLY }
  const outside = await runCommands(stack, args, 'echo own | tee ../lib/name usage')
  expect(outside).toMatchObject({
    changesState: 'pending',
    evidence: {
      warnings: expect.arrayContaining([
        'Changed outside cwd, which no diff or apply includes: ../lib/name.',
      ]),
    },
  })
  const barrier = hold()
  const copyName = bash('cp ../lib/name usage')
  const taskId = await submitTask(stack, {
    ...args,
    task: model.task(copyName, barrier, say('Done.'), copyName, say('Fixed.')),
  })
  await barrier.reached
  writeFiles(top, { 'lib/name': 'new\n' })
  barrier.release()
  expect(await waitForResult(stack, taskId)).toMatchObject({
    changesState: 'applied',
    evidence: { warnings: [] },
  })
  expect(readText(top, 'app/usage')).toBe('new\n')
})

test('setup runs again after a conflict in a dependency file has been resolved', async () => {
  const cwd = stack.createRepository({ '.gitignore': 'build\n', 'requirements.txt': 'a\n' })
  const barrier = hold()
  const task = model.task(
    bash('echo b >> requirements.txt; cp requirements.txt build'),
    barrier,
    say('Done.'),
    bash("sed -i '/^[<=>]/d' requirements.txt"),
    say('Resolved.'),
  )
  const commands = { setup: 'cp requirements.txt build', verify: 'cmp requirements.txt build' }
  const taskId = await submitTask(stack, { cwd, task, ...commands, ...AUTO_APPLY })
  await barrier.reached
  writeFiles(cwd, { 'requirements.txt': 'a\nc\n' })
  barrier.release()
  expect(await waitForResult(stack, taskId)).toMatchObject({
    changesState: 'applied',
    evidence: { verify: { attempts: 2 } },
  })
  expect(readText(cwd, 'requirements.txt')).toBe('a\nc\nb\n')
})

test('an unchanged origin is verified once', async () => {
  const result = await runCommands(
    stack,
    { cwd: stack.createRepository(), verify: 'true', ...AUTO_APPLY },
    'touch new',
  )
  expect(result).toMatchObject({ changesState: 'applied', evidence: { verify: { attempts: 1 } } })
})

test.each([
  ['deleted a test', 'rm a.test.js'],
  ['changed the verify script', 'echo "exit 0" > check.sh'],
  ['added an ignored source file', 'echo "*.py" > .gitignore; echo 1 > helper.py'],
])('a task that %s stays pending, and so does its follow-up', async (_, command) => {
  const cwd = stack.createRepository({ 'a.test.js': '', 'check.sh': 'true\n' })
  const before = readTree(cwd)
  const first = await runCommands(stack, { cwd, verify: 'sh check.sh', ...AUTO_APPLY }, command)
  const followUp = await runCommands(stack, { sessionId: first.sessionId, autoApply: true }, 'touch more')
  for (const result of [first, followUp])
    expect(result).toMatchObject({
      status: 'done',
      changesState: 'pending',
      evidence: { warnings: expect.arrayContaining([expect.stringContaining('Not applied')]) },
    })
  expect(readTree(cwd)).toEqual(before)
})

test('a task waits while another writes the origin, and can be cancelled or survive a restart meanwhile', async () => {
  const cwd = stack.createRepository({ a: '1\n' })
  const barrier = hold()
  await submitTask(stack, { cwd, task: model.task(bash('true'), barrier, bash('echo 2 > a'), say('Done.')) })
  await barrier.reached
  const taskIds = []
  for (const name of ['cancelled', 'merged']) {
    const taskId = await submitTask(stack, {
      cwd,
      verify: 'cat a',
      task: model.task(bash(`touch ${name}`), say('Done.')),
      ...AUTO_APPLY,
    })
    await expect.poll(async () => (await getTaskStatus(stack, taskId)).phase).toBe('merging')
    taskIds.push(taskId)
  }
  await call('task_cancel', { taskId: taskIds[0] })
  expect(await waitForResult(stack, taskIds[0])).toMatchObject({
    status: 'cancelled',
    changesState: 'pending',
  })
  await stack.restartDaemon('SIGKILL')
  barrier.release()
  expect(await waitForResult(stack, taskIds[1])).toMatchObject({
    changesState: 'applied',
    evidence: { verify: { outputTail: '2' } },
  })
  expect(Object.keys(readTree(cwd)).sort()).toEqual(['a', 'merged'])
})
