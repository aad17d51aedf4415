import { StdioServerTransport } from '@modelcontextprotocol/sdk/server/stdio.js'
import { ErrorCode, isJSONRPCRequest, type JSONRPCMessage } from '@modelcontextprotocol/sdk/types.js'
import { Command } from 'commander'
import { waitWithTimeout } from '../../utils/timers.ts'
import { DaemonConnection } from '../client/connection.ts'
import type { EndpointOptions } from '../client/endpoint-options.ts'
import { DaemonTransport } from '../client/transport.ts'
import { formatExamples, createFailuresOption, createToolsetOption } from '../options.ts'
import { printNotice } from '../output.ts'

/** Time allowed for pending responses after stdin ends. Longer requests are abandoned. */
const DRAIN_TIMEOUT_MS = 1000

export const command = new Command('stdio')
  .description('serve MCP on stdin and stdout, for a client on this machine; no token is stored')
  .addOption(createToolsetOption())
  .addOption(createFailuresOption())
  .addHelpText('after', formatExamples('stdio', 'connect claude --stdio    # prints the set-up that runs it'))
  .action(runStdioProxy)

async function runStdioProxy(options: EndpointOptions): Promise<void> {
  const connection = await new DaemonConnection('stdio').open()
  const daemon = new DaemonTransport(connection, options)
  const client = new StdioServerTransport()
  const pendingSends = new Set<Promise<void>>()

  const forwardMessage = (message: JSONRPCMessage) => {
    if (!isJSONRPCRequest(message) || message.method !== 'server/discover') return daemon.send(message)
    // Tells a client of revision 2026-07-28 to use `initialize`.
    const error = { code: ErrorCode.MethodNotFound, message: 'Method not found' }
    return client.send({ jsonrpc: '2.0', id: message.id, error })
  }
  daemon.onmessage = (message) => void client.send(message)
  client.onmessage = (message) => {
    const pendingSend = forwardMessage(message).finally(() => pendingSends.delete(pendingSend))
    pendingSends.add(pendingSend)
  }
  client.onerror = () => {
    const error = { code: ErrorCode.ParseError, message: 'Each line must be one JSON-RPC 2.0 message.' }
    void client.send({ jsonrpc: '2.0', error })
  }
  const shutdownRequested = new Promise<void>((resolve) => {
    client.onclose = resolve
    process.stdin.once('end', resolve)
    process.once('SIGTERM', resolve).once('SIGINT', resolve)
    connection.on('failure', ({ code, message }) => {
      // The daemon no longer has this session. Exit, so that the client restarts with a new one.
      if (code !== 'not_found') return
      printNotice(message)
      process.exitCode = 1
      resolve()
    })
  })
  await client.start()
  await shutdownRequested
  await waitWithTimeout(Promise.all(pendingSends), DRAIN_TIMEOUT_MS)
  await waitWithTimeout(daemon.close(), DRAIN_TIMEOUT_MS)
  process.stdout.write('', () => process.exit())
}
