import { expect, test } from 'vitest'
import { bash, hold, say, summary } from '../../../scripts/harness/steps.ts'
import { findProcesses } from '../../../scripts/harness/system.ts'
import { getTaskStatus, runTask, submitTask, waitForResult } from '../../support/tasks.ts'
import { connectToNodes, createCommandTask, startHeldTask, useCluster, waitForNodeState } from './support.ts'

const cluster = useCluster({ config: { maxConcurrent: 3, maxClones: 4 } })
const { model } = cluster

const runCommand = (client, args, command: string) =>
  runTask(client, { ...args, task: createCommandTask(cluster, command) }, 'full')
const killNode = (node) => Promise.all([node.daemon.kill(), node.dsh.kill()])

async function restartNode(node) {
  await node.daemon.start()
  await node.startDsh()
  await cluster.waitUntilReady()
}

test('the repository tasks of a killed node start again elsewhere, and its finished work stays usable', async () => {
  const { a, b } = await connectToNodes(cluster)
  const lostNode = cluster.getNode('c')
  const { repository, runGit } = cluster.createRemote({
    'a.txt': '1\n',
    'b.txt': 'same\n',
    '.gitignore': '*.log',
  })
  const onLostNode = { repository, node: 'c' }
  const base = await runCommand(a, onLostNode, 'echo base > base.txt')
  const finished = await runCommand(
    a,
    { ...onLostNode, dependsOn: [base.taskId], setup: 'echo setup >> a.txt' },
    'head -c 5000000 /dev/urandom > large.bin; echo 2 > c.txt',
  )
  const opening = await runCommand(
    a,
    { ...onLostNode, setup: 'echo ready > setup.log' },
    'echo 0 > opening.txt',
  )
  const first = await runCommand(a, { sessionId: opening.sessionId }, 'echo first > first.txt')
  const local = await runCommand(a, { cwd: lostNode.createRepository() }, 'echo local > local.txt')
  const files = [{ path: 'input.txt', content: 'input\n' }]
  const running = await startHeldTask(cluster, { ...onLostNode, files }, 'cat input.txt >> a.txt', a)
  const followUp = await startHeldTask(
    cluster,
    { sessionId: first.sessionId },
    'test -e setup.log && cp first.txt second.txt',
    a,
  )
  const cancelled = await startHeldTask(cluster, onLostNode, 'true', a)
  const queuedId = await submitTask(a, {
    sessionId: first.sessionId,
    task: createCommandTask(cluster, 'cp second.txt third.txt'),
  })
  const boundId = await submitTask(a, { cwd: lostNode.createDirectory(), task: 'Stay' })

  await killNode(lostNode)
  expect((await b.call('task_file', { taskId: first.taskId, path: 'opening.txt' })).content).toBe('0\n')
  await b.call('task_cancel', { taskId: cancelled.taskId })
  running.barrier.release()
  followUp.barrier.release()
  const result = await waitForResult(a, running.taskId, 'full')
  expect(result).toMatchObject({
    status: 'done',
    lostNodes: ['c'],
    evidence: { warnings: [expect.stringContaining('loss of node c')] },
  })
  expect(['a', 'b']).toContain(result.node)
  expect((await b.call('task_file', { taskId: running.taskId, path: 'a.txt' })).content).toBe('1\ninput\n')
  expect((await waitForResult(a, cancelled.taskId)).status).toBe('cancelled')
  expect(cancelled.barrier.requestCount).toBe(1)

  const last = await waitForResult(b, queuedId)
  expect(last.sessionId).not.toBe(first.sessionId)
  expect(model.requestsFor(followUp.task).at(-1).text).toMatch(/ran echo 0.*ran echo first/s)
  expect((await waitForResult(b, followUp.taskId, 'full')).evidence.warnings).toContainEqual(
    expect.stringContaining('but not its conversation'),
  )
  const continued = await runCommand(b, { sessionId: first.sessionId }, 'cp third.txt fourth.txt')
  expect(continued).toMatchObject({ status: 'done', sessionId: last.sessionId })
  await a.call('task_apply', { taskId: continued.taskId, branch: 'session', push: true })
  expect(runGit('show', 'session:fourth.txt')).toBe('first')
  expect(runGit('rev-list', '--count', 'main..session')).toBe('5')

  const { taskId } = finished
  expect((await b.call('task_result', { taskId, detail: 'full' })).evidence).toEqual(finished.evidence)
  expect((await b.call('task_diff', { taskId, path: 'c.txt' })).diff).toContain('+2')
  expect((await b.call('task_file', { taskId, path: 'b.txt' })).content).toBe('same\n')
  expect((await b.call('task_file', { taskId, path: 'base.txt' })).content).toBe('base\n')
  expect((await b.callError('task_file', { taskId, path: 'x.log' })).error).toContain('only in its clone')
  const pushed = await b.call('task_apply', { taskId, branch: 'finished', push: true, message: 'Finish' })
  expect(runGit('diff', '--name-only', 'main', 'finished').split('\n')).toEqual([
    'base.txt',
    'c.txt',
    'large.bin',
  ])
  expect(runGit('cat-file', '-s', 'finished:large.bin')).toBe('5000000')
  expect(await a.call('task_apply', { taskId, branch: 'finished', push: true })).toMatchObject({
    commit: pushed.commit,
    changed: false,
  })
  expect((await a.call('task_diff', { taskId: local.taskId })).diff).toContain('+local')
  expect(await a.callError('task_revert', { taskId: local.taskId })).toMatchObject({
    errorCode: 'unavailable',
    error: expect.stringContaining('node c'),
  })
  expect((await getTaskStatus(a, boundId)).waitingFor).toBe('node c, which is not responding')

  await restartNode(lostNode)
  const { c } = await connectToNodes(cluster)
  expect((await waitForResult(a, boundId)).status).toBe('done')
  expect(await c.call('task_result', { taskId: running.taskId, detail: 'full' })).toEqual(result)
  const { sessions } = await c.call('session_list')
  expect(
    sessions.filter(({ sessionId }) => [running.sessionId, result.sessionId].includes(sessionId)),
  ).toMatchObject([{ sessionId: result.sessionId, node: result.node }])
})

test('a frozen node that wakes up neither publishes its own result nor pushes it', async () => {
  const { a, b } = await connectToNodes(cluster)
  const frozenNode = cluster.getNode('b')
  const { repository, runGit } = cluster.createRemote()
  const [firstRun, secondRun] = [hold(), hold()]
  let runCount = 0
  const answeredRuns = new Map()
  const task = model.task(
    ({ sessionId }) => bash(`echo run-${answeredRuns.set(sessionId, ++runCount).get(sessionId)} > a.txt`),
    async (request) => {
      await (answeredRuns.get(request.sessionId) === 1 ? firstRun : secondRun).waitForRelease(request)
      return say(`Run ${answeredRuns.get(request.sessionId)}`)
    },
  )
  const taskId = await submitTask(a, { repository, node: 'b', task })
  const sleeperId = await submitTask(a, { repository, node: 'b', task: model.task(bash('sleep 987.654')) })
  await firstRun.reached
  await expect.poll(() => findProcesses('sleep 987.654')).not.toEqual([])
  const waitOnFrozenNode = b.call('task_wait', { taskId, timeoutMs: 200_000 }, { timeout: 250_000 })

  frozenNode.daemon.sendSignal('SIGSTOP')
  firstRun.release()
  await a.call('task_cancel', { taskId: sleeperId })
  await secondRun.reached
  frozenNode.daemon.sendSignal('SIGCONT')
  expect((await b.callError('task_apply', { taskId, branch: 'early', push: true })).error).toContain(
    'still running',
  )
  await expect.poll(() => findProcesses('sleep 987.654')).toEqual([])
  secondRun.release()

  expect((await waitOnFrozenNode).results).toMatchObject([{ assistantTail: 'Run 2', lostNodes: ['b'] }])
  expect((await b.call('task_diff', { taskId })).diff).toContain('+run-2')
  await b.call('task_apply', { taskId, branch: 'late', push: true })
  expect(runGit('show', 'late:a.txt')).toBe('run-2')
  const metrics = await frozenNode.fetch('/metrics', { headers: { authorization: `Bearer ${a.token}` } })
  expect(await metrics.text()).toContain('dsh_sidecar_cluster_leases_lost_total 2\n')
})

test('a node whose lease has expired cannot finish the task, although no other node has taken it', async () => {
  await cluster.waitUntilReady()
  const { a } = await connectToNodes(cluster)
  const args = { repository: cluster.createRemote().repository, node: 'a', verify: 'grep -q 2 a.txt' }
  const { taskId, barrier } = await startHeldTask(cluster, args, 'echo 2 >> a.txt', a)
  const sql = "UPDATE dsh_sidecar_queue.job SET state = 'retry' WHERE id = $1"
  await cluster.postgres.query(cluster.databaseUrl, sql, [taskId])
  barrier.release()

  expect(await waitForResult(a, taskId)).toMatchObject({ status: 'done', node: 'a', lostNodes: ['a'] })
  expect(barrier.requestCount).toBe(2)
  expect((await a.call('task_file', { taskId, path: 'a.txt' })).content).toBe('1\n2\n')
})

test('a short restart of the daemon keeps its tasks, and a dsh that stays down loses them', async () => {
  const { b } = await connectToNodes(cluster)
  const node = cluster.getNode('a')
  const args = { repository: cluster.createRemote().repository, node: 'a' }
  const kept = await startHeldTask(cluster, args, 'true', b)
  await node.restartDaemon('SIGKILL')
  kept.barrier.release()
  expect(await waitForResult(b, kept.taskId)).toMatchObject({
    status: 'done',
    node: 'a',
    sessionId: kept.sessionId,
  })

  const moved = await startHeldTask(cluster, args, 'true', b)
  await node.dsh.kill()
  await waitForNodeState(b, 'a', 'dsh_down')
  moved.barrier.release()
  expect(await waitForResult(b, moved.taskId)).toMatchObject({ status: 'done', lostNodes: ['a'] })
  await node.startDsh()
})

test('a task with candidates finishes on another node when that of its best one takes no tasks', async () => {
  const { b } = await connectToNodes(cluster)
  const { repository, runGit } = cluster.createRemote()
  const base = await runCommand(b, { repository }, 'echo base > base.txt')
  const barrier = hold()
  const task = model.task(bash('cp base.txt a.txt'), barrier, summary({ changes: 'copied' }))
  const taskId = await submitTask(b, {
    repository,
    node: 'c',
    task,
    candidates: 2,
    verify: 'grep -q base a.txt',
    dependsOn: [base.taskId],
  })
  await expect.poll(() => barrier.requestCount).toBe(2)
  await cluster.getNode('c').cli('cluster', 'drain', '--no-wait')
  barrier.release()

  const result = await waitForResult(b, taskId)
  await cluster.getNode('c').cli('cluster', 'resume')
  expect(result).toMatchObject({
    status: 'done',
    changes: 'copied',
    evidence: { files: [{ path: 'a.txt' }] },
  })
  expect(result.node).not.toBe('c')
  await b.call('task_apply', { taskId, branch: 'best', push: true })
  expect(runGit('show', 'best:a.txt')).toBe('base')
  expect(runGit('rev-list', '--count', 'main..best')).toBe('2')
})

test('unapplied repository work exceeds maxClones, and the work of an evicted clone is pushed and continued', async () => {
  const { a } = await connectToNodes(cluster)
  const { repository, runGit } = cluster.createRemote()
  const results = []
  for (let index = 0; index < 6; index++)
    results.push(await runCommand(a, { repository, node: 'a' }, `echo ${index} > a.txt`))
  expect(results.map(({ status }) => status)).toEqual(Array(6).fill('done'))

  expect((await a.callError('task_revert', { taskId: results[0].taskId })).error).toContain('maxClones')
  await a.call('task_apply', { taskId: results[0].taskId, branch: 'evicted', push: true })
  expect(runGit('show', 'evicted:a.txt')).toBe('0')
  const { taskId } = await runCommand(a, { sessionId: results[1].sessionId }, 'echo more >> a.txt')
  expect((await a.call('task_file', { taskId, path: 'a.txt' })).content).toBe('1\nmore\n')
})

test('removing a node fails the tasks in its directories, and keeps it out', async () => {
  const { a } = await connectToNodes(cluster)
  const [operator, node] = [cluster.getNode('a'), cluster.getNode('c')]
  const { taskId } = await startHeldTask(cluster, { cwd: node.createDirectory() }, 'true', a)
  const dependentId = await submitTask(a, {
    repository: cluster.createRemote().repository,
    task: 'Next',
    dependsOn: [taskId],
  })
  expect((await operator.cli('cluster', 'remove', 'c')).stderr).toContain('is running')
  await node.daemon.stop()
  expect((await a.callError('task_inbox', { cwd: cluster.commonRoot, task: 'Hello' })).error).toContain(
    'c (not responding)',
  )

  expect((await operator.cli('cluster', 'remove', 'c')).code).toBe(0)
  expect((await waitForResult(a, taskId)).error).toContain('node c was removed')
  expect((await waitForResult(a, dependentId)).errorCode).toBe('dependency_failed')
  expect((await a.callError('task_retry', { taskId })).error).toContain('The node c was removed')
  expect(await node.cli('serve')).toMatchObject({
    code: 78,
    stderr: expect.stringContaining('was removed from the cluster'),
  })
})
