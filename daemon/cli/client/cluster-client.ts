import { AppError, type ErrorCode } from '../../../shared/errors.ts'
import { getSidecarHome } from '../../../shared/home.ts'
import type { ClusterStatus } from '../../../shared/panel.ts'
import { TokenRepository } from '../../auth/token-repository.ts'
import type { AdministrationInput } from '../../cluster/administration.ts'
import { readMembership } from '../../cluster/membership.ts'
import type { Store } from '../../database/store.ts'
import { createErrorWithFix } from '../../utils/errors.ts'
import { printNotice } from '../output.ts'
import { withStore } from '../store-access.ts'
import { DaemonConnection } from './connection.ts'

export type CallCluster = (input: AdministrationInput) => Promise<ClusterStatus>

export async function withClusterClient<T>(action: (callCluster: CallCluster) => Promise<T>): Promise<T> {
  const connection = await new DaemonConnection('cli').open()
  const callCluster: CallCluster = async (input) => {
    const init = {
      method: 'POST',
      headers: { 'content-type': 'application/json' },
      body: JSON.stringify(input),
    }
    const response = await connection.fetch('http://localhost/cluster', init).catch((error: unknown) => {
      throw error instanceof AppError
        ? error
        : createErrorWithFix('The daemon disconnected.', 'Repeat the command.', 'unavailable')
    })
    const reply = (await response.json()) as ClusterStatus | { error: string; errorCode: ErrorCode }
    if ('error' in reply) throw new AppError(reply.errorCode, reply.error)
    return reply
  }
  return action(callCluster).finally(() => connection.close())
}

/**
 * As `withStore`, for a change that every node of a cluster must have. If it cannot be published now, a notice says
 * so. With `isUrgent`, the exit code is then 1.
 */
export function withSharedStore<T>(
  action: (store: Store) => Promise<T>,
  { isUrgent = false } = {},
): Promise<T> {
  const publishChanges = () => withClusterClient((callCluster) => callCluster({ action: 'publish' }))
  return withStore(async (store) => {
    if (readMembership(store)?.clusterId === undefined) return action(store)
    const result = await action(store)
    await publishChanges().catch((error: unknown) => {
      if (!(error instanceof AppError)) throw error
      printNotice(
        'Only this node has the change so far. The other nodes get it when its daemon runs and reaches the database.',
      )
      if (isUrgent) process.exitCode = 1
    })
    return result
  })
}

export function withSharedTokens<T>(
  action: (tokens: TokenRepository) => Promise<T>,
  options?: { isUrgent: boolean },
): Promise<T> {
  return withSharedStore((store) => action(new TokenRepository(store, getSidecarHome())), options)
}
