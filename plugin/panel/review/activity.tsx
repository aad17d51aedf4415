import type { TaskDetail } from '../../../shared/panel.ts'
import { ErrorMessage, Section } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { useQuery } from '../daemon-client.ts'
import { useMessages } from '../i18n/index.ts'

const EVENT_COUNT = 30
const POLL_INTERVAL_MS = 1000
const SHOWN_TYPES = ['assistant/message', 'tool/call', 'tool/result']

/** The latest events of a running task, newest first. */
export function Activity({ task: { sessionId, startedAt = 0 } }: { task: TaskDetail }) {
  const { review: messages, locale } = useMessages()
  const { value, problem } = useQuery(
    'activity',
    { sessionId, n: EVENT_COUNT },
    { intervalMs: POLL_INTERVAL_MS },
  )
  const events = (value?.events ?? []).filter(
    ({ time, type }) => time >= startedAt && SHOWN_TYPES.includes(type),
  )
  return (
    <Section title={messages.activity}>
      <ErrorMessage problem={problem} />
      {events.length === 0 && <p className="sc-muted">{messages.noActivity}</p>}
      <ol className="sc-lines">
        {events.toReversed().map(({ seq, time, type, text }) => (
          <li key={seq}>
            <time className="sc-muted">{new Date(time).toLocaleTimeString(locale, { hour12: false })}</time>
            {type === 'assistant/message' ? (
              <span className="sc-grow">{escapeControlCharacters(text)}</span>
            ) : (
              <code className={type === 'tool/result' ? 'sc-grow sc-muted sc-clamped' : 'sc-grow sc-clamped'}>
                {escapeControlCharacters(text.trimEnd())}
              </code>
            )}
          </li>
        ))}
      </ol>
    </Section>
  )
}
