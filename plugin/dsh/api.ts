/** The subset of dsh's API that the plugin uses. Optional members are missing in some dsh versions. */
import type { ModelInfo, PresetInfo, Workspace } from '../../shared/catalog.ts'
import type { ModelFailure } from '../../shared/model-requests.ts'
import type { Question } from '../../shared/prompts.ts'
import type { Approval, ModelChoice, Sandbox } from '../../shared/sessions.ts'
import type { Block, Chunk, Event, Header, Message } from './events.ts'

export interface Session {
  id: string
  header: Header
  events?: readonly Event[]
  snapshotEvents?(): readonly Event[]
  append(type: string, data: object): unknown
  requestContext(): { contextWindow?: number } | undefined
}

export interface Agent {
  id: string
  session: Session
  options: Partial<ModelChoice>
  /** The session's logged model selection. Where it exists, `agent/request` cannot change the model. */
  model?: { current(): ModelChoice | undefined; select(choice: ModelChoice): void }
  status: 'idle' | 'running'
  inbox: {
    nextTurn: readonly Message[]
    nextStep: readonly Message[]
    append(target: 'next-turn' | 'next-step', message: Message): void
    remove(messageId: string): boolean
  }
  followup(message: Message): void
  steer(message: Message): void
  inject(message: Message): void
  cancel(cause: { kind: 'user' | 'parent' }, options?: { keepInbox: boolean }): void
}

export interface AgentHandle {
  agent: Agent
  dispose(): Promise<void>
}

export interface AgentContext {
  agent: Agent
}

export interface ToolCall {
  callId: string
  name: string
  arguments?: Record<string, unknown> | null
  agent?: Agent
  signal: AbortSignal
}

/** The fields of a tool's structured result that the plugin reads. */
export type ToolValue = { jobId?: string; exitCode?: number | null; timedOut?: boolean } | null

export interface FailedRequest {
  agent: Agent
  provider: string
  failure: ModelFailure & { providerRetryAfterMs?: number }
  signal: AbortSignal
}

/** Undefined lets a failed request end its turn. */
export type RequestAction = { kind: 'retry' } | undefined

export interface ApprovalRequest {
  agent: Agent
  toolName: string
  callId?: string
  reason?: string
  signal?: AbortSignal
}

export interface QuestionRequest {
  agent?: Agent
  signal?: AbortSignal
  questions: (Omit<Question, 'approveLabel'> & { intent?: { approve: string } })[]
}

export interface ShellResult {
  exitCode: number | null
  timedOut: boolean
  aborted: boolean
  stdout: { text: string; truncated: boolean }
  stderr: { text: string }
}

interface ConfinedCommand {
  argv: string[]
}

export interface SpawnSpec {
  argv: string[]
  cwd: string
  env?: Record<string, string | undefined>
}

export interface FileTarget {
  displayPath: string
  targetKey: string
}

interface FileInfo {
  type: string
  version: string
  size?: number
}

export interface WritePolicy {
  mode: Sandbox
}

/** The result of a write has `version`, and that of a move has `destination`. */
export interface WriteResult {
  version?: string
  destination?: { version: string }
}

type WriteMethod = (
  target: FileTarget,
  change: unknown,
  expected: unknown,
  signal?: AbortSignal,
  policy?: WritePolicy,
) => Promise<WriteResult>

/** dsh 0.1.0 has no `readByteRange`, `writeBytes`, `patchText`, `deleteFile` or `moveFile`. */
export interface FileSystem {
  resolve(path: string, options?: { cwd?: string }): Promise<FileTarget>
  stat(target: FileTarget, signal?: AbortSignal): Promise<FileInfo | undefined>
  lstat(path: string, options?: { cwd?: string }, signal?: AbortSignal): Promise<FileInfo | undefined>
  readText(target: FileTarget, signal?: AbortSignal): Promise<string>
  readBytes(target: FileTarget, signal: AbortSignal | undefined, maxBytes: number): Promise<Uint8Array>
  readByteRange(target: FileTarget, range: object, signal?: AbortSignal): Promise<Uint8Array>
  streamText(target: FileTarget, signal?: AbortSignal): Promise<AsyncIterable<string>>
  listDir(target: FileTarget, signal?: AbortSignal): Promise<{ name: string; target: FileTarget }[]>
  writeText: WriteMethod
  writeBytes: WriteMethod
  editText: WriteMethod
  patchText: WriteMethod
  deleteFile(
    target: FileTarget,
    expected: unknown,
    signal?: AbortSignal,
    policy?: WritePolicy,
  ): Promise<WriteResult>
  moveFile(
    source: FileTarget,
    destination: FileTarget,
    options: object,
    signal?: AbortSignal,
    policy?: WritePolicy,
  ): Promise<WriteResult>
}

interface BackgroundJob {
  id: string
  kind: string
  label: string
  status: string
}

export interface StoredSession {
  header: Header
  revision?: string
}

export interface DshWorkspace extends Omit<Workspace, 'path'> {
  path?: string
  defaultEnvironmentId?: string
  attachSession(sessionId: string): Promise<void>
}

interface Compaction {
  compactionId: string
  summarySeq: number
  endSeq: number
  summary: Block[]
  shadowedSeqs: number[]
  shadowedTokenCount: number
}

/** The header fields of a new session and, for a fork, the inherited events. */
export interface SessionOrigin {
  meta: Pick<Header, 'cwd' | 'agentPreset'>
  seed?: readonly Event[]
  inheritedEventCount?: number
}

export interface AgentSetup {
  agentOptions: Partial<ModelChoice>
  setup(context: AgentContext, agent?: Agent): Promise<void>
}

type DrainChildren = (parent: Agent, childIds: string[]) => Promise<void>

type ListTools = (scope: unknown) => readonly { name: string; description: string }[]

export interface Services {
  agents: {
    get(id: string): Agent | undefined
    list(): Agent[]
    /** Returns the agent of the current async context. */
    currentInitiator(): Agent | undefined
    create(options: AgentSetup & SessionOrigin & { sessionId: string }): Promise<AgentHandle>
    createFromData?(data: unknown, options: AgentSetup & { mode: 'create' }): Promise<AgentHandle>
    resume(options: AgentSetup & { resumeSessionId: string }): Promise<AgentHandle>
  }
  agentDefaultModel: { currentSelection(): ModelChoice | undefined }
  agentPresets: {
    defaultId: string
    list(): Promise<PresetInfo[]>
    mount(context: AgentContext, id: string): Promise<unknown>
    serviceFor(
      agent: Agent,
      name: 'compaction',
    ): { compactNow(agent: Agent, signal: AbortSignal): Promise<Compaction | null> } | undefined
    standingKeyFor?(id: string): Promise<unknown>
    acquireScope?(id: string): Promise<{ key: unknown } & AsyncDisposable>
  }
  approval: { config?: { policy?: Approval } }
  credentials: { describe(name: string): Promise<{ configured: boolean }> }
  dshHomePath: () => string
  fs: FileSystem
  goals: {
    get(agent: Agent): { id: string; revision: number; phase: string; activation: string } | undefined
    clear(agent: Agent, goal: { id: string; revision: number }): unknown
  }
  jobs: {
    list(caller: Agent | string): BackgroundJob[]
    kill(id: string, caller: Agent | string): unknown
    wait(id: string, timeoutMs: number, caller: Agent | string): Promise<unknown>
    onJobsChanged?(listener: (owner?: Agent | string) => void): unknown
    events?: {
      subscribe(
        filter: { owners: 'all' },
        listener: (event: { job?: { owner?: string } }) => void,
      ): () => void
    }
    readAt?: unknown
  }
  llm: {
    listProviders(): { id: string; name: string }[]
    listConfigurableProviders?(): { provider: string; displayName: string; settingsNs: string }[]
    listModels(
      provider: string,
    ): Promise<Pick<ModelInfo, 'id' | 'name' | 'description' | 'inputModalities'>[]>
    resolveModelInfo(
      provider: string,
      model: string,
    ): Promise<{
      context?: { contextWindow?: number }
      reasoning?: { efforts: { id: string; name: string }[]; defaultEffort?: string }
    }>
    resolveCallConfig(choice: ModelChoice): Promise<unknown>
  }
  loader: { await(): Promise<void> }
  permissionPresets: {
    names: string[]
    defaultPreset: string
    resolve(name: string): { name?: string; description?: string; sandbox: Sandbox; approval: Approval }
  }
  sandbox: {
    confine(
      argv: string[],
      policy: { mode: 'read-only' | 'workspace-write'; sessionId?: string; workspaceRoot?: string },
      signal?: AbortSignal,
    ): ConfinedCommand | Promise<ConfinedCommand>
  }
  sandboxPolicy: { resolve(request: object): { mode: Sandbox } }
  sessionData: { create(id: string, meta: object, history: Omit<SessionOrigin, 'meta'>): Promise<unknown> }
  sessionPersistence: {
    list(): Promise<StoredSession[]>
    locate?(header: { id: string; cwd: string }): { kind: string; path: string } | undefined
    /** Private API. Searches the directories that `listProjectDirs` returns. */
    findLog?(id: string, ...rest: unknown[]): Promise<unknown>
    listSnapshots?(): Promise<StoredSession[]>
    readFrom?(id: string, seq: number): Promise<{ meta: Header; events: Event[] }>
    open?(
      id: string,
      mode: 'read',
    ): Promise<{ header: Header; read(): Promise<{ events: Event[] }>; close(): Promise<void> }>
  }
  sessions: { flush(session: Session): Promise<boolean> }
  sessionTitle: { rename(session: Session, title: string): { title: string } }
  settings: { get?(namespace: string): { apiKeyEnv?: string } | undefined }
  shell: {
    resolve(request: object): object
    run?(spec: object): Promise<ShellResult>
    execute?(spec: object): Promise<{ result(): Promise<ShellResult> }>
  }
  shellEnv: {
    register(contributor: {
      name: string
      variables: Record<string, { description: string }>
      resolve(call: ToolCall): Record<string, string>
    }): unknown
  }
  spillStore: { saveText(input: object): Promise<object> }
  subprocess: {
    /** Private API. `spillDir` receives output that exceeds the size limit. */
    internals?: object
    spawn(spec: SpawnSpec): object
    spawnTerminal(spec: SpawnSpec): Promise<object>
  }
  subagents: { drainContinuableChildren?: DrainChildren; drainChildren?: DrainChildren }
  tokenMeter: {
    /** Private API. The meter processes the events of the sessions in this map. */
    states?: WeakMap<Session, unknown>

    measure(session: Session): { logRevision: number; surfaceTokens: number; totalTokens: number }
  }
  tools: { schemas?: ListTools; getAll?: ListTools }
  userQuestions: { ask(request: QuestionRequest): Promise<{ answers: object[] }> }
  webServer: object
  workspaceRegistry: {
    environments?: { mainDirectory(id?: string): string | undefined }
    list(): DshWorkspace[]
    create(path: string): Promise<DshWorkspace>
  }
}

/** Argument types of the events that the plugin subscribes to but does not intercept. */
export interface ObservedEvents {
  'session/event': [Session, Event]
  'agent/created': [{ agent: Agent }]
  'agent/disposed': [{ agent: Agent }]
  'agent/status': [{ agent: Agent }]
  'agent/assistant-stream': [{ agent: Agent; frame: { chunk?: Chunk } }]
  'llm/adapters-updated': []
  'settings/updated': []
  'settings/document-updated': []
  'subagent/start': [{ id: string }]
  'subagent/end': [{ id: string }]
  'tools/result': [ToolCall, { value?: ToolValue }]
}

type Hook<Args extends unknown[], Value> = (...args: [...Args, next: () => Promise<Value>]) => Promise<Value>

type Listeners = { [Name in keyof ObservedEvents]: (...args: ObservedEvents[Name]) => void } & {
  'agent/request': Hook<[{ agent: Agent }], ModelChoice>
  'agent/request-error': Hook<[FailedRequest], RequestAction>
  'agent/request-finish': Hook<
    [
      Pick<FailedRequest, 'agent' | 'signal'> & {
        config: ModelChoice
        reason: { failure?: FailedRequest['failure'] }
      },
    ],
    RequestAction
  >
  'llm/stream': (
    options: { provider: string; sessionId?: string },
    next: () => AsyncIterable<Chunk>,
  ) => AsyncIterable<Chunk>
  'approval/request': Hook<[ApprovalRequest], string>
  'system-prompt/assemble': Hook<[unknown, { agent?: Agent }], { variables: object }>
  'tools/execute': Hook<[ToolCall], unknown>
  'tools/post-execute': Hook<
    [ToolCall, { content: Block[]; isError?: boolean }],
    { kind: string; content?: Block[] }
  >
  'tools/pre-execute': Hook<[ToolCall], { kind: string; reason?: string }>
}

export interface Context {
  /** Use `getRootContext`: reading this property throws in later Cordis versions. */
  root: Context
  extend(properties: object): Context
  get<Name extends keyof Services>(name: Name): Services[Name] | undefined
  on<Name extends keyof Listeners>(
    name: Name,
    listener: Listeners[Name],
    options?: { prepend: true },
  ): unknown
  /** Calls `use` whenever `services` become available, and disposes its registrations when they are removed. */
  inject(services: (keyof Services)[], use: (context: Context) => void): unknown
  effect(start: () => () => unknown): unknown
}
