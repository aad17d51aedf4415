import { existsSync } from 'node:fs'
import { expandPath, hashSecret } from '../../shared/home.ts'
import { AppError } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import { readSecretFile } from '../config/layers.ts'
import type { Config, WebhookEvent } from '../config/schema.ts'

/** Prefix of a secret that is a base64-encoded key. Any other secret is used as the raw key. */
const ENCODED_SECRET_PREFIX = 'whsec_'

export interface Receiver {
  /** The key of its deliveries in the outbox. Safe to display, unlike `url`, whose path may be a secret. */
  name: string
  url: string
  secret: string
  events: WebhookEvent[]
  /** The names of the tokens whose tasks it receives. Undefined for all. */
  callers?: string[]
}

/** Returns the configured receivers with their secrets. Throws an `AppError` if one is invalid. */
export function loadReceivers({ webhooks }: Config, home: string): Receiver[] {
  const names = new Set<string>()
  return webhooks.map((webhook, index) => {
    const { url, name: configuredName, events, callers } = webhook
    const createError = (problem: string) =>
      new AppError('invalid_input', `Bad config: webhooks.${index} ${problem}.`)
    const { host, href, username, password } = new URL(url)
    if (username || password)
      throw createError('has a user or password in its url. Remove it: requests are signed instead')
    const name = configuredName ?? `${host}#${hashSecret(href).slice(0, 8)}`
    if (names.has(name)) throw createError(`repeats ${quoteValue(name)}. Give each receiver its own name`)
    names.add(name)

    if (webhook.secret && webhook.secretFile) throw createError('has both secret and secretFile. Keep one')
    const secret = readWebhookSecret(webhook, home)
    if (!secret) throw createError('has no signing secret. Set secret or secretFile')
    if (secret.startsWith(ENCODED_SECRET_PREFIX) && !isBase64(secret.slice(ENCODED_SECRET_PREFIX.length)))
      throw createError(
        `has a secret that starts with ${ENCODED_SECRET_PREFIX} but is not base64. Copy it again`,
      )
    return { name, url, secret, events, callers }
  })
}

export function readWebhookSecret({ secret, secretFile }: Config['webhooks'][number], home: string) {
  return secretFile ? readSecretFile(resolveSecretPath(secretFile, home), "a webhook's secret") : secret
}

/** Returns the HMAC key for Standard Webhooks. */
export function decodeSigningKey(secret: string): Buffer {
  return secret.startsWith(ENCODED_SECRET_PREFIX)
    ? Buffer.from(secret.slice(ENCODED_SECRET_PREFIX.length), 'base64')
    : Buffer.from(secret)
}

/** Resolves a relative `file` to a systemd credential if one exists, and otherwise against `home`. */
function resolveSecretPath(file: string, home: string): string {
  const credential = expandPath(file, process.env.CREDENTIALS_DIRECTORY || home)
  return existsSync(credential) ? credential : expandPath(file, home)
}

function isBase64(text: string): boolean {
  return text !== '' && Buffer.from(text, 'base64').toString('base64') === text
}
