import { z } from 'zod'
import type { LogEntry } from '../../../shared/sessions.ts'
import { truncateEnd } from '../../utils/text.ts'
import type { EntryFilter, EntryKind } from '../../sessions/session-index.ts'
import { defineReadOnlyTool, type ToolContext } from '../define.ts'
import { createNameSchema } from '../fields.ts'
import { getLastTaskActivity } from './views.ts'

/** Text limit of one response. Older rows beyond it go to the next page. */
const MAX_PAGE_CHARS = 100_000
const RAW_PAGE_EVENTS = 500

const Role = z.enum(['user', 'assistant', 'tool_call', 'tool_result', 'turn_end'])
const ROLE_TYPES = {
  user: 'user/message',
  assistant: 'assistant/message',
  tool_call: 'tool/call',
  tool_result: 'tool/result',
  turn_end: 'turn/end',
} as const

const MESSAGE_KINDS: EntryKind[] = ['user/message', 'assistant/message']
const SURFACE_KINDS: EntryKind[] = [...MESSAGE_KINDS, 'turn/start', 'turn/end']
const TOOL_KINDS: EntryKind[] = ['tool/call', 'tool/result', 'empty tool/result']
const READ_KINDS = MESSAGE_KINDS.concat(TOOL_KINDS, 'empty user/message', 'empty assistant/message')
const TAIL_FILTERS = { all: [...SURFACE_KINDS, ...TOOL_KINDS], surface: SURFACE_KINDS, tools: TOOL_KINDS }

const BeforeSeq = z.int().min(0).optional().describe('Only events before this seq, to page back.')

async function readEntries(sessionId: string, filter: EntryFilter & { limit: number }, context: ToolContext) {
  const session = await context.sessions.require(context.caller, sessionId)
  return context.sessions.readEntries(session, filter, { since: getLastTaskActivity(sessionId, context) })
}

/** Returns the source of a message that no user or caller wrote, such as dsh's runtime context. */
const getSource = ({ source }: LogEntry) => (source === 'user' ? undefined : source)

function toHistoryRow(entry: LogEntry) {
  const { seq: index, type, text } = entry
  switch (type) {
    case 'user/message':
      return { index, role: 'user', text: truncateEnd(text, 200), source: getSource(entry) }
    case 'assistant/message':
      return { index, role: 'assistant', text: truncateEnd(text, 600) }
    case 'tool/call':
      return { index, role: 'tool_call', name: entry.name, args: truncateEnd(text, 200) }
    case 'tool/result':
      return { index, role: 'tool_result', text: truncateEnd(text, 300) }
    default:
      return { index, role: 'turn_end', kind: entry.ending?.kind }
  }
}

function formatEntry({ type, text, name: tool, turn, ending }: LogEntry, maxChars: number): string {
  if (type === 'turn/start') return `turn ${turn} start`
  if (type === 'turn/end') return `turn ${turn} end (${ending?.kind})`
  if (type === 'tool/call') return `${truncateEnd(`${tool}(${text}`, maxChars - 1)})`
  if (text.trim() !== '') return truncateEnd(text, maxChars)
  return type === 'tool/result' ? '(empty result)' : '(no text blocks)'
}

/** Returns the newest events within MAX_PAGE_CHARS, and the `beforeSeq` for the preceding page. */
function buildPage(entries: LogEntry[], total: number, getMaxChars: (entry: LogEntry) => number) {
  let remainingChars = MAX_PAGE_CHARS
  const events = entries
    .toReversed()
    .map((entry) => {
      const { seq, time, type, turn, name } = entry
      const text = formatEntry(entry, getMaxChars(entry))
      return { seq, time, type, text, name, turn, source: getSource(entry) }
    })
    .filter(({ text }) => (remainingChars -= text.length) >= 0)
    .toReversed()
  const skipCount = total - events.length
  return {
    returned: events.length,
    events,
    skipped: skipCount || undefined,
    next:
      skipCount > 0 ? `There are older matches. Add beforeSeq: ${events[0]?.seq} to get them.` : undefined,
  }
}

export const sessionHistory = defineReadOnlyTool({
  name: 'session_history',
  title: "Skim a session's history",
  description:
    "A session's newest messages, tool calls and turn ends. Each is truncated; oldest first. Default 10 rows, at most 50.",
  replacedByResource: true,
  input: z.strictObject({
    sessionId: createNameSchema(),
    limit: z.int().min(1).max(50).default(10),
    roles: z.array(Role).max(20).optional().describe('Only these kinds of row.'),
    beforeIndex: z.int().min(0).optional().describe('The smallest index so far, to page back.'),
  }),
  async handler({ sessionId, limit, roles = [], beforeIndex }, context) {
    const kinds = (roles.length > 0 ? roles : Role.options).map((role) => ROLE_TYPES[role])
    const result = await readEntries(sessionId, { kinds, limit, beforeSeq: beforeIndex }, context)
    const { session, entries, total, staleNote } = result
    return {
      sessionId,
      totalEvents: session.eventCount,
      turns: entries.map(toHistoryRow),
      nextBeforeIndex: total > entries.length ? entries[0]?.seq : undefined,
      note: staleNote,
    }
  },
})

export const sessionTail = defineReadOnlyTool({
  name: 'session_tail',
  title: "See a session's latest events",
  description:
    "A session's last n events, oldest first. Default 5, at most 200. To follow it, pass the last seq seen as sinceSeq; skipped counts older matches that did not fit.",
  input: z.strictObject({
    sessionId: createNameSchema(),
    n: z.int().min(1).max(200).default(5),
    filter: z
      .enum(['all', 'surface', 'tools'])
      .default('all')
      .describe('surface: messages and turn boundaries. tools: calls and results.'),
    sinceSeq: z.int().min(0).optional().describe('Only events after this seq.'),
    beforeSeq: BeforeSeq,
  }),
  async handler({ sessionId, n: limit, filter, sinceSeq, ...range }, context) {
    const query = { ...range, kinds: TAIL_FILTERS[filter], limit, afterSeq: sinceSeq }
    const { session, entries, total, staleNote } = await readEntries(sessionId, query, context)
    return {
      sessionId,
      source: context.liveSessions.get(sessionId) ? 'live' : 'persisted',
      logEvents: session.eventCount,
      surfaceEvents: total,
      sinceSeq,
      filter: filter === 'all' ? undefined : filter,
      ...buildPage(entries, total, () => 2000),
      note: staleNote,
    }
  },
})

export const sessionRead = defineReadOnlyTool({
  name: 'session_read',
  title: 'Read a session',
  description:
    "A session's last messages, tool calls and results at length. Oldest first. Default 100, at most 500, within 100,000 characters; session_tail is far shorter.",
  input: z.strictObject({
    sessionId: createNameSchema(),
    limit: z.int().min(1).max(500).default(100),
    beforeSeq: BeforeSeq,
  }),
  async handler({ sessionId, ...range }, context) {
    const filter = { ...range, kinds: READ_KINDS }
    const { session, entries, total, staleNote } = await readEntries(sessionId, filter, context)
    const getMaxChars = ({ type }: LogEntry) =>
      type === 'tool/call' ? 2000 : type === 'tool/result' ? 3000 : 4000
    const page = buildPage(entries, total, getMaxChars)
    return { sessionId, total, logEvents: session.eventCount, ...page, note: staleNote }
  },
})

/** Reads a page of the raw log from dsh; it is not indexed. `after` is exclusive; `next` is the next `after`. */
export async function readEventsView(sessionId: string, after: number | undefined, context: ToolContext) {
  const { sessions, host, caller } = context
  const session = await sessions.require(caller, sessionId)
  const fromSeq = (after ?? -1) + 1
  const isUncreated = !session.stored && session.eventCount === 0 && !context.liveSessions.get(sessionId)
  const { lines, eventCount } = isUncreated
    ? { lines: [], eventCount: 0 }
    : await host.call('log.raw', { sessionId, fromSeq, limit: RAW_PAGE_EVENTS })
  const endSeq = fromSeq + lines.length
  const isTruncated = endSeq < eventCount
  return {
    sessionId,
    total: eventCount,
    returned: lines.length,
    after,
    next: isTruncated ? endSeq - 1 : undefined,
    truncated: isTruncated,
    lines,
  }
}
