import { useState } from 'react'
import type { Candidate } from '../../../shared/panel.ts'
import { Badge, Button, DescriptionList, Section } from '../components.tsx'
import { DiffView } from '../diff/diff-view.tsx'
import { getTaskRoute, Link } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'
import { getDurationMs, isFinished, TaskState } from '../tasks/task-table.tsx'
import { VerifyBadge } from './evidence.tsx'

export function Candidates({ candidates }: { candidates: Candidate[] }) {
  const { candidates: messages } = useMessages()
  const [showsDiffs, setShowsDiffs] = useState(false)
  const toggle = (
    <span className="sc-end">
      <Button aria-pressed={showsDiffs} onClick={() => setShowsDiffs(!showsDiffs)}>
        {messages.compare}
      </Button>
    </span>
  )
  return (
    <Section title={messages.title} aside={toggle}>
      <ol className="sc-side-by-side">
        {candidates.map((candidate, index) => (
          <li key={candidate.taskId} className="sc-card" aria-current={candidate.best}>
            <CandidateSummary candidate={candidate} name={messages.name(index + 1)} />
            {showsDiffs && isFinished(candidate) && <DiffView taskId={candidate.taskId} isCompact />}
          </li>
        ))}
      </ol>
    </Section>
  )
}

function CandidateSummary({ candidate, name }: { candidate: Candidate; name: string }) {
  const messages = useMessages()
  const { taskId, best, tampering, passed, diffLines, tokens } = candidate
  const durationMs = getDurationMs(candidate)
  return (
    <>
      <div className="sc-row">
        <Link to={getTaskRoute(taskId)}>{name}</Link>
        {best && <Badge tone="active">{messages.candidates.best}</Badge>}
        <TaskState task={candidate} />
        {tampering && <Badge tone="warning">{messages.candidates.tampering}</Badge>}
      </div>
      <DescriptionList
        items={[
          [messages.evidence.verify, passed !== undefined && <VerifyBadge key="verify" passed={passed} />],
          [messages.candidates.diffLines, diffLines?.toLocaleString(messages.locale)],
          [messages.columns.duration, durationMs !== undefined && messages.formatDuration(durationMs)],
          [messages.columns.tokens, tokens?.toLocaleString(messages.locale)],
          [messages.review.changes, candidate.changes],
        ]}
      />
    </>
  )
}
