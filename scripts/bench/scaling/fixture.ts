import { randomUUID } from 'node:crypto'
import { PANEL_CHANNEL, PANEL_METHOD } from '../../../shared/panel.ts'
import type { Json } from '../../harness/client.ts'
import { hold, say, write, type Reply } from '../../harness/model.ts'
import { retryAction, getMedian, readRssMb, range, runSequentially, timeAction } from '../support/measure.ts'
import {
  recordTemplate,
  seedTasks,
  seedLongLog,
  seedSessions,
  createSourceFiles,
  waitUntilIndexed,
} from '../support/seed.ts'
import type { Sidecar } from '../support/servers.ts'

export interface StoreSize {
  tasks: number
  sessions: number
  events: number
  answer: number
  files: number
}

/** dsh scans the log directory of every working directory for each log, so a higher count slows the backfill. */
const DIRECTORY_COUNT = 5

/** Seeds the stores and returns helpers for the cases. The panel requires dsh's web profile. */
export async function createFixture(sidecar: Sidecar, size: StoreSize) {
  const { stack, probe, dsh, createDirectory } = sidecar
  const { model, daemon } = stack
  const adminToken = await stack.createToken('panel', '--scope', 'admin')
  const template = await recordTemplate(sidecar, model)
  await Promise.all([daemon.stop(), dsh.stop()])
  const repo = stack.createRepository(createSourceFiles(size.files))
  const directories = range(DIRECTORY_COUNT).map(createDirectory)
  const sessions = seedSessions(dsh, template, directories, size.sessions)
  const longSession = seedLongLog(dsh, template, createDirectory(), size.events)
  await seedTasks(stack.home, template, [longSession, ...sessions], size.tasks)

  await daemon.start()
  await sidecar.startDsh()
  const backfillMs = await timeAction(() => waitUntilIndexed(probe))
  const startMs = await runSequentially(3, async () => {
    await daemon.stop()
    return timeAction(() => Promise.all([daemon.start(), retryAction(() => probe.connect())]))
  })
  const recheckMs = await timeAction(() => waitUntilIndexed(probe))
  const idleMb = readRssMb(daemon.pid)
  const answer = say('A line of a very long answer.\n'.repeat(size.answer / 30))
  const createLongAnswerArgs = () => ({ task: model.task(answer), cwd: createDirectory() })
  const result = await probe.runTask(createLongAnswerArgs())

  const pendingTaskIds: string[] = []
  const submitTask = async (task: string): Promise<string> => {
    const { taskId } = await probe.callTool('task_inbox', { task, cwd: createDirectory() })
    pendingTaskIds.push(taskId)
    return taskId
  }
  const createEditArgs = () => ({ task: model.task(write(`${randomUUID()}.txt`, 'New.\n')), cwd: repo })

  return {
    stack,
    probe,
    createDirectory,
    metrics: { backfillMs, startMs: getMedian(startMs), recheckMs, idleMb },
    longSession: { sessionId: longSession.sessionId },
    longAnswerTask: { taskId: result.taskId as string, sessionId: result.sessionId as string },
    createLongAnswerArgs,
    createEditArgs,

    /** Runs a task that adds a file to the repository or its clone. Returns the task id. */
    runEditTask: async (extraArgs = {}): Promise<string> =>
      (await probe.runTask({ ...createEditArgs(), ...extraArgs })).taskId,

    async createSession(): Promise<string> {
      return (await probe.runTask({ task: 'Say hello.', cwd: createDirectory() })).sessionId
    },

    async startHeldTask(): Promise<string> {
      const barrier = hold()
      const taskId = await submitTask(model.task(barrier, say('Done.')))
      await barrier.reached
      return taskId
    },

    async cancelNewTask(): Promise<string> {
      const barrier = hold()
      const taskId = await submitTask(model.task(barrier, say('Done.')))
      await probe.callTool('task_cancel', { taskId })
      await probe.callTool('task_wait', { taskId })
      barrier.release()
      return taskId
    },

    /** Returns a task's id, and the path of a file that it wrote. */
    async createTaskFile(): Promise<{ taskId: string; path: string }> {
      const { taskId, evidence } = await probe.runTask(createEditArgs())
      return { taskId, path: evidence.files[0].path }
    },

    /** Returns the id of the prompt that `step` opens. */
    async createPrompt(step: Reply): Promise<string> {
      return (await probe.callTool('task_wait', { taskId: await submitTask(model.task(step)) })).prompts[0].id
    },

    /** Prevents the tasks of one case from affecting the next. */
    async cancelPendingTasks(): Promise<void> {
      for (const taskId of pendingTaskIds.splice(0)) await probe.callTool('task_cancel', { taskId })
      await retryAction(async () => {
        const { queue } = (await probe.callTool('dsh_status')).stats
        if (queue.active > 0) throw new Error('Tasks are still running.')
      }, 20)
    },

    async callPanel(name: string, args: object = {}): Promise<Json> {
      const payload = { name, args, token: adminToken }
      const response = await fetch(`${dsh.webUrl}${PANEL_CHANNEL}/${PANEL_METHOD}`, {
        method: 'POST',
        headers: { 'content-type': 'application/json' },
        body: JSON.stringify({ type: 'client-request', rpcId: randomUUID(), method: PANEL_METHOD, payload }),
      })
      const { value, problem } = ((await response.json()) as Json).result.value
      if (problem) throw new Error(problem.message)
      return value
    },
  }
}

export type Fixture = Awaited<ReturnType<typeof createFixture>>

export interface BenchCase {
  name: string
  /** The dimension that the call's cost is expected to scale with. */
  scalesWith?: keyof StoreSize
  /** Runs the setup and returns the action to measure. */
  prepare(): Promise<() => Promise<unknown>>
}

type Factory<T> = () => T | Promise<T>

/** Argument factories, keyed by "call" or "call, variant". */
export type ArgumentTable<T> = Record<string, Factory<T> | [keyof StoreSize, Factory<T>]>

/** Creates a case per entry of `table`. Names without an entry use `defaultArgs`. */
export function createCases<T>(
  kind: string,
  { names, table, defaultArgs }: { names: string[]; table: ArgumentTable<T>; defaultArgs: T },
  invoke: (name: string, args: T) => Promise<unknown>,
): BenchCase[] {
  return names.flatMap((name) => {
    const variants = Object.entries(table).filter(([key]) => key.split(',')[0] === name)
    const entries: typeof variants = variants.length > 0 ? variants : [[name, () => defaultArgs]]
    return entries.map(([key, entry]) => {
      const [scalesWith, getArgs] = Array.isArray(entry) ? entry : [undefined, entry]
      return {
        name: `${kind} \`${name}\`${key.slice(name.length)}`,
        scalesWith,
        async prepare() {
          const args = await getArgs()
          return () => invoke(name, args)
        },
      }
    })
  })
}
