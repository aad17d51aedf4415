import { lookup } from 'node:dns/promises'
import { once } from 'node:events'
import { lstatSync, rmSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import type { FastifyInstance } from 'fastify'
import { MAX_SOCKET_PATH_BYTES } from '../../shared/home.ts'
import { AppError, getErrno, getErrorMessage } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import type { Config } from '../config/schema.ts'
import { bracketIpv6 } from './origin-policy.ts'

const SD_LISTEN_FDS_START = 3

export type Address = { host: string; port: number } | { path: string }

export async function getListenAddress({ listenSocket, host, port }: Config): Promise<Address> {
  if (listenSocket) return { path: listenSocket }
  try {
    // Most clients resolve `localhost` to 127.0.0.1, regardless of the resolver's order.
    const { address } = await lookup(host.replace(/^\[|\]$/g, ''), { order: 'ipv4first' })
    return { host: address, port }
  } catch (error) {
    throw new AppError(
      'invalid_input',
      `The host ${quoteValue(host)} cannot be resolved (${getErrno(error)}). Set host to an address of this machine, such as 127.0.0.1.`,
    )
  }
}

/** Returns the file descriptor from systemd socket activation, if there is one. */
export function getActivatedFd({ LISTEN_PID, LISTEN_FDS } = process.env): number | undefined {
  if (Number(LISTEN_PID) !== process.pid || !(Number(LISTEN_FDS) > 0)) return undefined
  if (LISTEN_FDS === '1') return SD_LISTEN_FDS_START
  throw new AppError(
    'invalid_input',
    `systemd passed ${LISTEN_FDS} sockets, and the daemon serves one. Leave one ListenStream in the socket unit.`,
  )
}

export async function listenOnInheritedSocket(app: FastifyInstance, fd: number): Promise<void> {
  await app.ready()
  try {
    // `app.listen` takes no `fd`, and requires an address, which an inherited Unix socket does not report.
    await once(app.server.listen({ fd }), 'listening')
  } catch (error) {
    throw new AppError(
      'invalid_input',
      `The socket that systemd passed cannot be used (${getErrno(error)}). Its unit needs ListenStream and Accept=no.`,
    )
  }
}

export async function listenOnAddress(app: FastifyInstance, address: Address): Promise<void> {
  if ('path' in address) await removeStaleSocket(address.path)
  // Accessible to all users, like a loopback port: the proxy runs as another user, and requests need a token.
  const permissions = 'path' in address && { readableAll: true, writableAll: true }
  await app.listen({ ...address, ...permissions }).catch((error: unknown) => {
    throw createListenError(address, getErrno(error) ?? getErrorMessage(error))
  })
}

/** Binds `address` and releases it. */
export async function probeAddress(address: Address): Promise<void> {
  const server = createServer((socket) => socket.destroy())
  await once(server.listen(address), 'listening').catch((error: unknown) => {
    throw createListenError(address, getErrno(error) ?? getErrorMessage(error))
  })
  await once(server.close(), 'close')
}

/** Removes `path` only if it is a socket on which no process listens. */
async function removeStaleSocket(path: string): Promise<void> {
  if (Buffer.byteLength(path) > MAX_SOCKET_PATH_BYTES) {
    throw new AppError(
      'invalid_input',
      `listenSocket ${path} is over ${MAX_SOCKET_PATH_BYTES} bytes long. Choose a shorter path.`,
    )
  }
  const probe = connect(path)
  try {
    await once(probe, 'connect')
  } catch (error) {
    if (getErrno(error) === 'ECONNREFUSED' && lstatSync(path).isSocket()) rmSync(path)
  } finally {
    probe.destroy()
  }
}

function createListenError(address: Address, code: string): AppError {
  const isPath = 'path' in address
  const addressText = isPath ? address.path : `${bracketIpv6(address.host)}:${address.port}`
  const hints: Record<string, string> = {
    EADDRINUSE: `it is already in use. Stop the process that uses it, or choose another ${isPath ? 'listenSocket' : 'port'}`,
    EADDRNOTAVAIL: 'this machine has no such address. Choose another host',
    EACCES: isPath
      ? "its directory is missing, or not accessible to the daemon's user. Create it, or choose another listenSocket"
      : 'the port needs privileges. Choose a port above 1023',
  }
  const hint = hints[code] ?? `${code}. Check ${isPath ? 'listenSocket' : 'host and port'}`
  return new AppError(
    code === 'EADDRINUSE' ? 'conflict' : 'invalid_input',
    `Cannot listen on ${addressText}: ${hint}.`,
    { field: isPath ? 'listenSocket' : code === 'EADDRNOTAVAIL' ? 'host' : 'port' },
  )
}
