/** Compatibility layer for dsh versions. Uses feature detection, never the version number. */
import { existsSync } from 'node:fs'
import { dirname } from 'node:path'
import { AppError, getErrno, getErrorMessage, type ErrorCode } from '../../shared/errors.ts'
import { getLiveAgent, requireService, withErrorLogging } from './access.ts'
import type {
  Agent,
  AgentContext,
  AgentHandle,
  AgentSetup,
  Context,
  DshWorkspace,
  FailedRequest,
  RequestAction,
  Session,
  SessionOrigin,
  ShellResult,
  StoredSession,
} from './api.ts'
import type { Event, Header, Log, Message, ToolMessage, ToolResult } from './events.ts'

export const PLUGIN_NAME = 'dsh-sidecar'

/** First log format that describes a fork with `isSeeded` and `inheritedEventCount`. */
const SEEDED_FORK_FORMAT = 3
/** First log format that rejects the source kind `plugin`. */
const NAMED_SOURCE_FORMAT = 4
const JOB_KILL_TIMEOUT_MS = 30_000

function throwUnsupported(api: string): never {
  throw new AppError('dsh_unsupported', `API ${api} is not available in this dsh version.`)
}

export function getRootContext(ctx: Context): Context {
  return (Reflect.get(ctx, Symbol.for('cordis.root')) as Context | undefined) ?? ctx.root
}

/** `context.agent` throws in dsh versions that pass `agent` as an argument. */
export function getSetupAgent(context: AgentContext, agent?: Agent): Agent {
  return agent ?? context.agent
}

/** Copies the whole log. Do not call it per event. */
export function getSessionEvents(session: Session): readonly Event[] {
  return session.snapshotEvents?.() ?? session.events ?? throwUnsupported('session.events')
}

/**
 * In dsh versions where `session.events` copies the log, the token meter reads it on every event, so each
 * streamed token costs O(log length). This disables those updates; `measure` processes the backlog.
 */
export function enableLazyTokenMetering(ctx: Context): void {
  ctx.inject(['tokenMeter'], (scope) => {
    const { states } = requireService(scope, 'tokenMeter')
    if (!(states instanceof WeakMap)) return
    const isTracked = states.has.bind(states)
    states.has = (session) => session.snapshotEvents !== undefined && isTracked(session)
    scope.effect(() => () => Reflect.deleteProperty(states, 'has'))
  })
}

export async function readStoredLog(ctx: Context, sessionId: string): Promise<Log> {
  const store = requireService(ctx, 'sessionPersistence')
  if (!store.open) {
    const { meta, events } = await (store.readFrom?.(sessionId, 0) ??
      throwUnsupported('sessionPersistence.readFrom'))
    return { header: meta, events }
  }
  const handle = await store.open(sessionId, 'read')
  try {
    return { header: handle.header, events: (await handle.read()).events }
  } finally {
    await handle.close()
  }
}

export function listStoredSessions(ctx: Context): Promise<StoredSession[]> {
  const store = requireService(ctx, 'sessionPersistence')
  return store.listSnapshots?.() ?? store.list()
}

/** Returns the log directory of session `id` in `cwd`, existing or not. Undefined if logs are not files. */
export function getLogDirectory(ctx: Context, id: string, cwd: string): string | undefined {
  const location = requireService(ctx, 'sessionPersistence').locate?.({ id, cwd })
  return location?.kind === 'jsonl' ? dirname(location.path) : undefined
}

/** Returns false only if session `id` is known to have no log for `cwd`. */
export function mayHaveStoredLog(ctx: Context, id: string, cwd: string): boolean {
  const directory = getLogDirectory(ctx, id, cwd)
  return directory === undefined || existsSync(directory)
}

export function isSessionNotFoundError(error: unknown): boolean {
  return (
    error instanceof Error &&
    (error.name === 'SessionPersistenceNotFoundError' || /^session ".*" not found$/s.test(error.message))
  )
}

/** dsh reports system errors only as text, both in exceptions and in `turn/end` events. */
export function isDiskFullMessage(message = ''): boolean {
  return /\b(ENOSPC|EDQUOT): /.test(message)
}

/** Maps a dsh error to an `ErrorCode`. dsh errors have no common code field. */
export function classifyError(error: unknown): ErrorCode {
  if (error instanceof AppError) return error.code
  if (isSessionNotFoundError(error)) return 'not_found'
  const isOwnedByOtherProcess = error instanceof Error && error.name === 'SessionAlreadyOwnedError'
  if (isOwnedByOtherProcess || getErrno(error) === 'busy') return 'session_busy'
  return isDiskFullMessage(getErrorMessage(error)) ? 'disk_full' : 'operation_failed'
}

/**
 * Freezes the abort reason. Otherwise Node's `fetch` adds a `stack` to it, dsh fails to serialize it, and the
 * turn gets no `turn/end` event.
 */
export function abortTurn(agent: Agent, kind: 'user' | 'parent', keepInbox: boolean): void {
  agent.cancel(Object.freeze({ kind }), { keepInbox })
}

/** Appends the `turn/end` that dsh omits when another caller, such as the web UI, aborts with an unfrozen reason. */
export function closeAbortedTurn(session: Session, turn: number): void {
  session.append('turn/end', { turn, reason: { kind: 'aborted', reason: { kind: 'user' } } })
}

/**
 * Calls `listener` for each failed model request, before dsh's own listeners. Each dsh version emits only one of
 * the two events, and `agent/request-finish` also follows successful requests.
 */
export function interceptFailedRequests(
  ctx: Context,
  listener: (request: FailedRequest, next: () => Promise<RequestAction>) => Promise<RequestAction>,
): void {
  ctx.on('agent/request-error', listener, { prepend: true })
  ctx.on(
    'agent/request-finish',
    ({ agent, signal, config: { provider }, reason: { failure } }, next) =>
      failure ? listener({ agent, provider, failure, signal }, next) : next(),
    { prepend: true },
  )
}

export function createForkOptions(
  parent: Header,
  seed: readonly Event[],
  meta: Pick<Header, 'cwd' | 'agentPreset'>,
) {
  const lineage = { ...meta, parentSession: parent.id }
  return parent.version >= SEEDED_FORK_FORMAT
    ? { seed, meta: { ...lineage, isSeeded: true }, inheritedEventCount: seed.length }
    : { seed, meta: { ...lineage, seedLength: seed.length } }
}

/** dsh versions with `createFromData` reject a seed in `create`. */
export async function createAgent(
  ctx: Context,
  sessionId: string,
  origin: SessionOrigin,
  setup: AgentSetup,
): Promise<AgentHandle> {
  const agents = requireService(ctx, 'agents')
  const { meta, ...history } = origin
  if (!history.seed || !agents.createFromData) return agents.create({ sessionId, ...origin, ...setup })
  const data = await requireService(ctx, 'sessionData').create(sessionId, meta, history)
  return agents.createFromData(data, { ...setup, mode: 'create' })
}

/** Returns undefined for a workspace that has no directory on this machine. */
export function getWorkspacePath(
  ctx: Context,
  { path, defaultEnvironmentId }: DshWorkspace,
): string | undefined {
  return path ?? requireService(ctx, 'workspaceRegistry').environments?.mainDirectory(defaultEnvironmentId)
}

export function getPluginSource({ version }: Header): Message['source'] {
  return version >= NAMED_SOURCE_FORMAT
    ? { kind: `plugin:${PLUGIN_NAME}` }
    : { kind: 'plugin', plugin: PLUGIN_NAME }
}

/** Returns `user`, or the name of the plugin or service that created the message. */
export function getMessageAuthor({ source }: Message): string {
  return source.plugin ?? source.kind.replace(/^plugin:/, '')
}

export function getToolResult(message: ToolMessage): ToolResult {
  return message.role === 'tool' ? message : message.content[0]
}

export async function runShell(ctx: Context, request: object): Promise<ShellResult> {
  const shell = requireService(ctx, 'shell')
  const spec = shell.resolve(request)
  if (shell.execute) return (await shell.execute(spec)).result()
  return shell.run?.(spec) ?? throwUnsupported('shell.run')
}

/** Lists the running background jobs of `agent`. dsh returns an empty list for the wrong `caller` type. */
export function listRunningJobs(ctx: Context, agent: Agent) {
  const jobs = ctx.get('jobs')
  if (!jobs) return []
  const caller = jobs.readAt ? agent.id : agent
  const killJob = async (id: string) => {
    // An awaited job emits no completion notice, which would start a new turn.
    const exitPromise = jobs.wait(id, JOB_KILL_TIMEOUT_MS, caller)
    await Promise.all([exitPromise, (async () => jobs.kill(id, caller))()])
  }
  return jobs
    .list(caller)
    .filter((job) => job.status === 'running')
    .map((job) => ({ ...job, kill: () => killJob(job.id) }))
}

/** Calls `listener` with the owner's session id whenever a background job starts or changes state. */
export function subscribeToJobChanges(ctx: Context, listener: (sessionId: string) => void): void {
  const notifyOwner = withErrorLogging((owner?: Agent | string) => {
    if (owner) listener(typeof owner === 'string' ? owner : owner.id)
  })
  ctx.inject(['jobs'], (scope) => {
    const jobs = requireService(scope, 'jobs')
    const { events } = jobs
    if (events) scope.effect(() => events.subscribe({ owners: 'all' }, ({ job }) => notifyOwner(job?.owner)))
    else jobs.onJobsChanged?.(notifyOwner)
  })
}

/**
 * Stops `child`. Draining all descendants instead would prevent the parent from starting new subagents. In
 * dsh versions that cannot drain a single child, the aborted child settles automatically.
 */
export async function stopSubagent(ctx: Context, child: Agent): Promise<void> {
  abortTurn(child, 'parent', false)
  const parent = getLiveAgent(ctx, child.session.header.parentSession)
  const subagents = ctx.get('subagents')
  const drainChildren = subagents?.drainContinuableChildren ?? subagents?.drainChildren
  if (parent) await drainChildren?.call(subagents, parent, [child.id])
}

export async function listPresetTools(ctx: Context, preset: string) {
  const presets = requireService(ctx, 'agentPresets')
  const tools = requireService(ctx, 'tools')
  const listTools = (key: unknown) =>
    tools.schemas?.(key) ?? tools.getAll?.(key) ?? throwUnsupported('tools.schemas')
  if (!presets.acquireScope)
    return listTools(
      await (presets.standingKeyFor?.(preset) ?? throwUnsupported('agentPresets.standingKeyFor')),
    )
  await using scope = await presets.acquireScope(preset)
  return listTools(scope.key)
}

/** APIs checked by `hello`, as `service` or `service.method`. `|` separates alternative method names. */
export const EXPECTED_APIS = {
  required: [
    'agents.create',
    'agents.currentInitiator',
    'agents.resume',
    'agentPresets.mount',
    'llm.resolveCallConfig',
    'sandbox.confine',
    'sandboxPolicy.resolve',
    'sessionPersistence.readFrom|open',
    'sessions.flush',
    'shell.run|execute',
    'subprocess.spawn',
  ],
  optional: [
    'agentDefaultModel.currentSelection',
    'agentPresets.serviceFor',
    'agentPresets.standingKeyFor|acquireScope',
    'approval',
    'goals.clear',
    'jobs.kill',
    'permissionPresets.resolve',
    'sessionTitle.rename',
    'shellEnv.register',
    'tokenMeter.measure',
    'tools.schemas|getAll',
    'userQuestions.ask',
    'workspaceRegistry.create',
  ],
}
