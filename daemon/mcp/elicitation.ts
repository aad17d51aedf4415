import { inputRequired, type ServerContext } from '@modelcontextprotocol/server'
import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { parseInput, tryParseJson } from '../utils/parse.ts'
import { MAX_TIMER_MS } from '../utils/timers.ts'
import type { Tool } from '../tools/define.ts'
import { pendingPrompts, promptRespond } from '../tools/prompts.ts'
import { taskResult, taskWait } from '../tools/tasks/lifecycle.ts'
import type { PromptView } from '../tools/tasks/schemas.ts'
import { agentRun } from '../tools/tasks/start.ts'
import { isElicitable, buildForm, parseFormResponse } from './forms.ts'
import { canElicit, getPeer } from './peer.ts'
import { mapErrors } from './wire.ts'

/** Clients of protocol version 2026-07-28 abort a call after ten rounds. Later prompts are returned in the result. */
const MAX_ROUNDS = 8

/** Unsigned, because it grants no access: each step goes through `invoke` as the caller. */
const RequestState = z.object({ round: z.int(), taskId: z.string(), promptId: z.string() })
type RequestState = z.infer<typeof RequestState>

interface WaitContext {
  tool: Tool
  args: Record<string, unknown>
  context: ServerContext
  runTool: (tool: Tool, args: object) => Promise<object>
}

export const isBlockingTool = (tool: Tool) => tool === agentRun || tool === taskWait

/**
 * Runs a blocking tool, elicits a response to each prompt that ends the wait, and waits again. Without a valid
 * response, it returns the tool's normal result, which lists the prompts.
 */
export async function waitWithElicitation(waitContext: WaitContext, isEnabled: boolean): Promise<object> {
  const { tool, args, context, runTool } = waitContext
  const { session, requestContext } = getPeer(context)
  const isAllowed = isEnabled && canElicit(getPeer(context))
  // In protocol version 2026-07-28 the client responds by repeating the call, which must not restart the task.
  let state = await mapErrors(() => parseRequestState(context))
  let reply: unknown = context.mcpReq.inputResponses?.answer
  for (;;) {
    const isAnswered = !state || (await submitResponse(state, reply, waitContext).catch(() => false))
    const result = await (state ? waitForTask(state.taskId, isAnswered, waitContext) : runTool(tool, args))
    const prompt = getPrompts(result).find((view) => isElicitable(view) && view.id !== state?.promptId)
    const round = (state?.round ?? 0) + 1
    if (!isAllowed || !isAnswered || !prompt || round > MAX_ROUNDS || requestContext.signal.aborted)
      return result

    state = { round, taskId: prompt.taskId, promptId: prompt.id }
    const params = buildForm(prompt)
    if (!session)
      return inputRequired({
        inputRequests: { answer: inputRequired.elicit(params) },
        requestState: JSON.stringify(state),
      })
    const timeout = prompt.deadline === undefined ? MAX_TIMER_MS : prompt.deadline - Date.now()
    reply = await context.mcpReq
      .send({ method: 'elicitation/create', params }, { signal: requestContext.signal, timeout })
      .catch(() => undefined)
  }
}

function parseRequestState(context: ServerContext): RequestState | undefined {
  const json = context.mcpReq.requestState<string>()
  if (json === undefined) return undefined
  const state = tryParseJson(RequestState, json)
  if (state) return state
  throw new AppError(
    'invalid_input',
    'Invalid requestState: the sidecar did not issue it. Find the task with task_list, and call task_wait.',
  )
}

const getPrompts = ({ prompts = [] }: { prompts?: PromptView[] }) => prompts

async function submitResponse({ promptId }: RequestState, reply: unknown, { runTool }: WaitContext) {
  const prompt = getPrompts(await runTool(pendingPrompts, {})).find(({ id }) => id === promptId)
  const response = prompt && parseFormResponse(prompt, reply)
  if (response) await runTool(promptRespond, { ...response, promptId })
  return response !== undefined
}

/** Returns the result in the format of the tool that the client called. */
async function waitForTask(taskId: string, isAnswered: boolean, { tool, args, runTool }: WaitContext) {
  const input = await mapErrors(() => parseInput(tool.input, args, `Bad arguments for ${tool.name}`))
  const timeoutMs = isAnswered ? input.timeoutMs : 0
  if (tool === taskWait) return runTool(taskWait, { ...input, timeoutMs })
  await runTool(taskWait, { taskId, timeoutMs, detail: 'status' }).catch(() => {})
  const detail = input.detail === 'uri' ? undefined : input.detail
  return runTool(taskResult, { taskId, detail })
}
