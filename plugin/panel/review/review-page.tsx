import { useEffect, useRef } from 'react'
import type { OpenPrompt, TaskDetail } from '../../../shared/panel.ts'
import { Button, CopyButton, DescriptionList, ErrorMessage, Section, TextBlock } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { useQuery, useScope } from '../daemon-client.ts'
import { DiffView } from '../diff/diff-view.tsx'
import { useEnvironment } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'
import { Prompts } from '../prompts.tsx'
import { OutageNotice } from '../tasks/attention.tsx'
import { getDurationMs, isFinished, PlanLink, TaskLinks, TaskState } from '../tasks/task-table.tsx'
import { Actions } from './actions.tsx'
import { Activity } from './activity.tsx'
import { Candidates } from './candidates.tsx'
import { EvidenceSections } from './evidence.tsx'
import { FollowUp } from './follow-up.tsx'
import { Markdown } from './markdown.tsx'

/** The last line of an answer, if it is the summary that the page shows separately. */
const SUMMARY_LINE = /(^|\n)\{"changes":[^\n]*\}\s*$/

export function ReviewPage({ taskId, prompts }: { taskId: string; prompts: OpenPrompt[] }) {
  const { value: task, problem } = useQuery('task', { taskId })
  if (!task) return <ErrorMessage problem={problem} />
  return <Review task={task} prompts={prompts.filter((prompt) => prompt.taskId === task.taskId)} />
}

function Review({ task, prompts }: { task: TaskDetail; prompts: OpenPrompt[] }) {
  const messages = useMessages()
  const canRun = useScope('run')
  const { taskId, evidence, error, outage, earlierUnapplied } = task
  const hasFinished = isFinished(task)
  const diffElement = useRef<HTMLDivElement>(null)
  const goToDiff = () => {
    diffElement.current?.focus({ preventScroll: true })
    diffElement.current?.scrollIntoView()
  }
  return (
    <>
      <div className="sc-row">
        <Title text={escapeControlCharacters(task.title)} />
        <TaskState task={task} />
        {Boolean(evidence?.files?.length) && (
          <span className="sc-end">
            <Button onClick={goToDiff}>{messages.review.goToDiff}</Button>
          </span>
        )}
      </div>
      {canRun && <Actions task={task} />}
      <Prompts prompts={prompts} />
      {outage && <OutageNotice outage={outage} />}
      {error && <p className="sc-notice sc-error">{escapeControlCharacters(error)}</p>}
      {evidence?.warnings.map((warning) => (
        <p key={warning} className="sc-notice sc-warning">
          {escapeControlCharacters(warning)}
        </p>
      ))}
      {earlierUnapplied.length > 0 && (
        <p className="sc-notice sc-warning">
          {messages.actions.includesEarlier(earlierUnapplied.length)} <TaskLinks taskIds={earlierUnapplied} />
        </p>
      )}
      <div className="sc-columns">
        <div className="sc-stack">
          {/* The key refetches the answer when the task finishes. */}
          <Conversation key={String(hasFinished)} task={task} />
          {task.status === 'running' && <Activity task={task} />}
          {canRun && task.changesState !== 'discarded' && <FollowUp sessionId={task.sessionId} />}
        </div>
        <div className="sc-stack">
          {evidence && <EvidenceSections evidence={evidence} />}
          <Details task={task} />
        </div>
      </div>
      {task.candidates.length > 0 && <Candidates candidates={task.candidates} />}
      {evidence?.files === null && <p className="sc-empty">{messages.evidence.notMeasured}</p>}
      {evidence?.files && (
        <div ref={diffElement} tabIndex={-1}>
          <DiffView taskId={taskId} />
        </div>
      )}
    </>
  )
}

/** Receives the focus after a navigation, and sets the document title. */
function Title({ text }: { text: string }) {
  const { isEmbedded } = useEnvironment()
  const heading = useRef<HTMLHeadingElement>(null)
  useEffect(() => {
    heading.current?.focus()
    if (isEmbedded) return
    const previousTitle = document.title
    document.title = text
    return () => void (document.title = previousTitle)
  }, [isEmbedded, text])
  return (
    <h1 ref={heading} tabIndex={-1}>
      {text}
    </h1>
  )
}

function Conversation({ task: { taskId, summary, output } }: { task: TaskDetail }) {
  const { review: messages } = useMessages()
  const { value: texts, problem } = useQuery('texts', { taskId }, { isImmutable: true })
  if (!texts) return <ErrorMessage problem={problem} />
  const answer = summary ? texts.answer.replace(SUMMARY_LINE, '') : texts.answer
  return (
    <>
      <Section title={messages.request}>
        <TextBlock text={texts.request} isProse />
        {texts.context && <h3>{messages.context}</h3>}
        {texts.context && <TextBlock text={texts.context} isProse />}
      </Section>
      {(answer.trim() !== '' || summary) && (
        <Section title={messages.answer}>
          <Markdown text={answer} />
          <DescriptionList
            items={[
              [messages.changes, summary?.changes],
              [messages.verification, summary?.verification],
              [messages.leftovers, summary?.leftovers],
            ]}
          />
        </Section>
      )}
      {output !== undefined && (
        <Section title={messages.output}>
          <TextBlock text={JSON.stringify(output, null, 2)} />
        </Section>
      )}
    </>
  )
}

function Details({ task }: { task: TaskDetail }) {
  const messages = useMessages()
  const { review, columns } = messages
  const durationMs = getDurationMs(task)
  const { taskId, phase, dependsOn, candidateOf, retriedAs } = task
  const phases: Record<string, string | undefined> = review.phases
  return (
    <Section title={review.details}>
      <CopyButton text={taskId} />
      <DescriptionList
        items={[
          [review.phase, phase && (phases[phase] ?? phase)],
          [review.waitingFor, task.waitingFor],
          task.repository ? [review.repository, task.repository] : [review.directory, task.cwd],
          [messages.nodes.name, task.node],
          [columns.submitted, `${messages.formatTime(task.createdAt)} · ${task.caller}`],
          [columns.duration, durationMs !== undefined && messages.formatDuration(durationMs)],
          [messages.serverFields.model, task.model],
          [columns.tokens, task.tokens?.toLocaleString(messages.locale)],
          [messages.plan.dependsOn, dependsOn?.length && <TaskLinks key="ids" taskIds={dependsOn} />],
          [
            messages.plan.title,
            (task.hasDependents || dependsOn?.length) && <PlanLink key="plan" task={task} />,
          ],
          [review.candidateOf, candidateOf && <TaskLinks key="parent" taskIds={[candidateOf]} />],
          [review.retriedAs, retriedAs && <TaskLinks key="retry" taskIds={[retriedAs]} />],
        ]}
      />
    </Section>
  )
}
