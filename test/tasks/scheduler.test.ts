import * as fc from 'fast-check'
import { expect, test } from 'vitest'
import { DirectoryLocks } from '../../daemon/utils/directory-locks.ts'
import { isOverlapping } from '../../shared/paths.ts'
import { Scheduler } from '../../daemon/tasks/scheduler.ts'
import { createTaskRow } from './rows.ts'

/** Runs all tasks to completion, and returns them in start order. */
function simulateSchedule(tasks, slotCount, getFinishIndex = () => 0, onStart = () => {}) {
  const locks = new DirectoryLocks()
  const unfinishedTasks = new Set(tasks)
  const scheduler = new Scheduler({
    locks,
    getFirstInSession: (sessionId) =>
      unfinishedTasks.values().find((task) => task.sessionId === sessionId)?.id,
  })
  for (const task of tasks) scheduler.add(task)
  const runningSlots = []
  const startedTasks = []
  while (unfinishedTasks.size > 0) {
    for (let task; runningSlots.length < slotCount && (task = scheduler.selectNext(() => true));) {
      onStart(
        task,
        runningSlots.map((slot) => slot.task),
      )
      const releases = []
      if (task.locking !== 'none')
        releases.push(
          locks.acquire({
            holder: task.id,
            kind: 'task',
            directory: task.workdir,
            shared: task.locking === 'shared',
          }),
        )
      releases.push(scheduler.markRunning(task))
      runningSlots.push({ task, releases })
      startedTasks.push(task)
    }
    expect(runningSlots.length, 'deadlock: no unfinished task can start').toBeGreaterThan(0)
    const [{ task, releases }] = runningSlots.splice(getFinishIndex() % runningSlots.length, 1)
    unfinishedTasks.delete(task)
    scheduler.removeTask(task)
    for (const release of releases) release()
  }
  return startedTasks
}

test('every task runs, session order is preserved, and exclusive locks never overlap', async () => {
  const directories = ['/a', '/a/b', '/a/bc', '/c']
  const taskRequest = fc.record({
    owner: fc.constantFrom('x', 'y'),
    session: fc.nat(7),
    locking: fc.constantFrom('exclusive', 'shared', 'none'),
  })
  await fc.assert(
    fc.property(
      fc.array(taskRequest, { maxLength: 30, size: 'max' }),
      fc.integer({ min: 1, max: 5 }),
      fc.array(fc.nat(), { minLength: 30 }),
      (requests, slotCount, finishIndexes) => {
        const tasks = requests.map(({ session, ...rest }, seq) =>
          createTaskRow({
            ...rest,
            seq,
            id: `j${seq}`,
            sessionId: `s${session}`,
            workdir: directories[session % 4],
          }),
        )
        const startedTasks = simulateSchedule(
          tasks,
          slotCount,
          () => finishIndexes.pop(),
          (task, runningTasks) => {
            for (const runningTask of runningTasks) {
              expect(runningTask.sessionId).not.toBe(task.sessionId)
              const lockModes = [task.locking, runningTask.locking]
              if (isOverlapping(task.workdir, runningTask.workdir) && !lockModes.includes('none'))
                expect(lockModes).toEqual(['shared', 'shared'])
            }
          },
        )
        const groupBySession = (taskList) => Object.groupBy(taskList, (task) => task.sessionId)
        expect(groupBySession(startedTasks)).toEqual(groupBySession(tasks))
      },
    ),
    { seed: 1, numRuns: 500 },
  )
})

const createTask = (id, workdir, owner = 'x') => createTaskRow({ id, owner, workdir, sessionId: id })
const getStartOrder = (tasks, slotCount) =>
  simulateSchedule(
    tasks.map((task, seq) => ({ ...task, seq })),
    slotCount,
  ).map(({ id }) => id)

test("a token's backlog does not starve another token", () => {
  expect(
    getStartOrder(
      [
        createTask('x1', '/1'),
        createTask('x2', '/2'),
        createTask('x3', '/3'),
        createTask('y1', '/4', 'y'),
        createTask('y2', '/5', 'y'),
      ],
      1,
    ),
  ).toEqual(['x1', 'y1', 'x2', 'y2', 'x3'])
})

test("another token's later tasks do not starve a task that waits for their directory", () => {
  const queuedTasks = ['/a/b', '/a', '/a/c', '/a/b', '/a/c'].map((workdir, seq) => ({
    ...createTask(`j${seq}`, workdir, workdir === '/a' ? 'y' : 'x'),
    seq,
  }))
  expect(getStartOrder(queuedTasks, 8)).toEqual(['j0', 'j1', 'j2', 'j3', 'j4'])
})

test('a blocked task occupies no slot, and later tasks in its directory do not start before it', () => {
  expect(
    getStartOrder(
      [
        createTask('child', '/a/b'),
        createTask('parent', '/a'),
        createTask('sibling', '/a/c'),
        createTask('apart', '/z'),
      ],
      8,
    ),
  ).toEqual(['child', 'apart', 'parent', 'sibling'])
})

test('tokens that share a directory take turns in it', () => {
  const tasks = ['x1', 'x2', 'x3', 'y1', 'y2'].map((id) => createTask(id, '/a', id[0]))
  expect(getStartOrder(tasks, 8)).toEqual(['x1', 'y1', 'x2', 'y2', 'x3'])
})

test.each([
  ['one directory', () => '/a'],
  ['pairs of directories below a queued parent', (seq) => (seq % 500 === 250 ? '/a' : `/a/${seq >> 1}`)],
])('the number of checks for each task does not grow with the queue, in %s', (_case, getDirectory) => {
  const countChecksPerTask = (taskCount) => {
    let checkCount = 0
    const tasks = Array.from({ length: taskCount }, (_, seq) => ({
      ...createTask(`j${seq}`, getDirectory(seq), seq % 3 ? 'x' : 'y'),
      seq,
      get locking() {
        checkCount++
        return 'exclusive'
      },
    }))
    simulateSchedule(tasks, 8)
    return checkCount / taskCount
  }
  expect(countChecksPerTask(2000)).toBeLessThan(1.5 * countChecksPerTask(500))
})
