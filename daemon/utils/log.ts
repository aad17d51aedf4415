import { fstatSync } from 'node:fs'
import { isatty } from 'node:tty'
import { levels, pino, type Logger } from 'pino'

export type { Logger }

/** syslog's priorities, by pino's level. */
const PRIORITIES: Record<string, number> = { 20: 7, 30: 6, 40: 4, 50: 3, 60: 2 }

/** journald adds its own timestamp, and reads the priority from a prefix. Each line starts with `{"level":NN`. */
const JOURNAL_FORMAT = {
  timestamp: false,
  hooks: { streamWrite: (line: string) => `<${PRIORITIES[line.slice(9, 11)] ?? 6}>${line}` },
}

function formatTerminalLine(line: string): string {
  const { time, level, msg = '', ...fields } = JSON.parse(line)
  const parts = [
    new Date(time).toTimeString().slice(0, 8),
    `${levels.labels[level]}:`,
    msg,
    ...Object.entries(fields).map(([key, value]) => `${key}=${JSON.stringify(value)}`),
  ]
  return `${parts.join(' ').replace(/[\p{Cc}\p{Bidi_Control}]/gu, ' ')}\n`
}

function isStderrJournald(): boolean {
  const { dev, ino } = fstatSync(2)
  return process.env.JOURNAL_STREAM === `${dev}:${ino}`
}

/** Logs JSON lines to stderr, or plain text if it is a terminal. Never log a task's text or a token. */
export function createLogger(level: string): Logger {
  const stderr = pino.destination({ dest: 2, sync: true })
  // A full disk or a closed pipe must not stop the daemon.
  stderr.on('error', () => {})
  return pino(
    {
      level,
      base: undefined,
      ...(isStderrJournald() && JOURNAL_FORMAT),
      ...(isatty(2) && { hooks: { streamWrite: formatTerminalLine } }),
      redact: ['req.headers.authorization', 'req.headers.cookie'],
    },
    stderr,
  )
}
