import type { IncomingMessage } from 'node:http'
import helmet from '@fastify/helmet'
import rateLimit from '@fastify/rate-limit'
import Fastify, {
  LogController,
  type FastifyBaseLogger,
  type FastifyError,
  type FastifyInstance,
  type FastifyRequest,
} from 'fastify'
import { AppError } from '../../shared/errors.ts'
import { HttpError, RpcCode } from '../mcp/wire.ts'
import { readJson } from './body.ts'
import { checkHostAndOrigin, checkSecureTransport, createTokenGuard } from './guards.ts'
import { routes, type AppDeps } from './routes.ts'
import type { OriginPolicy } from './origin-policy.ts'

const MAX_PUBLIC_BODY_BYTES = 1024

/** Longer than a proxy's idle timeout, so that the proxy closes first and never writes to a closed connection. */
const KEEP_ALIVE_TIMEOUT_MS = 130_000
/** Limits the time to receive a request, not the time to respond. */
const REQUEST_TIMEOUT_MS = 120_000

/** Builds the Fastify app for one listening address. */
export async function buildApp(deps: AppDeps, getOriginPolicy: () => OriginPolicy): Promise<FastifyInstance> {
  const app = Fastify({
    keepAliveTimeout: KEEP_ALIVE_TIMEOUT_MS,
    requestTimeout: REQUEST_TIMEOUT_MS,
    // The level suppresses Fastify's "Server listening" line. Requests use `deps.log` itself.
    loggerInstance: deps.log.child({}, { level: 'warn' }) as FastifyBaseLogger,
    logController: new LogController({ disableRequestLogging: true }),
    childLoggerFactory: () => deps.log,
    trustProxy: (address) => getOriginPolicy().isProxy(address),
    rewriteUrl: ({ url = '/' }) => getOriginPolicy().stripPrefix(url),
    routerOptions: { ignoreTrailingSlash: true, ignoreDuplicateSlashes: true },
    exposeHeadRoutes: false,
  })
  await app.register(helmet, {
    contentSecurityPolicy: {
      useDefaults: false,
      directives: { defaultSrc: ["'none'"], frameAncestors: ["'none'"] },
    },
    // Other services may share the host name, so HSTS must not apply to its subdomains.
    strictTransportSecurity: { includeSubDomains: false },
  })
  await app.register(rateLimit, { global: false })

  app.removeAllContentTypeParsers()
  app.addContentTypeParser('application/json', (_request: FastifyRequest, payload: IncomingMessage) =>
    readJson(payload, deps.config().maxBodyBytes),
  )

  app.decorateRequest('caller')
  const checkToken = createTokenGuard(app, deps.authenticator, deps.config)
  for (const { path, methods, scope, requiresSecureTransport, handler } of routes) {
    app.route({
      url: path,
      method: methods,
      bodyLimit: scope === 'public' ? MAX_PUBLIC_BODY_BYTES : undefined,
      onRequest: async (request) => {
        checkHostAndOrigin(request.raw, getOriginPolicy())
        if (scope !== 'public' || requiresSecureTransport)
          checkSecureTransport(request.raw, getOriginPolicy())
        if (scope === 'public') return
        if (deps.cluster) await deps.cluster.synchronize()
        await checkToken(request, scope)
      },
      handler: (request, reply) => handler(request, reply, deps),
    })
  }

  app.setNotFoundHandler(({ url }) => {
    const allow = routes.find(({ path }) => path === url.replace(/\/*(\?.*)?$/, ''))?.methods.join(', ')
    if (allow) throw new HttpError(405, `This path accepts only ${allow}.`, { headers: { allow } })
    throw new HttpError(
      404,
      'Unknown path. The MCP endpoint is /mcp, and the panel is /ui; behind a proxy that adds a path prefix, set publicUrl to the URL with that prefix.',
    )
  })
  app.setErrorHandler<FastifyError>((error, request, reply) => {
    const { status, headers, code, message } = toHttpError(error)
    if (status === 500) request.log.error({ err: error }, 'request failed')
    // Closing while the client is still sending would reset the connection before it reads the error.
    if (status === 413) reply.removeHeader('connection')
    return reply.code(status).headers(headers).send({ jsonrpc: '2.0', error: { code, message }, id: null })
  })

  return app
}

function toHttpError(error: FastifyError | Error): HttpError {
  if (error instanceof HttpError) return error
  if (error instanceof AppError) return new HttpError(400, error.message)
  const status = ('statusCode' in error && error.statusCode) || 500
  if (status === 415) return new HttpError(415, 'Send the body as "Content-Type: application/json".')
  if (status < 500) return new HttpError(status, error.message)
  return new HttpError(500, 'The request failed inside the sidecar; its log has the cause.', {
    code: RpcCode.internal,
  })
}
