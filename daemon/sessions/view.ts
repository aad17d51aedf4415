import type { Catalog } from '../../shared/catalog.ts'
import type { SessionMode } from '../../shared/sessions.ts'
import type { SessionRecord } from './registry.ts'
import type { IndexedSession } from './session-index.ts'

/** A session with its effective mode, model and title. */
export interface SessionView extends SessionRecord {
  /** Set on subagents and forks. */
  parentSessionId?: string
  /** A subagent's session is readable, but only its parent can send it input. */
  subagent: boolean
  /** Counts all event types, including token chunks. */
  eventCount: number
}

const DEFAULT_MODE: SessionMode = { preset: 'standard', sandbox: 'workspace-write', approval: 'ask' }

/**
 * The logged mode overrides the registry's, because a user can change it in dsh. The registry's model
 * overrides the logged one, because a model switch is logged only with the next request.
 */
export function toSessionView(
  record: SessionRecord | undefined,
  indexed: IndexedSession | undefined,
  catalog: Catalog | undefined,
): SessionView | undefined {
  const base = record ?? indexed
  if (!base) return undefined
  const { preset, sandbox, approval, model, title } = indexed?.settings ?? {}
  const fallbackMode = record?.mode ?? catalog?.defaults ?? DEFAULT_MODE
  return {
    sessionId: base.sessionId,
    owner: base.owner,
    cwd: base.cwd,
    workdir: base.workdir,
    createdAt: base.createdAt,
    model: record?.model.model === undefined ? (model ?? record?.model ?? {}) : record.model,
    mode: {
      preset: preset ?? fallbackMode.preset,
      sandbox: sandbox ?? fallbackMode.sandbox,
      approval: approval ?? fallbackMode.approval,
    },
    title: title ?? record?.title,
    pooled: record?.pooled ?? false,
    stored: record?.stored ?? true,
    parentSessionId: indexed?.parentSessionId ?? undefined,
    subagent: indexed?.subagent ?? false,
    eventCount: indexed?.nextSeq ?? 0,
  }
}
