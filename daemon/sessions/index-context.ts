import type { Host } from '../host/host.ts'
import type { LiveSessions } from '../host/live-sessions.ts'
import type { SessionRegistry } from './registry.ts'
import type { SessionIndex } from './session-index.ts'

/** The dependencies of the components that maintain the session index. */
export interface IndexContext {
  host: Host
  live: LiveSessions
  registry: SessionRegistry
  index: SessionIndex
  /** Returns the roots of the daemon and of every token. */
  roots: () => string[]
  onError: (error: unknown) => void
}
