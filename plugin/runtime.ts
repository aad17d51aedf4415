import type { Handlers, Result } from '../shared/bridge.ts'
import { resolveSymlinks } from '../shared/paths.ts'
import { publishCatalogChanges, readCatalog } from './catalog.ts'
import { CommandRunner } from './command-runner.ts'
import { getLiveAgent, listLiveAgents, requireService } from './dsh/access.ts'
import type { Context } from './dsh/api.ts'
import { abortTurn, enableLazyTokenMetering, listPresetTools } from './dsh/versions.ts'
import { getHostInfo } from './host-info.ts'
import { SessionLogs } from './sessions/session-logs.ts'
import { createEntryPage, toSessionHeader, createRawPage } from './sessions/log-pages.ts'
import { RequestDeduplicator } from './request-deduplicator.ts'
import { ProcessTracker } from './process-tracker.ts'
import { AgentManager } from './sessions/agent-manager.ts'
import { publishSessionChanges } from './sessions/change-notifications.ts'
import { compactSession, getContextUsage } from './sessions/context.ts'
import { forkSession } from './sessions/fork.ts'
import { attachToWorkspace, listWorkspaces } from './sessions/workspaces.ts'
import { NotificationQueue } from './rpc/notification-queue.ts'
import { interceptModelRequests, resolveHeldRequest } from './turns/model-requests.ts'
import { interceptPrompts, replyToPrompt } from './turns/prompts.ts'
import { installToolHooks } from './turns/tool-hooks.ts'
import { createTurnService } from './turns/turn-service.ts'
import { TurnMonitorRegistry } from './turns/turn-monitor-registry.ts'

export type PluginRuntime = ReturnType<typeof createRuntime>

/** Creates the plugin's services and RPC handlers. Does not open the socket. */
export function createRuntime(ctx: Context, configuredHome: string) {
  const realHome = resolveSymlinks(configuredHome)?.realPath ?? configuredHome
  const notifications = new NotificationQueue()
  const processes = new ProcessTracker(configuredHome)
  const commands = new CommandRunner(ctx, processes, realHome)
  const logs = new SessionLogs(ctx)
  const agents = new AgentManager(ctx, logs)
  const monitors = new TurnMonitorRegistry(ctx, logs, notifications)
  const turns = createTurnService(ctx, realHome, agents, commands, logs, monitors, processes)
  const compactions = new RequestDeduplicator<Result<'session.compact'>>()
  const forks = new RequestDeduplicator<Result<'session.fork'>>()
  enableLazyTokenMetering(ctx)
  installToolHooks(ctx, commands, monitors, processes)
  interceptPrompts(ctx, monitors)
  interceptModelRequests(ctx, monitors)
  publishSessionChanges(ctx, agents, notifications)
  publishCatalogChanges(ctx, notifications)

  const handlers: Handlers = {
    async hello() {
      await processes.killOrphans()
      commands.removeStaleState()
      return getHostInfo(ctx, processes.bootId, runtime.unknownConfigKeys)
    },

    'session.open': (spec) => agents.open(spec),
    'session.release': async ({ sessionId }) => ({
      released: await agents.release(sessionId, () => monitors.listBySession(sessionId).length > 0),
    }),
    'session.live': () => ({ sessions: listLiveAgents(ctx).map((agent) => agents.describeAgent(agent)) }),
    'session.context': ({ sessionId }) => ({ context: getContextUsage(ctx, getLiveAgent(ctx, sessionId)) }),
    'session.abort': ({ sessionId, keepInbox }) => {
      const agent = getLiveAgent(ctx, sessionId)
      if (agent) abortTurn(agent, 'user', keepInbox)
      return {}
    },
    'session.post': (params) => turns.postMessage(params).then(() => ({})),
    'session.rename': ({ sessionId, title }) =>
      agents.withAgent({ sessionId }, async ({ session }) => {
        const renameResult = requireService(ctx, 'sessionTitle').rename(session, title)
        await requireService(ctx, 'sessions').flush(session)
        return { title: renameResult.title }
      }),
    'session.compact': ({ sessionId, id, timeoutMs }) =>
      compactions.run(id, async () =>
        compactSession(ctx, await agents.withAgent({ sessionId }, (agent) => agent), timeoutMs),
      ),
    'session.fork': (params) => forks.run(params.forkId, () => forkSession(ctx, agents, logs, params)),

    'turn.start': turns.startTurn,
    'turn.stop': turns.stopTurn,
    'model.resolve': (params) => {
      resolveHeldRequest(monitors, params)
      return {}
    },
    'prompt.reply': ({ promptId, reply }) => {
      replyToPrompt(monitors, promptId, reply)
      return {}
    },

    'command.run': (command) => commands.run(command),
    'command.cancel': (params) =>
      ('id' in params ? commands.cancel(params.id) : commands.cancelByTask(params.taskId)).then(() => ({})),

    'log.list': async () => ({
      sessions: (await logs.list()).map(({ header, revision }) => ({
        header: toSessionHeader(header),
        revision,
      })),
    }),
    'log.read': async ({ sessionId, fromSeq }) => createEntryPage(await logs.read(sessionId), fromSeq),
    'log.raw': async ({ sessionId, fromSeq, limit }) =>
      createRawPage(await logs.read(sessionId), fromSeq, limit),

    'catalog.read': () => readCatalog(ctx),
    'catalog.tools': async ({ preset }) => ({
      tools: (await listPresetTools(ctx, preset)).map(({ name, description }) => ({ name, description })),
    }),
    'workspace.list': () => ({ workspaces: listWorkspaces(ctx) }),
    'workspace.attach': ({ sessionId, path }) => attachToWorkspace(ctx, sessionId, path),
  }
  const runtime = { handlers, notifications, unknownConfigKeys: [] as string[] }
  return runtime
}
