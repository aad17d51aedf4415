// Saves a store of the current schema, with the expected tool results, as a fixture for migration tests.
import { mkdirSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { DatabaseSync } from 'node:sqlite'
import { PACKAGE_DIR } from '../daemon/utils/package.ts'
import { MIGRATIONS } from '../daemon/database/migrations/index.ts'
import { bash, createHttpError, summary } from './harness/model.ts'
import { startStack } from './harness/stack.ts'

const passphrase = 'the passphrase of the fixture'
const basePath = join(PACKAGE_DIR, 'test/database/released', `schema-${MIGRATIONS.length}`)
const stack = await startStack({ config: { queuePersistKey: passphrase } })
try {
  const { model, client } = stack
  const cwd = stack.createRepository({ 'a.txt': 'one\n' })
  const editTask = model.task('Add a line', bash('echo 二 >> a.txt'), summary({ changes: 'a.txt' }))
  await client.call('agent_run', { cwd, task: editTask, verify: 'grep 二 a.txt', idempotencyKey: 'first' })
  await client.callError('agent_run', { cwd, task: model.task('Fail', createHttpError(400)) })
  await stack.dsh.kill()
  const { taskId } = await client.call('task_inbox', { cwd, task: 'Be cancelled' })
  await client.call('task_cancel', { taskId })
  await client.call('task_inbox', { cwd, task: 'Stay queued' })

  const { tasks } = (await client.call('task_list')) as { tasks: { taskId: string }[] }
  const results = await Promise.all(
    tasks.map(({ taskId: id }) => client.call('task_result', { taskId: id, detail: 'full' })),
  )
  await stack.daemon.stop()

  mkdirSync(join(basePath, '..'), { recursive: true })
  rmSync(`${basePath}.db`, { force: true })
  using db = new DatabaseSync(join(stack.home, 'state.db'))
  // These rows contain dsh's installation paths, and are refreshed whenever dsh connects.
  db.exec("DELETE FROM meta WHERE key IN ('dshPaths', 'catalog')")
  db.prepare('VACUUM INTO ?').run(`${basePath}.db`)
  const omittedKeys = new Set(['next', 'waitingFor', 'elapsedMs'])
  const expected = JSON.stringify(
    { passphrase, tasks, results },
    (key, value: unknown) => (omittedKeys.has(key) ? undefined : value),
    2,
  )
  writeFileSync(`${basePath}.json`, `${expected}\n`)
  console.log(`Wrote ${basePath}.db and .json`)
} finally {
  await stack.close()
}
