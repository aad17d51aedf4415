import {
  isInputRequiredResult,
  type CallToolRequestParams,
  type ServerContext,
} from '@modelcontextprotocol/server'
import { declaresTasksExtension, type TasksExtension } from '@modelcontextprotocol/server/ext/tasks'
import { closest } from 'fastest-levenshtein'
import { hasScope } from '../auth/caller.ts'
import { BUILT_IN_IDENTITIES } from '../auth/token-repository.ts'
import { AppError, getErrorFields, MESSAGE_PARTS_KEY } from '../../shared/errors.ts'
import { parseInput, quoteValue } from '../utils/parse.ts'
import type { Config } from '../config/schema.ts'
import { isFinished } from '../tasks/task.ts'
import type { CallOptions, Tool } from '../tools/define.ts'
import { tools, selectTools } from '../tools/index.ts'
import type { Invoke } from '../tools/invoke.ts'
import { agentRun } from '../tools/tasks/start.ts'
import { waitWithElicitation, isBlockingTool } from './elicitation.ts'
import { getPeer } from './peer.ts'
import { formatMcpTaskId } from './task-store.ts'
import { buildRunResult, buildToolResult } from './wire.ts'

interface ToolCallDeps {
  invoke: Invoke
  config: Config
  /** Undefined in the 2025 protocol versions. */
  extension: TasksExtension | undefined
}

export async function callTool(
  params: CallToolRequestParams,
  context: ServerContext,
  { invoke, config, extension }: ToolCallDeps,
) {
  const { caller, toolset, failures } = getPeer(context).requestContext.request
  const isCli = caller.identity === BUILT_IN_IDENTITIES.cli.identity
  // `resourceFirst` hides tools from models, but CLI commands need all of them.
  const availableTools = isCli ? tools : [...selectTools(config), ...selectTools(config, toolset)]
  const tool = findTool(params.name, availableTools)
  const call = createCallOptions(context)
  const runTool = (target: Tool, args: object) => invoke(target, args, caller, call)
  const args = params.arguments ?? {}
  try {
    // Polling an MCP task requires the scope `read`.
    if (tool === agentRun && extension && declaresTasksExtension(context) && hasScope(caller, 'read')) {
      const input = parseInput(agentRun.input, args, `Bad arguments for ${tool.name}`)
      const result = await invoke(agentRun, { ...input, timeoutMs: 0 }, caller, call)
      if (input.timeoutMs === 0 || isFinished(result)) return buildRunResult(result, failures)
      return await extension.create(context, {
        context: { id: formatMcpTaskId(result.taskId, input.detail) },
      })
    }
    const result = await (isBlockingTool(tool)
      ? waitWithElicitation({ tool, args, context, runTool }, config.elicitation)
      : runTool(tool, args))
    if (isInputRequiredResult(result)) return result
    return tool === agentRun ? buildRunResult(result, failures) : buildToolResult(result, false)
  } catch (error) {
    if (!(error instanceof AppError)) throw error
    const result = buildToolResult(getErrorFields(error), true)
    return isCli ? { ...result, _meta: { [MESSAGE_PARTS_KEY]: error.messageParts } } : result
  }
}

function findTool(name: string, availableTools: Tool[]): Tool {
  const tool = availableTools.find((candidate) => candidate.name === name)
  if (tool) return tool
  const availableNames = availableTools.map((candidate) => candidate.name)
  const hint = tools.some((candidate) => candidate.name === name)
    ? 'With resourceFirst on, a resource replaces it: see resources/list.'
    : `The closest match is ${closest(name.slice(0, 100), availableNames)}; see tools/list.`
  throw new AppError('not_found', `Unknown tool ${quoteValue(name)}. ${hint}`)
}

function createCallOptions(context: ServerContext): CallOptions {
  const { requestContext, cancelled } = getPeer(context)
  const progressToken = context.mcpReq._meta?.progressToken
  let progressCount = 0
  const reportProgress = (message: string) => {
    const params = { progressToken, progress: ++progressCount, message }
    // `notify` fails only after a disconnect, which the signal reports.
    context.mcpReq.notify({ method: 'notifications/progress', params }).catch(() => {})
  }
  const hasProgress = progressToken !== undefined && requestContext.canStream
  return { signal: requestContext.signal, cancelled, progress: hasProgress ? reportProgress : undefined }
}
