import { execFileSync } from 'node:child_process'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { Client } from '@modelcontextprotocol/sdk/client/index.js'
import { StreamableHTTPClientTransport } from '@modelcontextprotocol/sdk/client/streamableHttp.js'
import { Agent, fetch } from 'undici'

/** A placeholder hostname. It never reaches DNS: `createTlsFetch` connects to loopback. */
export const PUBLIC_HOSTNAME = 'sidecar.test'

/** Creates a self-signed certificate, which also serves as its own CA. */
export function createCertificate(directory: string, name: string) {
  const [cert, key] = [join(directory, `${name}.crt`), join(directory, `${name}.key`)]
  const subject = ['-subj', `/CN=${name}`, '-addext', `subjectAltName=DNS:${name}`]
  const keys = ['-newkey', 'ec', '-pkeyopt', 'ec_paramgen_curve:P-256', '-nodes', '-keyout', key]
  execFileSync('openssl', ['req', '-x509', '-days', '1', ...subject, ...keys, '-out', cert], {
    stdio: 'pipe',
  })
  return { cert, key }
}

/** `files` maps the TLS options `ca`, `cert` and `key` to PEM file paths. */
export function createTlsFetch(files: Record<string, string>) {
  const pems = Object.fromEntries(Object.entries(files).map(([role, path]) => [role, readFileSync(path)]))
  const lookup = (_name, _options, callback) => callback(null, [{ address: '127.0.0.1', family: 4 }])
  const dispatcher = new Agent({ connect: { ...pems, lookup } })
  return ((url, init) => fetch(url as string, { ...(init as object), dispatcher })) as typeof globalThis.fetch
}

export async function connectClient(customFetch: typeof globalThis.fetch, endpoint: string, token: string) {
  const client = new Client({ name: 'dsh-sidecar-test', version: '0' })
  const requestInit = { headers: { authorization: `Bearer ${token}` } }
  await client.connect(
    new StreamableHTTPClientTransport(new URL(endpoint), { fetch: customFetch, requestInit }),
  )
  return client
}
