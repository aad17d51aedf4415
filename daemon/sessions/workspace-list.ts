import { hasErrorCode } from '../../shared/errors.ts'
import { Workspace } from '../../shared/catalog.ts'
import { resolveRealPath } from '../auth/directory-resolver.ts'
import { isInsideAny } from '../../shared/paths.ts'
import { waitWithTimeout, createThrottle } from '../utils/timers.ts'
import type { IndexContext } from './index-context.ts'
import type { Ownership } from './session-index.ts'

/** The list contains every session id, so refreshes are throttled. */
const REFRESH_INTERVAL_MS = 2000
const FETCH_TIMEOUT_MS = 1000

/** dsh's workspaces inside the roots. The last list is cached in the index for use while dsh is unavailable. */
export class WorkspaceList {
  readonly #deps: IndexContext
  #cachedWorkspaces: Workspace[] | undefined
  #isClosed = false

  constructor(deps: IndexContext) {
    this.#deps = deps
  }

  /** `isCurrent` is false if dsh did not respond. `workspaces` is null if dsh has no workspace registry. */
  async getCurrent(): Promise<{ workspaces: Workspace[] | null; isCurrent: boolean }> {
    let isCurrent = false
    try {
      isCurrent = this.#deps.host.isUp && (await waitWithTimeout(this.#fetchWorkspaces(), FETCH_TIMEOUT_MS))
    } catch (error) {
      if (hasErrorCode(error, 'dsh_unsupported')) return { workspaces: null, isCurrent: true }
      this.#deps.onError(error)
    }
    this.#cachedWorkspaces ??= Workspace.array().safeParse(this.#deps.index.store.readMeta('workspaces')).data
    return { workspaces: this.#cachedWorkspaces ?? [], isCurrent }
  }

  readonly scheduleRefresh = createThrottle(
    () => {
      if (this.#deps.host.isUp) this.getCurrent().catch(this.#deps.onError)
      return REFRESH_INTERVAL_MS
    },
    () => this.#isClosed,
  )

  /** Attaches each ungrouped session to its directory's workspace, if one exists. Returns the number attached. */
  async reattachOrphans(sessions: Ownership[]): Promise<number> {
    const workspaces = await this.#fetchWorkspaces()
    const paths = new Set(workspaces.map(({ path }) => path))
    const groupedIds = new Set(workspaces.flatMap(({ sessionIds }) => sessionIds))
    let attachedCount = 0
    for (const { sessionId, workdir: path, subagent } of sessions) {
      if (subagent || groupedIds.has(sessionId) || !paths.has(path)) continue
      await this.#deps.host
        .call('workspace.attach', { sessionId, path })
        .then(() => attachedCount++, this.#deps.onError)
    }
    this.scheduleRefresh()
    return attachedCount
  }

  close(): void {
    this.#isClosed = true
  }

  async #fetchWorkspaces(): Promise<Workspace[]> {
    const { host, index, onError } = this.#deps
    const { workspaces } = await host.call('workspace.list', {})
    const roots = this.#deps.roots()
    const allowedWorkspaces = workspaces
      .map((workspace) => ({ ...workspace, path: resolveRealPath(workspace.path) }))
      .filter(({ path }) => isInsideAny(path, roots))
    if (JSON.stringify(allowedWorkspaces) !== JSON.stringify(this.#cachedWorkspaces))
      index.store.writeMeta('workspaces', allowedWorkspaces).catch(onError)
    return (this.#cachedWorkspaces = allowedWorkspaces)
  }
}
