import { copyFileSync, globSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { MIGRATIONS } from '../../daemon/database/migrations/index.ts'
import { Stack } from '../../scripts/harness/stack.ts'

const fixtureDirectory = join(import.meta.dirname, 'released')
const databaseFiles = globSync('*.db', { cwd: fixtureDirectory })

test('the current schema version has a fixture database', () => {
  expect(databaseFiles).toContain(`schema-${MIGRATIONS.length}.db`)
})

test.each(databaseFiles)('%s opens with all tasks, results and tokens intact', async (name) => {
  const { passphrase, tasks, results } = JSON.parse(
    readFileSync(join(fixtureDirectory, name.replace('.db', '.json')), 'utf8'),
  )
  const stack = new Stack({ dsh: false, config: { queuePersistKey: passphrase, taskTtlMs: 0 } })
  onTestFinished(() => stack.close())
  copyFileSync(join(fixtureDirectory, name), join(stack.home, 'state.db'))
  await stack.model.start()
  stack.daemon.configure({ port: 0 })
  await stack.daemon.start()
  const admin = await stack.connect(await stack.createToken('reader', '--scope', 'admin'))

  expect((await admin.call('task_list')).tasks).toMatchObject(tasks)
  for (const result of results)
    expect(await admin.call('task_result', { taskId: result.taskId, detail: 'full' })).toMatchObject(result)
  expect(JSON.parse((await stack.cli('token', 'list', '--json')).stdout)).toMatchObject([
    { name: 'test' },
    { name: 'reader' },
  ])
})
