// Searches the stored tasks.
import { canSee, getVisibility, type Caller } from '../auth/caller.ts'
import { yieldIfBusy } from '../utils/event-loop.ts'
import type { Store } from '../database/store.ts'
import type { TaskQuery, TaskRepository } from './repository.ts'
import { isFinished, type Task } from './task.ts'

const SCAN_PAGE_SIZE = 200

export interface TaskFilter extends Omit<TaskQuery, 'owner'> {
  /** Every word must occur in the task's id, title, text or summary. */
  text?: string
  /** A `seq`. Only earlier tasks are listed. */
  before?: number
  limit: number
}

interface TaskSources {
  repository: TaskRepository
  store: Store
}

const foldText = (text: string) => text.normalize('NFKC').toLowerCase()

function buildSearchText(repository: TaskRepository, { id, title }: Task): string {
  const request = repository.readText(id, 'submission')?.arguments.task ?? repository.readText(id, 'message')
  const summary = Object.values(repository.readText(id, 'record')?.summary ?? {})
  return foldText([id, title, request, ...summary].join(' '))
}

/** Call inside the transaction that finishes `task`. */
export function storeSearchText(repository: TaskRepository, task: Task): void {
  repository.writeSearchText(task.seq, buildSearchText(repository, task))
}

/** The texts may be encrypted, so SQL cannot match them. Those that are missing are stored for the next search. */
async function* findMatches(
  { repository, store }: TaskSources,
  query: TaskQuery,
  before: number,
  words: string[],
) {
  const isMatch = (text: string) => words.every((word) => text.includes(word))
  for (let cursor: number | undefined = before; cursor !== undefined;) {
    const page = repository.listSearchPage(query, cursor, SCAN_PAGE_SIZE)
    for (const { seq, text: storedText } of page) {
      const task = storedText === null || isMatch(storedText) ? repository.findBySeq(seq) : undefined
      if (!task) continue
      const text = storedText ?? buildSearchText(repository, task)
      if (storedText === null && isFinished(task))
        store.write(() => repository.writeSearchText(seq, text)).catch(() => {})
      if (isMatch(text)) yield task
      await yieldIfBusy()
    }
    await yieldIfBusy()
    cursor = page[SCAN_PAGE_SIZE - 1]?.seq
  }
}

function* listTasks(repository: TaskRepository, query: TaskQuery, before: number, pageSize: number) {
  for (let cursor: number | undefined = before; cursor !== undefined;) {
    const page = repository.listPage(query, cursor, pageSize)
    yield* page
    cursor = page[pageSize - 1]?.seq
  }
}

/** Returns the newest `limit` matching tasks that `caller` can see, oldest first. */
export async function searchTasks(
  sources: TaskSources,
  caller: Caller,
  { limit, before = Number.MAX_SAFE_INTEGER, text, ...filter }: TaskFilter,
): Promise<{ tasks: Task[]; hasMore: boolean }> {
  const query = { ...filter, owner: getVisibility(caller).owner }
  const matches =
    text === undefined
      ? listTasks(sources.repository, query, before, limit + 1)
      : findMatches(sources, query, before, foldText(text).trim().split(/\s+/))
  const tasks: Task[] = []
  for await (const task of matches) if (canSee(caller, task) && tasks.push(task) > limit) break
  return { tasks: tasks.slice(0, limit).reverse(), hasMore: tasks.length > limit }
}
