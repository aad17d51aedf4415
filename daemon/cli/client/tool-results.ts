// Result types of the tools that the CLI calls, derived from the tool definitions.
import type { modelList } from '../../tools/catalogs.ts'
import type { taskApply, taskRevert, taskUpdate } from '../../tools/changes.ts'
import type { taskFile } from '../../tools/files.ts'
import type { pendingPrompts, promptRespond } from '../../tools/prompts.ts'
import type { sessionList } from '../../tools/sessions/lists.ts'
import type { sessionTail } from '../../tools/sessions/transcript.ts'
import type { dshStatus } from '../../tools/status.ts'
import type { taskCancel, taskList, taskResult, taskWait } from '../../tools/tasks/lifecycle.ts'
import type { taskRetry } from '../../tools/tasks/retry.ts'
import type { taskInbox } from '../../tools/tasks/start.ts'
import type { DiffPage } from '../../changes/patch-store.ts'

type HandlerResult<T extends { handler(...args: never[]): unknown }> = Awaited<ReturnType<T['handler']>>

export interface ToolResults {
  dsh_status: HandlerResult<typeof dshStatus>
  model_list: HandlerResult<typeof modelList>
  preset_list: { presets: { id: string }[] }
  task_inbox: HandlerResult<typeof taskInbox>
  task_retry: HandlerResult<typeof taskRetry>
  task_result: HandlerResult<typeof taskResult>
  task_wait: HandlerResult<typeof taskWait>
  task_list: HandlerResult<typeof taskList>
  task_cancel: HandlerResult<typeof taskCancel>
  task_diff: (DiffPage & { earlierUnapplied?: string[] }) | { status: string }
  task_file: HandlerResult<typeof taskFile>
  task_apply: HandlerResult<typeof taskApply>
  task_update: HandlerResult<typeof taskUpdate>
  task_revert: HandlerResult<typeof taskRevert>
  task_discard: { changed: boolean }
  pending_prompts: HandlerResult<typeof pendingPrompts>
  prompt_respond: HandlerResult<typeof promptRespond>
  session_list: HandlerResult<typeof sessionList>
  session_tail: HandlerResult<typeof sessionTail>
}

export type Status = ToolResults['dsh_status']
export type Prompt = ToolResults['pending_prompts']['prompts'][number]
export type TaskResult = ToolResults['task_wait']['results'][number]
export type LogEvent = ToolResults['session_tail']['events'][number]
