import { useEffect, useMemo, useState } from 'react'
import { CHANGES_STATES, TASK_STATUSES, type TaskFilter } from '../../../shared/panel.ts'
import { Button } from '../components.tsx'
import { useDaemon } from '../daemon-client.ts'
import { buildRoute, useEnvironment } from '../environment.tsx'
import { useMessages } from '../i18n/index.ts'
import { TaskPages } from './task-pages.tsx'

const PAGE_SIZE = 50
const TYPING_DELAY_MS = 200
const DAY_MS = 86_400_000
const PERIOD_DAYS = ['1', '7', '30']

function useDebouncedValue(value: string): string {
  const [debouncedValue, setDebouncedValue] = useState(value)
  useEffect(() => {
    const timer = setTimeout(() => setDebouncedValue(value), TYPING_DELAY_MS)
    return () => clearTimeout(timer)
  }, [value])
  return debouncedValue
}

/** The filters are in the route's `query`, so that they survive a reload and the Back button. */
export function TaskList({ query }: { query: URLSearchParams }) {
  const messages = useMessages()
  const { filters } = messages
  const { navigate } = useEnvironment()
  const { queue } = useDaemon().counters
  const getValue = (name: string) => query.get(name) ?? ''
  const setValue = (name: string, value: string) =>
    navigate(buildRoute('/tasks', { ...Object.fromEntries(query), [name]: value }), { replace: true })
  const bindField = (name: string, label: string) => ({
    'aria-label': label,
    value: getValue(name),
    onChange: ({ target }: { target: { value: string } }) => setValue(name, target.value),
  })

  const dayCount = Number(PERIOD_DAYS.find((days) => days === getValue('days')) ?? 0)
  const filter: TaskFilter = {
    status: TASK_STATUSES.find((status) => status === getValue('status')),
    changesState: CHANGES_STATES.find((state) => state === getValue('changes')),
    text: useDebouncedValue(getValue('text')).trim() || undefined,
    cwd: useDebouncedValue(getValue('cwd')).trim() || undefined,
    since: useMemo(() => (dayCount ? Date.now() - dayCount * DAY_MS : undefined), [dayCount]),
  }
  const isFiltered = Object.values(filter).some(Boolean)
  return (
    <>
      <search className="sc-row sc-filters">
        <input type="search" placeholder={filters.text} {...bindField('text', filters.text)} />
        <input type="text" placeholder={filters.cwd} {...bindField('cwd', filters.cwd)} />
        <select {...bindField('changes', filters.changes)}>
          <option value="">{filters.anyChanges}</option>
          {CHANGES_STATES.map((state) => (
            <option key={state} value={state}>
              {messages.changesState[state]}
            </option>
          ))}
        </select>
        <select {...bindField('days', filters.period)}>
          <option value="">{filters.anyTime}</option>
          {PERIOD_DAYS.map((days) => (
            <option key={days} value={days}>
              {filters.lastDays(Number(days))}
            </option>
          ))}
        </select>
      </search>
      <div className="sc-row">
        {[undefined, ...TASK_STATUSES].map((status) => (
          <Button
            key={status ?? 'all'}
            aria-pressed={status === filter.status}
            onClick={() => setValue('status', status ?? '')}
          >
            {status ? messages.status[status] : messages.all}
            {status && <span className="sc-muted"> {messages.formatCount(queue[status])}</span>}
          </Button>
        ))}
      </div>
      <TaskPages
        filter={filter}
        pageSize={PAGE_SIZE}
        emptyText={isFiltered ? messages.noMatch : messages.noTasks}
      />
    </>
  )
}
