import { once } from 'node:events'
import { createServer, type IncomingHttpHeaders } from 'node:http'
import { text } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'
import type { Json } from '../../scripts/harness/client.ts'
import { findFreePort, waitUntil } from '../../scripts/harness/system.ts'

export interface ReceivedRequest {
  path: string
  headers: IncomingHttpHeaders & Record<string, string>
  body: string
  event: Json
  status: number
}

/** Creates a loopback webhook receiver for the current test. It accepts no connections until `listen`. */
export async function createTestReceiver() {
  const port = await findFreePort()
  const requests: ReceivedRequest[] = []
  const handleRequest = async (request, response) => {
    const body = await text(request)
    const event = JSON.parse(body)
    const [status, headers] = receiver.getResponse(event)
    requests.push({ path: request.url, headers: request.headers, body, event, status })
    response.writeHead(status, headers).end()
  }
  const server = createServer((request, response) => void handleRequest(request, response))
  onTestFinished(() => server.close().closeAllConnections())
  const listAcceptedRequests = () => requests.filter(({ status }) => status < 300)
  const receiver = {
    url: `http://127.0.0.1:${port}/hooks/private-path`,
    requests,
    getResponse: (_event: Json): [status: number, headers?: object] => [202],
    listen: () => once(server.listen(port, '127.0.0.1'), 'listening'),
    /** Returns the type and task id of each accepted event. */
    listAcceptedEvents: () => listAcceptedRequests().map(({ event }) => [event.type, event.data.taskId]),
    waitForEvent: (type: string, taskId: string) =>
      waitUntil(() =>
        listAcceptedRequests().find(({ event }) => event.type === type && event.data.taskId === taskId),
      ),
  }
  return receiver
}
