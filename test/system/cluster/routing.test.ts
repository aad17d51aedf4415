import { join } from 'node:path'
import { Client, StreamableHTTPClientTransport } from '@modelcontextprotocol/client'
import { ElicitRequestSchema, ResourceUpdatedNotificationSchema } from '@modelcontextprotocol/sdk/types.js'
import { beforeAll, expect, onTestFinished, test } from 'vitest'
import { createLoginLink, launchChromium } from '../../../scripts/harness/browser.ts'
import type { TestClient } from '../../../scripts/harness/client.ts'
import { ask, bash, hold, say, summary } from '../../../scripts/harness/steps.ts'
import { writeFiles } from '../../../scripts/harness/system.ts'
import { getTaskStatus, readText, runTask, submitTask, waitForResult } from '../../support/tasks.ts'
import { connectToNodes, createCommandTask, readClusterStatus, startHeldTask, useCluster } from './support.ts'

const cluster = useCluster({ config: { maxConcurrent: 1, elicitation: true } })
const { call, callError, model } = cluster
let clients: Record<string, TestClient>
beforeAll(async () => void (clients = await connectToNodes(cluster)))

const runCommand = (args, command: string) =>
  runTask(cluster, { ...args, task: createCommandTask(cluster, command) }, 'full')

test('a repository task runs on some node, and every node gives its result, diff and files, and pushes it', async () => {
  const { repository, runGit } = cluster.createRemote({ 'a.txt': '1\n', 'b.txt': 'same\n' })
  const result = await runCommand({ repository, verify: 'grep -q 2 a.txt' }, 'echo 2 > a.txt')
  const { taskId } = result
  expect(result).toMatchObject({
    status: 'done',
    repository,
    changesState: 'pending',
    evidence: { verify: { passed: true } },
  })
  expect(['a', 'b', 'c']).toContain(result.node)

  for (const [name, client] of Object.entries(clients)) {
    expect(await client.call('task_result', { taskId, detail: 'full' })).toMatchObject({
      evidence: result.evidence,
      node: result.node,
      usage: result.usage,
    })
    expect((await client.call('task_diff', { taskId })).diff).toContain('+2')
    expect((await client.call('task_file', { taskId, path: 'b.txt' })).content).toBe('same\n')
    expect((await cluster.getNode(name).cli('diff', taskId.slice(0, 8))).stdout).toContain('+2')
    expect(await client.call('task_apply', { taskId, branch: `from-${name}`, push: true })).toMatchObject({
      pushed: true,
    })
    expect(runGit('show', `from-${name}:a.txt`)).toBe('2')
  }
  for (const client of Object.values(clients))
    expect((await getTaskStatus(client, taskId)).changesState).toBe('applied')
})

test('tasks fill the slots of all nodes, and a token with a backlog does not delay another', async () => {
  const { repository } = cluster.createRemote()
  const held = await Promise.all([0, 1, 2].map(() => startHeldTask(cluster, { repository })))
  expect(held.map(({ node }) => node).sort()).toEqual(['a', 'b', 'c'])
  const backlogIds: string[] = []
  for (let index = 0; index < 3; index++)
    backlogIds.push(await submitTask(cluster, { repository, task: 'Wait' }))
  expect(await getTaskStatus(cluster, backlogIds[0])).toMatchObject({
    status: 'queued',
    waitingFor: 'a node with a free slot',
  })
  const otherClient = await cluster.connect(await cluster.getNode('b').createToken('fair'))
  const barrier = hold()
  await submitTask(otherClient, { repository, task: model.task(barrier, say('Done.')) })

  held[0].barrier.release()
  await barrier.reached
  expect((await readClusterStatus(cluster.getNode('c'))).waitingTasks).toBe(3)
  expect(await call('task_cancel', { taskId: backlogIds.pop() })).toMatchObject({ cancelled: true })
  for (const { release } of [barrier, ...held.map((task) => task.barrier)]) release()
  for (const taskId of backlogIds) expect((await waitForResult(cluster, taskId)).status).toBe('done')
})

test('a cwd selects the only node that has it, and an ambiguous one needs a node', async () => {
  const cwd = cluster.getNode('b').createRepository({ 'a.txt': '1\n' })
  const result = await clients.a.call('agent_run', {
    cwd,
    task: createCommandTask(cluster, 'echo 2 > a.txt'),
  })
  expect(result).toMatchObject({ status: 'done', node: 'b', changesState: 'applied' })
  expect((await clients.c.call('task_diff', { taskId: result.taskId })).diff).toContain('+2')
  await clients.c.call('task_revert', { taskId: result.taskId })
  expect(readText(cwd, 'a.txt')).toBe('1\n')
  expect((await getTaskStatus(clients.a, result.taskId)).changesState).toBe('reverted')

  const common = { cwd: cluster.commonRoot, task: 'Hello' }
  expect(await callError('agent_run', common)).toMatchObject({
    errorCode: 'invalid_input',
    nodes: ['a', 'b', 'c'],
    error: expect.stringContaining('a, b, c'),
  })
  expect((await clients.a.call('agent_run', { ...common, node: ' C ' })).node).toBe('c')
  expect(await callError('agent_run', { ...common, node: 'd' })).toMatchObject({
    errorCode: 'not_found',
    error: expect.stringContaining('a, b, c'),
  })
  expect((await callError('agent_run', { cwd, task: 'Hello', node: 'a' })).errorCode).toBe('forbidden')
  for (const parent of [cluster.commonRoot, cwd])
    expect(
      (await clients.a.callError('agent_run', { cwd: join(parent, 'missing'), task: 'Hello' })).error,
    ).toContain('does not exist')
})

test.each(['cwd', 'repository'])(
  'a follow-up with a %s runs on the node of its session, which every node can read',
  async (kind) => {
    const project =
      kind === 'cwd'
        ? { cwd: cluster.getNode('c').createRepository() }
        : { repository: cluster.createRemote().repository }
    const { sessionId } = await clients.a.call('session_send', {
      ...project,
      message: model.task(bash('echo 1 > new.txt'), say('First answer')),
    })
    expect((await clients.b.call('session_wait', { sessionId })).timeout).toBe(false)
    const [first] = (await call('task_list', { sessionId })).tasks

    for (const client of Object.values(clients)) {
      const result = await client.call('agent_run', {
        sessionId,
        task: createCommandTask(cluster, 'echo more >> new.txt'),
        verify: 'grep -q 1 new.txt',
      })
      expect(result).toMatchObject({ status: 'done', node: first.node, sessionId })
      expect(JSON.stringify(await client.call('session_history', { sessionId, limit: 50 }))).toContain(
        'First answer',
      )
      expect(
        (await client.call('session_list')).sessions.filter((row) => row.sessionId === sessionId),
      ).toHaveLength(1)
      expect(
        (await client.mcp.readResource({ uri: `dsh://sessions/${sessionId}` })).contents[0].text,
      ).toContain(sessionId)
    }
  },
)

test('a session without a task is found on its node', async () => {
  const { sessionId } = await clients.b.call('agent_run', {
    cwd: cluster.getNode('b').createDirectory(),
    task: 'Hello',
  })
  const fork = await clients.a.call('session_fork', { sessionId })
  expect((await clients.c.call('agent_run', { sessionId: fork.sessionId, task: 'Again' })).node).toBe('b')
})

test('an idempotency key gives one task, whichever nodes receive it at the same time', async () => {
  const projects = [
    { repository: cluster.createRemote().repository },
    { cwd: cluster.getNode('a').createDirectory() },
  ]
  for (const [index, project] of projects.entries()) {
    const args = { ...project, task: model.task(say('Once')), idempotencyKey: `key-${index}` }
    const replies = await Promise.all(Object.values(clients).map((client) => client.call('task_inbox', args)))
    expect(new Set(replies.map(({ taskId }) => taskId)).size).toBe(1)
    expect(replies.filter(({ deduplicated }) => deduplicated)).toHaveLength(2)
    await waitForResult(cluster, replies[0].taskId)
    expect(model.requestsFor(args.task)).toHaveLength(1)
    const otherArgs = {
      cwd: cluster.getNode('c').createDirectory(),
      task: 'Other',
      idempotencyKey: args.idempotencyKey,
    }
    expect((await clients.c.callError('task_inbox', otherArgs)).errorCode).toBe('conflict')
  }
})

test('a token is valid everywhere when its command returns, sees only its own tasks, and its revocation cancels them', async () => {
  const token = await cluster.getNode('b').createToken('temporary')
  const tokenClients = await connectToNodes(cluster, token)
  const foreign = await runTask(cluster, { cwd: cluster.getNode('b').createDirectory(), task: 'Private' })
  for (const client of Object.values(tokenClients)) {
    expect((await client.callError('task_result', { taskId: foreign.taskId })).errorCode).toBe('not_found')
    expect((await client.callError('session_status', { sessionId: foreign.sessionId })).errorCode).toBe(
      'not_found',
    )
  }
  const { taskId } = await startHeldTask(
    cluster,
    { repository: cluster.createRemote().repository, node: 'a' },
    'true',
    tokenClients.b,
  )

  expect((await cluster.getNode('c').cli('token', 'revoke', 'temporary')).code).toBe(0)
  for (const client of Object.values(tokenClients))
    await expect(client.call('task_list')).rejects.toThrow(/revoked/)
  expect(JSON.parse((await cluster.getNode('b').cli('wait', taskId, '--json')).stdout).status).toBe(
    'cancelled',
  )
})

test('a diamond of dependencies on three nodes inherits each change once', async () => {
  const { repository, runGit } = cluster.createRemote()
  const submitStep = (node: string, command: string, dependsOn?: string[]) =>
    submitTask(cluster, {
      repository,
      node,
      dependsOn,
      setup: 'echo setup > setup.txt',
      task: createCommandTask(cluster, command),
    })
  const base = await submitStep('a', 'echo base >> a.txt')
  const left = await submitStep('b', 'cp a.txt left.txt', [base])
  const right = await submitStep('c', 'cp a.txt right.txt', [base])
  const last = await submitStep('a', 'cat left.txt right.txt > both.txt', [left, right])

  expect(await waitForResult(cluster, last)).toMatchObject({ status: 'done', node: 'a' })
  expect([(await getTaskStatus(cluster, left)).node, (await getTaskStatus(cluster, right)).node]).toEqual([
    'b',
    'c',
  ])
  await call('task_apply', { taskId: last, branch: 'plan', push: true })
  expect(runGit('show', 'plan:both.txt')).toBe('1\nbase\n1\nbase')
  expect(runGit('ls-tree', '--name-only', 'plan').split('\n')).toEqual([
    'a.txt',
    'both.txt',
    'left.txt',
    'right.txt',
  ])
  expect(runGit('rev-list', '--count', 'main..plan')).toBe('4')
  for (const client of Object.values(clients))
    expect((await getTaskStatus(client, base)).changesState).toBe('applied')
})

test('a failure skips its dependents on other nodes, and one retry resubmits them all', async () => {
  const cwd = cluster.getNode('a').createDirectory()
  const first = await submitTask(cluster, { cwd, task: 'First', verify: 'test -e fixed', verifyRetries: 0 })
  const second = await submitTask(cluster, {
    repository: cluster.createRemote().repository,
    task: 'Second',
    dependsOn: [first],
  })
  const third = await submitTask(cluster, {
    cwd: cluster.getNode('c').createDirectory(),
    task: 'Third',
    dependsOn: [second],
  })
  expect((await waitForResult(cluster, third)).errorCode).toBe('dependency_failed')

  writeFiles(cwd, { fixed: '' })
  const { taskIds } = await clients.b.call('task_retry', { taskId: first })
  expect(Object.keys(taskIds)).toEqual([first, second, third])
  expect(await waitForResult(cluster, taskIds[third])).toMatchObject({ status: 'done', node: 'c' })
  expect(await clients.c.call('task_retry', { taskId: first })).toMatchObject({ taskIds, deduplicated: true })
})

test('candidates run on different nodes, and the best one is continued on its own', async () => {
  const { repository, runGit } = cluster.createRemote()
  const barrier = hold()
  const commands = ['echo wrong > a.txt', 'seq 5 > other.txt; echo 2 > a.txt', 'echo 2 > a.txt']
  const task = model.task(barrier, () => bash(commands.shift()), summary())
  const taskId = await submitTask(cluster, {
    repository,
    task,
    candidates: 3,
    verify: 'grep -q 2 a.txt',
    verifyRetries: 0,
  })
  await expect.poll(() => barrier.requestCount).toBe(3)
  barrier.release()

  const result = await waitForResult(cluster, taskId)
  const candidates = await Promise.all(
    result.candidates.map(async (row) => ({ ...row, ...(await getTaskStatus(cluster, row.taskId)) })),
  )
  expect(candidates.map(({ node }) => node).sort()).toEqual(['a', 'b', 'c'])
  const best = candidates.find((row) => row.best)
  expect(result).toMatchObject({
    status: 'done',
    node: best.node,
    sessionId: best.sessionId,
    evidence: { files: [{ path: 'a.txt' }] },
  })
  await call('task_apply', { taskId, branch: 'best', push: true })
  expect(runGit('diff', '--name-only', 'main', 'best')).toBe('a.txt')
})

test('a prompt ends a wait on another node, and a third node answers it', async () => {
  const task = model.task(ask('Which color?', 'red', 'blue'), summary())
  const { taskId, prompts } = await clients.b.call('agent_run', {
    cwd: cluster.getNode('a').createDirectory(),
    task,
  })
  expect((await clients.c.call('pending_prompts')).prompts).toMatchObject([{ id: prompts[0].id, taskId }])
  await clients.c.call('prompt_respond', { promptId: prompts[0].id, answer: 'blue' })
  expect(await clients.b.call('task_wait', { taskId })).toMatchObject({ status: 'done' })
  expect(model.requestsFor(task).at(-1)?.toolResults.join()).toContain('blue')
})

test.each(['cwd', 'repository'])('any node cancels a running task with a %s', async (kind) => {
  const project =
    kind === 'cwd'
      ? { cwd: cluster.getNode('a').createDirectory() }
      : { repository: cluster.createRemote().repository, node: 'a' }
  const { taskId } = await startHeldTask(cluster, project)
  await expect.poll(async () => (await getTaskStatus(clients.b, taskId)).activity).toBe('generating')
  await clients.b.call('task_cancel', { taskId })
  expect((await waitForResult(clients.c, taskId)).status).toBe('cancelled')
})

test('subscriptions, elicitation and cancellation work through a round-robin load balancer', async () => {
  const client = await cluster.connect(cluster.client.token, { capabilities: { elicitation: {} } })
  client.mcp.setRequestHandler(ElicitRequestSchema, ({ params }) => ({
    action: 'accept',
    content: { [Object.keys(params.requestedSchema.properties)[0]]: 'green' },
  }))
  const updatedUris: string[] = []
  client.mcp.setNotificationHandler(
    ResourceUpdatedNotificationSchema,
    ({ params }) => void updatedUris.push(params.uri),
  )
  const cwd = cluster.getNode('b').createDirectory()
  const { taskId, barrier } = await startHeldTask(cluster, { cwd })
  await client.mcp.subscribeResource({ uri: `dsh://queue/${taskId}` })
  barrier.release()
  await expect.poll(() => updatedUris).toContain(`dsh://queue/${taskId}`)

  expect(
    (await client.call('agent_run', { cwd, task: model.task(ask('Which color?'), summary()) })).status,
  ).toBe('done')

  const [controller, otherBarrier] = [new AbortController(), hold()]
  const run = client.call(
    'agent_run',
    { cwd, title: 'Aborted call', task: model.task(otherBarrier) },
    { signal: controller.signal },
  )
  await otherBarrier.reached
  controller.abort()
  await expect(run).rejects.toThrow()
  await expect
    .poll(async () => (await call('task_list', { text: 'Aborted call' })).tasks[0].status)
    .toBe('cancelled')
})

test('a client of the stateless protocol version gets a result through the load balancer', async () => {
  const client = new Client(
    { name: 'test', version: '0' },
    { versionNegotiation: { mode: { pin: '2026-07-28' } } },
  )
  const headers = { authorization: `Bearer ${cluster.client.token}` }
  await client.connect(
    new StreamableHTTPClientTransport(new URL(cluster.endpoint), { requestInit: { headers } }),
  )
  onTestFinished(() => client.close())
  const result = await client.callTool({
    name: 'agent_run',
    arguments: { repository: cluster.createRemote().repository, task: 'Hello' },
  })
  expect(result.structuredContent).toMatchObject({ status: 'done' })
})

test('pages of task_list continue on any node', async () => {
  const { tasks } = await call('task_list', { limit: 1000 })
  const pagedIds: string[] = []
  for (let page, index = 0; !page || page.nextBefore; index++) {
    page = await clients['abc'[index % 3]].call('task_list', { limit: 7, before: page?.nextBefore })
    pagedIds.unshift(...page.tasks.map(({ taskId }) => taskId))
  }
  expect(tasks.length).toBeGreaterThan(7)
  expect(pagedIds).toEqual(tasks.map(({ taskId }) => taskId))
})

test('a discard on any node ends the session on all of them', async () => {
  const { taskId, sessionId } = await runCommand(
    { repository: cluster.createRemote().repository, node: 'a' },
    'echo 2 > a.txt',
  )
  await clients.b.call('task_discard', { taskId })
  expect((await getTaskStatus(clients.c, taskId)).changesState).toBe('discarded')
  expect((await clients.c.callError('agent_run', { sessionId, task: 'More' })).error).toContain('discarded')
  expect((await clients.c.callError('task_apply', { taskId, branch: 'x', push: true })).error).toContain(
    'discarded',
  )
})

test('drain waits for the tasks of a node, which takes no others until it is resumed', async () => {
  const { repository } = cluster.createRemote()
  const { barrier } = await startHeldTask(cluster, { repository, node: 'c' })
  const draining = cluster.getNode('a').cli('cluster', 'drain', 'c')
  await expect
    .poll(async () => (await readClusterStatus(cluster.getNode('b'))).nodes[2])
    .toMatchObject({ state: 'draining', running: 1, slots: 1 })
  barrier.release()
  expect(await draining).toMatchObject({ code: 0, stdout: expect.stringContaining('is drained') })

  expect((await runTask(cluster, { repository, node: 'c', task: 'Hello' })).node).not.toBe('c')
  const cwd = cluster.getNode('c').createDirectory()
  expect((await callError('task_inbox', { cwd, task: 'Hello' })).error).toContain('being drained')
  const { findings } = JSON.parse((await cluster.getNode('a').cli('doctor', '--json')).stdout)
  expect(findings.filter(({ check }) => check === 'cluster').map(({ level }) => level)).toEqual([
    'ok',
    'note',
  ])
  const headers = { authorization: `Bearer ${cluster.client.token}` }
  const metrics = await (await cluster.getNode('a').fetch('/metrics', { headers })).text()
  expect(metrics).toContain('dsh_sidecar_cluster_nodes{state="ready"} 2\n')
  expect(metrics).toContain('dsh_sidecar_cluster_database_up 1\n')
  const init = {
    method: 'POST',
    headers: { ...headers, 'content-type': 'application/json' },
    body: '{"action":"resume","node":"c"}',
  }
  expect(await (await cluster.getNode('a').fetch('/cluster', init)).json()).toMatchObject({
    errorCode: 'forbidden',
  })

  await cluster.getNode('c').cli('cluster', 'resume')
  expect((await runTask(cluster, { cwd, task: 'Hello' })).node).toBe('c')
})

test('a login link of one node opens the panel through the load balancer, which lists the nodes', async () => {
  const browser = await launchChromium('--no-proxy-server')
  onTestFinished(() => browser.close())
  const page = await browser.newPage({ locale: 'en-US' })
  await page.goto(
    cluster.endpoint.replace(/mcp$/, 'ui') + new URL(await createLoginLink(cluster.getNode('b'))).hash,
  )
  await page.getByText('Server', { exact: true }).click()
  await page.getByRole('heading', { name: 'Nodes (3)' }).waitFor()
  await expect.poll(() => page.getByRole('cell', { name: 'Ready' }).count()).toBe(3)
  if (process.env.PANEL_SCREENSHOTS)
    await page.screenshot({ path: join(process.env.PANEL_SCREENSHOTS, 'nodes.png') })
})
