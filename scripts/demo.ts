// Demonstrates the sidecar on the real dsh, and asserts each result.
import assert from 'node:assert/strict'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { styleText } from 'node:util'
import { installDsh } from '../daemon/runtime/install.ts'
import type { Json } from './harness/client.ts'
import { bash, combineToolCalls, edit, hold, read, startModel, summary, write } from './harness/model.ts'
import { initRepo, writeFiles } from './harness/system.ts'
import { UpProcess } from './harness/up.ts'

const TEST_COMMAND = 'node --test'
const BUGGY_PROJECT = {
  'sum.mjs': 'export const sum = (a, b) => a - b\n',
  'sum.test.mjs': `import assert from 'node:assert'
import { test } from 'node:test'
import { sum } from './sum.mjs'

test('adds', () => assert.equal(sum(2, 3), 5))
`,
}
const SUMMARY = { changes: 'sum() now adds', verification: 'the test passes' }

const printHeading = (text: string) => console.log(`\n${styleText('bold', text)}`)
const printRow = (label: string, text: string) =>
  console.log(`   ${styleText('dim', label.padEnd(10))}${text}`)
const formatStatus = (status: string) => styleText(status === 'done' ? 'green' : 'red', status)

await installDsh({ onInstall: (directory) => console.error(`Installing dsh into ${directory}`) })
const model = await startModel()
const up = new UpProcess(model)
try {
  console.log(
    'dsh, the sidecar and the MCP client here are real. The model is scripted, so no key is needed.',
  )
  await up.start()
  const client = await up.connect()
  const createRepo = (name: string) => initRepo(writeFiles(join(up.root, name), BUGGY_PROJECT))

  const waitForTask = async (taskId: string): Promise<Json> => {
    const { results } = await client.call('task_wait', { taskId })
    assert.equal(results.length, 1, 'task_wait timed out')
    return results[0]
  }
  const submitTask = async (args: Json): Promise<string> => (await client.call('task_inbox', args)).taskId

  printHeading('1. Run a plan: two parallel steps, and one that needs both')
  const project = initRepo(writeFiles(join(up.root, 'plan'), { 'README.md': 'A calculator.\n' }))
  const submitStep = (name: string, source: string, assertion: string, dependsOn: string[] = []) => {
    const testSource = `import { ${name} } from './${name}.mjs'\nif (!(${assertion})) throw new Error('${name} is wrong')\n`
    const writeSources = combineToolCalls(write(`${name}.mjs`, source), write(`${name}.test.mjs`, testSource))
    const task = model.task(
      `Add ${name}(), with a test.`,
      writeSources,
      summary({ changes: `added ${name}()` }),
    )
    return submitTask({
      task,
      title: name,
      cwd: project,
      dependsOn,
      isolate: true,
      verify: TEST_COMMAND,
      autoApply: true,
    })
  }
  const parallelIds = [
    await submitStep(
      'sum',
      'export const sum = (list) => list.reduce((a, b) => a + b)\n',
      'sum([1, 2]) === 3',
    ),
    await submitStep('count', 'export const count = (list) => list.length\n', 'count([1, 2]) === 2'),
  ]
  const meanSource = `import { count } from './count.mjs'
import { sum } from './sum.mjs'
export const mean = (list) => sum(list) / count(list)
`
  for (const taskId of [
    ...parallelIds,
    await submitStep('mean', meanSource, 'mean([1, 3]) === 2', parallelIds),
  ]) {
    const { title, status, changesState, evidence } = await waitForTask(taskId)
    assert.deepEqual([status, evidence.verify.passed, changesState], ['done', true, 'applied'])
    printRow(title, `${formatStatus(status)}: verified in its clone, then merged and applied`)
  }
  assert.equal(readFileSync(join(project, 'mean.mjs'), 'utf8'), meanSource)

  printHeading('2. Delegate a failing test')
  const steps = [bash(TEST_COMMAND), read('sum.mjs'), edit('sum.mjs', 'a - b', 'a + b'), bash(TEST_COMMAND)]
  const passedResult = await client.call('agent_run', {
    task: model.task('Make the test pass.', ...steps, summary(SUMMARY)),
    cwd: createRepo('passing'),
    verify: TEST_COMMAND,
  })
  printResult(passedResult)
  assert.equal(passedResult.status, 'done')
  assert.deepEqual(passedResult.evidence.files, [
    { path: 'sum.mjs', status: 'modified', added: 1, removed: 1 },
  ])
  assert.equal(passedResult.evidence.verify.passed, true)

  printHeading('3. The same task, to a model that does nothing and claims the same')
  const task = model.task('Make the test pass.', summary(SUMMARY), summary(SUMMARY))
  const failedResult = await waitForTask(
    await submitTask({ task, cwd: createRepo('failing'), verify: TEST_COMMAND }),
  )
  printResult(failedResult)
  assert.equal(failedResult.status, 'error')
  assert.deepEqual(failedResult.evidence.files, [])
  assert.equal(failedResult.evidence.verify.passed, false)

  printHeading('4. Kill dsh while tasks are queued')
  const cwd = createRepo('crash')
  const barrier = hold()
  const taskIds: string[] = []
  for (const entry of [1, 2, 3, 4]) {
    const task = model.task(
      `Log entry ${entry}.`,
      bash(`echo ${entry} >> log.txt`),
      barrier,
      summary({ changes: `logged ${entry}` }),
    )
    taskIds.push(await submitTask({ task, cwd }))
  }
  await barrier.reached
  const { dsh } = await up.waitForPids(client)
  process.kill(dsh, 'SIGKILL')
  printRow('kill -9', `dsh (pid ${dsh}), with one task in mid-turn and three queued`)
  printRow(
    'restart',
    `dsh restarted with pid ${(await up.waitForPids(client, dsh)).dsh}; the client never lost its session`,
  )
  barrier.release()
  for (const [index, taskId] of taskIds.entries()) {
    const { status, resumed } = await waitForTask(taskId)
    printRow(`task ${index + 1}`, `${formatStatus(status)}${resumed ? ', continued after the crash' : ''}`)
    assert.equal(status, 'done')
  }
  const entries = readFileSync(join(cwd, 'log.txt'), 'utf8').trim().split('\n')
  assert.deepEqual(entries, ['1', '2', '3', '4'])
  printRow('log.txt', `${entries.join(' ')}: none lost, none run twice`)

  console.log('\nFor real work, set DEEPSEEK_API_KEY and run: npm start')
} catch (error) {
  console.error(`\nThe demo failed. Sidecar output:\n${up.log}`)
  throw error
} finally {
  await up.close()
  await model.close()
}

function printResult({ status, changes, verification, evidence }: Json): void {
  const { files, commands, verify, warnings } = evidence
  printRow('claimed', `${changes}; ${verification}`)
  printRow(
    'changed',
    files.map((file: Json) => `${file.path} +${file.added} -${file.removed}`).join(', ') || 'nothing',
  )
  printRow(
    'ran',
    commands.map((run: Json) => `${run.command} (exit ${run.exitCode})`).join(', ') || 'nothing',
  )
  printRow('verify', `${verify.command} ${verify.passed ? 'passed' : `failed ${verify.attempts} times`}`)
  for (const warning of warnings) printRow('warning', warning)
  printRow('result', formatStatus(status))
}
