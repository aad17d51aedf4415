import { ProtocolError } from '@modelcontextprotocol/server'
import { z } from 'zod'
import { AppError, getErrorFields } from '../../shared/errors.ts'
import type { FailureMode } from '../config/schema.ts'

export const RpcCode = {
  serverError: -32000,
  /** An invalid token or, by the convention of the SDKs, an unknown session. */
  unknownCaller: -32001,
  /** Only in the 2025 protocol versions. Later ones use `invalidParams`. */
  resourceNotFound: -32002,
  invalidRequest: -32600,
  invalidParams: -32602,
  internal: -32603,
  parseError: -32700,
} as const

export function getRpcCode({ code }: AppError): number {
  if (code === 'internal_error' || code === 'operation_failed') return RpcCode.internal
  return code === 'limit_exceeded' ? RpcCode.serverError : RpcCode.invalidParams
}

/** Throws an `AppError` from `handler` as a JSON-RPC error. */
export async function mapErrors<Result>(handler: () => Result | Promise<Result>): Promise<Result> {
  try {
    return await handler()
  } catch (error) {
    if (!(error instanceof AppError)) throw error
    throw new ProtocolError(getRpcCode(error), error.message, getErrorFields(error))
  }
}

/** Rejects a request before any method runs: an HTTP status with a JSON-RPC error as the body. */
export class HttpError extends Error {
  readonly status: number
  readonly code: number
  readonly headers: Record<string, string | number>

  constructor(status: number, message: string, options: Partial<Pick<HttpError, 'code' | 'headers'>> = {}) {
    super(message)
    this.status = status
    this.code = options.code ?? RpcCode.serverError
    this.headers = options.headers ?? {}
  }
}

export const RequestId = z.union([z.string().max(200), z.int()])
export type RequestId = z.infer<typeof RequestId>

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value)
}

/** Returns `params._meta` of a JSON-RPC request, or an empty object. */
export function getRequestMeta(body: unknown): Record<string, unknown> {
  const meta = isRecord(body) && isRecord(body.params) && body.params._meta
  return isRecord(meta) ? meta : {}
}

/** Includes `body` twice: some clients pass a model only `content`, and others only `structuredContent`. */
export function buildToolResult(body: object, isError: boolean) {
  return {
    content: [{ type: 'text' as const, text: JSON.stringify(body) }],
    structuredContent: body,
    ...(isError && { isError }),
  }
}

/** Builds the result of `agent_run`, for which a failed or cancelled task is a tool error by default. */
export function buildRunResult(body: { status?: unknown }, failures: FailureMode) {
  const isFailure = body.status === 'error' || body.status === 'cancelled'
  return buildToolResult(body, isFailure && failures === 'error')
}
