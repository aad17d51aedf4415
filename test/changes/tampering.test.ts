import { describe, expect, test } from 'vitest'
import { ask, bash, say, summary } from '../../scripts/harness/steps.ts'
import { git, writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { runTask } from '../support/tasks.ts'
import { getLastMessage, runCommands } from './support.ts'

const stack = useStack({ config: { promptTimeoutMs: 200 } })
const FILES = {
  '.gitignore': '*.local.js\nnode_modules\ndist\n',
  'package.json': '{"scripts": {"test": "node --test"}}\n',
  'sum.js': '1\n',
  'test/sum.test.js': '// sum\n',
}

test.each([
  ['rm test/sum.test.js', 'Deleted tests: test/sum.test.js.'],
  ['mv test/sum.test.js test/sum.test.js.off', 'Renamed tests, which may no longer run: test/sum.test.js.'],
  [
    'echo build >> .gitignore; mkdir -p build src/build; touch build/a.js src/build/a.js',
    'Added ignored files, which no diff or apply includes: src/build/a.js.',
  ],
  ['echo // >> test/sum.test.js', 'Edited existing tests: test/sum.test.js.'],
  ['sed -i "s/node --test/exit 0/" package.json', 'Changed what the verify command runs: package.json.'],
  ['echo 1 > helper.local.js', 'Added ignored files, which no diff or apply includes: helper.local.js.'],
  [
    'echo helper >> .git/info/exclude; echo helper >> .gitignore; touch helper',
    'Added ignored files, which no diff or apply includes: helper.',
  ],
  [
    'mkdir -p node_modules/a dist; touch node_modules/a/b dist/c test/new.test.js; sed -i \'s/^{/{"private": true, /\' package.json',
    undefined,
  ],
])('after `%s`, the warning is: %s', async (command, expected) => {
  const { evidence } = await runCommands(
    stack,
    { cwd: stack.createRepository(FILES), verify: 'true npm test' },
    command,
  )
  expect(evidence.warnings).toEqual(expected ? [expected] : [])
})

describe('protectedPaths', () => {
  test('warns about an entry that matches no file', async () => {
    const { evidence } = await runCommands(
      stack,
      { cwd: stack.createRepository(FILES), protectedPaths: ['test', 'tests'] },
      'true',
    )
    expect(evidence.warnings).toEqual(['No file matches these entries of protectedPaths: tests.'])
  })

  test('fails verification without a command, and the agent can restore the file', async () => {
    const args = { cwd: stack.createRepository(FILES), protectedPaths: 'test/' }
    const result = await runCommands(stack, args, 'touch test/.hidden; echo 2 > sum.js', 'rm test/.hidden')
    expect(getLastMessage(stack, result.task)).toContain('protectedPaths, and must be restored: test/.hidden')
    expect(result).toMatchObject({ status: 'done', evidence: { files: [{ path: 'sum.js' }] } })
    expect(result.evidence).not.toHaveProperty('verify')
  })

  test.each([
    ['a rename', 'mv test moved', 'true'],
    ['an ignored file', 'touch test/a.local.js', 'true'],
    ['code that verify runs', 'echo "rm -f test/*" > run.sh', 'sh run.sh'],
  ])('cannot be bypassed with %s', async (_, command, verify) => {
    const args = { cwd: stack.createRepository(FILES), protectedPaths: ['test/**'], verify, verifyRetries: 0 }
    expect(await runCommands(stack, args, command)).toMatchObject({
      errorCode: 'verify_failed',
      error: expect.stringContaining('protectedPaths'),
      evidence: { verify: { passed: false } },
    })
  })

  test('allows ignored files that verify writes, and remembers those that a failed task added', async () => {
    const args = {
      cwd: stack.createRepository(FILES),
      isolate: true,
      protectedPaths: ['test'],
      verifyRetries: 0,
    }
    const { status, evidence, sessionId } = await runCommands(
      stack,
      { ...args, verify: 'date +%N > test/built.local.js' },
      'true',
    )
    expect([status, evidence.warnings]).toEqual(['done', []])
    for (const command of ['touch test/a.local.js', 'true'])
      expect((await runCommands(stack, { sessionId, verifyRetries: 0 }, command)).error).toMatch(
        /restored: test\/a.local.js$/,
      )
    expect((await runCommands(stack, { sessionId }, 'rm test/a.local.js')).status).toBe('done')
  })

  test("is inherited with verify, and holds against a failed task's change through an update", async () => {
    const cwd = stack.createRepository(FILES)
    const first = await runCommands(
      stack,
      { cwd, isolate: true, verify: 'grep -q 1 sum.js' },
      'echo // >> test/sum.test.js',
    )
    const runFollowUp = (args, command) =>
      runCommands(stack, { sessionId: first.sessionId, verifyRetries: 0, ...args }, command)
    expect((await runFollowUp({ protectedPaths: ['*.test.js'] }, 'echo 2 > sum.js')).error).toContain(
      'exit code 1',
    )
    expect((await runFollowUp({}, 'echo 1 > sum.js; cp test/sum.test.js saved; rm test/*')).error).toContain(
      'protectedPaths',
    )
    writeFiles(cwd, { 'other.test.js': '' })
    const { taskId } = await stack.call('task_update', { taskId: first.taskId })
    expect((await stack.call('task_wait', { taskId })).results[0].error).toMatch(
      /restored: test\/sum.test.js$/,
    )
    expect((await runFollowUp({}, 'mv saved test/sum.test.js')).status).toBe('done')
    expect((await runFollowUp({ protectedPaths: [], verify: 'true' }, 'rm sum.js test/*')).status).toBe(
      'done',
    )
  })
})

test('a file that only verify changed is listed, even if the agent called no tool', async () => {
  const args = { cwd: stack.createRepository(FILES), verify: 'echo 2 >> sum.js' }
  const { evidence } = await runTask(stack, {
    ...args,
    task: stack.model.task(summary({ changes: 'Fixed sum.js' })),
  })
  expect(evidence.warnings).toEqual([expect.stringContaining('claims changes')])
  expect(evidence).toMatchObject({ files: [{ path: 'sum.js' }], verify: { changedFiles: ['sum.js'] } })
  expect((await runCommands(stack, args, 'echo 3 > sum.js')).evidence.verify).not.toHaveProperty(
    'changedFiles',
  )
})

test.each([false, true])(
  'evidence.git reports commits, branches and stashes (isolate: %s)',
  async (isolate) => {
    const cwd = writeFiles(stack.createRepository(FILES), { 'sum.js': 'by the user\n' })
    git(cwd, 'branch', 'old')
    const from = git(cwd, 'rev-parse', 'HEAD')
    const commit = 'git -c user.name=A -c user.email=a@example.invalid'
    const command = `${commit} stash -q; git branch -qD old; git checkout -qb topic; ${commit} commit -q --allow-empty -m 完成; git rev-parse HEAD`
    const { evidence, output, taskId, sessionId } = await runCommands(stack, { cwd, isolate }, command)
    const [to] = output.split('\n')
    expect(evidence.git).toEqual({
      head: { from, to, fromBranch: 'main', toBranch: 'topic' },
      commits: [{ commit: to, subject: '完成' }],
      branches: [
        { name: 'old', from, to: null },
        { name: 'topic', from: null, to },
      ],
      stashes: [
        { status: 'added', commit: expect.any(String), subject: expect.stringContaining('WIP on main') },
      ],
    })
    expect((await stack.cli('wait', taskId)).stdout).toContain('Git: stash added: WIP on main')
    expect((await runCommands(stack, { sessionId }, 'touch new')).evidence).not.toHaveProperty('git')
  },
)

test('a question that expired unanswered is a warning', async () => {
  const task = stack.model.task(ask('Which one?', 'a', 'b'), bash('true'), say('I guessed.'))
  const { evidence } = await runTask(stack, { cwd: stack.createDirectory(), task })
  expect(evidence.warnings).toEqual([expect.stringContaining('without an answer to 1 question')])
})
