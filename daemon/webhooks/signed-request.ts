import { createHmac } from 'node:crypto'
import { Webhook } from 'standardwebhooks'
import { Agent, request } from 'undici'
import { getErrno } from '../../shared/errors.ts'
import { NAME, VERSION } from '../utils/package.ts'
import type { Delivery } from './outbox.ts'
import { decodeSigningKey, type Receiver } from './receivers.ts'

const TIMEOUT_MS = 15_000
const BODY_REJECTED_STATUSES = [400, 413, 422]

/** Has no redirect interceptor, so a signed body is sent only to the configured URL. */
const dispatcher = new Agent()

export interface Failure {
  /** Contains no part of the URL or of the response body. */
  cause: string
  fix: string
  retryAfterMs?: number
  /** The receiver is available, but rejected this request body. */
  isBodyRejected?: boolean
  /** The receiver responded with 410, which requests that no more webhooks are sent. */
  isGone?: boolean
}

/** Makes one attempt. Resolves to undefined on a 2xx status. */
export async function postSignedWebhook(
  receiver: Receiver,
  delivery: Delivery,
  stopSignal: AbortSignal,
): Promise<Failure | undefined> {
  const signal = AbortSignal.any([stopSignal, AbortSignal.timeout(TIMEOUT_MS)])
  const headers = buildSignedHeaders(receiver.secret, delivery, new Date())
  try {
    const response = await request(receiver.url, {
      dispatcher,
      method: 'POST',
      headers,
      body: delivery.body,
      signal,
    })
    // Only the status code matters, so an error while reading the body is ignored.
    await response.body.dump().catch(() => {})
    const status = response.statusCode
    if (status >= 200 && status < 300) return undefined
    const retryAfterMs = Number(response.headers['retry-after']) * 1000 || undefined
    return {
      cause: `HTTP ${status}`,
      fix: getFixForStatus(status),
      retryAfterMs,
      isBodyRejected: BODY_REJECTED_STATUSES.includes(status),
      isGone: status === 410,
    }
  } catch (error) {
    const cause = signal.aborted
      ? `no response in ${TIMEOUT_MS / 1000} s`
      : (getErrno(error) ?? 'no connection')
    const fix = /CERT|SIGNATURE/.test(cause)
      ? "Check its certificate; name a private authority in the daemon's NODE_EXTRA_CA_CERTS"
      : 'Check that it runs, and that its url is right'
    return { cause, fix }
  }
}

function buildSignedHeaders(secret: string, { id, body }: Delivery, now: Date): Record<string, string> {
  const timestamp = String(Math.floor(now.getTime() / 1000))
  const signer = new Webhook(decodeSigningKey(secret), { format: 'raw' })
  return {
    'content-type': 'application/json',
    'user-agent': `${NAME}/${VERSION}`,
    'webhook-id': id,
    'webhook-timestamp': timestamp,
    'webhook-signature': signer.sign(id, now, body),
    // Hermes's format, for its releases that do not read the `webhook-*` headers. The key is the raw secret.
    'x-request-id': id,
    'x-webhook-timestamp': timestamp,
    'x-webhook-signature-v2': createHmac('sha256', secret).update(`${timestamp}.${body}`).digest('hex'),
  }
}

function getFixForStatus(status: number): string {
  if (status < 400) return 'Redirects are not followed, so set its url to the final address'
  if (status === 401 || status === 403) return 'Check that both sides have the same secret'
  if (status === 404 || status === 405) return 'Check the path of its url'
  return "Check the receiver's log"
}
