import { z } from 'zod'
import type { AppError } from '../../shared/errors.ts'
import { PANEL_METHOD, type PanelReply, type Problem } from '../../shared/panel.ts'
import { hasScope, type Caller } from '../auth/caller.ts'
import type { TokenRepository } from '../auth/token-repository.ts'
import type { DaemonDependencies } from '../dependencies.ts'
import type { Invoke, Operation } from '../tools/invoke.ts'
import { formatCliCommand } from '../utils/package.ts'
import { watchCounters, type CounterDeps } from './counters.ts'
import { LoginRepository } from './login-repository.ts'
import { createPanelOperations } from './operations.ts'
import { loadPanelPage } from './page.ts'
import { createPanelSettings, type PanelSettingsOptions } from './settings.ts'

interface Dependencies
  extends PanelSettingsOptions, CounterDeps, Pick<DaemonDependencies, 'store' | 'audit'> {
  invoke: Invoke
  tokens: TokenRepository
}

export type PanelService = ReturnType<typeof createPanelService>

const LOGIN_LIFETIME_MS = 12 * 3_600_000

const PanelRequest = z.object({
  name: z.string(),
  args: z.record(z.string(), z.unknown()).default({}),
  token: z.string().trim().default(''),
})
const LoginRequest = z.object({ code: z.string() })

const UNKNOWN_OPERATION: Problem = { code: 'rejected', message: 'Unknown panel operation. Reload the page.' }

/**
 * Identical for an unknown token and a token without the admin scope, so it does not confirm a guessed client
 * token. No rate limit is needed: only tokens of 256 random bits have the admin scope.
 */
const ADMIN_TOKEN_REQUIRED: Problem = {
  code: 'token',
  message: `This needs an admin token. Create one with: ${formatCliCommand('token create panel --scope admin')}`,
}

const INVALID_LOGIN_CODE: Problem = {
  code: 'token',
  message: `This login link has expired or was already used. For a new one, run: ${formatCliCommand('ui')}`,
}

/** Serves the panel at /ui and in dsh's web UI. Must be called before `host.start()`. */
export function createPanelService(dependencies: Dependencies) {
  const { host, invoke, authenticator, tokens, audit, store, cluster } = dependencies
  const logins = new LoginRepository(store)
  const { readCounters, waitForAnonymousCounters } = watchCounters(dependencies)
  const operations = new Map(
    Object.entries({ ...createPanelOperations(createPanelSettings(dependencies)), counters: readCounters }),
  ) as Map<string, Operation>

  function parseCall(body: unknown) {
    const request = PanelRequest.safeParse(body).data
    const operation = request && operations.get(request.name)
    return operation && { ...request, operation }
  }

  async function handleCall(body: unknown, caller: Caller, signal = caller.signal): Promise<PanelReply> {
    const call = parseCall(body)
    if (!call) return { problem: UNKNOWN_OPERATION }
    return invoke(call.operation, call.args, caller, { signal }).then((value) => ({ value }), toErrorReply)
  }

  // dsh's channel has neither authentication nor a rate limit, so it accepts only admin tokens.
  host.registerHandler(PANEL_METHOD, async (body): Promise<PanelReply> => {
    const call = parseCall(body)
    if (!call) return { problem: UNKNOWN_OPERATION }
    if (call.name === 'counters') return { value: await waitForAnonymousCounters(call.args.after) }
    const caller = authenticator.authenticate(call.token)
    return caller && hasScope(caller, 'admin') ? handleCall(body, caller) : { problem: ADMIN_TOKEN_REQUIRED }
  })

  return {
    page: loadPanelPage(),
    operations,
    handleCall,

    /** Exchanges the code of a login link for a token with the CLI's permissions. */
    async logIn(body: unknown): Promise<PanelReply<{ token: string }>> {
      await cluster?.synchronize()
      const code = LoginRequest.safeParse(body).data?.code
      if (code === undefined || !(await logins.redeemCode(code))) return { problem: INVALID_LOGIN_CODE }
      await audit.record('operator', 'panel login', {})
      const token = await tokens.createLocalToken('cli', LOGIN_LIFETIME_MS, { isShared: true })
      await cluster?.publishPending()
      return { value: { token } }
    },

    /** Invalidates the token of a login. A named token stays valid. */
    async logOut(secret: string): Promise<PanelReply> {
      await tokens.deleteLocalToken(secret)
      await cluster?.publishPending()
      return { value: {} }
    },
  }
}

function toErrorReply({ message, details }: AppError): PanelReply {
  const { field, conflicts, stale } = details as Pick<Problem, 'field' | 'conflicts'> & { stale?: boolean }
  return { problem: { code: stale ? 'stale' : 'rejected', message, field, conflicts } }
}
