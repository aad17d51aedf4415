import { z } from 'zod'
import { Catalog, Workspace } from './catalog.ts'
import { Command, CommandResult } from './commands.ts'
import { PromptReply } from './prompts.ts'
import { SandboxPolicy } from './sandbox.ts'
import {
  ContextUsage,
  LiveSession,
  LogPage,
  ModelChoice,
  SessionHeader,
  SessionMode,
  SessionSpec,
} from './sessions.ts'
import { ToolRule } from './tool-rules.ts'
import { TurnRef, TurnReport, TurnStatus } from './turns.ts'

export const PROTOCOL_VERSION = 3

const Empty = z.object({})
const SessionRef = z.object({ sessionId: z.string() })

export const HostInfo = z.object({
  protocol: z.number(),
  version: z.string(),
  /** Unique for each dsh process. */
  bootId: z.string(),
  pid: z.number(),
  /** dsh's home and installation directories, which cannot be working directories. */
  privateDirs: z.array(z.string()),
  dshHome: z.string().optional(),
  /** dsh's environment, without the variables that it withholds from commands as secrets. */
  environment: z.record(z.string(), z.string()),
  /** Whether this dsh serves its web UI, whose loopback API has no authentication. */
  web: z.boolean(),
  /** Whether dsh has an API key for its default model. Undefined if unknown. */
  modelKey: z.boolean().optional(),
  /** The dsh APIs that the plugin did not find. No task can run if a `required` one is missing. */
  missing: z.array(z.object({ name: z.string(), required: z.boolean() })),
  /** Unknown keys in the plugin's config entry in dsh. */
  strayKeys: z.array(z.string()),
})
export type HostInfo = z.infer<typeof HostInfo>

/** Requests from the daemon to the plugin. Every method is idempotent. */
export const methods = {
  /** Responds after dsh has started, and the orphaned commands of an earlier dsh process have been killed. */
  hello: { params: z.object({ protocol: z.number() }), result: HostInfo },

  /** Ensures that the session has an agent, and returns its effective settings. Concurrent calls create one agent. */
  'session.open': {
    params: SessionSpec,
    result: z.object({
      cwd: z.string().optional(),
      mode: SessionMode,
      model: ModelChoice,
      live: LiveSession,
    }),
  },
  /** Disposes an agent that the plugin created, unless it has a turn, prompt, compaction or pending input. */
  'session.release': { params: SessionRef, result: z.object({ released: z.boolean() }) },
  'session.live': { params: Empty, result: z.object({ sessions: z.array(LiveSession) }) },
  /** Null for a session that is not live. */
  'session.context': { params: SessionRef, result: z.object({ context: ContextUsage.nullable() }) },
  /** Aborts the open turn. Has no effect on a session that is not live. */
  'session.abort': { params: SessionRef.extend({ keepInbox: z.boolean() }), result: Empty },
  /** Adds `text` to an open session's inbox and flushes. `steer` fails with `session_idle` outside a task's turn. */
  'session.post': {
    params: SessionRef.extend({
      messageId: z.string(),
      text: z.string(),
      target: z.enum(['steer', 'next-step', 'next-turn']),
      /** The task to steer. A turn of another task is treated as no turn. */
      taskId: z.string().optional(),
    }),
    result: Empty,
  },
  'session.rename': {
    params: SessionRef.extend({ title: z.string() }),
    result: z.object({ title: z.string() }),
  },
  /** Compacts an open session. Calls with the same `id` share one result. `compaction` is null if none was needed. */
  'session.compact': {
    params: SessionRef.extend({ id: z.string(), timeoutMs: z.number() }),
    result: z.object({
      compaction: z
        .object({
          compactionId: z.string(),
          summarySeq: z.number(),
          endSeq: z.number(),
          shadowedNodes: z.number(),
          shadowedTokens: z.number(),
          summary: z.string(),
        })
        .nullable(),
      before: ContextUsage.nullable(),
      after: ContextUsage.nullable(),
    }),
  },
  /** Stores a copy of a session through the end of `turn` (default: its last finished one) as `forkId`. */
  'session.fork': {
    params: SessionRef.extend({
      forkId: z.string(),
      turn: z.number().optional(),
      model: ModelChoice.optional(),
    }),
    result: z.object({ turn: z.number() }),
  },

  /**
   * Delivers a message to an open session exactly once, across repeated calls and crashes. The plugin then
   * sends `turn.changed` until `turn.stop`.
   */
  'turn.start': {
    params: TurnRef.extend({
      text: z.string(),
      /** Runs once per id, before the first tool call of the agent or its subagents. A failure is ignored. */
      prelude: Command.optional(),
      /** Decides which tools the agent and its subagents may call. See `findToolDenial`. */
      toolRules: z.array(ToolRule),
      /** The sandbox of the agent and its subagents, except with full access. Defaults to dsh's own sandbox. */
      policy: SandboxPolicy.optional(),
    }),
    result: TurnStatus,
  },
  /**
   * Stops a message in an open session: removes it if pending, and ends its turn, goal, subagents, commands and
   * prompts. Other turns and input are unaffected, and the session stays usable. Responds after all of them
   * have ended and the log is flushed. Never delivers the message.
   */
  'turn.stop': { params: TurnRef, result: TurnReport },
  /** Sends a held model request again, or lets it fail its turn. */
  'model.resolve': { params: z.object({ requestId: z.string(), retry: z.boolean() }), result: Empty },
  'prompt.reply': { params: z.object({ promptId: z.string(), reply: PromptReply }), result: Empty },

  /** Responds after the command and all its descendant processes have exited. */
  'command.run': { params: Command, result: CommandResult },
  /** Kills a command or prevents it from starting, or kills those of a task. Responds after they have exited. */
  'command.cancel': {
    params: z.union([z.object({ id: z.string() }), z.object({ taskId: z.string() })]),
    result: Empty,
  },

  /** Stored and live sessions. `revision` changes whenever the stored log does. */
  'log.list': {
    params: Empty,
    result: z.object({
      sessions: z.array(z.object({ header: SessionHeader, revision: z.string().optional() })),
    }),
  },
  /** One page of a log, of bounded size. Never resumes a session or writes to it. */
  'log.read': { params: SessionRef.extend({ fromSeq: z.int().nonnegative() }), result: LogPage },
  /** Raw events, each as the JSON of `{i, seq, time, type, data}`. A page may end early to stay bounded. */
  'log.raw': {
    params: SessionRef.extend({ fromSeq: z.int().nonnegative(), limit: z.number() }),
    result: z.object({ lines: z.array(z.string()), eventCount: z.number() }),
  },

  'catalog.read': { params: Empty, result: Catalog },
  /** The tools that an agent of this preset has. */
  'catalog.tools': {
    params: z.object({ preset: z.string() }),
    result: z.object({ tools: z.array(z.object({ name: z.string(), description: z.string() })) }),
  },
  'workspace.list': { params: Empty, result: z.object({ workspaces: z.array(Workspace) }) },
  /** Adds a session to the workspace at `path`, created if needed. `attached` is false if already a member. */
  'workspace.attach': {
    params: SessionRef.extend({ path: z.string() }),
    result: z.object({ workspaceId: z.string(), attached: z.boolean() }),
  },
} as const

/**
 * Notifications from the plugin to the daemon. Each contains the latest state, not a delta, so they are
 * coalesced under backpressure and dropped while the daemon is disconnected.
 */
export const notifications = {
  /** Sent immediately when the state or prompts change. Throttled for other progress. */
  'turn.changed': TurnRef.extend({ status: TurnStatus }),
  /** A session has new log entries or settings, or its agent was created, was disposed or changed state. */
  'session.changed': z.object({
    header: SessionHeader,
    live: LiveSession.nullable(),
    /** The `seq` of this agent's newest event, excluding token chunks. An index that includes it is up to date. */
    lastSeq: z.int().optional(),
  }),
  /** dsh's providers or settings changed, so the result of `catalog.read` may have changed. */
  'catalog.changed': z.object({}),
} as const

export type Method = keyof typeof methods
export type Params<M extends Method> = z.infer<(typeof methods)[M]['params']>
export type Result<M extends Method> = z.infer<(typeof methods)[M]['result']>
export type Handlers = { [M in Method]: (params: Params<M>) => Result<M> | Promise<Result<M>> }

export type Notification = keyof typeof notifications
export type Payload<N extends Notification> = z.infer<(typeof notifications)[N]>
