import { JSONRPCClient, type JSONRPCRequest } from 'json-rpc-2.0'
import pLimit from 'p-limit'
import type { WebSocket } from 'ws'
import { logWarning } from '../dsh/access.ts'

export const REQUEST_TIMEOUT_MS = 30_000
/** Bounds dsh's memory when requests arrive faster than the daemon reads them. */
const MAX_QUEUED_REQUESTS = 512

/** Sends requests to the daemon. Writes them one at a time, so that they cannot starve notifications. */
export function createDaemonClient(socket: WebSocket, onWritten: () => void): JSONRPCClient {
  const writeQueue = pLimit(1)
  const client = new JSONRPCClient((request: JSONRPCRequest) => {
    if (writeQueue.pendingCount >= MAX_QUEUED_REQUESTS)
      throw new Error('The write queue to the daemon is full.')
    const deadline = performance.now() + REQUEST_TIMEOUT_MS
    writeQueue(async () => {
      // The caller has already received a timeout error, so the daemon must not execute the request.
      if (performance.now() >= deadline) return
      await new Promise((resolve) => socket.send(JSON.stringify(request), resolve))
      onWritten()
    }).catch(logWarning)
  })
  socket.on('close', () => {
    writeQueue.clearQueue()
    client.rejectAllPendingRequests('The daemon disconnected.')
  })
  return client
}
