import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { stringify } from 'yaml'
import { readPlan, sortSteps } from '../../daemon/cli/plan/plan-file.ts'
import { bash, createHttpError, hold, summary } from '../../scripts/harness/model.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { readText } from '../support/tasks.ts'

const writePlan = (text) => join(writeFiles(createTestDirectory(), { 'plan.yml': text }), 'plan.yml')

test('a plan is sorted, with defaults, flags and typed schemas', () => {
  const path = writePlan(
    '\uFEFFdefaults: {cwd: app/, verify: true, model: a}\r\nsteps:\r\n  b:\r\n    task: B\r\n    depends_on: a\r\n' +
      '    candidates: "2"\r\n    outputSchema: {minItems: 1, const: "1", additionalProperties: false}\r\n  a: Do A\r\n',
  )
  const defaults = { cwd: join(path, '../app'), verify: 'true', model: 'flag' }
  expect(readPlan(path, { model: 'flag' })).toMatchObject([
    { ...defaults, name: 'a', title: 'a', task: 'Do A' },
    {
      ...defaults,
      dependsOn: ['a'],
      candidates: 2,
      outputSchema: { minItems: 1, const: '1', additionalProperties: false },
    },
  ])
})

test.each([
  ['steps:\n  a: {task: A, dependsOn: [b]}\n  b: {task: B, dependsOn: [a]}', /cycle: a → b → a/],
  ['steps:\n  a: {task: A, dependsOn: [c]}', /"a" depends on "c", which is not a step/],
  ['steps:\n  - {name: a, task: A}\n  - {name: a, task: B}', /two steps are named "a"/],
  ['steps:\n  a: {task: A, verfy: x}', /Bad step "a".*did you mean verify/],
  ['steps:\n  a: {task: A, verify: npm\u00a0test}', /no-break space at line 2/],
  ['```yaml\nsteps:\n  a: A\n```', /Markdown fence at line 1/],
  ['steps:\n  a: {task: A, outputSchema: {minItems: "1"}}', /outputSchema of "a".*must be integer/],
  ['', /from 1 to 5000 steps/],
])('the plan %j is rejected', (text, message) => {
  expect(() => readPlan(writePlan(text), {})).toThrow(message)
})

test('a chain of 5,000 steps in reverse order is sorted', () => {
  const steps = Array.from({ length: 5000 }, (_, index) => ({
    name: `s${index}`,
    dependsOn: index ? [`s${index - 1}`] : [],
  }))
  expect(sortSteps(steps.toReversed(), 'plan.yml')).toEqual(steps)
})

describe('run --plan', () => {
  const stack = useStack()
  const { model } = stack

  test(
    'a diamond with a best of 2 ends merged, through crashes and a retry',
    { timeout: 120_000 },
    async () => {
      const cwd = stack.createRepository({ README: '' })
      const barrier = hold()
      let isFailing = true
      const path = writePlan(
        stringify({
          defaults: { cwd, isolate: true, autoApply: true, verify: 'test -s base' },
          steps: {
            join: { task: model.task(bash('cat left right > all'), summary()), dependsOn: ['left', 'right'] },
            base: { task: model.task(bash('echo 1 > base'), barrier, summary()) },
            left: { task: model.task(bash('cp base left'), summary()), dependsOn: ['base'], candidates: 2 },
            right: {
              task: model.task(() => (isFailing ? createHttpError(400) : bash('cp base right')), summary()),
              dependsOn: ['base'],
            },
          },
        }),
      )
      const running = stack.cli('run', '--plan', path, '--json', '--key', 'diamond')
      await barrier.reached
      await stack.restartDsh('SIGKILL')
      await stack.restartDaemon('SIGKILL')
      barrier.release()
      const { code, stdout, stderr } = await running
      const { steps } = JSON.parse(stdout)
      expect(code).toBe(2)
      expect(stderr).toMatch(/done +left/)
      expect(steps).toMatchObject({
        base: { status: 'done' },
        left: { changesState: 'applied' },
        right: { errorCode: 'turn_failed' },
        join: { errorCode: 'dependency_failed' },
      })

      isFailing = false
      expect(await stack.cli('retry', steps.right.taskId.slice(0, 8))).toMatchObject({
        code: 0,
        stdout: expect.stringMatching(/join +\w{8} +done +applied/),
      })
      expect(readText(cwd, 'all')).toBe('1\n1\n')
      expect((await stack.cli('run', '--plan', path, '--key', 'diamond')).code).toBe(0)
    },
  )

  test('a plan with more steps than a page of the task list is followed to its end', async () => {
    const steps = Array.from({ length: 105 }, (_, index) => ({
      name: `s${index}`,
      task: 'Skipped',
      dependsOn: [`s${index - 1}`],
    }))
    steps[0] = { name: 's0', task: model.task(createHttpError(400)), dependsOn: [] }
    const { code, stdout } = await stack.cli(
      'run',
      '--plan',
      writePlan(stringify({ defaults: { cwd: stack.createDirectory() }, steps })),
    )
    expect(code).toBe(2)
    expect(stdout.match(/ error /g)).toHaveLength(105)
  })

  test('a bad key ends the command with the cause, and the plan continues', async () => {
    const path = writePlan(
      stringify({
        defaults: { cwd: stack.createDirectory() },
        steps: { a: 'A', b: { task: 'B', dependsOn: ['a'] } },
      }),
    )
    model.fault = () => createHttpError(401, 'Bad key')
    expect(await stack.cli('run', '--plan', path, '--key', 'held')).toMatchObject({
      code: 4,
      stdout: expect.stringContaining('Bad key\nFix:'),
    })
    model.fault = undefined
    await expect.poll(async () => (await stack.cli('run', '--plan', path, '--key', 'held')).code).toBe(0)
  })

  test('a rejected step is named, and the steps before it are cancelled', async () => {
    const path = writePlan(
      stringify({ steps: { a: { task: model.task(hold()), cwd: stack.root }, b: { task: 'B', cwd: '/' } } }),
    )
    expect(await stack.cli('run', '--plan', path)).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/Step "b" was rejected.*were cancelled/),
    })
  })
})
