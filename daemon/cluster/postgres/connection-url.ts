import { isLoopback } from '../../http/origin-policy.ts'

/** Requires verified TLS for a server on another machine, unless `databaseUrl` has an `sslmode`. */
export function addDefaultSslMode(databaseUrl: string): string {
  const url = new URL(databaseUrl)
  const host = url.searchParams.get('host') ?? decodeURIComponent(url.hostname).replace(/^\[|\]$/g, '')
  const isLocal = host.toLowerCase() === 'localhost' || host.startsWith('/') || isLoopback(host)
  if (!isLocal && !url.searchParams.has('sslmode')) url.searchParams.set('sslmode', 'verify-full')
  return url.href
}

const CONNECTION_FIXES: [pattern: RegExp, fix: string][] = [
  [/password/i, "Put the role's password in clusterDatabaseUrl, percent-encoded."],
  [
    /ssl|tls|certificate/i,
    'A server on another machine needs TLS with a trusted certificate, unless clusterDatabaseUrl has an sslmode.',
  ],
  [/permission denied/i, 'Make the role in clusterDatabaseUrl the owner of the database.'],
]

/** `reason` is a message of pg or of the server. */
export const describeConnectionFix = (reason: string) =>
  CONNECTION_FIXES.find(([pattern]) => pattern.test(reason))?.[1] ??
  'Check PostgreSQL, and clusterDatabaseUrl.'
