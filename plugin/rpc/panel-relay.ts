import type { JSONRPCClient } from 'json-rpc-2.0'
import { getErrorMessage } from '../../shared/errors.ts'
import { PANEL_CHANNEL, PANEL_METHOD, type PanelReply, type Problem } from '../../shared/panel.ts'
import { withErrorLogging, requireService } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import { REQUEST_TIMEOUT_MS } from './daemon-client.ts'

const MAX_CALL_CHARS = 64 * 1024

type Handler = (endpoint: string, payload: unknown) => Promise<{ ok: true; value: PanelReply }>

declare module '../dsh/api.ts' {
  interface Services {
    connection: {
      rpc: { handle(channel: string, handler: Handler, options: { authority: 'loopback' }): unknown }
    }
  }
}

const createErrorReply = (code: Problem['code'], message: string): PanelReply => ({
  problem: { code, message },
})

/**
 * Forwards panel calls to the daemon, if dsh has a web UI. Concurrent calls are not limited: any local
 * process could exhaust the limit and block the user. The daemon rejects unauthenticated calls immediately
 * instead.
 */
export function registerPanelRelay(ctx: Context, getDaemonClient: () => JSONRPCClient | undefined): void {
  const relayCall = async (call: unknown): Promise<PanelReply> => {
    if (JSON.stringify(call ?? null).length > MAX_CALL_CHARS)
      return createErrorReply(
        'rejected',
        `A panel call accepts up to ${MAX_CALL_CHARS} characters. Shorten the text.`,
      )
    const client = getDaemonClient()
    if (!client) return createErrorReply('detached', 'The daemon is disconnected.')
    try {
      return (await client.timeout(REQUEST_TIMEOUT_MS).request(PANEL_METHOD, call)) as PanelReply
    } catch (error) {
      return createErrorReply('detached', getErrorMessage(error))
    }
  }
  const handler: Handler = async (_endpoint, call) => ({ ok: true, value: await relayCall(call) })
  ctx.inject(
    ['connection', 'webServer'],
    withErrorLogging((webContext) => {
      // In dsh 0.1.5 to 0.2.2, `handle` reads `webServer` from the caller's context, but Cordis checks that
      // read against the injections of the connection plugin. An own property needs no injection.
      const context = webContext.extend({ webServer: requireService(webContext, 'webServer') })
      requireService(context, 'connection').rpc.handle(PANEL_CHANNEL, handler, { authority: 'loopback' })
    }),
  )
}
