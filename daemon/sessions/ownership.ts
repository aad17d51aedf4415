import { hasErrorCode } from '../../shared/errors.ts'
import type { SessionHeader } from '../../shared/sessions.ts'
import { resolveRealPath } from '../auth/directory-resolver.ts'
import { isInsideAny } from '../../shared/paths.ts'
import { UNKNOWN_OWNER, isSidecarSessionId } from './ids.ts'
import type { IndexContext } from './index-context.ts'
import type { SessionRecord } from './registry.ts'
import type { Ownership } from './session-index.ts'

/** All session headers by id. Avoids one request to dsh for each ancestor. */
type HeaderMap = ReadonlyMap<string, SessionHeader>

export function getOwnership(record: SessionRecord, header?: SessionHeader): Ownership {
  const { sessionId, owner, cwd, workdir, createdAt } = record
  return { sessionId, owner, cwd, workdir, createdAt, ...getLineage(header) }
}

function getLineage(header?: SessionHeader) {
  return { parentSessionId: header?.parentSessionId ?? null, subagent: header?.subagent ?? false }
}

/** Resolves a session's owner and the directory used for authorization. Undefined if no caller can see it. */
export async function resolveOwnership(
  context: IndexContext,
  header: SessionHeader,
  headers?: HeaderMap,
): Promise<Ownership | undefined> {
  const record = context.registry.get(header.sessionId)
  if (record) return getOwnership(record, header)
  if (header.cwd === undefined) return undefined
  const workdir = resolveRealPath(header.cwd)
  const ancestor = isSidecarSessionId(header.sessionId)
    ? 'unrecorded'
    : await findRegisteredAncestor(context, header, headers)
  // Without its parent, a token's subagent would appear unowned and be visible to other tokens.
  if (ancestor === 'missing' && header.subagent) return undefined
  const ancestorRecord = typeof ancestor === 'object' ? ancestor : undefined
  const owner = ancestor === 'unrecorded' ? UNKNOWN_OWNER : (ancestorRecord?.owner ?? null)
  const cwd = ancestorRecord?.workdir === workdir ? ancestorRecord.cwd : workdir
  if (!ancestorRecord && !isInsideAny(cwd, context.roots())) return undefined
  const { sessionId, createdAt } = header
  return { sessionId, createdAt, owner, cwd, workdir, ...getLineage(header) }
}

/** Returns undefined if dsh does not have the session or cannot read its log. */
export async function fetchHeader(
  { host }: IndexContext,
  sessionId: string,
): Promise<SessionHeader | undefined> {
  try {
    return (await host.call('log.read', { sessionId, fromSeq: Number.MAX_SAFE_INTEGER })).header
  } catch (error) {
    if (hasErrorCode(error, 'not_found', 'operation_failed')) return undefined
    throw error
  }
}

async function findRegisteredAncestor(
  context: IndexContext,
  header: SessionHeader,
  headers?: HeaderMap,
): Promise<SessionRecord | 'unrecorded' | 'missing' | undefined> {
  const { registry, index } = context
  const visitedIds = new Set<string>()
  for (let id = header.parentSessionId; id !== undefined;) {
    const record = registry.get(id)
    if (record) return record
    if (isSidecarSessionId(id)) return 'unrecorded'
    const parent = headers ? headers.get(id) : (index.get(id) ?? (await fetchHeader(context, id)))
    if (!parent || visitedIds.has(id)) return 'missing'
    visitedIds.add(id)
    id = parent.parentSessionId ?? undefined
  }
  return undefined
}
