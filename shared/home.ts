import { hash } from 'node:crypto'
import { homedir } from 'node:os'
import { join, resolve } from 'node:path'
import { AppError } from './errors.ts'

/** The longest path that fits `sun_path` on both Linux (108 bytes) and macOS (104), excluding the terminator. */
export const MAX_SOCKET_PATH_BYTES = 103

/** Returns an absolute path without a trailing slash. Expands a leading `~` to the user's home directory. */
export function expandPath(path: string, base = process.cwd()): string {
  return resolve(base, path.replace(/^~(?=\/|$)/, homedir))
}

export function getSidecarHome(env: NodeJS.ProcessEnv = process.env): string {
  return expandPath(env.DSH_SIDECAR_HOME || join(env.XDG_STATE_HOME || '~/.local/state', 'dsh-sidecar'))
}

/** Returns the path of the plugin's socket. Throws if it exceeds `MAX_SOCKET_PATH_BYTES`. */
export function getBridgeSocketPath(home: string): string {
  const path = join(home, 'bridge.sock')
  const byteCount = Buffer.byteLength(path)
  if (byteCount > MAX_SOCKET_PATH_BYTES) {
    throw new AppError(
      'invalid_input',
      `The socket path ${path} is too long (${byteCount} bytes; the limit is ${MAX_SOCKET_PATH_BYTES}). ` +
        'Set DSH_SIDECAR_HOME to a shorter directory.',
    )
  }
  return path
}

/** The daemon's socket for the CLI and stdio bridge. Requires a token; ignores TLS and `http` settings. */
export function getControlSocketPath(home: string): string {
  return join(home, 'daemon.sock')
}

/**
 * This file contains the hash of the bearer token of the daemon's WebSocket upgrade. A sandboxed agent may be
 * able to read it and connect to the socket, but cannot write it.
 */
export function getSecretHashPath(home: string): string {
  return join(home, 'bridge.proof')
}

export function hashSecret(secret: string): string {
  return hash('sha256', secret)
}
