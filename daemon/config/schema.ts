import { z } from 'zod'
import { NetworkMode } from '../../shared/sandbox.ts'
import { Sandbox } from '../../shared/sessions.ts'
import { MAX_TIMER_MS } from '../utils/timers.ts'

const MINUTE_MS = 60_000
const HOUR_MS = 60 * MINUTE_MS

const Text = z.string().trim().min(1)
const TextList = z.array(Text).default([])
const defineCount = (defaultValue: number, min = 1) => z.int().min(min).default(defaultValue)
const defineDuration = (defaultValue: number, min = 0) =>
  z.int().min(min).max(MAX_TIMER_MS).default(defaultValue)

const VariableNames = z
  .array(
    Text.regex(
      /^[A-Za-z_]\w*$/,
      'must be the name of a variable; write a list of names, such as [DATABASE_URL, NPM_TOKEN]',
    ),
  )
  .default([])

export const Detail = z.enum(['uri', 'summary', 'normal', 'full'])
export type Detail = z.infer<typeof Detail>

export const Toolset = z.enum(['all', 'core'])
export type Toolset = z.infer<typeof Toolset>

/** How `agent_run` reports a failed task: as a tool error, or as an ordinary result. */
export const FailureMode = z.enum(['error', 'result'])
export type FailureMode = z.infer<typeof FailureMode>

export const WebhookEvent = z.enum([
  'task.finished',
  'task.needs_answer',
  'provider.unavailable',
  'provider.recovered',
])
export type WebhookEvent = z.infer<typeof WebhookEvent>

const HttpUrl = z.url({ protocol: /^https?$/, error: 'must be an http or https URL' })

const DATABASE_URL_ERROR =
  'must be a URL such as postgres://user:password@host/database, with any of @ / ? # in the password percent-encoded'

/** As the argument `node`, the node that receives the call. */
export const LOCAL_NODE = 'local'

export const NodeName = Text.toLowerCase().regex(
  /^[a-z\d][\w.-]{0,62}$/,
  'must be the name of a node: up to 63 letters, digits and . _ -',
)

const Webhook = z.strictObject({
  url: HttpUrl,
  name: Text.max(64).optional(),
  secret: Text.optional(),
  secretFile: Text.optional(),
  callers: z.array(Text).min(1).optional(),
  events: z.array(WebhookEvent).min(1).default(WebhookEvent.options),
})

/** Every key, by topic. docs/configuration.md is generated from this table. */
export const sections = {
  Listener: {
    http: z.boolean().default(true).describe('False disables the MCP listener. Tasks keep running.'),
    host: Text.default('127.0.0.1').describe(
      'Address to listen on. A non-loopback address requires TLS or `trustProxy`.',
    ),
    port: z.int().min(0).max(65_535).default(8090).describe('Port to listen on; 0 selects a free port.'),
    listenSocket: Text.optional().describe(
      'A Unix socket to listen on instead, for a proxy on this machine.',
    ),
    allowedHosts: TextList.describe(
      'Host and Origin names to accept in addition to loopback, `host` and the host of `publicUrl`.',
    ),
    trustProxy: TextList.describe('Addresses or CIDR ranges of trusted TLS reverse proxies.'),
    publicUrl: HttpUrl.optional().describe(
      'The URL at which clients reach the sidecar through a proxy. It may have a path prefix.',
    ),
    tlsCert: Text.optional().describe('PEM certificate chain, to serve HTTPS directly.'),
    tlsKey: Text.optional().describe('PEM private key of `tlsCert`.'),
    tlsClientCa: Text.optional().describe(
      'PEM CA certificate. When set, clients must also present a certificate that it signed.',
    ),
    sessionTtlMs: defineCount(24 * HOUR_MS, 0).describe(
      'Idle timeout of an MCP session with no request and no open stream. 0 disables it.',
    ),
  },
  Access: {
    authToken: Text.optional().describe(
      'A custom bearer token, or `sha256:` and its hex digest. Prefer `token create`.',
    ),
    authTokens: TextList.describe('Additional custom tokens. They all share one identity.'),
    workspaceRoots: TextList.describe(
      'Directories that agents may work in. The first is the default `cwd`. If empty, `~/dsh-work` is used.',
    ),
    maxSandbox: Sandbox.default('workspace-write').describe(
      'Sandbox limit of tokens that were created without `--max-sandbox`.',
    ),
    confinedPresets: z
      .array(Text)
      .default(['standard'])
      .describe('Presets whose tools are all sandboxed. Any other counts as `danger-full-access`.'),
    confinedTools: TextList.describe(
      'Additional dsh tools that agents may call below `danger-full-access`. `*` matches any characters.',
    ),
    allowedRepositories: TextList.describe(
      'Globs of the URLs that a task may give as `repository`. If empty, none is accepted.',
    ),
  },
  Sandbox: {
    sandboxBackend: z
      .enum(['namespace', 'dsh'])
      .default('namespace')
      .describe(
        "`dsh` uses dsh's own sandbox, which limits only writes and ignores the other keys of this table.",
      ),
    sandboxNetwork: NetworkMode.default('outbound').describe(
      "`outbound` allows other machines but not this one. `none` allows only `sandboxHostPorts`. `host` shares this machine's network.",
    ),
    sandboxHostPorts: z
      .array(z.int().min(1).max(65_534))
      .max(64)
      .default([])
      .describe('Ports of this machine that tasks can connect to, such as that of a database.'),
    sandboxReadPaths: TextList.describe('Additional files and directories that tasks can read.'),
    sandboxWritePaths: TextList.describe(
      'Additional directories that tasks can write. Changes there are not measured.',
    ),
    sandboxEnv: VariableNames.describe(
      "Variables of dsh's environment that are passed to the agent, `setup` and `verify`.",
    ),
    sandboxSetupEnv: VariableNames.describe(
      "Variables that are passed only to `setup`, such as a private registry's token.",
    ),
    maxTaskMemoryBytes: z
      .int()
      .min(16 * 1024 ** 2)
      .optional()
      .describe("Memory limit for all processes of one task. Defaults to half of this machine's memory."),
    maxTaskProcesses: defineCount(2048, 8).describe('Maximum concurrent processes per task.'),
    maxPackageCacheBytes: defineCount(10 * 1024 ** 3).describe(
      "Size limit of each token's package cache. A larger cache is cleared when a task ends.",
    ),
  },
  Agents: {
    provider: Text.optional().describe("Default model provider. If unset, dsh's default is used."),
    model: Text.optional().describe("Default model. If unset, dsh's default is used."),
    reasoningEffort: Text.optional().describe('Default reasoning effort.'),
    preset: Text.default('standard').describe('Default agent preset.'),
    allowModelOverride: z
      .boolean()
      .default(true)
      .describe('False rejects calls that choose a provider, model or effort.'),
    allowPresetOverride: z.boolean().default(true).describe('False rejects calls that choose a preset.'),
    maxAgents: defineCount(8).describe(
      'Maximum idle agents in memory. Others are resumed from their logs when needed.',
    ),
    reattachOrphans: z
      .boolean()
      .default(false)
      .describe("When dsh connects, add ungrouped sessions to their directory's workspace, if one exists."),
  },
  Tasks: {
    maxConcurrent: defineCount(8).describe('Maximum concurrent tasks, shared fairly among tokens.'),
    maxQueue: defineCount(10_000).describe(
      'Maximum unfinished tasks, queued plus running. A token with fewer than a hundredth of this can still submit.',
    ),
    taskTimeoutMs: defineDuration(0).describe('Maximum run time of a task. 0 disables the timeout.'),
    taskTtlMs: z
      .int()
      .min(0)
      .optional()
      .describe(
        'Retention of finished tasks and their idempotency keys. 0 is unlimited. If unset, tasks are kept for 30 days, and keys for 24 hours.',
      ),
    stallTimeoutMs: defineDuration(10 * MINUTE_MS).describe(
      'A task with no progress, running tool or prompt for this long fails as stalled. 0 disables the timeout.',
    ),
    promptTimeoutMs: defineDuration(10 * MINUTE_MS).describe(
      'An unanswered approval or question is rejected after this long. 0 disables the timeout.',
    ),
    maxResumes: defineCount(2, 0).describe('Maximum resumes of one task after dsh exits.'),
    resumeWindowMs: defineDuration(HOUR_MS).describe('Maximum age of an interruption to resume from.'),
    providerRetryWindowMs: defineDuration(6 * HOUR_MS).describe(
      'A running task fails after its model provider has been failing for this long. With 0, it fails at once.',
    ),
    verifyTimeoutMs: z
      .int()
      .min(1)
      .max(10 * MINUTE_MS)
      .default(10 * MINUTE_MS)
      .describe("Timeout of a `verify` or `setup` command. The default is dsh's maximum."),
    compactTimeoutMs: defineDuration(HOUR_MS, 1).describe('Timeout of a compaction.'),
    heartbeatMs: defineDuration(5000, 50).describe(
      'Interval between pings to dsh. After three missed pings, dsh is disconnected.',
    ),
  },
  Storage: {
    queuePersistPath: Text.optional().describe(
      'Path of `state.db`, or of its directory. Defaults to the home directory of the sidecar.',
    ),
    queuePersistKey: z
      .string()
      .min(1)
      .optional()
      .describe(
        'A passphrase that encrypts task text in `state.db` and in the database of a cluster. The session index then stays in memory.',
      ),
    maxPatchBytes: defineCount(2 * 1024 ** 3).describe(
      'Total size limit of stored patches. Above it, the oldest are deleted, except unapplied ones.',
    ),
    maxSetupCacheBytes: defineCount(10 * 1024 ** 3, 0).describe(
      'Total size limit of the cached results of `setup`. Above it, the least recently used are deleted. 0 disables the cache.',
    ),
    maxClones: defineCount(32).describe(
      'Maximum clones on disk. At the limit, the oldest without unapplied changes is deleted; if there is none, `isolate` is rejected for a token that has a tenth of this number.',
    ),
    maxSnapshotFiles: defineCount(100_000).describe(
      'A directory with more untracked, non-ignored files than this is not measured.',
    ),
  },
  Cluster: {
    clusterDatabaseUrl: z
      .url({
        protocol: /^postgres(ql)?$/,
        error: DATABASE_URL_ERROR,
      })
      // With a raw `@`, `/`, `?` or `#` in a password, a part of it would be looked up as the host.
      .refine((url) => !/#|\/\/.*[/?].*@/.test(url), DATABASE_URL_ERROR)
      .optional()
      .describe('Joins this sidecar to the cluster in this PostgreSQL database.'),
    clusterNodeName: NodeName.refine((name) => name !== LOCAL_NODE, `must not be ${LOCAL_NODE}`)
      .optional()
      .describe('The name with which this node first joins. Defaults to the host name.'),
    clusterNodeTimeoutMs: defineDuration(20_000, 10_000).describe(
      'The `repository` tasks of a node start again elsewhere after it, or its dsh, has been down for this long.',
    ),
  },
  MCP: {
    toolset: Toolset.default('all').describe(
      '`core` lists only the essential tools. `/mcp?toolset=` overrides it per client.',
    ),
    defaultDetail: Detail.default('summary').describe('Default `detail` level of a result.'),
    resourceFirst: z
      .boolean()
      .default(false)
      .describe(
        'Omits the nine tools that resources replace, and makes `uri` the default detail of `agent_run`.',
      ),
    elicitation: z.boolean().default(false).describe('Send prompts to clients that support MCP elicitation.'),
    progressIntervalMs: defineDuration(5000, 250).describe('Interval between progress notifications.'),
  },
  Limits: {
    maxBodyBytes: defineCount(10 * 1024 * 1024, 1024).describe('Maximum request body size.'),
    maxRequestsPerMinute: defineCount(60_000).describe('Request rate limit per token.'),
    maxFailedLogins: defineCount(60).describe(
      'Invalid tokens per minute per address. Valid ones still pass.',
    ),
    maxMcpSessions: defineCount(1000).describe('Maximum MCP sessions per token.'),
    maxSubscriptions: defineCount(1000).describe('Maximum resource subscriptions per token.'),
    maxWaiters: defineCount(2000).describe('Maximum concurrent waiting calls per token.'),
  },
  Monitoring: {
    logLevel: z
      .enum(['debug', 'info', 'warn', 'error', 'silent'])
      .default('info')
      .describe('Minimum log level.'),
    webhooks: z
      .array(Webhook)
      .max(32)
      .default([])
      .describe(
        'Webhook receivers. Each has a `url`, a `secret` or `secretFile`, and optionally `events`, `callers` and a `name`.',
      ),
    webhookTtlMs: defineCount(72 * HOUR_MS).describe('Retry period of an undelivered webhook.'),
    maxWebhookBacklog: defineCount(10_000).describe(
      'Maximum undelivered webhooks per receiver. Above it, the oldest is dropped.',
    ),
  },
}

type Sections = typeof sections
type Intersection<U> = (U extends unknown ? (part: U) => void : never) extends (whole: infer I) => void
  ? I
  : never

export const Config = z.strictObject(
  Object.assign({}, ...Object.values(sections)) as Intersection<Sections[keyof Sections]>,
)
export type Config = z.infer<typeof Config>
export type ConfigKey = keyof Config

export const CONFIG_KEYS = Object.keys(Config.shape) as ConfigKey[]

/** Keys whose values are never shown, and that may come from a file or a systemd credential. */
export const SECRET_KEYS: ConfigKey[] = [
  'authToken',
  'authTokens',
  'queuePersistKey',
  'clusterDatabaseUrl',
  'webhooks',
]
