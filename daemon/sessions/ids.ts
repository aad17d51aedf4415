import { randomUUID } from 'node:crypto'

/** Owner of sidecar-created sessions that have no registry record. Only an admin can see them. */
export const UNKNOWN_OWNER = 'unknown'

/**
 * Returns a version 8 UUID, which dsh never generates. The version identifies a sidecar-created session even
 * without its record, for example after a backup is restored.
 */
export function createSessionId(): string {
  return randomUUID().replace(/(?<=^.{14})4/, '8')
}

export function isSidecarSessionId(sessionId: string): boolean {
  return /^[\da-f]{8}-[\da-f]{4}-8[\da-f]{3}-/.test(sessionId)
}
