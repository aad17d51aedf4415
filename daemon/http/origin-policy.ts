import type { X509Certificate } from 'node:crypto'
import { BlockList, isIP } from 'node:net'
import { createErrorWithFix } from '../utils/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import type { Config } from '../config/schema.ts'

const LOOPBACK_NAMES = ['localhost', '127.0.0.1', '[::1]']
const LOOPBACK_BY_WILDCARD: Record<string, string> = { '0.0.0.0': '127.0.0.1', '[::]': '[::1]' }
const loopbackRanges = parseRanges(['127.0.0.0/8', '::1'])

export function isLoopback(address: string): boolean {
  return loopbackRanges.check(address, getIpFamily(address))
}

/** Encloses an IPv6 address in brackets, as in a URL. */
export function bracketIpv6(address: string): string {
  return address.split(':').length > 2 && !/[[/]/.test(address) ? `[${address}]` : address
}

/** Returns the lowercase host name of a Host header, origin or setting, without scheme, port or trailing dot. */
export function parseHostname(value: string): string | undefined {
  return (
    URL.parse(value.includes('://') ? value : `http://${bracketIpv6(value)}`)?.hostname.replace(/\.$/, '') ||
    undefined
  )
}

/** Whether `certificate` is valid for `hostname`, which may be a bracketed IPv6 address. */
export function coversHostname(certificate: X509Certificate, hostname: string): boolean {
  const host = hostname.replace(/^\[|\]$/g, '')
  return (isIP(host) ? certificate.checkIP(host) : certificate.checkHost(host)) !== undefined
}

/** Returns the URL of `/mcp` without a proxy. With TLS, it uses the first name that `certificate` covers. */
export function getDirectEndpoint(
  config: Config,
  certificate: X509Certificate | undefined,
  address = config.host,
  port = config.port,
): string {
  const { host, tlsCert, allowedHosts } = config
  const loopbackAddress = LOOPBACK_BY_WILDCARD[bracketIpv6(address)]
  const name = loopbackAddress ?? bracketIpv6(address)
  if (!tlsCert) return `http://${name}:${port}/mcp`
  const allowedNames = allowedHosts.flatMap((value) => parseHostname(value) ?? [])
  const isHostname = !isIP(host) && !host.startsWith('[')
  const preferred = isHostname ? host : ((loopbackAddress && allowedNames[0]) ?? name)
  const names = [preferred, ...allowedNames, name, ...(LOOPBACK_NAMES.includes(name) ? ['localhost'] : [])]
  const covered = certificate && names.find((candidate) => coversHostname(certificate, candidate))
  return `https://${covered ?? preferred}:${port}/mcp`
}

/** The host names, trusted proxies and path prefix of one config. */
export class OriginPolicy {
  /** The public URL of `/mcp`, if one is set. */
  readonly publicEndpoint: string | undefined
  readonly #prefix: string
  readonly #hostnames: Set<string | undefined>
  readonly #proxies: BlockList

  constructor({ host, allowedHosts, publicUrl, trustProxy }: Config) {
    const url = publicUrl === undefined ? undefined : new URL(publicUrl)
    this.#prefix = url?.pathname.replace(/(\/mcp)?\/*$/, '') ?? ''
    this.publicEndpoint = url && `${url.origin}${this.#prefix}/mcp`
    this.#proxies = parseRanges(trustProxy)
    const names = [...LOOPBACK_NAMES, host, url?.origin ?? host, ...allowedHosts.map(validateHostname)]
    this.#hostnames = new Set(names.map(parseHostname))
    this.#hostnames.delete(undefined)
  }

  isAllowedHost(hostOrOrigin: string): boolean {
    return this.#hostnames.has(parseHostname(hostOrOrigin))
  }

  /** A peer without an address uses the Unix socket, which is intended for a proxy. */
  isProxy(address: string | undefined): boolean {
    return address === undefined || this.#proxies.check(address, getIpFamily(address))
  }

  /** Removes the path prefix of `publicUrl`, unless the proxy has removed it already. */
  stripPrefix(url: string): string {
    return this.#prefix && url.startsWith(`${this.#prefix}/`) ? url.slice(this.#prefix.length) : url
  }
}

function validateHostname(name: string): string {
  if (parseHostname(name) && !name.includes('*')) return name
  throw createErrorWithFix(
    `allowedHosts has ${quoteValue(name)}, which is not a host name.`,
    'List each name in full, such as sidecar.example.com.',
  )
}

function parseRanges(entries: string[]): BlockList {
  const ranges = new BlockList()
  for (const entry of entries) {
    const [address = '', prefix] = entry.split('/')
    try {
      if (prefix === undefined) ranges.addAddress(address, getIpFamily(address))
      else ranges.addSubnet(address, /^\d+$/.test(prefix) ? Number(prefix) : NaN, getIpFamily(address))
    } catch {
      throw createErrorWithFix(
        `trustProxy has ${quoteValue(entry)}.`,
        'Give an IP address or a CIDR range, such as 127.0.0.1 or 10.0.0.0/8.',
      )
    }
  }
  return ranges
}

function getIpFamily(address: string): 'ipv4' | 'ipv6' {
  return isIP(address) === 6 ? 'ipv6' : 'ipv4'
}
