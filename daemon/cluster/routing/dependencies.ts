import type { Caller, Grant } from '../../auth/caller.ts'
import type { ClusterLink } from '../link.ts'
import type { NodeDirectory } from '../node-directory.ts'
import type { PeerChannel } from './peer-channel.ts'

/** What a component needs to call other nodes and to serve their calls. */
export interface RoutingDependencies {
  link: ClusterLink
  nodes: NodeDirectory
  peers: PeerChannel
  /** Runs `action` for another node's caller, with a current store, and then publishes its changes. */
  serveCall: <Result>(grant: Grant, action: (caller: Caller) => Promise<Result>) => Promise<Result>
}
