import { z } from 'zod'
import type { Status, TokenCalls } from '../../shared/panel.ts'
import type { Config } from '../config/schema.ts'
import { taskDiscard, taskRevert, taskUpdate } from '../tools/changes.ts'
import type { ToolContext } from '../tools/define.ts'
import { recordCompletedAction, type Operation } from '../tools/invoke.ts'
import { pendingPrompts, promptRespond } from '../tools/prompts.ts'
import { sessionTail } from '../tools/sessions/transcript.ts'
import { dshStatus } from '../tools/status.ts'
import { taskCancel } from '../tools/tasks/lifecycle.ts'
import { taskRetry } from '../tools/tasks/retry.ts'
import { taskInbox } from '../tools/tasks/start.ts'
import { SettingsEdit, type PanelSettings } from './settings.ts'
import { applyTask, listTasks, readDiff, readPlan, readTaskDetail, readTaskTexts } from './task-operations.ts'

/** An operation with the result type that the browser expects. */
type PanelOperation<Result> = Omit<Operation, 'handler'> & {
  handler(args: never, context: ToolContext): Result | Promise<Result>
}

const ListenInput = z.strictObject({ on: z.boolean() })
const NoArgs = z.strictObject({})

/** Except for the settings, each operation is a tool, or presents a tool's data under the same access checks. */
export function createPanelOperations(settings: PanelSettings): {
  [Name in keyof TokenCalls]: PanelOperation<TokenCalls[Name]['result']>
} {
  return {
    tasks: listTasks,
    task: readTaskDetail,
    texts: readTaskTexts,
    plan: readPlan,
    diff: readDiff,
    activity: sessionTail,
    apply: applyTask,
    revert: taskRevert,
    discard: taskDiscard,
    update: taskUpdate,
    retry: taskRetry,
    followUp: taskInbox,
    cancel: taskCancel,
    prompts: {
      ...pendingPrompts,
      async handler(filter: z.infer<typeof pendingPrompts.input>, context) {
        const { prompts } = await pendingPrompts.handler(filter, context)
        const getTitle = (taskId: string) => context.tasks.require(context.caller, taskId).title
        return { prompts: prompts.map((prompt) => ({ ...prompt, title: getTitle(prompt.taskId) })) }
      },
    },
    respond: promptRespond,
    status: { ...dshStatus, handler: (_, context) => getStatus(context) },
    settings: { name: 'settings_read', scope: 'admin', input: NoArgs, handler: () => settings.getView() },
    save: {
      name: 'settings_save',
      scope: 'admin',
      input: SettingsEdit,
      async handler(edit: SettingsEdit, context) {
        await recordCompletedAction(context, 'settings_save', await settings.save(edit))
        return { ...settings.getView(), endpoint: context.getListenerStatus().endpoint }
      },
    },
    listen: {
      name: 'listener_switch',
      scope: 'admin',
      input: ListenInput,
      async handler({ on }: z.infer<typeof ListenInput>, context) {
        await settings.setListening(on)
        await recordCompletedAction(context, on ? 'listener_start' : 'listener_stop', {})
        return settings.getView()
      },
    },
  }
}

async function getStatus(context: ToolContext): Promise<Status> {
  const { endpoint, cluster, host, outages, token, stats, connections } = await dshStatus.handler({}, context)
  const config = context.config()
  return {
    endpoint,
    cluster,
    hostProblem: host.reason,
    outages,
    tokenName: token.name,
    scopes: token.scopes,
    model: config.model ?? context.catalogs.last?.defaults.model?.model,
    preset: config.preset,
    tls: getTlsMode(config),
    encrypted: config.queuePersistKey !== undefined,
    liveAgents: stats.liveAgents,
    sessionTtlMs: config.sessionTtlMs,
    clientCount: stats.connections,
    clients: connections,
  }
}

function getTlsMode({ tlsCert, tlsClientCa, trustProxy, publicUrl }: Config): Status['tls'] {
  if (tlsCert) return tlsClientCa ? 'mutual' : 'direct'
  return trustProxy.length > 0 || publicUrl?.startsWith('https:') ? 'proxy' : 'off'
}
