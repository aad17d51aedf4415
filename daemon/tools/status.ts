import { z } from 'zod'
import { canSee, getVisibility } from '../auth/caller.ts'
import { NAME, VERSION } from '../utils/package.ts'
import { defineReadOnlyTool, type ToolContext } from './define.ts'
import { MAX_TEXT_CHARS } from './fields.ts'
import { buildGuide, GUIDE_SECTIONS } from './guide.ts'
import { describeOutageFix } from './tasks/next-step.ts'

const HOST_DEFAULT = '(host default)'
const MAX_LISTED_SESSIONS = 100

const getPoolSize = ({ liveSessions }: ToolContext) =>
  liveSessions.listAll().filter(({ held }) => held).length

export const echo = defineReadOnlyTool({
  name: 'echo',
  title: 'Check the connection',
  description: 'Returns the text, to check the connection. It does not involve dsh.',
  input: z.strictObject({ text: z.string().max(MAX_TEXT_CHARS) }),
  handler: ({ text }) => ({ text, at: Date.now() }),
})

export const dshStatus = defineReadOnlyTool({
  name: 'dsh_status',
  title: 'Sidecar and dsh status',
  replacedByResource: true,
  description:
    'Whether dsh is up, and your roots, sandbox limit and queue. You may work in config.workspaceRoots.',
  input: z.strictObject({}),
  handler(_input, context) {
    const { caller, host, tasks, startedAt } = context
    const config = context.config()
    const listener = context.getListenerStatus()
    const { owner } = getVisibility(caller)
    const connections = context
      .listConnections()
      .filter((connection) => owner === null || connection.owner === owner)
    const subscribers = connections.filter(({ subscriptions }) => subscriptions > 0)
    const counts = tasks.countByStatus(caller)
    const outages = context.providers.listOutages()
    return {
      name: NAME,
      version: VERSION,
      pid: process.pid,
      listening: listener.listening,
      httpEnabled: config.http,
      endpoint: listener.endpoint,
      startedAt,
      uptimeMs: Date.now() - startedAt,
      host: {
        state: host.isUp ? 'up' : 'down',
        pid: host.isUp ? host.info?.pid : null,
        version: host.info?.version ?? null,
        reason: host.downReason,
        errorCode: host.downErrorCode,
        web: host.info?.web,
        modelKey: host.info?.modelKey,
        missing: host.info?.missing.length ? host.info.missing.map(({ name }) => name) : undefined,
        strayKeys: host.info?.strayKeys.length ? host.info.strayKeys : undefined,
      },
      outages,
      cluster: context.cluster?.getStatus(),
      token: { name: caller.name, scopes: caller.scopes },
      config: {
        provider: config.provider ?? HOST_DEFAULT,
        model: config.model ?? HOST_DEFAULT,
        reasoningEffort: config.reasoningEffort ?? HOST_DEFAULT,
        allowModelOverride: config.allowModelOverride,
        preset: config.preset,
        defaultDetail: config.defaultDetail,
        maxAgents: config.maxAgents,
        maxConcurrent: config.maxConcurrent,
        maxQueue: config.maxQueue,
        taskTimeoutMs: config.taskTimeoutMs,
        sessionTtlMs: config.sessionTtlMs,
        workspaceRoots: caller.roots,
        maxSandbox: caller.maxSandbox,
        queuePersist: true,
        queuePersistEncrypted: config.queuePersistKey !== undefined,
        authEnabled: true,
      },
      stats: {
        liveAgents: getPoolSize(context),
        queue: { active: counts.queued + counts.running, ...counts },
        connections: connections.length,
        subscriptions: {
          connections: subscribers.length,
          subscriptions: subscribers.reduce((sum, { subscriptions }) => sum + subscriptions, 0),
        },
      },
      connections: connections
        .slice(-50)
        .map(({ owner: _owner, subscriptions: _subscriptions, ...connection }) => connection),
      next: host.isUp
        ? outages[0] && `${describeOutageFix(outages[0])} Its tasks are held meanwhile, and then continue.`
        : 'Tasks are accepted meanwhile, and run when dsh reconnects. If it stays down, ask the operator to run: dsh-sidecar doctor',
    }
  },
})

export const harnessStatus = defineReadOnlyTool({
  name: 'harness_status',
  title: 'Agent pool status',
  description: 'The agents in memory, and your sessions with open tasks.',
  input: z.strictObject({}),
  handler(_input, context) {
    const { caller, tasks, liveSessions, host, startedAt } = context
    const { provider = '', model = '', preset, maxAgents, taskTimeoutMs } = context.config()
    const unfinishedTasks = tasks.events.listLocalUnfinished().filter((task) => canSee(caller, task))
    const tasksBySession = Map.groupBy(unfinishedTasks, ({ sessionId }) => sessionId)
    return {
      uptimeSec: Math.round((Date.now() - startedAt) / 1000),
      host: host.isUp ? 'up' : 'down',
      agentPool: { size: getPoolSize(context), max: maxAgents, liveAgents: liveSessions.listAll().length },
      mcpInFlightTurns: {
        sessions: tasksBySession.size,
        total: unfinishedTasks.length,
        detail: [...tasksBySession]
          .slice(0, MAX_LISTED_SESSIONS)
          .map(([sessionId, { length }]) => ({ sessionId, turns: length })),
      },
      config: { provider, model, preset, maxAgents, taskTimeoutMs },
    }
  },
})

export const dshGetStarted = defineReadOnlyTool({
  name: 'dsh_get_started',
  title: 'Read the guide',
  replacedByResource: true,
  description:
    'A short guide to delegating work here. Sections: concepts, workflows, errors, results, limits.',
  input: z.strictObject({ section: z.enum(['all', ...GUIDE_SECTIONS]).default('all') }),
  handler: ({ section }, { config }) => ({ section, guide: buildGuide(section, config()) }),
})
