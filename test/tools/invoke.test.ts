import { expect, test, vi } from 'vitest'
import { z } from 'zod'
import { createCaller } from '../../daemon/auth/caller.ts'
import type { Config } from '../../daemon/config/schema.ts'
import { createInvoke } from '../../daemon/tools/invoke.ts'
import type { DaemonDependencies } from '../../daemon/dependencies.ts'

test('a token that is revoked after authentication cannot invoke an operation', async () => {
  const config = { maxWaiters: 10 } as Config
  const invoke = createInvoke({ config: () => config } as DaemonDependencies)
  const tokenController = new AbortController()
  const caller = createCaller({ identity: 'a', name: 'a', scopes: ['run'] }, config, tokenController.signal)
  const handler = vi.fn<() => object>(() => ({}))
  const operation = { name: 'act', scope: 'run' as const, input: z.strictObject({}), handler }
  const invokeOperation = () => invoke(operation, {}, caller, { signal: new AbortController().signal })

  expect(await invokeOperation()).toEqual({})
  tokenController.abort()
  await expect(invokeOperation()).rejects.toMatchObject({ code: 'forbidden' })
  expect(handler).toHaveBeenCalledOnce()
})
