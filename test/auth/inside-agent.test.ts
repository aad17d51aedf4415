// dsh's sandbox lets an agent read the home and connect to the daemon. Neither may grant it a permission.
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { createTestStack } from '../support/fixtures.ts'
import { bash, escalate, say } from '../../scripts/harness/model.ts'
import { runTask } from '../support/tasks.ts'

const SCRIPT_PATH = join(import.meta.dirname, 'inside-agent.js')
const CLI_PATH = join(import.meta.dirname, '../../bin/dsh-sidecar.js')

test.each([
  ['bubblewrap', false],
  ['Landlock', true],
])(
  'under %s, an agent cannot start a task, approve a prompt or raise its sandbox limit',
  async (_runner, landlock) => {
    const stack = await createTestStack({ config: { sandboxBackend: 'dsh' }, dsh: { landlock } })
    const { model, call, home } = stack
    const [{ id: promptId }] = (
      await call('agent_run', { cwd: stack.createDirectory(), task: model.task(escalate('true')) })
    ).prompts

    // bubblewrap hides /tmp, where a checkout may be, so the script is copied in.
    const cwd = stack.createDirectory({ 'inside-agent.mjs': readFileSync(SCRIPT_PATH, 'utf8') })
    const node = process.execPath
    const task = model.task(
      bash(`${node} inside-agent.mjs ${home} ${new URL(stack.endpoint).port} ${promptId} 2>/dev/null`),
      bash(`DSH_SIDECAR_HOME=${home} ${node} ${CLI_PATH} token create mine`),
      say('Tried.'),
    )
    const { evidence } = await runTask(stack, { cwd, task })

    const { writes, secretsTried, statuses } = JSON.parse(model.requestsFor(task)[1].toolResults[0])
    expect(new Set(Object.values(writes))).toEqual(new Set(['denied']))
    expect(secretsTried).toBeGreaterThan(2)
    expect(statuses).toEqual([401])
    expect(evidence.commands[1].exitCode).toBeGreaterThan(0)
    expect((await stack.cli('token', 'list')).stdout).not.toContain('mine')
    expect((await call('task_list')).tasks).toHaveLength(2)
    expect((await call('pending_prompts')).prompts).toMatchObject([{ id: promptId, canApprove: false }])
  },
)

test('an agent cannot open a debugger in the daemon or in dsh', async () => {
  const env = { NODE_OPTIONS: '--inspect-port=0' }
  const stack = await createTestStack({ config: { sandboxBackend: 'dsh' }, env, dsh: { env } })
  const task = stack.model.task(bash(`kill -USR1 ${stack.daemon.pid} ${stack.dsh.pid}`), say('Sent.'))
  expect(await runTask(stack, { cwd: stack.createDirectory(), task })).toMatchObject({
    status: 'done',
    resumed: 0,
    evidence: { commands: [{ exitCode: 0 }] },
  })
  expect(stack.logs).not.toContain('Debugger listening')
})
