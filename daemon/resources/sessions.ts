import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { quoteValue } from '../utils/parse.ts'
import type { ToolContext } from '../tools/define.ts'
import { createNameSchema } from '../tools/fields.ts'
import { sessionList, workspaceList } from '../tools/sessions/lists.ts'
import { readEventsView, sessionHistory } from '../tools/sessions/transcript.ts'
import { readSession, toActivityView, toAgentsView, toSessionRow } from '../tools/sessions/views.ts'
import type { Topic } from './changes.ts'
import { defineResource, delegateToTool, type Resource } from './define.ts'

const listDefaults = { getTopics: (): Topic[] => ['sessions'], isVolatile: true }

const sessionDefaults = {
  input: z.strictObject({ sessionId: createNameSchema() }),
  getTopics: ({ sessionId }: Record<string, string>): Topic[] => [`session:${sessionId}`],
} as const

const progressDefaults = {
  ...sessionDefaults,
  isVolatile: true,
  getTopics: ({ sessionId }: Record<string, string>): Topic[] => [
    `session:${sessionId}`,
    `progress:${sessionId}`,
  ],
} as const

async function readSessionPage({ cursor }: { cursor?: string }, context: ToolContext) {
  const list = await delegateToTool(sessionList, { cursor }, context)
  const { nextCursor } = list
  return {
    ...list,
    next:
      nextCursor && `There are older sessions at dsh://sessions/before/${encodeURIComponent(nextCursor)}.`,
  }
}

export const sessionResources: Resource[] = [
  defineResource({
    ...listDefaults,
    uri: 'dsh://workspaces',
    description: 'The workspaces inside your roots, with their sessions.',
    handler: (_variables, context) => delegateToTool(workspaceList, {}, context),
  }),
  defineResource({
    ...listDefaults,
    uri: 'dsh://workspaces/{id}',
    name: 'workspace',
    description: 'One workspace.',
    input: z.strictObject({ id: createNameSchema() }),
    async handler({ id }, context) {
      const { workspaces } = await delegateToTool(workspaceList, {}, context)
      const match = workspaces.find((workspace) => workspace.id === id)
      if (match) return match
      throw new AppError('not_found', `workspace not found: ${quoteValue(id)}. See dsh://workspaces.`)
    },
  }),
  defineResource({
    uri: 'dsh://agents',
    description: 'Your sessions that have an agent in the pool.',
    getTopics: () => ['sessions'],
    handler: (_variables, context) => toAgentsView(context),
  }),
  defineResource({
    ...listDefaults,
    uri: 'dsh://sessions',
    description: 'Your sessions, newest first.',
    handler: readSessionPage,
  }),
  defineResource({
    ...listDefaults,
    uri: 'dsh://sessions/before/{cursor}',
    name: 'older sessions',
    description: 'The next page of sessions. Pass nextCursor of the last.',
    input: z.strictObject({ cursor: z.string().max(300) }),
    handler: readSessionPage,
  }),
  defineResource({
    ...sessionDefaults,
    uri: 'dsh://sessions/{sessionId}',
    name: 'session',
    description: "A session's directory, title, model and mode.",
    async handler({ sessionId }, context) {
      const { session, staleNote } = await readSession(sessionId, context)
      return { ...toSessionRow(session, context), historyReadable: true, note: staleNote }
    },
  }),
  defineResource({
    ...sessionDefaults,
    uri: 'dsh://sessions/{sessionId}/history',
    name: 'history',
    description: "A session's last 10 messages, tool calls and results.",
    handler: ({ sessionId }, context) => delegateToTool(sessionHistory, { sessionId }, context),
  }),
  defineResource({
    ...sessionDefaults,
    uri: 'dsh://sessions/{sessionId}/history/{before}',
    name: 'earlier history',
    description: 'The 10 rows before an index. Pass the smallest index of the last page.',
    input: sessionDefaults.input.extend({ before: z.int().min(0) }),
    handler: ({ sessionId, before }, context) =>
      delegateToTool(sessionHistory, { sessionId, beforeIndex: before }, context),
  }),
  defineResource({
    ...progressDefaults,
    uri: 'dsh://sessions/{sessionId}/events',
    name: 'events',
    description: "The first page of a session's raw log. It needs dsh to be up.",
    handler: ({ sessionId }, context) => readEventsView(sessionId, undefined, context),
  }),
  defineResource({
    ...progressDefaults,
    uri: 'dsh://sessions/{sessionId}/events/{after}',
    name: 'later events',
    description: 'The raw events after an index. Pass next of the last page.',
    input: sessionDefaults.input.extend({ after: z.int().min(-1) }),
    handler: ({ sessionId, after }, context) => readEventsView(sessionId, after, context),
  }),
  defineResource({
    ...progressDefaults,
    uri: 'dsh://sessions/{sessionId}/activity',
    name: 'activity',
    description: 'Whether a session is working, with its last tool call and text.',
    handler: ({ sessionId }, context) => toActivityView(sessionId, context),
  }),
]
