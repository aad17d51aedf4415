import { timingSafeEqual } from 'node:crypto'
import { once } from 'node:events'
import { chmod, mkdir, readFile, rm } from 'node:fs/promises'
import { createServer, type IncomingMessage } from 'node:http'
import { connect } from 'node:net'
import { isJSONRPCResponse } from 'json-rpc-2.0'
import type { JSONRPCClient, JSONRPCRequest, JSONRPCResponse, JSONRPCServer } from 'json-rpc-2.0'
import { WebSocketServer, type WebSocket } from 'ws'
import { hashSecret, getSecretHashPath, getBridgeSocketPath } from '../../shared/home.ts'
import { logWarning } from '../dsh/access.ts'
import type { NotificationQueue } from './notification-queue.ts'
import { createDaemonClient } from './daemon-client.ts'

async function isAuthorized(request: IncomingMessage, home: string): Promise<boolean> {
  const secret = /^Bearer (.+)$/.exec(request.headers.authorization ?? '')?.[1]
  if (!secret) return false
  const actualHash = Buffer.from(hashSecret(secret))
  const expectedHash = Buffer.from((await readFile(getSecretHashPath(home), 'utf8').catch(() => '')).trim())
  return actualHash.length === expectedHash.length && timingSafeEqual(actualHash, expectedHash)
}

async function removeStaleSocket(path: string): Promise<void> {
  const probe = connect(path)
  const code = await once(probe, 'connect').then(
    () => 'connected',
    (error: NodeJS.ErrnoException) => error.code,
  )
  probe.destroy()
  if (code === 'ECONNREFUSED' || code === 'ENOTSOCK') await rm(path, { force: true })
  else if (code !== 'ENOENT') {
    throw new Error(
      `Another process holds ${path}, so this dsh cannot accept tasks. Stop the other dsh, or set a different DSH_SIDECAR_HOME.`,
    )
  }
}

/** Accepts one daemon connection at a time on the socket in `home`. Returns a function that closes the server. */
export async function listenOnSocket(
  home: string,
  rpc: JSONRPCServer,
  notifications: NotificationQueue,
  setDaemonClient: (client?: JSONRPCClient) => void,
): Promise<() => void> {
  const path = getBridgeSocketPath(home)
  await mkdir(home, { recursive: true, mode: 0o700 })
  await removeStaleSocket(path)

  let activeSocket: WebSocket | undefined
  const setActiveSocket = (socket?: WebSocket, client?: JSONRPCClient) => {
    activeSocket?.terminate()
    activeSocket = socket
    notifications.connect(socket)
    setDaemonClient(client)
  }
  const handleMessage = async (socket: WebSocket, client: JSONRPCClient, data: Buffer) => {
    const message = JSON.parse(data.toString()) as JSONRPCRequest | JSONRPCResponse
    if (isJSONRPCResponse(message)) return client.receive(message)
    const response = await rpc.receive(message)
    if (response) socket.send(JSON.stringify(response), notifications.scheduleDrain)
  }
  const httpServer = createServer((_request, response) =>
    response.writeHead(401, { connection: 'close' }).end(),
  )
  const webSocketServer = new WebSocketServer({
    server: httpServer,
    verifyClient: ({ req }, setResult) => void isAuthorized(req, home).then(setResult).catch(logWarning),
  })
  webSocketServer.on('error', logWarning)
  webSocketServer.on('connection', (socket) => {
    const client = createDaemonClient(socket, notifications.scheduleDrain)
    setActiveSocket(socket, client)
    socket.on('error', logWarning)
    socket.on('close', () => activeSocket === socket && setActiveSocket())
    socket.on('message', (data: Buffer) => void handleMessage(socket, client, data).catch(logWarning))
  })
  await once(httpServer.listen(path), 'listening')
  await chmod(path, 0o600)

  return () => {
    setActiveSocket()
    webSocketServer.close()
    httpServer.close()
    httpServer.closeAllConnections()
  }
}
