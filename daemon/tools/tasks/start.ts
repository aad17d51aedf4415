import { z } from 'zod'
import { Approval, Sandbox } from '../../../shared/sessions.ts'
import { AppError } from '../../../shared/errors.ts'
import { Detail } from '../../config/schema.ts'
import { isFinished } from '../../tasks/task.ts'
import { defineTool } from '../define.ts'
import {
  DEFAULT_WAIT_MS,
  createFilesSchema,
  createNameSchema,
  createPathSchema,
  createTextSchema,
  createWaitMsSchema,
  projectFields,
} from '../fields.ts'
import { RunOutput, SubmitOutput } from './outputs.ts'
import { toRunView } from './results.ts'
import { toStatusView } from './views.ts'
import { waitWithProgress } from './wait.ts'

const MAX_DEPENDENCIES = 1000

const submitFields = {
  context: createTextSchema().optional().describe('Background for the agent.'),
  cwd: createPathSchema().optional().describe('Project directory on the server.'),
  repository: createPathSchema().optional().describe('Git URL, instead of cwd.'),
  ref: createNameSchema().optional(),
  node: createNameSchema().toLowerCase().optional(),
  files: createFilesSchema().optional().describe('New files to write first.'),
  sessionId: createNameSchema().optional().describe('Continue this conversation.'),
  newSession: z.boolean().optional().describe("Do not continue cwd's last one."),
  ...projectFields,
  autoApply: z.boolean().optional().describe('Merge, verify again, then apply.'),
  dependsOn: z
    .array(createNameSchema())
    .max(MAX_DEPENDENCIES)
    .optional()
    .describe('Start after these taskIds, from their work.'),
  candidates: z.int().min(2).max(8).optional().describe('Best of 2-8 attempts; needs verify.'),
  outputSchema: z.record(z.string(), z.unknown()).optional().describe('JSON Schema of output.'),
  questions: z.enum(['ask', 'never']).optional(),
  idempotencyKey: createNameSchema().optional().describe('A repeat returns the first task.'),
  maxTokens: z.int().min(0).optional(),
  maxDurationMs: z.int().min(0).optional(),
  title: createNameSchema().optional(),
  provider: createNameSchema().optional(),
  model: createNameSchema().optional(),
  reasoningEffort: createNameSchema().optional(),
  preset: createNameSchema().optional(),
  sandbox: Sandbox.optional(),
  approval: Approval.optional().describe('never: deny all.'),
  mode: createNameSchema().optional().describe('A permission, sandbox, approval or preset id.'),
}

const taskField = createTextSchema().describe('The agent sees only this text.')
/** The submitter selects the node. */
const SUBMIT_TOOL = { scope: 'run', needs: 'rows', effect: { repeatable: false, destructive: true } } as const

export const getDedupFields = (deduplicated: boolean) =>
  deduplicated
    ? { deduplicated, note: 'This idempotencyKey names an earlier task, so nothing new was started.' }
    : {}

export const agentRun = defineTool({
  ...SUBMIT_TOOL,
  name: 'agent_run',
  output: RunOutput,
  title: 'Run a coding task',
  core: true,
  description:
    'Have a dsh agent do a coding task. Waits up to 45 s; timeoutMs 0 returns at once. Trust evidence, not its claims.',
  advancedArguments: ['context', 'verifyRetries', 'setupCacheKey', 'reasoningEffort', 'preset', 'mode'],
  input: z.strictObject({
    task: taskField,
    ...submitFields,
    timeoutMs: createWaitMsSchema(),
    detail: Detail.optional(),
  }),
  async handler({ timeoutMs, detail, ...submission }, context) {
    const { tasks, caller, cancelled } = context
    // The fetch of a repository counts towards timeoutMs.
    const deadline = Date.now() + timeoutMs
    const { task: submitted, deduplicated } = await tasks.submit(caller, submission, 'task')
    await waitWithProgress([submitted.id], Math.max(deadline - Date.now(), 0), context)
    // Clients also cancel on their own timeout, which a wait above DEFAULT_WAIT_MS can exceed.
    if (cancelled?.aborted && timeoutMs <= DEFAULT_WAIT_MS && !deduplicated)
      await tasks.cancel(caller, submitted.id)

    const task = tasks.require(caller, submitted.id)
    return { ...toRunView(task, detail, context), ...getDedupFields(deduplicated) }
  },
})

export const taskInbox = defineTool({
  ...SUBMIT_TOOL,
  name: 'task_inbox',
  output: SubmitOutput,
  title: 'Queue a coding task',
  description:
    'As agent_run, but returns a taskId at once. Start several, then call task_wait with their taskIds.',
  input: z.strictObject({ task: taskField, ...submitFields }),
  async handler(submission, context) {
    const { task, deduplicated } = await context.tasks.submit(context.caller, submission, 'task')
    return { ...toStatusView(task, context), ...getDedupFields(deduplicated) }
  },
})

export const sessionSend = defineTool({
  ...SUBMIT_TOOL,
  name: 'session_send',
  title: 'Send a message to a session',
  description:
    "Send a task to a session, and return at once. Pass sessionId, or cwd for that directory's latest session. Follow it with session_wait. " +
    'Naming a mode, preset, sandbox or approval starts a new session. Unlike agent_run, different sessions may write one directory at the same time.',
  input: z.strictObject({
    message: taskField,
    ...submitFields,
    cwd: createPathSchema().optional().describe('Directory to work in, when there is no sessionId.'),
  }),
  async handler({ message, ...submission }, context) {
    const { tasks, caller, liveSessions, sessions } = context
    if ((submission.sessionId ?? submission.cwd ?? submission.repository) === undefined) {
      throw new AppError(
        'invalid_input',
        'sessionId or cwd is required. Pass cwd to work in a directory, or sessionId to continue a session.',
      )
    }
    const { task, deduplicated } = await tasks.submit(caller, { ...submission, task: message }, 'message')
    const { sessionId } = task
    // A session's preset is fixed at creation, so report the effective one if the caller requested any.
    const session =
      (submission.preset ?? submission.mode) ? await sessions.find(caller, sessionId) : undefined
    const unsentTasks = tasks.listUnfinishedInSession(sessionId).filter(({ id }) => !tasks.getTurnStatus(id))
    return {
      sessionId,
      taskId: task.id,
      cwd: task.cwd,
      preset: session?.mode.preset,
      status: 'accepted',
      inboxDepth: unsentTasks.length + (liveSessions.get(sessionId)?.inboxDepth ?? 0),
      openTurn: liveSessions.get(sessionId)?.openTurn ?? null,
      waitingFor: isFinished(task) ? undefined : tasks.describeBlocker(caller, task),
      ...getDedupFields(deduplicated),
      hint: 'Call session_wait with this sessionId, or task_wait with this taskId.',
    }
  },
})
