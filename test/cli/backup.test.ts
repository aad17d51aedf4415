import { copyFileSync, readFileSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { runCli } from '../../scripts/harness/cli.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { removeDirectory } from '../../scripts/harness/system.ts'

const stack = useStack({ dsh: false })

test('a backup taken while the daemon runs restores its tasks and tokens', async () => {
  const backupPath = join(stack.base, 'backup.db')
  const submitTask = async () => (await stack.call('task_inbox', { task: stack.model.task() })).taskId
  const backedUpTaskId = await submitTask()
  expect((await stack.cli('backup', backupPath)).code).toBe(0)
  expect(statSync(backupPath).mode & 0o777).toBe(0o600)
  await submitTask()

  await stack.daemon.kill()
  for (const suffix of ['', '-wal', '-shm']) removeDirectory(join(stack.home, `state.db${suffix}`))
  copyFileSync(backupPath, join(stack.home, 'state.db'))
  await stack.daemon.start()

  const { tasks } = await (await stack.connect()).call('task_list')
  expect(tasks).toMatchObject([{ taskId: backedUpTaskId, status: 'queued' }])
})

test('never overwrites a file, and reports a missing database', async () => {
  const backupPath = join(stack.createDirectory({ 'notes.txt': 'mine' }), 'notes.txt')
  expect(await stack.cli('backup', backupPath)).toMatchObject({
    code: 1,
    stderr: expect.stringContaining('already exists'),
  })
  expect(readFileSync(backupPath, 'utf8')).toBe('mine')
  expect((await runCli(createTestDirectory(), ['backup', `${backupPath}.db`])).stderr).toContain(
    'nothing to back up',
  )
})
