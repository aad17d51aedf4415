import type { Config, Toolset } from '../config/schema.ts'
import { dshListTools, harnessListTools, modelList, presetList } from './catalogs.ts'
import { changeTools } from './changes.ts'
import type { Tool } from './define.ts'
import { pendingPrompts, promptRespond } from './prompts.ts'
import { sessionCancel } from './sessions/cancel.ts'
import { sessionFork } from './sessions/fork.ts'
import { attachSession, renameSession } from './sessions/labels.ts'
import { sessionList, workspaceList } from './sessions/lists.ts'
import { selectModel, sessionSetModel } from './sessions/models.ts'
import { sessionStatus } from './sessions/status.ts'
import { agentSteer, sessionInject } from './sessions/steering.ts'
import { sessionHistory, sessionRead, sessionTail } from './sessions/transcript.ts'
import { sessionWait } from './sessions/wait.ts'
import { dshGetStarted, dshStatus, echo, harnessStatus } from './status.ts'
import { sessionCompact } from './tasks/compact.ts'
import { taskCancel, taskList, taskResult, taskWait } from './tasks/lifecycle.ts'
import { taskRetry } from './tasks/retry.ts'
import { agentRun, sessionSend, taskInbox } from './tasks/start.ts'

export const tools: Tool[] = [
  agentRun,
  taskInbox,
  taskWait,
  taskResult,
  taskList,
  taskCancel,
  taskRetry,
  ...changeTools,
  pendingPrompts,
  promptRespond,
  sessionSend,
  sessionCompact,
  agentSteer,
  sessionWait,
  sessionStatus,
  sessionCancel,
  sessionInject,
  sessionList,
  sessionHistory,
  sessionTail,
  sessionRead,
  sessionFork,
  selectModel,
  sessionSetModel,
  renameSession,
  attachSession,
  workspaceList,
  modelList,
  presetList,
  dshListTools,
  harnessListTools,
  dshStatus,
  harnessStatus,
  dshGetStarted,
  echo,
]

/** Returns the tools to list. `toolset` filters only the list: unlisted tools remain callable. */
export function selectTools(
  { resourceFirst }: Pick<Config, 'resourceFirst'>,
  toolset: Toolset = 'all',
): Tool[] {
  return tools.filter((tool) =>
    toolset === 'core' ? tool.core : !(resourceFirst && tool.replacedByResource),
  )
}
