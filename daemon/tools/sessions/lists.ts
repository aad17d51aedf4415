import { z } from 'zod'
import { AppError } from '../../../shared/errors.ts'
import { MAX_QUERY_WORDS, splitWords } from '../../sessions/search.ts'
import type { ListCursor } from '../../sessions/session-index.ts'
import { defineReadOnlyTool, type ToolContext } from '../define.ts'
import { createPathSchema } from '../fields.ts'
import { toSessionRow } from './views.ts'

const MAX_LISTED_SESSIONS = 200

const encodeCursor = ({ createdAt, sessionId }: ListCursor) => `${createdAt}:${sessionId}`

function decodeCursor(cursor: string): ListCursor {
  const [, createdAt, sessionId] = /^(\d{1,15}):(.+)$/.exec(cursor) ?? []
  if (sessionId) return { createdAt: Number(createdAt), sessionId }
  throw new AppError(
    'invalid_input',
    'cursor is not a nextCursor of session_list. Omit it to get the first page.',
  )
}

export const sessionList = defineReadOnlyTool({
  name: 'session_list',
  title: 'List sessions',
  description: `Your sessions and those that people started in dsh. Newest first, at most ${MAX_LISTED_SESSIONS} a page.`,
  replacedByResource: true,
  input: z.strictObject({
    query: z
      .string()
      .max(500)
      .refine((query) => splitWords(query).length > 0, 'must have a word of more than one letter')
      .refine(
        (query) => splitWords(query).length <= MAX_QUERY_WORDS,
        `must have at most ${MAX_QUERY_WORDS} words`,
      )
      .optional()
      .describe('Words that must all occur in the title or the messages, in any letter case.'),
    cwd: createPathSchema().optional().describe('Only this directory and those below it.'),
    limit: z.int().min(1).max(MAX_LISTED_SESSIONS).default(MAX_LISTED_SESSIONS),
    cursor: z.string().trim().max(300).optional().describe('nextCursor of the last page.'),
  }),
  async handler(args, context): Promise<SessionPage> {
    const otherNodes = context.cluster?.router.callOtherNodes(sessionList, args, context)
    const localPage = listLocalSessions(args, context)
    return otherNodes && !context.isForwarded
      ? mergePages(localPage, otherNodes, args.limit, context)
      : localPage
  },
})

type SessionPage = ReturnType<typeof toPage>
type SessionRow = ReturnType<typeof toSessionRow>

function toPage(
  rows: SessionRow[],
  limit: number,
  total: number,
  note: string | undefined,
  hasMore = rows.length > limit,
) {
  const sessions = rows.slice(0, limit)
  const lastSession = hasMore ? sessions.at(-1) : undefined
  return {
    total,
    sessions,
    truncated: lastSession && true,
    nextCursor: lastSession && encodeCursor(lastSession),
    next: lastSession && 'There are older sessions. Pass nextCursor as cursor.',
    note,
  }
}

async function listLocalSessions(
  { query = '', cwd, limit, cursor }: { query?: string; cwd?: string; limit: number; cursor?: string },
  context: ToolContext,
): Promise<SessionPage> {
  const { sessions, directories, caller } = context
  const result = await sessions.list(caller, {
    words: splitWords(query),
    directory: cwd && directories.resolve(caller, cwd),
    after: cursor === undefined ? undefined : decodeCursor(cursor),
    limit: limit + 1,
  })
  return toPage(
    result.sessions.map((session) => toSessionRow(session, context)),
    limit,
    result.total,
    result.staleNote,
  )
}

/** A `cwd` need not be on every node, so the call fails only if it fails on all of them. */
async function mergePages(
  localPage: Promise<SessionPage>,
  otherNodes: Promise<{ node: string; result?: SessionPage; error?: AppError }[]>,
  limit: number,
  { cluster, caller }: ToolContext,
): Promise<SessionPage> {
  const [ownPage, replies] = await Promise.all([localPage.catch(() => undefined), otherNodes])
  const pages = [ownPage, ...replies.map(({ result }) => result)].filter((page) => page !== undefined)
  if (pages.length === 0) return localPage
  const rows = pages
    .flatMap(({ sessions }) => sessions)
    .sort((a, b) => b.createdAt - a.createdAt || (a.sessionId < b.sessionId ? 1 : -1))
  const currentRows = rows.filter((row) => cluster?.router.isCurrentSession(caller, row))
  const missingNodes = replies.filter(({ error }) => error?.code === 'unavailable').map(({ node }) => node)
  const note =
    missingNodes.length > 0
      ? `The sessions of these nodes are missing, because ${cluster?.isAvailable ? 'they do not respond' : "the cluster's database is unavailable"}: ${missingNodes.join(', ')}.`
      : pages.find((page) => page.note)?.note
  const total = pages.reduce((sum, page) => sum + page.total, 0)
  const hasMore = rows.length > limit || pages.some(({ truncated }) => truncated)
  // The page ends where the unfiltered one does, because a node may have further rows from there on.
  const page = toPage(rows, limit, total - rows.length + currentRows.length, note, hasMore)
  const listedIds = new Set(page.sessions.map(({ sessionId }) => sessionId))
  return { ...page, sessions: currentRows.filter(({ sessionId }) => listedIds.has(sessionId)) }
}

export const workspaceList = defineReadOnlyTool({
  name: 'workspace_list',
  title: 'List workspaces',
  description: "The directories under which dsh's web UI groups sessions.",
  replacedByResource: true,
  input: z.strictObject({}),
  async handler(_args, { sessions, caller }) {
    const { workspaces, staleNote } = await sessions.listWorkspaces(caller)
    const rows = (workspaces ?? []).map((row) => ({ ...row, sessionCount: row.sessionIds.length }))
    return {
      total: rows.length,
      workspaces: rows,
      note: workspaces ? staleNote : 'This dsh has no workspace registry.',
    }
  },
})
