// The panel's calls: from the browser to the daemon, directly or through the plugin. The browser loads this file
// too, so it imports only types.
import type { Prompt } from './prompts.ts'

/** The RPC channel of dsh's web server, and its one endpoint, which is also the method on the bridge. */
export const PANEL_CHANNEL = '/dsh-sidecar'
export const PANEL_METHOD = 'panel.call'

/** Returns the URL of the daemon's own panel, given that of its MCP endpoint. */
export const getPanelUrl = (endpoint: string) => endpoint.replace(/\/mcp$/, '/ui')

export const TASK_STATUSES = ['queued', 'running', 'done', 'error', 'cancelled'] as const
export type TaskStatus = (typeof TASK_STATUSES)[number]

export const CHANGES_STATES = ['pending', 'applied', 'reverted', 'discarded'] as const
export type ChangesState = (typeof CHANGES_STATES)[number]

/** The only data that dsh's channel returns without a token. */
export interface Counters {
  /** Changes whenever a task or a setting changes. */
  stamp: string
  version: string
  uptimeMs: number
  listening: boolean
  queue: Record<TaskStatus, number>
  /** The command that invokes the CLI. */
  command: string
}

export interface Outage {
  provider: string
  errorCode: string
  error: string
  since: number
  nextProbeAt?: number
}

/** `unknown` while the node that reports it cannot reach the cluster's database. */
export const NODE_STATES = ['ready', 'dsh_down', 'draining', 'down', 'unknown'] as const
export type NodeState = (typeof NODE_STATES)[number]

export interface ClusterStatus {
  /** The node that reports this. */
  node: string
  /** The reason why it cannot use the database. */
  databaseProblem?: string
  /** The shared tasks that wait only for a slot. */
  waitingTasks: number
  /** Its changes that the database does not have yet. */
  unpublishedRecords: number
  nodes: {
    name: string
    state: NodeState
    version?: string
    slots: number
    running: number
    queued: number
    /** The time of its last heartbeat. */
    seenAt: number
    /** Set if its `allowedRepositories` differ from those of `node`. */
    hasOtherRepositories?: boolean
  }[]
}

export interface Status {
  endpoint: string
  cluster?: ClusterStatus
  /** The reason why dsh cannot run tasks. */
  hostProblem?: string
  outages: Outage[]
  tokenName: string
  scopes: ('read' | 'run' | 'approve' | 'admin')[]
  model?: string
  preset: string
  tls: 'mutual' | 'direct' | 'proxy' | 'off'
  encrypted: boolean
  liveAgents: number
  sessionTtlMs: number
  clientCount: number
  /** The most recent clients. */
  clients: {
    sessionId: string
    userAgent: string
    connectedAt: number
    lastActivity: number
    requests: number
  }[]
}

export interface TaskRow {
  taskId: string
  sessionId: string
  status: TaskStatus
  title: string
  cwd: string
  /** The URL of a remote repository. Such a task's `cwd` is internal. */
  repository?: string
  /** In a cluster, the node that has the task. */
  node?: string
  caller: string
  isolated?: boolean
  changesState?: ChangesState
  createdAt: number
  startedAt?: number
  finishedAt?: number
  tokens?: number
  cancelRequested?: boolean
  error?: string
  dependsOn?: string[]
  /** The task that selects among this one and its siblings. */
  candidateOf?: string
  /** The task that resubmitted this one. */
  retriedAs?: string
}

export interface TaskFilter {
  status?: TaskStatus
  changesState?: ChangesState
  sessionId?: string
  text?: string
  cwd?: string
  since?: number
  /** Omits candidates, and failures that were retried. */
  needsAction?: boolean
}

export interface CommandResult {
  command: string
  exitCode?: number | null
  outputTail?: string
}

export interface Evidence {
  /** Null if the changes were not measured. */
  files: { path: string }[] | null
  commands: CommandResult[]
  earlierCommands?: number
  /** Set only if `setup` failed. */
  setup?: CommandResult
  verify?: CommandResult & { passed: boolean; attempts: number; problem?: string }
  git?: { commits?: { commit: string; subject: string }[] }
  warnings: string[]
}

export interface Candidate extends TaskRow {
  /** Null if the changes were not measured. */
  diffLines: number | null
  passed?: boolean
  tampering: boolean
  best: boolean
  changes?: string
}

export interface TaskDetail extends TaskRow {
  phase?: string
  waitingFor?: string
  outage?: Outage
  model?: string
  /** The agent's own claims. */
  summary?: { changes: string; verification: string; leftovers: string }
  evidence?: Evidence
  output?: unknown
  candidates: Candidate[]
  hasDependents: boolean
  /** The dependencies, and the earlier tasks of the session, that an apply includes. */
  earlierUnapplied: string[]
}

export interface ActivityEvent {
  seq: number
  time: number
  type: string
  text: string
  /** Set for a message that dsh generated. */
  source?: string
}

export interface ChangeResult {
  changed?: boolean
  fileCount?: number
  branch?: string
  pushed?: boolean
  keptIn?: string
  warning?: string
}

export type OpenPrompt = Prompt & {
  taskId: string
  /** The title of the prompt's task. */
  title: string
  deadline?: number
  argumentsCut?: boolean
  /** False if the approval exceeds the token's sandbox limit. */
  canApprove?: boolean
}

export const SETTING_FIELDS = ['host', 'port', 'authToken'] as const
export type SettingField = (typeof SETTING_FIELDS)[number]

export interface Setting {
  /** Always empty for `authToken`. */
  value: string
  source: 'default' | 'file' | 'panel' | 'environment' | 'flag' | 'socket'
  locked: boolean
}

export interface SettingsView {
  revision: string
  fields: Record<SettingField | 'http', Setting>
}

type Call<Args, Result> = { args: Args; result: Result }
type None = Record<string, never>

type TaskId = { taskId: string }

/** The calls that require a token. */
export interface TokenCalls {
  status: Call<None, Status>
  /** Oldest first. */
  tasks: Call<TaskFilter & { limit: number; before?: number }, { tasks: TaskRow[]; nextBefore?: number }>
  task: Call<TaskId, TaskDetail>
  /** Separate from `task`, because these are long, and do not change after the task has finished. */
  texts: Call<TaskId, { request: string; context?: string; answer: string }>
  /** The tasks that are connected to this one, oldest first. */
  plan: Call<TaskId, { steps: TaskRow[] }>
  diff: Call<TaskId & { offset: number }, { diff: string; nextOffset?: number }>
  activity: Call<{ sessionId: string; n: number }, { events: ActivityEvent[] }>
  apply: Call<TaskId & { branch?: string; message?: string; push?: boolean; force?: boolean }, ChangeResult>
  revert: Call<TaskId, ChangeResult>
  discard: Call<TaskId, ChangeResult>
  update: Call<TaskId, TaskId>
  retry: Call<TaskId, TaskId>
  followUp: Call<{ sessionId: string; task: string; idempotencyKey: string }, TaskId>
  cancel: Call<TaskId, object>
  prompts: Call<None, { prompts: OpenPrompt[] }>
  respond: Call<
    {
      promptId: string
      decision?: 'approve' | 'deny'
      answers?: { id: string; selected: string[]; custom?: string }[]
    },
    object
  >
  settings: Call<None, SettingsView>
  save: Call<
    { revision: string; set: { field: SettingField; value: string }[]; reset: SettingField[] },
    SettingsView & { endpoint: string }
  >
  listen: Call<{ on: boolean }, SettingsView>
}

export interface PanelCalls extends TokenCalls {
  /** Long poll: waits a few seconds for `stamp` to differ from `after`. */
  counters: Call<{ after?: string }, Counters>
}

export type CallName = keyof PanelCalls

export interface PanelRequest<Name extends CallName = CallName> {
  name: Name
  args: PanelCalls[Name]['args']
  token?: string
}

export interface Problem {
  /** `detached`: the daemon is unavailable. `token`: the token is not accepted. `stale`: `revision` is outdated. */
  code: 'detached' | 'token' | 'stale' | 'rejected'
  message: string
  field?: SettingField
  /** The files that prevented an apply or a revert. */
  conflicts?: string[]
}

export type PanelReply<Value = unknown> = { value: Value } | { problem: Problem }
