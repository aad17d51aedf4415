import type { FastifyReply, FastifyRequest } from 'fastify'
import { z } from 'zod'
import type { Scope } from '../auth/caller.ts'
import { parseInput } from '../utils/parse.ts'
import { FailureMode, Toolset } from '../config/schema.ts'
import type { McpEndpoint } from '../mcp/endpoint.ts'
import type { DaemonDependencies } from '../dependencies.ts'
import type { Authenticator } from '../auth/authenticator.ts'
import type { PanelService } from '../panel/service.ts'
import { getErrorFields, type AppError } from '../../shared/errors.ts'
import { administerCluster } from '../cluster/administration.ts'
import type { Invoke } from '../tools/invoke.ts'
import { readBearerToken } from './guards.ts'

export interface AppDeps extends Pick<DaemonDependencies, 'config' | 'log' | 'host' | 'cluster'> {
  invoke: Invoke
  authenticator: Authenticator
  mcp: McpEndpoint
  panel: PanelService
  scrapeMetrics: () => Promise<string>
}

interface Route {
  path: string
  methods: ('GET' | 'HEAD' | 'POST' | 'DELETE')[]
  /** `token` accepts any valid token; each operation then checks its own scope. */
  scope: Scope | 'token' | 'public'
  /** Set on a public route that accepts or asks for a secret. Every other scope implies it. */
  requiresSecureTransport?: boolean
  handler: (request: FastifyRequest, reply: FastifyReply, deps: AppDeps) => unknown
}

const McpQuery = z.object({ toolset: Toolset.optional(), failures: FailureMode.default('error') })

/** The Host and Origin checks also apply to the public routes. */
export const routes: Route[] = [
  {
    path: '/mcp',
    methods: ['POST', 'GET', 'DELETE'],
    scope: 'token',
    async handler({ method, headers, body, caller, query, closing }, reply, { config, mcp }) {
      const { toolset = config().toolset, failures } = parseInput(McpQuery, query, 'Bad query')
      await mcp.serve({ method, headers, body, caller, toolset, failures, response: reply.raw, closing })
      // Hijack last, so that Fastify's error handler responds to errors that the endpoint throws.
      reply.hijack()
    },
  },
  {
    path: '/ui',
    methods: ['GET'],
    scope: 'public',
    requiresSecureTransport: true,
    handler: ({ originalUrl }, reply, { panel }) => panel.page.sendDocument(reply, originalUrl),
  },
  {
    path: '/ui/app.js',
    methods: ['GET'],
    scope: 'public',
    handler: (_request, reply, { panel }) => panel.page.sendScript(reply),
  },
  {
    path: '/ui/login',
    methods: ['POST'],
    scope: 'public',
    requiresSecureTransport: true,
    handler: ({ body }, _reply, { panel }) => panel.logIn(body),
  },
  {
    path: '/ui/logout',
    methods: ['POST'],
    scope: 'token',
    handler: ({ headers }, _reply, { panel }) => panel.logOut(readBearerToken(headers) ?? ''),
  },
  {
    path: '/ui/api',
    methods: ['POST'],
    scope: 'token',
    handler({ body, caller, closing }, reply, { panel }) {
      const disconnected = new AbortController()
      reply.raw.once('close', () => disconnected.abort())
      return panel.handleCall(body, caller, AbortSignal.any([disconnected.signal, closing, caller.signal]))
    },
  },
  {
    path: '/cluster',
    methods: ['POST'],
    scope: 'token',
    handler: ({ body, caller }, _reply, { invoke }) =>
      invoke(administerCluster, body, caller).catch((error: AppError) => getErrorFields(error)),
  },
  {
    path: '/healthz',
    methods: ['GET', 'HEAD'],
    scope: 'public',
    handler: () => ({ status: 'ok' }),
  },
  {
    path: '/readyz',
    methods: ['GET', 'HEAD'],
    scope: 'public',
    handler(_request, reply, { host }) {
      if (!host.isUp) reply.code(503)
      return { status: host.isUp ? 'ready' : 'waiting for dsh' }
    },
  },
  {
    path: '/metrics',
    methods: ['GET'],
    scope: 'read',
    handler(_request, reply, { scrapeMetrics }) {
      reply.type('text/plain; version=0.0.4; charset=utf-8')
      return scrapeMetrics()
    },
  },
]
