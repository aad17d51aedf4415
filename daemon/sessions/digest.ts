import type { Ending, LogEntry } from '../../shared/sessions.ts'
import { parseSummary, type Summary } from '../utils/summary.ts'
import { truncateStart } from '../utils/text.ts'

const LAST_TEXT_CHARS = 4000

/** Summary of a log's state, updated during indexing so that a status query reads no entries. */
export interface Digest {
  /** The last turn that started. */
  started?: { turn: number; startedSeq: number; time: number }
  /** The last turn that ended. */
  ended?: { turn: number; ending: Ending; time: number }
  /** Parsed from the last turn that started. */
  summary?: Summary
  lastText?: string
  lastTool?: string
  lastEventTime?: number
}

export function updateDigest(previousDigest: Digest, entries: LogEntry[]): Digest {
  const digest = { ...previousDigest }
  for (const { type, seq, time, turn = 0, text, name, ending } of entries) {
    digest.lastEventTime = time
    if (type === 'turn/start') {
      digest.started = { turn, startedSeq: seq, time }
      digest.summary = undefined
    } else if (type === 'turn/end' && ending) {
      digest.ended = { turn, ending, time }
    } else if (type === 'tool/call') {
      digest.lastTool = name
    } else if (type === 'assistant/message' && text.trim()) {
      digest.lastText = truncateStart(text, LAST_TEXT_CHARS)
      digest.summary = parseSummary(text) ?? digest.summary
    }
  }
  return digest
}

/** Returns the turn without a `turn/end` event: it is running, or dsh exited during it. */
export function findOpenTurn({ started, ended }: Digest): Digest['started'] {
  return started && started.turn > (ended?.turn ?? 0) ? started : undefined
}
