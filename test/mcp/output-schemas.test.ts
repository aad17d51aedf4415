import { beforeAll, expect, test } from 'vitest'
import { tools } from '../../daemon/tools/index.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { ask, bash, escalate, say, summary } from '../../scripts/harness/steps.ts'
import { useStack } from '../support/fixtures.ts'
import { connectV2, PROTOCOL_VERSIONS } from './clients.ts'

const stack = useStack()
const taskTools = tools.filter(({ name }) => name === 'agent_run' || name.startsWith('task_'))
let listings: Json[]

// From then on, the SDK client validates each result against the published schema.
beforeAll(async () => void (listings = (await stack.client.mcp.listTools()).tools))

/** Also checks that the schema declares every field of the result: parsing removes the others. */
async function callAndValidate(name: string, args: Json): Promise<Json> {
  const result = (await stack.client.callRaw(name, args)).structuredContent as Json
  expect(tools.find((tool) => tool.name === name)?.output?.parse(result), name).toEqual(result)
  return result
}

test('every task tool publishes an output schema that accepts new fields and error codes', () => {
  for (const { name } of taskTools) {
    const { outputSchema } = listings.find((listing) => listing.name === name) ?? {}
    expect(outputSchema, name).toMatchObject({
      type: 'object',
      properties: { errorCode: { type: 'string' } },
    })
    expect(JSON.stringify(outputSchema)).not.toMatch(/"additionalProperties":false|verify_failed/)
  }
})

test('every SDK client accepts the error of each task tool', async () => {
  const v2Clients = await Promise.all(PROTOCOL_VERSIONS.map((version) => connectV2(stack, version)))
  for (const client of [stack.client.mcp, ...v2Clients]) {
    await client.listTools()
    for (const { name } of taskTools)
      expect(await client.callTool({ name, arguments: { unknown: 1 } })).toMatchObject({
        isError: true,
        structuredContent: { errorCode: 'invalid_input' },
      })
  }
})

test('the schemas describe a task with prompts, its result at each detail, and its review', async () => {
  const task = stack.model.task(
    ask('Which colour?', 'Red', 'Blue'),
    escalate('true'),
    bash('echo a > a && git add a && git -c user.name=a -c user.email=a@a.test commit -qm Add'),
    summary({ changes: 'Added a' }),
  )
  const args = {
    task,
    cwd: stack.createRepository(),
    isolate: true,
    verify: 'true',
    idempotencyKey: 'review',
  }
  const { taskId } = await callAndValidate('task_inbox', args)
  for (const type of ['question', 'approval']) {
    const { prompts } = await callAndValidate('task_wait', { taskId })
    expect(prompts).toMatchObject([{ type }])
    for (const name of ['task_result', 'task_diff']) await callAndValidate(name, { taskId })
    await stack.call('prompt_respond', { promptId: prompts[0].id, decision: 'deny' })
  }
  for (const detail of ['uri', 'summary', 'normal', 'full'])
    expect(await callAndValidate('agent_run', { ...args, detail })).toMatchObject({ status: 'done', detail })
  for (const name of ['task_wait', 'task_result']) await callAndValidate(name, { taskId, offset: 0 })
  for (const name of ['task_wait', 'task_diff', 'task_cancel']) await callAndValidate(name, { taskId })
  await callAndValidate('task_file', { taskId, path: 'a' })

  const update = await callAndValidate('task_update', { taskId })
  await callAndValidate('task_wait', { taskId: update.taskId })
  await callAndValidate('task_list', { limit: 1 })
  await callAndValidate('task_apply', { taskId })
  for (const name of ['task_revert', 'task_discard']) await callAndValidate(name, { taskId })
})

test('the schemas describe a branch, a compaction, and failed and cancelled tasks', async () => {
  const cwd = stack.createRepository()
  const args = { task: stack.model.task(bash('touch a'), summary()), cwd, isolate: true }
  const failure = await callAndValidate('agent_run', { ...args, verify: 'false', verifyRetries: 0 })
  expect(failure.errorCode).toBe('verify_failed')
  await callAndValidate('task_apply', { taskId: failure.taskId, branch: 'work', force: true })
  const compaction = await stack.call('session_compact', { sessionId: failure.sessionId })
  expect(await callAndValidate('task_result', { taskId: compaction.taskId })).toMatchObject({ ok: true })
  expect((await callAndValidate('agent_run', { ...args, setup: 'false' })).evidence.setup.exitCode).toBe(1)

  const { taskId } = await callAndValidate('agent_run', { task: stack.model.task(ask('Go on?')), cwd })
  await callAndValidate('task_cancel', { taskId })
  expect(await callAndValidate('task_wait', { taskId })).toMatchObject({ status: 'cancelled' })
})

test('the schemas describe candidates, dependencies, output and a retry', async () => {
  const cwd = stack.createRepository()
  const args = { task: stack.model.task(bash('touch a'), summary()), cwd, verify: 'true', candidates: 2 }
  const best = await callAndValidate('agent_run', args)
  expect(best.candidates).toHaveLength(2)
  const dependent = await callAndValidate('agent_run', {
    task: stack.model.task(say('{"count": 1}')),
    cwd,
    dependsOn: [best.taskId],
    outputSchema: { type: 'object' },
  })
  expect(dependent.output).toEqual({ count: 1 })

  const failure = { task: stack.model.task(summary()), cwd, verify: 'false', verifyRetries: 0 }
  const { taskId } = await callAndValidate('agent_run', failure)
  expect((await callAndValidate('task_retry', { taskId })).taskIds).toHaveProperty([taskId])
  await callAndValidate('task_list', {})
})
