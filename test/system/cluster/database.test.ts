import { setTimeout as sleep } from 'node:timers/promises'
import { expect, onTestFinished, test } from 'vitest'
import { CLUSTER_PROTOCOL } from '../../../daemon/cluster/postgres/schema.ts'
import { NODE_TIMEOUT_MS } from '../../../scripts/harness/cluster.ts'
import { PASSWORD_ROLE } from '../../../scripts/harness/postgres.ts'
import { bash, say } from '../../../scripts/harness/steps.ts'
import { getTaskStatus, runTask, submitTask, waitForResult } from '../../support/tasks.ts'
import { connectToNodes, createCommandTask, readClusterStatus, startHeldTask, useCluster } from './support.ts'

const cluster = useCluster({
  nodeNames: ['a', 'b'],
  config: { queuePersistKey: 'the passphrase of the cluster' },
})
const { model, postgres } = cluster
const queryDatabase = (sql: string) => postgres.query(cluster.databaseUrl, sql)

test('through an outage that is longer than the lease, running tasks continue and then publish once', async () => {
  const { a, b } = await connectToNodes(cluster)
  const { repository } = cluster.createRemote()
  const finished = await runTask(a, { repository, node: 'b', task: 'Before' })
  const endsDuring = await startHeldTask(cluster, { repository, node: 'a' }, 'echo 2 > a.txt')
  const endsAfter = await startHeldTask(cluster, { repository, node: 'b' }, 'echo 3 > a.txt')
  const token = await cluster.getNode('a').createToken('revoked-during-outage')

  await postgres.kill()
  const outageEnd = Date.now() + NODE_TIMEOUT_MS * 1.5
  endsDuring.barrier.release()
  await expect
    .poll(async () => (await getTaskStatus(a, endsDuring.taskId)).waitingFor)
    .toBe("the cluster's database, which is unavailable")
  for (const args of [
    { repository },
    { cwd: cluster.getNode('a').root, idempotencyKey: 'key' },
    { cwd: cluster.getNode('b').root },
  ])
    expect(await a.callError('task_inbox', { ...args, task: 'Rejected' })).toMatchObject({
      errorCode: 'unavailable',
      error: expect.stringContaining("cluster's database is unavailable"),
    })
  expect((await a.callError('task_cancel', { taskId: endsAfter.taskId })).errorCode).toBe('unavailable')
  const local = await runTask(a, { cwd: cluster.getNode('a').createDirectory(), task: 'Local' })
  expect((await b.callError('task_result', { taskId: local.taskId })).errorCode).toBe('unavailable')
  const localRun = await cluster
    .getNode('a')
    .cli('run', 'Local', '--cwd', cluster.getNode('a').createDirectory())
  expect(localRun).toMatchObject({ code: 0, stdout: expect.stringContaining('Done') })
  const newClient = await cluster.connect(a.token)
  for (let count = 0; count < 2; count++)
    expect((await getTaskStatus(newClient, finished.taskId)).status).toBe('done')
  expect(await cluster.getNode('a').cli('token', 'revoke', 'revoked-during-outage')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('Only this node'),
  })
  expect((await cluster.getNode('a').cli('doctor')).stdout).toMatch(
    /fail +cluster +The database is unavailable/,
  )
  await cluster.getNode('b').restartDaemon()
  expect((await readClusterStatus(cluster.getNode('b'))).databaseProblem).toContain('ECONNREFUSED')
  // The length of the outage is the input of this test.
  await sleep(Math.max(outageEnd - Date.now(), 0))

  await postgres.start()
  expect(await waitForResult(a, endsDuring.taskId)).toMatchObject({ status: 'done', node: 'a' })
  await cluster.waitUntilReady()
  expect((await getTaskStatus(b, local.taskId)).status).toBe('done')
  await expect(cluster.getNode('b').connect(token)).rejects.toThrow(/revoked/)
  const readLastMaintenance = async () =>
    Number((await queryDatabase('SELECT monitor_claim_on FROM dsh_sidecar_queue.queue'))[0].monitor_claim_on)
  const restartedAt = Date.now()
  await expect.poll(readLastMaintenance, { interval: 500 }).toBeGreaterThan(restartedAt)
  endsAfter.barrier.release()
  expect(await waitForResult(a, endsAfter.taskId)).toMatchObject({
    status: 'done',
    node: 'b',
    sessionId: endsAfter.sessionId,
  })
  expect([endsDuring.barrier.requestCount, endsAfter.barrier.requestCount]).toEqual([1, 1])
  expect((await a.call('task_list', { text: 'Rejected' })).tasks).toEqual([])
})

test('with queuePersistKey, no table has the text of a task, its answer or its diff, and NUL survives', async () => {
  const { a, b } = await connectToNodes(cluster)
  const task = model.task('canary-task \0', bash('echo canary-diff > a.txt'), say('canary-answer \0'))
  const { taskId } = await runTask(a, {
    repository: cluster.createRemote().repository,
    node: 'a',
    title: 'canary-title',
    task,
  })
  expect((await b.call('task_result', { taskId })).assistantTail).toBe('canary-answer \0')
  expect((await b.call('task_diff', { taskId })).diff).toContain('canary-diff')

  const tables = await queryDatabase(
    "SELECT schemaname || '.' || tablename AS name FROM pg_tables WHERE schemaname LIKE 'dsh_sidecar%'",
  )
  const rows = await Promise.all(
    tables.map(({ name }) => queryDatabase(`SELECT entry::text FROM ${name} AS entry`)),
  )
  const dump = JSON.stringify(rows)
  expect(dump).toContain(taskId)
  for (const text of ['canary', Buffer.from('canary').toString('hex')]) expect(dump).not.toContain(text)
})

test('a node with another key, name, protocol or database does not join', async () => {
  const expectRejection = async (config, cause: string) => {
    const node = cluster.createNode('rejected', { port: 0, ...config })
    const { code, stderr } = await node.cli('serve')
    await node.close()
    cluster.nodes.delete('rejected')
    expect(stderr).toContain(cause)
    expect(stderr).not.toContain('secret-password')
    expect(code).not.toBe(0)
  }
  await expectRejection({ queuePersistKey: 'another' }, 'is not that of the cluster')
  await expectRejection({ queuePersistKey: undefined }, 'The cluster is encrypted')
  await expectRejection({ clusterNodeName: 'A' }, 'a node named a already')
  await expectRejection(
    { clusterDatabaseUrl: postgres.getUrl('missing').replace('@', ':secret-password@') },
    'Cannot join the cluster (database "missing" does not exist)',
  )
  await expectRejection(
    { clusterDatabaseUrl: 'postgres://u:p@localhost/secret-password@localhost/db' },
    'percent-encoded',
  )
  await expectRejection(
    { clusterDatabaseUrl: `${cluster.databaseUrl}?sslrootcert=/missing.pem` },
    'cannot be used (ENOENT',
  )
  await queryDatabase('UPDATE dsh_sidecar.cluster SET protocol = protocol + 1')
  await expectRejection({}, `uses protocol ${CLUSTER_PROTOCOL + 1}`)
  await queryDatabase('UPDATE dsh_sidecar.cluster SET protocol = protocol - 1')
  expect((await readClusterStatus(cluster.getNode('a'))).nodes.map(({ name }) => name)).toEqual(['a', 'b'])
})

test('a missing password is reported by serve and doctor, and leaves no connection open', async () => {
  await queryDatabase(`CREATE ROLE ${PASSWORD_ROLE} SUPERUSER LOGIN PASSWORD 'p@ss/word'`)
  const url = (userInfo: string) => cluster.databaseUrl.replace('sidecar@', `${userInfo}@`)
  const node = cluster.createNode('rejected', { port: 0, clusterDatabaseUrl: url(PASSWORD_ROLE) })
  cluster.nodes.delete('rejected')
  onTestFinished(() => node.close())
  // With an open connection, the process would exit only after PostgreSQL's authentication_timeout.
  await queryDatabase("ALTER SYSTEM SET authentication_timeout = '600s'")
  await queryDatabase('SELECT pg_reload_conf()')
  expect(await node.cli('serve')).toMatchObject({
    code: 1,
    stderr: expect.stringContaining("the role's password"),
  })
  expect((await node.cli('doctor')).stdout).toMatch(/fail +cluster .*password/)

  node.daemon.configure({ clusterDatabaseUrl: url(`${PASSWORD_ROLE}:p%40ss%2Fword`) })
  expect((await node.cli('doctor')).stdout).toMatch(/ok +cluster +the database accepts/)
})

test("a single node's tokens and tasks survive its joining, and its leaving", async () => {
  const node = await cluster.createNode('single', { clusterDatabaseUrl: undefined }).start()
  const { repository, runGit } = cluster.createRemote()
  const sameNameToken = await node.createToken('token-a')
  const localArgs = {
    cwd: node.createRepository(),
    idempotencyKey: 'before',
    task: createCommandTask(cluster, 'echo local > a.txt'),
  }
  const local = await runTask(node, localArgs, 'full')
  const remote = await runTask(node, { repository, task: createCommandTask(cluster, 'echo 2 > a.txt') })
  const running = await startHeldTask(cluster, { cwd: node.createDirectory() }, 'true', node.client)
  expect((await node.callError('task_inbox', { task: 'Hello', node: 'a' })).error).toContain(
    'not in a cluster',
  )

  node.daemon.configure({ clusterDatabaseUrl: cluster.databaseUrl })
  await node.restartDaemon()
  await cluster.waitUntilReady()
  const { a, b } = await connectToNodes(cluster, node.token)
  expect(await a.call('task_result', { taskId: local.taskId, detail: 'full' })).toEqual({
    ...local,
    node: 'single',
  })
  expect((await a.call('task_diff', { taskId: local.taskId })).diff).toContain('+local')
  expect(await b.call('task_inbox', localArgs)).toMatchObject({ taskId: local.taskId, deduplicated: true })
  expect((await (await cluster.connect(sameNameToken)).call('dsh_status')).token.name).toBe('token-a@single')
  running.barrier.release()
  expect((await waitForResult(b, running.taskId)).status).toBe('done')
  const dependent = await runTask(a, {
    repository,
    dependsOn: [remote.taskId],
    task: createCommandTask(cluster, 'cp a.txt b.txt'),
  })
  await b.call('task_apply', { taskId: dependent.taskId, branch: 'joined', push: true })
  expect(runGit('show', 'joined:b.txt')).toBe('2')

  const elsewhere = await startHeldTask(cluster, { repository, node: 'a' }, 'true', a)
  await node.call('dsh_status')
  node.daemon.configure({ clusterDatabaseUrl: undefined })
  await node.restartDaemon()
  expect((await getTaskStatus(node, elsewhere.taskId)).error).toContain('left the cluster')
  const rotatedAlone = (await node.cli('token', 'rotate', 'token-b')).stdout.trim()
  const rotatedInCluster = (await cluster.getNode('a').cli('token', 'rotate', 'token-a@single')).stdout.trim()
  const aloneId = await submitTask(node, { repository, task: 'Alone' })
  await waitForResult(node, aloneId)
  node.daemon.configure({ clusterDatabaseUrl: cluster.databaseUrl })
  await node.restartDaemon()
  elsewhere.barrier.release()
  expect((await waitForResult(node, elsewhere.taskId)).status).toBe('done')
  expect((await getTaskStatus(a, aloneId)).status).toBe('done')
  for (const member of [node, cluster.getNode('a')]) {
    for (const token of [rotatedAlone, rotatedInCluster]) await member.connect(token)
    await expect(member.connect(sameNameToken)).rejects.toThrow(/unknown/)
  }
})

test('after a restore that lacks their jobs, a waiting task runs and a running one starts again', async () => {
  const { a } = await connectToNodes(cluster)
  const { repository } = cluster.createRemote()
  const running = await startHeldTask(cluster, { repository, node: 'a' }, 'true', a)
  for (const node of cluster.nodes.values()) await node.cli('cluster', 'drain', '--no-wait')
  const waitingId = await submitTask(a, { repository, task: 'Wait' })
  await queryDatabase('DELETE FROM dsh_sidecar_queue.job')
  await cluster.getNode('a').cli('cluster', 'resume')
  running.barrier.release()

  expect((await waitForResult(a, waitingId)).status).toBe('done')
  expect(await waitForResult(a, running.taskId)).toMatchObject({ status: 'done', lostNodes: ['a'] })
})

test('one cancellation skips a long chain of tasks on every node', async () => {
  const { a, b } = await connectToNodes(cluster)
  const { repository } = cluster.createRemote()
  const { taskId, sessionId } = await startHeldTask(cluster, { repository }, 'true', a)
  let lastId = taskId
  for (let count = 0; count < 200; count++)
    lastId = await submitTask(a, { sessionId, task: 'Next', dependsOn: [lastId] })
  await b.call('task_cancel', { taskId })
  expect((await waitForResult(b, lastId)).errorCode).toBe('dependency_failed')
})

test('the records and files of an expired task are deleted from the database', async () => {
  const { a } = await connectToNodes(cluster)
  const cwd = cluster.getNode('a').createRepository()
  const { taskId } = await runTask(a, { cwd, task: createCommandTask(cluster, 'echo 1 > a.txt') })
  const countFiles = async () =>
    (await queryDatabase(`SELECT FROM dsh_sidecar.files WHERE owner_id = '${taskId}'`)).length
  expect(await countFiles()).toBe(3)
  cluster.getNode('a').daemon.configure({ taskTtlMs: 1 })
  await cluster.getNode('a').restartDaemon()
  await expect.poll(countFiles, { interval: 250 }).toBe(0)
  await expect
    .poll(() => queryDatabase('SELECT FROM dsh_sidecar.records WHERE deleted_at IS NOT NULL'))
    .not.toEqual([])
})
