// The operations behind `dsh-sidecar cluster`, and behind the commands that write the store directly.
import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { LOCAL_NODE, NodeName } from '../config/schema.ts'
import type { ToolContext } from '../tools/define.ts'
import { recordCompletedAction } from '../tools/invoke.ts'

const AdministrationInput = z.strictObject({
  action: z.enum(['status', 'publish', 'drain', 'resume', 'remove']),
  node: NodeName.default(LOCAL_NODE),
})
export type AdministrationInput = z.input<typeof AdministrationInput>

/** Returns the cluster's status after the action. `node` defaults to the one that receives the call. */
export const administerCluster = {
  name: 'cluster',
  scope: 'admin',
  input: AdministrationInput,
  async handler({ action, node: requestedNode }: z.output<typeof AdministrationInput>, context: ToolContext) {
    const { cluster } = context
    if (!cluster)
      throw new AppError(
        'conflict',
        'This sidecar is not in a cluster. Set clusterDatabaseUrl, then restart it.',
      )
    const node = requestedNode === LOCAL_NODE ? cluster.nodeName : requestedNode
    if (action === 'publish') await cluster.publishChanges()
    else if (action !== 'status') {
      await (action === 'remove' ? cluster.removeNode(node) : cluster.setDraining(node, action === 'drain'))
      await recordCompletedAction(context, `cluster ${action}`, { node })
    }
    return cluster.getStatus()
  },
} as const
