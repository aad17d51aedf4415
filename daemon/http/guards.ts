import type { IncomingHttpHeaders, IncomingMessage } from 'node:http'
import { normalizeIP } from '@fastify/rate-limit'
import type { FastifyInstance, FastifyRequest } from 'fastify'
import type { Authenticator } from '../auth/authenticator.ts'
import { hasScope, type Caller, type Scope } from '../auth/caller.ts'
import { quoteValue } from '../utils/parse.ts'
import type { Config } from '../config/schema.ts'
import { HttpError, RpcCode } from '../mcp/wire.ts'
import { parseHostname, isLoopback, type OriginPolicy } from './origin-policy.ts'

const MINUTE_MS = 60_000

/** Rejects DNS rebinding (by the Host header) and cross-origin requests (by the Origin header). */
export function checkHostAndOrigin(
  { headers: { host = '', origin }, socket }: IncomingMessage,
  policy: OriginPolicy,
): void {
  // A Host that equals the socket's local IP address cannot result from DNS rebinding.
  const isOwnAddress = () =>
    socket.localAddress && parseHostname(host) === parseHostname(socket.localAddress.replace(/^::ffff:/, ''))
  if (!policy.isAllowedHost(host) && !isOwnAddress()) throw createForbiddenError('Host', host)
  if (origin !== undefined && !policy.isAllowedHost(origin)) throw createForbiddenError('Origin', origin)
}

function createForbiddenError(header: string, value: string): HttpError {
  return new HttpError(
    403,
    `The ${header} ${quoteValue(value)} is not allowed. If clients reach the sidecar by that name, add it to allowedHosts.`,
  )
}

/** If a proxy terminates TLS, a client that bypasses it would send its token unencrypted. */
export function checkSecureTransport({ socket }: IncomingMessage, policy: OriginPolicy): void {
  const peerAddress = socket.remoteAddress
  if ('encrypted' in socket || (peerAddress && isLoopback(peerAddress)) || policy.isProxy(peerAddress)) return
  throw new HttpError(
    403,
    `Plain HTTP is not accepted from ${peerAddress}. Connect through the TLS proxy; if this is the proxy, add it to trustProxy.`,
  )
}

export function readBearerToken({ authorization = '' }: IncomingHttpHeaders): string | undefined {
  return /^\s*bearer\s+(\S.*)$/i.exec(authorization)?.[1]
}

/** Returns a function that checks a request's token, rate limit and scope. */
export function createTokenGuard(app: FastifyInstance, authenticator: Authenticator, config: () => Config) {
  const countFailure = app.createRateLimit({
    timeWindow: MINUTE_MS,
    max: () => config().maxFailedLogins,
    // A peer on a Unix socket has no address.
    keyGenerator: ({ ip }) => normalizeIP(ip || 'socket'),
  })
  const countRequest = app.createRateLimit({
    timeWindow: MINUTE_MS,
    max: () => config().maxRequestsPerMinute,
    keyGenerator: (request) => request.caller.identity,
  })
  const enforceLimit = async (limiter: typeof countRequest, request: FastifyRequest, unit: string) => {
    const limit = await limiter(request)
    if (limit.isAllowed || !limit.isExceeded) return
    const seconds = limit.ttlInSeconds
    throw new HttpError(429, `More than ${limit.max} ${unit}. Try again in ${seconds} s.`, {
      headers: { 'retry-after': seconds },
    })
  }

  return async (request: FastifyRequest, scope: Scope | 'token'): Promise<void> => {
    const secret = readBearerToken(request.headers)
    const caller = secret === undefined ? undefined : authenticator.authenticate(secret)
    if (!caller) {
      await enforceLimit(countFailure, request, 'invalid tokens per minute from this IP (maxFailedLogins)')
      if (secret !== undefined) request.log.warn({ address: request.ip }, 'rejected an invalid token')
      throw createUnauthorizedError(secret !== undefined)
    }
    request.caller = caller
    await enforceLimit(countRequest, request, 'requests per minute with this token (maxRequestsPerMinute)')
    if (scope !== 'token' && !hasScope(caller, scope)) {
      throw new HttpError(403, `This needs a token with the scope "${scope}". Ask the operator for one.`)
    }
  }
}

function createUnauthorizedError(hasToken: boolean): HttpError {
  const problem = hasToken
    ? 'The token is unknown, revoked or expired.'
    : 'Send the header "Authorization: Bearer TOKEN".'
  return new HttpError(
    401,
    `Unauthorized. ${problem} The operator creates one with: dsh-sidecar token create NAME`,
    {
      code: RpcCode.unknownCaller,
      headers: {
        'www-authenticate': `Bearer realm="dsh-sidecar"${hasToken ? ', error="invalid_token"' : ''}`,
      },
    },
  )
}

declare module 'fastify' {
  interface FastifyRequest {
    /** Set on every route that is not public. */
    caller: Caller
  }
}
