import { isIPv4 } from 'node:net'
import { readSmallFile } from '../../shared/files.ts'
import type { NetworkPolicy } from '../../shared/sandbox.ts'
import type { Config } from '../config/schema.ts'

/** Link-local, which is prohibited anyway. Any other range, such as slirp4netns's default, can shadow a real one. */
const SANDBOX_SUBNET = '169.254.213.0/24'
/** slirp4netns needs a route to it, and rejects connections to it under `--disable-host-loopback`. */
const GATEWAY = '169.254.213.2'
const MULTICAST_AND_BROADCAST = '224.0.0.0/3'
/** Link-local, and the two cloud metadata services outside that range (Alibaba Cloud, Azure). */
const METADATA_RANGES = ['169.254.0.0/16', '100.100.100.200', '168.63.129.16']

/**
 * `endpoints` are the proxies and registries that `outbound` allows even on the host's own addresses.
 * `os.networkInterfaces()` omits interfaces without a carrier, whose addresses still accept connections.
 */
export function readHostNetwork(endpoints: { address: string; port: number }[]) {
  const routes = readSmallFile('/proc/net/fib_trie') ?? ''
  const localRoutes = routes.matchAll(/-- ([\d.]+)\n(?:\s+\/.*\n)*?\s+\/(\d+) host LOCAL/g)
  const nameservers = (readSmallFile('/etc/resolv.conf') ?? '').matchAll(/^nameserver\s+(\S+)/gm)
  return {
    addresses: [
      ...new Set([...localRoutes].map(([, address, prefixLength]) => `${address}/${prefixLength}`)),
    ],
    outboundEndpoints: [
      ...[...nameservers].flatMap(([, address = '']) => (isIPv4(address) ? { address, port: 53 } : [])),
      ...endpoints,
    ],
  }
}

type HostNetwork = ReturnType<typeof readHostNetwork>

/**
 * Returns the input of `ip -batch` for a sandbox's network namespace. The `main` table leads to slirp4netns,
 * which connects from the host. So an allowed port on 127.0.0.1 reaches the host, and any other stays local.
 */
function buildRoutingRules(
  { sandboxNetwork: mode, sandboxHostPorts: hostPorts }: Config,
  host: HostNetwork,
): string[] {
  if (host.addresses.length === 0)
    throw new Error("Cannot read the host's addresses from /proc/net/fib_trie.")
  const allowed = [
    ...hostPorts.flatMap((port) => host.addresses.map((address) => ({ address, port }))),
    ...(mode === 'outbound' ? host.outboundEndpoints : []),
  ]
  const prohibited =
    mode === 'outbound'
      ? ['127.0.0.0/8', ...host.addresses, ...METADATA_RANGES, MULTICAST_AND_BROADCAST]
      : ['0.0.0.0/0']
  const rules = [
    ...allowed.flatMap(({ address, port }) =>
      ['tcp', 'udp'].map(
        (protocol) => `rule add pref 10 to ${address} ipproto ${protocol} dport ${port} lookup main`,
      ),
    ),
    'rule add pref 20 lookup local',
    'rule del pref 0',
    `rule add pref 25 to ${GATEWAY} lookup main`,
    ...prohibited.map((range) => `rule add pref 30 to ${range} prohibit`),
    // A socket that names its interface sends multicast without a route, and slirp4netns loops that to the host.
    `xfrm policy add dst ${MULTICAST_AND_BROADCAST} dir out action block`,
  ]
  return [...new Set(rules)]
}

export function createNetworkPolicy(config: Config, host: HostNetwork): NetworkPolicy {
  const { sandboxNetwork: mode, sandboxHostPorts: hostPorts } = config
  if (!needsUserspaceNetwork(config)) return { mode, hostPorts }
  return { mode, hostPorts, routing: { subnet: SANDBOX_SUBNET, rules: buildRoutingRules(config, host) } }
}

export function needsUserspaceNetwork({ sandboxNetwork, sandboxHostPorts }: Config): boolean {
  return sandboxNetwork === 'outbound' || (sandboxNetwork === 'none' && sandboxHostPorts.length > 0)
}
