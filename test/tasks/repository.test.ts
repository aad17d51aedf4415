import { join } from 'node:path'
import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { isFinished } from '../../daemon/tasks/task.ts'
import { TaskRepository } from '../../daemon/tasks/repository.ts'
import { openStore } from '../../daemon/database/open.ts'
import { createTestDirectory } from '../support/fixtures.ts'
import { createTaskRow } from './rows.ts'

// Each actor uses the row that it last read, which may be stale, like a step that has awaited dsh.
const OPERATIONS = {
  read: () => undefined,
  start: (repository, lastRead) => repository.start(lastRead.id, 'working'),
  verify: (repository, lastRead) => repository.advance(lastRead, { phase: 'verifying' }),
  resume: (repository, lastRead) =>
    repository.advance(lastRead, {
      phase: 'working',
      attempt: lastRead.attempt + 1,
      resumed: lastRead.resumed + 1,
    }),
  succeed: (repository, lastRead) => repository.finish(lastRead, { status: 'done' }, 1),
  fail: (repository, lastRead) => repository.finish(lastRead, { status: 'error', error: 'failed' }, 1),
  cancel: (repository, { id }) => repository.cancelQueued(id) ?? repository.requestStop(id, 'cancel'),
  timeOut: (repository, { id }) => repository.requestStop(id, 'timeout'),
  markOverlapped: (repository, { id }) => repository.markOverlapped(id),
}
const GUARDED_OPERATIONS = ['verify', 'resume', 'succeed', 'fail']
const getState = ({ status, phase, attempt, stop }) => ({ status, phase, attempt, stop })

test('no interleaving starts a task twice, updates a finished task, reuses a message id or loses a cancel', async () => {
  const store = openStore(join(createTestDirectory(), 'state.db'))
  const repository = new TaskRepository(store)
  const expectedCounts = { queued: 0, running: 0, done: 0, error: 0, cancelled: 0 }
  let taskCount = 0
  const interleavings = fc.array(
    fc.tuple(fc.nat(2), fc.constantFrom('read', 'read', 'start', ...Object.keys(OPERATIONS))),
    { maxLength: 40, size: 'max' },
  )
  store.run('BEGIN')
  await fc.assert(
    fc.property(interleavings, (operations) => {
      const insertedRow = repository.insert(createTaskRow({ id: `task-${taskCount++}` }))
      const lastRead = [insertedRow, insertedRow, insertedRow]
      const attempts = [0]
      let startCount = 0
      for (const [actor, operation] of operations) {
        const previousRow = repository.get(insertedRow.id)
        const updatedRow = OPERATIONS[operation](repository, lastRead[actor])
        const currentRow = repository.get(insertedRow.id)
        expect(currentRow).toEqual(updatedRow ?? previousRow)
        if (isFinished(previousRow)) expect(updatedRow).toBeUndefined()
        if (GUARDED_OPERATIONS.includes(operation) && updatedRow)
          expect(getState(lastRead[actor])).toEqual(getState(previousRow))
        if (operation === 'cancel' && !isFinished(previousRow)) expect(currentRow.stop).toBe('cancel')
        if (previousRow.stop === 'cancel') expect(currentRow.stop).toBe('cancel')
        if (operation === 'start' && updatedRow) startCount++
        if (operation === 'resume' && updatedRow) attempts.push(updatedRow.attempt)
        if (operation === 'read' || updatedRow) lastRead[actor] = currentRow
      }
      expect(startCount).toBeLessThanOrEqual(1)
      expect(new Set(attempts).size).toBe(attempts.length)
      expectedCounts[repository.get(insertedRow.id).status]++
    }),
    { seed: 1, numRuns: 500 },
  )
  expect(repository.countByStatus()).toEqual(expectedCounts)
  expect(
    Math.min(expectedCounts.done, expectedCounts.error, expectedCounts.cancelled, expectedCounts.running),
  ).toBeGreaterThan(10)
  store.run('COMMIT')
  store.close()
})
