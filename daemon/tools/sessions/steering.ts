import { randomUUID } from 'node:crypto'
import { z } from 'zod'
import type { Params } from '../../../shared/bridge.ts'
import { canSee } from '../../auth/caller.ts'
import { requireMode } from '../../auth/sandbox-limit.ts'
import { AppError, hasErrorCode } from '../../../shared/errors.ts'
import { HostUnavailableError } from '../../host/errors.ts'
import { isFinished, type Task } from '../../tasks/task.ts'
import type { SessionView } from '../../sessions/view.ts'
import { defineTool, type ToolContext } from '../define.ts'
import { createNameSchema, createTextSchema } from '../fields.ts'
import { rejectOtherTokensTask, requireWritableSession, writeToSession } from './write-access.ts'
import { listOwnTasks, findRunningTask } from './views.ts'
import { waitInSession } from './watch.ts'

/** Maximum wait for the turn of a newly submitted task to start. */
const TURN_START_TIMEOUT_MS = 5000

const createIdleError = () =>
  new AppError(
    'conflict',
    'The session is idle: no task of yours has a turn running there. Send a follow-up with agent_run and its sessionId.',
  )

async function postMessage(
  session: SessionView,
  message: Pick<Params<'session.post'>, 'text' | 'target' | 'taskId'>,
  context: ToolContext,
) {
  const { host, caller, config } = context
  return writeToSession(session, context, async ({ mode, live }) => {
    requireMode(caller, mode, config())
    // Steering targets only the caller's own turn, but the next turn of any token reads an injected message.
    if (message.target !== 'steer') rejectOtherTokensTask(session.sessionId, context)
    await host.call('session.post', { ...message, sessionId: session.sessionId, messageId: randomUUID() })
    return live
  })
}

/** Returns the task once its turn has started, it is finished or blocked, or the wait times out. */
async function waitForTurnStart({ id, sessionId }: Task, context: ToolContext): Promise<Task> {
  const { tasks, caller } = context
  const isSettled = () => {
    const task = tasks.require(caller, id)
    return (
      isFinished(task) ||
      tasks.getTurnStatus(id) !== undefined ||
      tasks.describeBlocker(caller, task) !== undefined
    )
  }
  await waitInSession(sessionId, isSettled, TURN_START_TIMEOUT_MS, context)
  return tasks.require(caller, id)
}

async function resolveTargetSession(
  { sessionId, taskId }: { sessionId?: string; taskId?: string },
  context: ToolContext,
) {
  const { tasks, caller } = context
  if (taskId === undefined && sessionId !== undefined) {
    const session = await requireWritableSession(sessionId, context)
    const [task] = listOwnTasks(sessionId, context)
    if (task) await waitForTurnStart(task, context)
    return session
  }
  if (taskId === undefined || sessionId !== undefined)
    throw new AppError('invalid_input', 'Pass exactly one of sessionId and taskId.')
  const task = await waitForTurnStart(tasks.require(caller, taskId), context)
  if (task.status === 'running') return requireWritableSession(task.sessionId, context)
  const hint = isFinished(task)
    ? `Send a follow-up with agent_run and sessionId ${task.sessionId}.`
    : 'Try again once it runs, or cancel it and resubmit the whole task.'
  throw new AppError('conflict', `The task is not running (${task.status}). ${hint}`)
}

export const agentSteer = defineTool({
  name: 'agent_steer',
  title: 'Steer a task',
  description: 'Correct a running task.',
  advancedArguments: ['sessionId', 'mode'],
  scope: 'run',
  effect: { repeatable: false, destructive: false },
  core: true,
  audit: true,
  input: z.strictObject({
    message: createTextSchema(),
    taskId: createNameSchema().optional(),
    sessionId: createNameSchema().optional(),
    mode: z
      .enum(['steer', 'inject'])
      .default('steer')
      .describe('inject also works on an idle session, and does not wake it.'),
  }),
  async handler({ message, mode, ...target }, context) {
    const { host, liveSessions, caller } = context
    const session = await resolveTargetSession(target, context)
    const { sessionId } = session
    if (host.downReason !== undefined) throw new HostUnavailableError(host.downReason)
    if (!liveSessions.get(sessionId)) {
      throw new AppError(
        'conflict',
        'There is no live agent in this session. Send a follow-up with agent_run and its sessionId.',
      )
    }
    const task = findRunningTask(sessionId, context)
    if (mode === 'steer' && !(task && canSee(caller, task))) throw createIdleError()
    const agent = await postMessage(
      session,
      {
        text: message,
        target: mode === 'steer' ? mode : 'next-step',
        taskId: target.taskId ? context.tasks.require(context.caller, target.taskId).id : task?.id,
      },
      context,
    ).catch((error: unknown) => {
      throw hasErrorCode(error, 'session_idle') ? createIdleError() : error
    })
    return {
      ok: true,
      sessionId,
      mode,
      agentStatus: agent.running ? 'running' : 'idle',
      note: agent.running
        ? 'The agent reads it at its next step.'
        : 'The agent is idle, and reads it when its next turn starts.',
    }
  },
})

export const sessionInject = defineTool({
  name: 'session_inject',
  title: 'Add context to a session',
  description:
    'Leave text in a session for the agent to read later. It wakes nothing: use session_send to start work.',
  scope: 'run',
  effect: { repeatable: false, destructive: false },
  audit: true,
  input: z.strictObject({
    sessionId: createNameSchema(),
    message: createTextSchema(),
    target: z
      .enum(['next-turn', 'next-step'])
      .default('next-turn')
      .describe('next-step also reaches a turn that is running now.'),
  }),
  async handler({ sessionId, message, target }, context) {
    await postMessage(await requireWritableSession(sessionId, context), { text: message, target }, context)
    return { ok: true, sessionId, target, note: `The agent reads it at its ${target.replace('-', ' ')}.` }
  },
})
