import { BlockList, isIP } from 'node:net'
import { AppError } from '../../shared/errors.ts'

const LOOPBACK_RANGES = ['127.0.0.0/8', '::1/128']
const PROXY_PROTOCOLS = ['http:', 'https:', 'socks5:']

/** The options of undici's `EnvHttpProxyAgent`. An empty string means no proxy. */
export interface ProxySettings {
  httpProxy: string
  httpsProxy: string
  noProxy: string
}

/** Returns undefined if `env` sets no proxy. Throws if a proxy's address is invalid. */
export function readProxySettings(env: NodeJS.ProcessEnv): ProxySettings | undefined {
  // As in curl, the lower-case name has precedence.
  const findName = (...names: string[]) =>
    names.flatMap((name) => [name.toLowerCase(), name]).find((name) => env[name]?.trim())
  const readUrl = (name?: string) => (name ? parseProxyUrl(name, env[name] ?? '') : '')
  const httpProxy = readUrl(findName('HTTP_PROXY', 'ALL_PROXY'))
  const httpsProxy = readUrl(findName('HTTPS_PROXY', 'ALL_PROXY'))
  if (!httpProxy && !httpsProxy) return undefined
  return { httpProxy, httpsProxy, noProxy: `localhost,${env[findName('NO_PROXY') ?? ''] ?? ''}` }
}

function parseProxyUrl(name: string, value: string): string {
  const address = value.trim().replace(/^socks5h:/i, 'socks5:')
  const url = URL.parse(address.includes('://') ? address : `http://${address}`)
  if (url && PROXY_PROTOCOLS.includes(url.protocol)) return url.href
  // The value is omitted, because it can contain a password.
  throw new AppError(
    'invalid_input',
    `${name} is not an http, https or socks5 URL. Set it to an address such as http://proxy.example.com:3128, or unset it.`,
  )
}

/** Returns a test for a URL's host: whether it is a loopback address, or in a CIDR range of `noProxy`. */
export function createAddressMatcher(noProxy: string): (hostname: string) => boolean {
  const getFamily = (address: string) => (isIP(address) === 6 ? 'ipv6' : 'ipv4')
  const ranges = new BlockList()
  for (const entry of [...LOOPBACK_RANGES, ...noProxy.split(/[,\s]/)]) {
    const [, address = '', prefixLength] = /^(.+)\/(\d+)$/.exec(entry) ?? []
    if (isIP(address) && Number(prefixLength) <= (isIP(address) === 6 ? 128 : 32))
      ranges.addSubnet(address, Number(prefixLength), getFamily(address))
  }
  return (hostname) => {
    const address = hostname.replace(/^\[|\]$/g, '')
    return ranges.check(address, getFamily(address))
  }
}
