import type { Result } from '../../shared/bridge.ts'
import {
  MAX_ENTRY_CHARS,
  type LogEntry,
  type LogPage,
  type SessionHeader,
  type SessionSettings,
} from '../../shared/sessions.ts'
import type { Event, Header, Log } from '../dsh/events.ts'
import { isRewrittenToolResult, extractText } from '../dsh/messages.ts'
import { getMessageAuthor, getToolResult } from '../dsh/versions.ts'
import { takeFirstChars, takeLastChars } from '../text.ts'
import { toEnding, getSettingsChange } from './session-state.ts'

const MAX_PAGE_CHARS = 512_000
const MAX_PAGE_ENTRIES = 1000
const TRUNCATION_MARKER = '\n…\n'

export function toSessionHeader(header: Header): SessionHeader {
  return {
    sessionId: header.id,
    createdAt: header.createdAt,
    cwd: header.cwd,
    parentSessionId: header.parentSession,
    subagent: header.origin === 'subagent',
    format: header.version,
  }
}

function getEntryContent(event: Event): Omit<LogEntry, 'seq' | 'time'> | undefined {
  const { type, data } = event
  switch (type) {
    case 'user/message':
      return { type, text: extractText(data.content), source: getMessageAuthor(data) }
    case 'assistant/message':
      return { type, text: extractText(data.message.content) }
    case 'tool/call':
      return { type, text: data.arguments, name: data.name }
    case 'tool/result':
      return isRewrittenToolResult(event)
        ? undefined
        : { type, text: extractText(getToolResult(data.message).content) }
    case 'turn/start':
      return { type, text: '', turn: data.turn }
    case 'turn/end':
      return { type, text: '', turn: data.turn, ending: toEnding(data.reason) }
    default:
      return undefined
  }
}

function truncateMiddle(text: string): string {
  const halfLength = Math.floor((MAX_ENTRY_CHARS - TRUNCATION_MARKER.length) / 2)
  return text.length <= MAX_ENTRY_CHARS
    ? text
    : takeFirstChars(text, halfLength) + TRUNCATION_MARKER + takeLastChars(text, halfLength)
}

function findOpenTurn(events: readonly Event[], seq: number): number | undefined {
  const boundary = events.slice(0, seq).findLast(({ type }) => type === 'turn/start' || type === 'turn/end')
  return boundary?.type === 'turn/start' ? boundary.data.turn : undefined
}

export function createEntryPage({ header, events }: Log, fromSeq: number): LogPage {
  const settings: SessionSettings = fromSeq === 0 ? { preset: header.agentPreset } : {}
  const entries: LogEntry[] = []
  let nextSeq = Math.min(fromSeq, events.length)
  let turn = findOpenTurn(events, nextSeq)
  for (let charCount = 0; charCount < MAX_PAGE_CHARS && entries.length < MAX_PAGE_ENTRIES; nextSeq++) {
    const event = events[nextSeq]
    if (!event) break
    Object.assign(settings, getSettingsChange(event))
    const content = getEntryContent(event)
    if (!content) continue
    const entry = { seq: event.seq, time: event.time, turn, ...content, text: truncateMiddle(content.text) }
    entries.push(entry)
    charCount += entry.text.length
    turn = entry.type === 'turn/end' ? undefined : entry.turn
  }
  return { header: toSessionHeader(header), settings, entries, nextSeq, eventCount: events.length }
}

export function createRawPage({ events }: Log, fromSeq: number, limit: number): Result<'log.raw'> {
  const lines: string[] = []
  let charCount = 0
  for (const { seq, time, type, data } of events.slice(fromSeq, fromSeq + limit)) {
    const line = JSON.stringify({ i: seq, seq, time, type, data })
    lines.push(line)
    if ((charCount += line.length) >= MAX_PAGE_CHARS) break
  }
  return { lines, eventCount: events.length }
}
