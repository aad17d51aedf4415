import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { tryParseJson } from '../utils/parse.ts'
import type { Task } from '../tasks/task.ts'
import type { SessionView } from '../sessions/view.ts'
import type { ToolContext } from '../tools/define.ts'
import { GUIDE_SECTIONS } from '../tools/guide.ts'
import { getTaskUri } from '../tools/tasks/views.ts'
import { describeResource, isTemplate, resources } from './index.ts'

/**
 * Maximum number of tasks, and of sessions, on the first page. Each further page doubles it up to
 * `MAX_PAGE_SIZE`, because clients read a limited number of pages: 64 in the TypeScript SDK.
 */
export const FIRST_PAGE_SIZE = 100
const MAX_PAGE_SIZE = 6400
const MAX_COMPLETIONS = 30
/** Completion searches this many of the newest ids. */
const MAX_CANDIDATES = 1000

/** The position in the task list and in the session list. The field of an exhausted list is absent. */
const Cursor = z.object({
  pageSize: z.int().min(1).max(MAX_PAGE_SIZE),
  tasks: z.int().optional(),
  sessions: z.object({ createdAt: z.number(), sessionId: z.string() }).optional(),
})

const createEntry = (uri: string, name: string, title?: string) => ({
  uri,
  name,
  title,
  mimeType: 'application/json',
})

/** The first page has every resource except the older tasks and sessions. */
export const listResources = {
  name: 'resources/list',
  scope: 'read' as const,
  input: z.object({ cursor: z.string().max(1000).optional() }),
  async handler({ cursor: encodedCursor }: { cursor?: string }, context: ToolContext) {
    const { tasks, sessions, caller } = context
    const cursor = encodedCursor === undefined ? undefined : decodeCursor(encodedCursor)
    const pageSize = cursor?.pageSize ?? FIRST_PAGE_SIZE
    const taskPage =
      !cursor || cursor.tasks
        ? await tasks.list(caller, { limit: pageSize, before: cursor?.tasks })
        : { tasks: [], hasMore: false }
    const sessionRows =
      !cursor || cursor.sessions
        ? (await sessions.list(caller, { limit: pageSize + 1, after: cursor?.sessions })).sessions
        : []
    const nextPosition = Cursor.parse({
      pageSize: Math.min(2 * pageSize, MAX_PAGE_SIZE),
      tasks: taskPage.hasMore ? taskPage.tasks[0]?.seq : undefined,
      sessions: sessionRows.length > pageSize ? sessionRows[pageSize - 1] : undefined,
    })
    return {
      resources: [
        ...(cursor ? [] : await listFirstPageEntries(context)),
        ...taskPage.tasks.toReversed().map(toTaskEntry),
        ...sessionRows.slice(0, pageSize).flatMap((session) => toSessionEntries(session, context)),
      ],
      nextCursor:
        nextPosition.tasks || nextPosition.sessions
          ? Buffer.from(JSON.stringify(nextPosition)).toString('base64url')
          : undefined,
    }
  },
}

function decodeCursor(encodedCursor: string) {
  const cursor = tryParseJson(Cursor, Buffer.from(encodedCursor, 'base64url').toString())
  if (cursor) return cursor
  throw new AppError(
    'invalid_input',
    'Invalid cursor. Pass nextCursor from resources/list unchanged, or omit cursor for the first page.',
  )
}

async function listFirstPageEntries(context: ToolContext) {
  const [providers, workspaces] = await Promise.all([listProviders(context), listWorkspaces(context)])
  return [
    ...resources
      .filter((resource) => !isTemplate(resource))
      .map((resource) => ({ uri: resource.uri, ...describeResource(resource) })),
    ...providers.map(({ id, name }) =>
      createEntry(`dsh://models/${encodeURIComponent(id)}`, `provider ${id}`, name),
    ),
    ...workspaces.map(({ id, path }) =>
      createEntry(`dsh://workspaces/${encodeURIComponent(id)}`, `workspace ${id}`, path),
    ),
  ]
}

const listProviders = async ({ catalogs }: ToolContext) => (await catalogs.getCurrent())?.providers ?? []
const listWorkspaces = async ({ sessions, caller }: ToolContext) =>
  (await sessions.listWorkspaces(caller)).workspaces ?? []

const toTaskEntry = (task: Task) => createEntry(getTaskUri(task), `task ${task.id}`, task.title)

function toSessionEntries({ sessionId, title }: SessionView, { liveSessions }: ToolContext) {
  const uri = `dsh://sessions/${encodeURIComponent(sessionId)}`
  const subresources = liveSessions.get(sessionId) ? ['history', 'events', 'activity'] : []
  return [
    createEntry(uri, `session ${sessionId}`, title),
    ...subresources.map((name) => createEntry(`${uri}/${name}`, `${name} of ${sessionId}`)),
  ]
}

const completionSources = new Map<string, (context: ToolContext) => readonly string[] | Promise<string[]>>([
  ['section', () => GUIDE_SECTIONS],
  ['cwd', ({ caller }) => caller.roots],
  ['provider', async (context) => (await listProviders(context)).map(({ id }) => id)],
  ['id', async (context) => (await listWorkspaces(context)).map(({ id }) => id)],
  [
    'taskId',
    async ({ tasks, caller }) =>
      (await tasks.list(caller, { limit: MAX_CANDIDATES })).tasks.map(({ id }) => id).reverse(),
  ],
  [
    'sessionId',
    async ({ sessions, caller }) =>
      (await sessions.list(caller, { limit: MAX_CANDIDATES })).sessions.map(({ sessionId }) => sessionId),
  ],
])

/** Completes a URI variable or a prompt argument, newest first. */
export const completeArgument = {
  name: 'completion/complete',
  scope: 'read' as const,
  input: z.object({ name: z.string(), value: z.string().default('') }),
  async handler({ name, value }: { name: string; value: string }, context: ToolContext) {
    const prefix = value.toLowerCase()
    const candidates = (await completionSources.get(name)?.(context)) ?? []
    const matches = candidates.filter((candidate) => candidate.toLowerCase().startsWith(prefix))
    return { values: matches.slice(0, MAX_COMPLETIONS), hasMore: matches.length > MAX_COMPLETIONS }
  },
}
