import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { expect, onTestFinished, test } from 'vitest'
import { parse } from 'yaml'
import { tools } from '../../daemon/tools/index.ts'
import { installPython } from '../../scripts/harness/install-clients.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { ask, bash, summary } from '../../scripts/harness/steps.ts'

const stack = useStack()

test("Python's client, set up as Hermes, runs a task with a question across a SIGKILL of the daemon", async () => {
  const server = parse((await stack.cli('connect', 'hermes')).stdout).mcp_servers.dsh
  const task = stack.model.task(
    ask('Which colour?', 'red', 'blue'),
    ({ toolResults }) => bash(`echo ${JSON.parse(toolResults[0] ?? '').answers[0].custom} > colour.txt`),
    summary({ changes: 'Wrote colour.txt' }),
  )
  const args = [
    join(import.meta.dirname, 'clients-python.py'),
    JSON.stringify(server),
    task,
    stack.createRepository(),
  ]
  const python = spawn(installPython(), args, {
    env: { HOME: createTestDirectory() },
    stdio: ['pipe', 'pipe', 'inherit'],
  })
  onTestFinished(() => void python.kill())
  const exited = once(python, 'exit')
  const lines = createInterface(python.stdout)[Symbol.asyncIterator]()
  const readNextStage = async () => JSON.parse((await lines.next()).value ?? '"Python exited early"')

  expect(await readNextStage()).toEqual({ tools: tools.flatMap(({ name, core }) => (core ? name : [])) })
  const promptStage = await readNextStage()
  expect(promptStage).toMatchObject({
    prompts: [{ questions: [{ question: 'Which colour?' }] }],
    session: expect.any(String),
  })

  await stack.restartDaemon('SIGKILL')
  python.stdin.end('\n')

  expect(await readNextStage()).toMatchObject({
    session: promptStage.session,
    result: { status: 'done', evidence: { files: [{ path: 'colour.txt' }], verify: { passed: true } } },
    diff: expect.stringContaining('+blue\n'),
  })
  expect(await exited).toEqual([0, null])
})
