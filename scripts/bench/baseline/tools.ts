import { randomUUID } from 'node:crypto'
import { z } from 'zod'
import { requireService } from '../../../plugin/dsh/access.ts'
import type { Agent, Context } from '../../../plugin/dsh/api.ts'
import type { Event } from '../../../plugin/dsh/events.ts'
import { extractText, createUserMessage } from '../../../plugin/dsh/messages.ts'

/** Methods of the pinned dsh that the plugin's API types omit. */
interface Persistence {
  list(): Promise<{ id: string; createdAt: number; cwd?: string }[]>
  readFrom(id: string, seq: number): Promise<{ events: Event[] }>
  /** Like `readFrom`, but uses dsh's cache of the last five logs. */
  inspect(id: string): Promise<{ events: Event[] }>
}
type WaitableAgent = Agent & { whenIdle(): Promise<void> }

const PAGE_SIZE = 200

const defineTool = <Shape extends z.ZodRawShape>(
  input: Shape,
  handler: (args: z.infer<z.ZodObject<Shape>>) => unknown,
) => ({ input: input as z.ZodRawShape, handler })

const getAnswerText = (event?: Event) =>
  event?.type === 'assistant/message' ? extractText(event.data.message.content) : ''
const isAnswer = ({ type }: Event) => type === 'assistant/message'

function getStatus(events: readonly Event[]) {
  const boundary = events.findLast(({ type }) => type === 'turn/start' || type === 'turn/end')
  return {
    phase: boundary?.type === 'turn/start' ? 'running' : 'idle',
    lastTurn: events.findLast(({ type }) => type === 'turn/end')?.data,
    lastText: getAnswerText(events.findLast(isAnswer)).slice(-1200),
    logEvents: events.length,
  }
}

export function createTools(ctx: Context) {
  const persistence = requireService(ctx, 'sessionPersistence') as unknown as Persistence
  const agentsByCwd = new Map<string, WaitableAgent>()

  async function createAgent(cwd: string): Promise<WaitableAgent> {
    const { agent } = await requireService(ctx, 'agents').create({
      sessionId: randomUUID(),
      meta: { cwd, agentPreset: 'standard' },
      agentOptions: requireService(ctx, 'agentDefaultModel').currentSelection() ?? {},
      setup: async (context) => {
        await requireService(ctx, 'agentPresets').mount(context, 'standard')
      },
    })
    await (await requireService(ctx, 'workspaceRegistry').create(cwd)).attachSession(agent.id)
    return agent as WaitableAgent
  }

  const sessionFields = { cwd: z.string(), newSession: z.boolean().optional() }
  async function sendMessage(text: string, { cwd, newSession }: z.infer<z.ZodObject<typeof sessionFields>>) {
    const agent = (!newSession && agentsByCwd.get(cwd)) || (await createAgent(cwd))
    agentsByCwd.set(cwd, agent)
    agent.followup(createUserMessage(randomUUID(), text))
    return agent
  }

  return {
    echo: defineTool({ text: z.string() }, ({ text }) => ({ text, at: Date.now() })),

    agent_run: defineTool({ task: z.string(), ...sessionFields }, async ({ task, ...options }) => {
      const agent = await sendMessage(task, options)
      await agent.whenIdle()
      await requireService(ctx, 'sessions').flush(agent.session)
      const { lastTurn, lastText } = getStatus(agent.session.events ?? [])
      const status = JSON.stringify(lastTurn).includes('"completed"') ? 'done' : 'error'
      return { sessionId: agent.id, status, assistantTail: lastText }
    }),

    session_send: defineTool({ message: z.string(), ...sessionFields }, async ({ message, ...options }) => ({
      sessionId: (await sendMessage(message, options)).id,
    })),

    session_status: defineTool({ sessionId: z.string() }, async ({ sessionId }) => {
      const session = requireService(ctx, 'agents').get(sessionId)?.session
      const events = session?.events ?? (await persistence.inspect(sessionId)).events
      const tokens = session && requireService(ctx, 'tokenMeter').measure(session).totalTokens
      return { sessionId, ...getStatus(events), context: { tokens } }
    }),

    // Omits titles, which would make dsh read every log.
    session_list: defineTool({}, async () => {
      const headers = await persistence.list()
      return {
        total: headers.length,
        sessions: headers.sort((a, b) => b.createdAt - a.createdAt).slice(0, PAGE_SIZE),
      }
    }),

    session_tail: defineTool(
      { sessionId: z.string(), cached: z.boolean().optional() },
      async ({ sessionId, cached }) => {
        const { events } = await (cached
          ? persistence.inspect(sessionId)
          : persistence.readFrom(sessionId, 0))
        const lastAnswers = events.filter(isAnswer).slice(-2)
        return {
          logEvents: events.length,
          events: lastAnswers.map((event) => getAnswerText(event).slice(0, 2000)),
        }
      },
    ),
  }
}
