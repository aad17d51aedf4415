// MCP Tasks. An MCP task is a view of a durable task, so it needs no recovery after a restart.
import type { DetailedTask, TaskStore } from '@modelcontextprotocol/server/ext/tasks'
import { z } from 'zod'
import { Detail, FailureMode } from '../config/schema.ts'
import { getTaskTtlMs } from '../tasks/retention.ts'
import { isFinished, type Task } from '../tasks/task.ts'
import type { ToolContext } from '../tools/define.ts'
import { createNameSchema } from '../tools/fields.ts'
import type { Invoke, Operation } from '../tools/invoke.ts'
import { promptRespond } from '../tools/prompts.ts'
import { toRunView } from '../tools/tasks/results.ts'
import { formatProgressLine, toPromptViews } from '../tools/tasks/views.ts'
import { waitWithProgress } from '../tools/tasks/wait.ts'
import { CompletionRepository } from './completions.ts'
import { buildForm, isElicitable, parseFormResponse } from './forms.ts'
import { canElicit, type Peer } from './peer.ts'
import { buildRunResult, mapErrors } from './wire.ts'

const POLL_INTERVAL_MS = 1000
/** A failure of the model account completes an MCP task only after this long, since that cannot be undone. */
const OUTAGE_GRACE_MS = 10_000
const ID_SEPARATOR = ':'

/** The id includes the call's `detail`, so that creating an MCP task stores nothing. */
export const formatMcpTaskId = (taskId: string, detail: Detail | undefined) =>
  detail ? `${taskId}${ID_SEPARATOR}${detail}` : taskId

function parseMcpTaskId(id: string) {
  const [taskId, detail] = id.split(ID_SEPARATOR)
  return { taskId, detail }
}

const TaskInput = z.object({ taskId: createNameSchema() })
const GetInput = TaskInput.extend({
  detail: Detail.optional(),
  failures: FailureMode,
  canElicit: z.boolean(),
  isCreating: z.boolean(),
})
const UpdateInput = TaskInput.extend({ responses: z.record(z.string(), z.unknown()) })

/**
 * An MCP task completes when `agent_run` would return: at the end of the task, or earlier if the task needs
 * something that the client cannot elicit. The result then has the status `running`, and the next step.
 */
const getTask = {
  name: 'tasks/get',
  scope: 'read',
  input: GetInput,
  async handler(input: z.output<typeof GetInput>, context: ToolContext): Promise<DetailedTask> {
    const { tasks, caller, config, store } = context
    const { id } = tasks.require(caller, input.taskId)
    const isActionable = await waitWithProgress([id], 0, context)
    const task = tasks.require(caller, id)
    const completions = new CompletionRepository(store)
    const fields = {
      taskId: formatMcpTaskId(id, input.detail),
      createdAt: new Date(task.createdAt).toISOString(),
      lastUpdatedAt: new Date(task.finishedAt ?? task.seenAt ?? task.createdAt).toISOString(),
      ttlMs: getTtlMs(task, getTaskTtlMs(config())),
      pollIntervalMs: POLL_INTERVAL_MS,
    }
    if (!completions.has(id, caller.identity)) {
      if (task.status === 'cancelled') return { ...fields, status: 'cancelled' }
      const outage = tasks.findOutage(task)
      if (input.isCreating || !isActionable || (outage && Date.now() - outage.since < OUTAGE_GRACE_MS))
        return { ...fields, status: 'working', statusMessage: formatProgressLine(task, context) }
      const prompt =
        input.canElicit && config().elicitation && toPromptViews(task, context).find(isElicitable)
      if (prompt) {
        const request = {
          method: 'elicitation/create',
          params: { mode: 'form', ...buildForm(prompt) },
        } as const
        return { ...fields, status: 'input_required', inputRequests: { [prompt.id]: request } }
      }
      if (!isFinished(task)) await completions.add(id, caller.identity)
    }
    const result = buildRunResult(toRunView(task, input.detail, context), input.failures)
    return { ...fields, status: 'completed', result }
  },
} satisfies Operation

/** Returns the arguments for `prompt_respond`. A declined or incomplete form completes the MCP task instead. */
const updateTask = {
  name: 'tasks/update',
  scope: 'approve',
  input: UpdateInput,
  async handler({ taskId, responses }: z.output<typeof UpdateInput>, context: ToolContext) {
    const { tasks, caller, store } = context
    const task = tasks.require(caller, taskId)
    const prompt = toPromptViews(task, context).find((view) => isElicitable(view) && view.id in responses)
    if (!prompt) return {}
    const response = parseFormResponse(prompt, responses[prompt.id])
    if (response) return { promptResponse: { ...response, promptId: prompt.id } }
    await new CompletionRepository(store).add(task.id, caller.identity)
    return {}
  },
} satisfies Operation

/** Does nothing after the MCP task has completed, although the task may still be running. */
const cancelTask = {
  name: 'tasks/cancel',
  scope: 'run',
  input: TaskInput,
  async handler({ taskId }: z.output<typeof TaskInput>, { tasks, caller, store }: ToolContext) {
    const { id } = tasks.require(caller, taskId)
    if (!new CompletionRepository(store).has(id, caller.identity)) await tasks.cancel(caller, id)
    return {}
  },
} satisfies Operation

/** MCP counts the lifetime from creation. `taskTtlMs` counts from the end of the task, and 0 is unlimited. */
function getTtlMs({ createdAt, finishedAt }: Task, taskTtlMs: number): number | null {
  return finishedAt === null || taskTtlMs === 0 ? null : finishedAt - createdAt + taskTtlMs
}

/** Creates the store for one request. An unknown task, or another token's, throws -32602. */
export function createTaskStore(invoke: Invoke, peer: Peer): TaskStore {
  const { caller, failures } = peer.requestContext.request
  const runOperation = <Output extends object>(operation: Operation<Output>, args: object) =>
    mapErrors(() => invoke(operation, args, caller))
  const getSnapshot = (id: string, isCreating = false) =>
    runOperation(getTask, { ...parseMcpTaskId(id), failures, canElicit: canElicit(peer), isCreating })

  return {
    async create({ context }) {
      const { taskId, createdAt, lastUpdatedAt, ttlMs, pollIntervalMs } = await getSnapshot(
        String(context?.id),
        true,
      )
      return { taskId, status: 'working', createdAt, lastUpdatedAt, ttlMs, pollIntervalMs }
    },
    get: (id) => getSnapshot(id),
    async update(id, responses) {
      const { promptResponse } = await runOperation(updateTask, { ...parseMcpTaskId(id), responses })
      if (promptResponse) await runOperation(promptRespond, promptResponse)
      return true
    },
    async cancel(id) {
      await runOperation(cancelTask, parseMcpTaskId(id))
      return true
    },
  }
}
