import type { TaskRow } from '../../../shared/panel.ts'
import { ErrorMessage, Section } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { useQuery } from '../daemon-client.ts'
import { getTaskRoute, Link } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'
import { shortenId, TaskState } from './task-table.tsx'

/** Puts each step in the stage after that of its last dependency. `steps` must be in submission order. */
function groupIntoStages(steps: TaskRow[]): TaskRow[][] {
  const stages: TaskRow[][] = []
  const stageIndexes = new Map<string, number>()
  for (const step of steps) {
    const index = Math.max(-1, ...(step.dependsOn ?? []).map((id) => stageIndexes.get(id) ?? -1)) + 1
    stageIndexes.set(step.taskId, index)
    stages[index] ??= []
    stages[index].push(step)
  }
  return stages
}

/** The plan that `taskId` is a step of. */
export function Plan({ taskId }: { taskId: string }) {
  const { plan: messages } = useMessages()
  const { value, problem } = useQuery('plan', { taskId })
  if (!value) return <ErrorMessage problem={problem} />
  // A retry replaces a step.
  const steps = value.steps.filter((step) => !step.retriedAs || step.taskId === taskId)
  const titles = new Map(value.steps.map((step) => [step.taskId, escapeControlCharacters(step.title)]))
  const renderLink = (id: string) => (
    <Link key={id} to={getTaskRoute(id)}>
      {titles.get(id) ?? shortenId(id)}
    </Link>
  )
  return (
    <>
      <div className="sc-row">
        <h1>{messages.title}</h1>
        <span className="sc-muted">
          {messages.progress(steps.filter(({ status }) => status === 'done').length, steps.length)}
        </span>
      </div>
      {groupIntoStages(steps).map((stage, index) => (
        <Section key={index} title={messages.stage(index + 1)}>
          <ul className="sc-side-by-side sc-stage">
            {stage.map(({ dependsOn = [], ...step }) => (
              <li key={step.taskId} className="sc-card" aria-current={step.taskId === taskId}>
                <h3>{renderLink(step.taskId)}</h3>
                <TaskState task={step} />
                {step.error && <p className="sc-muted">{escapeControlCharacters(step.error)}</p>}
                {dependsOn.length > 0 && (
                  <p className="sc-muted sc-badges">
                    {messages.dependsOn} {dependsOn.map(renderLink)}
                  </p>
                )}
              </li>
            ))}
          </ul>
        </Section>
      ))}
    </>
  )
}
