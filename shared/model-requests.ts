import { z } from 'zod'

/** The failure of a model request, as dsh reports it. */
export const ModelFailure = z.object({
  code: z.string().optional(),
  message: z.string().optional(),
  status: z.number().optional(),
})
export type ModelFailure = z.infer<typeof ModelFailure>

export const OutageKind = z.enum(['auth', 'quota', 'rate_limit', 'unavailable'])
export type OutageKind = z.infer<typeof OutageKind>

/** A model request that failed because of its provider. It waits in its turn for `model.resolve`. */
export const HeldRequest = z.object({
  id: z.string(),
  provider: z.string(),
  kind: OutageKind,
  message: z.string(),
  failedAt: z.number(),
  /** The provider's `Retry-After`. */
  retryAfterMs: z.number().optional(),
  /** The task's failed requests since its last response, including this one. */
  failureCount: z.number(),
})
export type HeldRequest = z.infer<typeof HeldRequest>

export const OUTAGE_ERROR_CODES = {
  auth: 'model_auth_failed',
  quota: 'model_quota_exceeded',
  rate_limit: 'model_unavailable',
  unavailable: 'model_unavailable',
} as const

const KINDS_BY_STATUS: Record<number, OutageKind> = {
  401: 'auth',
  402: 'quota',
  403: 'auth',
  408: 'unavailable',
  429: 'rate_limit',
}

/** Keyed by dsh's error code, for a failure without an HTTP status. */
const KINDS_BY_CODE: Record<string, OutageKind> = {
  AUTH: 'auth',
  MISSING_CREDENTIAL: 'auth',
  INVALID_CREDENTIAL: 'auth',
  ACCOUNT_SIGN_IN_REQUIRED: 'auth',
  ACCOUNT_TOKEN_INVALID: 'auth',
  ACCOUNT_QUOTA: 'quota',
  QUOTA: 'quota',
  HTTP_402: 'quota',
  RATE_LIMIT: 'rate_limit',
  SERVER: 'unavailable',
  HTTP_408: 'unavailable',
  TIMEOUT: 'unavailable',
  TRANSPORT: 'unavailable',
  STREAM_CLOSED: 'unavailable',
  // A stream that is cut inside an event, or a proxy's error page.
  MALFORMED_RESPONSE: 'unavailable',
  INSUFFICIENT_SYSTEM_RESOURCE: 'unavailable',
}

/** dsh 0.2.0 to 0.2.2 give these outputs of the model the code `MALFORMED_RESPONSE`, like a broken stream. */
const MODEL_OUTPUT_ERROR_PATTERN =
  /^DeepSeek Messages stream: (tool input is invalid JSON|unsupported stop reason refusal)/

/** Returns undefined for a failure that the request itself causes, so that repeating it cannot help. */
export function getOutageKind({ code = '', message = '', status }: ModelFailure): OutageKind | undefined {
  // dsh's adapter for other providers reports no `status`, and derives `code` from any number in the message.
  const httpStatus = status ?? Number(/^(?:[\w ]+ API error \()?([45]\d\d)\b/.exec(message)?.[1])
  // Some providers report an exhausted quota with 429 or 400.
  if (KINDS_BY_CODE[code] === 'quota') return 'quota'
  if (httpStatus >= 400) return httpStatus >= 500 ? 'unavailable' : KINDS_BY_STATUS[httpStatus]
  return MODEL_OUTPUT_ERROR_PATTERN.test(message) ? undefined : KINDS_BY_CODE[code]
}
