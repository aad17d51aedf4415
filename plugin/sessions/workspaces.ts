import type { Result } from '../../shared/bridge.ts'
import type { Workspace } from '../../shared/catalog.ts'
import { requireService } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import { getWorkspacePath } from '../dsh/versions.ts'

export function listWorkspaces(ctx: Context): Workspace[] {
  return requireService(ctx, 'workspaceRegistry')
    .list()
    .flatMap((workspace) => {
      const { id, title, sessionIds } = workspace
      const path = getWorkspacePath(ctx, workspace)
      return path === undefined ? [] : { id, path, title, sessionIds }
    })
}

export async function attachToWorkspace(
  ctx: Context,
  sessionId: string,
  path: string,
): Promise<Result<'workspace.attach'>> {
  const workspace = await requireService(ctx, 'workspaceRegistry').create(path)
  const attached = !workspace.sessionIds.includes(sessionId)
  if (attached) await workspace.attachSession(sessionId)
  return { workspaceId: workspace.id, attached }
}
