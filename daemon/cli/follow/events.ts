import { formatCount } from '../../utils/text.ts'
import { tryParseJson } from '../../utils/normalise.ts'
import type { LogEvent } from '../client/tool-results.ts'
import type { DaemonClient } from '../client/daemon-client.ts'
import { indentText, toSingleLine, applyStyle, type Text } from '../output.ts'

const PAGE_SIZE = 200
const PREVIEW_LINES = 3
/** Tool arguments that best summarize a call, in priority order. */
const SUMMARY_ARGUMENTS = ['command', 'file_path', 'path', 'pattern', 'query', 'url', 'description']

/** This resource is updated on every log entry, whereas `activity` updates are throttled. */
export const getLogUri = (sessionId: string) => `dsh://sessions/${encodeURIComponent(sessionId)}/history`

/** Returns a function that reads a session's log: first its last `backlogCount` events, then all new ones. */
export function createLogReader(sidecar: DaemonClient, sessionId: string, backlogCount: number) {
  let sinceSeq: number | undefined
  let limit = backlogCount
  return async (): Promise<LogEvent[]> => {
    const events: LogEvent[] = []
    while (events.length < limit) {
      const pageSize = Math.min(limit - events.length, PAGE_SIZE)
      const page = await sidecar.call('session_tail', {
        sessionId,
        n: pageSize,
        sinceSeq,
        beforeSeq: events[0]?.seq,
      })
      events.unshift(...page.events)
      if (!page.skipped) break
    }
    sinceSeq = events.at(-1)?.seq ?? sinceSeq
    limit = Infinity
    return events
  }
}

export function parseToolArguments(json: string): Record<string, unknown> | undefined {
  const value = tryParseJson(json, '{')
  return typeof value === 'object' ? { ...value } : undefined
}

function summarizeCall({ text, name = '' }: LogEvent): string {
  const json = text.slice(name.length + 1, -1)
  const args = parseToolArguments(json)
  return SUMMARY_ARGUMENTS.map((key) => args?.[key]).find((value) => typeof value === 'string') ?? json
}

/** Formats `event` for the terminal. `truncateLine` limits the width of one line. */
export function describeEvent(event: LogEvent, truncateLine: (line: string) => string): Text {
  const { type, text, name = '', source } = event
  switch (type) {
    case 'user/message':
      return source
        ? applyStyle('dim', truncateLine(`> (${toSingleLine(source)}) ${toSingleLine(text)}`))
        : applyStyle('bold', indentText(text, '> '))
    case 'assistant/message':
      return indentText(text, '│ ')
    case 'tool/call':
      return applyStyle('cyan', truncateLine(`▸ ${toSingleLine(name)} ${toSingleLine(summarizeCall(event))}`))
    case 'tool/result': {
      const lines = text.trim().split('\n')
      const overflowLines =
        lines.length > PREVIEW_LINES ? [`(${formatCount(lines.length - PREVIEW_LINES, 'more line')})`] : []
      const preview = [...lines.slice(0, PREVIEW_LINES), ...overflowLines].map((line) =>
        truncateLine(`    ${toSingleLine(line)}`),
      )
      return applyStyle('dim', preview.join('\n'))
    }
    default:
      return applyStyle('dim', `— ${toSingleLine(text)}`)
  }
}
