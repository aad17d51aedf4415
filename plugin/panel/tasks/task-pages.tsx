import { useState } from 'react'
import type { TaskFilter } from '../../../shared/panel.ts'
import { Button, ErrorMessage } from '../components.tsx'
import { useQuery } from '../daemon-client.ts'
import { useMessages } from '../i18n/index.ts'
import { TaskTable } from './task-table.tsx'

interface TaskPagesProps {
  filter: TaskFilter
  pageSize: number
  emptyText: string
}

/** Fetches one page at a time, so its cost does not depend on the number of tasks. */
export function TaskPages({ filter, pageSize, emptyText }: TaskPagesProps) {
  const messages = useMessages()
  const filterJson = JSON.stringify(filter)
  /** `cursors` has the `before` argument of each page from the second to the current one. */
  const [paging, setPaging] = useState({ filterJson, cursors: [] as number[] })
  const cursors = paging.filterJson === filterJson ? paging.cursors : []
  const { value, problem } = useQuery('tasks', { ...filter, limit: pageSize, before: cursors.at(-1) })
  const { tasks, nextBefore } = value ?? {}
  const hasOlder = nextBefore !== undefined && nextBefore !== cursors.at(-1)
  return (
    <>
      <ErrorMessage problem={problem} />
      {tasks && (tasks.length > 0 ? <TaskTable tasks={tasks} /> : <p className="sc-empty">{emptyText}</p>)}
      {(cursors.length > 0 || hasOlder) && (
        <div className="sc-row">
          <span className="sc-muted sc-grow">{messages.page(cursors.length + 1)}</span>
          <Button
            disabled={cursors.length === 0}
            onClick={() => setPaging({ filterJson, cursors: cursors.slice(0, -1) })}
          >
            {messages.newer}
          </Button>
          <Button
            disabled={!hasOlder}
            onClick={() => hasOlder && setPaging({ filterJson, cursors: [...cursors, nextBefore] })}
          >
            {messages.older}
          </Button>
        </div>
      )}
    </>
  )
}
