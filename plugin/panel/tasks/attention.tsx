import { useState } from 'react'
import type { Outage, Status } from '../../../shared/panel.ts'
import { Section } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { useMessages } from '../i18n/index.ts'
import { TaskPages } from './task-pages.tsx'

const PAGE_SIZE = 10
const FAILURE_PERIOD_MS = 7 * 86_400_000

export function OutageNotice({ outage: { provider, error, since, nextProbeAt } }: { outage: Outage }) {
  const { attention: messages, formatDuration, formatTime } = useMessages()
  return (
    <p className="sc-notice sc-warning">
      <strong>{messages.outage(provider, formatTime(since))}</strong>{' '}
      {nextProbeAt !== undefined && messages.nextProbe(formatDuration(nextProbeAt - Date.now()))}
      <br />
      {escapeControlCharacters(error)}
    </p>
  )
}

/** The reasons why tasks cannot run. */
export function Availability({ status: { hostProblem, outages } }: { status: Status }) {
  const messages = useMessages()
  return (
    <>
      {hostProblem && <p className="sc-notice sc-error">{messages.hostUnavailable(hostProblem)}</p>}
      {outages.map((outage) => (
        <OutageNotice key={outage.provider} outage={outage} />
      ))}
    </>
  )
}

export function Attention() {
  const { attention: messages } = useMessages()
  const [since] = useState(() => Date.now() - FAILURE_PERIOD_MS)
  return (
    <>
      <Section title={messages.unapplied}>
        <TaskPages
          filter={{ changesState: 'pending', needsAction: true }}
          pageSize={PAGE_SIZE}
          emptyText={messages.noUnapplied}
        />
      </Section>
      <Section title={messages.failures}>
        <TaskPages
          filter={{ status: 'error', since, needsAction: true }}
          pageSize={PAGE_SIZE}
          emptyText={messages.noFailures}
        />
      </Section>
    </>
  )
}
