import type { ChangesState, TaskRow, TaskStatus } from '../../../shared/panel.ts'
import { Badge, TableHeader, type Tone } from '../components.tsx'
import { escapeControlCharacters } from '../control-characters.ts'
import { buildRoute, getTaskRoute, Link } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'

const TONES: Record<TaskStatus | ChangesState, Tone> = {
  queued: 'neutral',
  running: 'active',
  done: 'success',
  error: 'error',
  cancelled: 'neutral',
  pending: 'warning',
  applied: 'active',
  reverted: 'neutral',
  discarded: 'neutral',
}

export const shortenId = (taskId: string) => taskId.slice(0, 8)
export const isFinished = ({ status }: Pick<TaskRow, 'status'>) => status !== 'queued' && status !== 'running'
export const getDurationMs = ({ startedAt, finishedAt = Date.now() }: TaskRow) =>
  startedAt === undefined ? undefined : finishedAt - startedAt

export function TaskState({ task }: { task: TaskRow }) {
  const messages = useMessages()
  const { status, cancelRequested, changesState } = task
  return (
    <span className="sc-badges">
      <Badge tone={TONES[status]}>{cancelRequested ? messages.cancelling : messages.status[status]}</Badge>
      {changesState && <Badge tone={TONES[changesState]}>{messages.changesState[changesState]}</Badge>}
      {task.retriedAs && <Badge tone="neutral">{messages.retried}</Badge>}
    </span>
  )
}

export function TaskLinks({ taskIds }: { taskIds: string[] }) {
  return (
    <span className="sc-badges">
      {taskIds.map((taskId) => (
        <Link key={taskId} to={getTaskRoute(taskId)}>
          <code>{shortenId(taskId)}</code>
        </Link>
      ))}
    </span>
  )
}

export function PlanLink({ task: { taskId, candidateOf } }: { task: TaskRow }) {
  return <Link to={`/plans/${candidateOf ?? taskId}`}>{useMessages().plan.link}</Link>
}

/** `tasks` are oldest first, as `task_list` returns them. The table shows the newest first. */
export function TaskTable({ tasks }: { tasks: TaskRow[] }) {
  const { columns } = useMessages()
  return (
    <table className="sc-table sc-tasks">
      <TableHeader
        columns={[columns.task, columns.state, columns.submitted, columns.duration, columns.tokens]}
      />
      <tbody>
        {tasks.toReversed().map((task) => (
          <TaskTableRow key={task.taskId} task={task} />
        ))}
      </tbody>
    </table>
  )
}

function TaskTableRow({ task }: { task: TaskRow }) {
  const messages = useMessages()
  const { taskId, title, caller, cwd, createdAt, tokens, error } = task
  const durationMs = getDurationMs(task)
  const location = task.repository ?? cwd
  return (
    <tr>
      <td>
        <Link to={getTaskRoute(taskId)} className="sc-title">
          {escapeControlCharacters(title)}
        </Link>
        <div className="sc-muted sc-badges">
          <code>{shortenId(taskId)}</code>
          <Link to={buildRoute('/tasks', { cwd })} title={location} className="sc-muted">
            {escapeControlCharacters(location.split('/').at(-1) || location)}
          </Link>
          <span>{caller}</span>
          {task.candidateOf && <span>{messages.candidates.label}</span>}
          {Boolean(task.dependsOn?.length) && <PlanLink task={task} />}
        </div>
        {error && <div className="sc-muted">{escapeControlCharacters(error)}</div>}
      </td>
      <td>
        <TaskState task={task} />
      </td>
      <td title={messages.formatTime(createdAt)}>
        {messages.ago(messages.formatDuration(Date.now() - createdAt))}
      </td>
      <td data-label={messages.columns.duration}>
        {durationMs !== undefined && messages.formatDuration(durationMs)}
      </td>
      <td data-label={messages.columns.tokens}>{tokens !== undefined && messages.formatCount(tokens)}</td>
    </tr>
  )
}
