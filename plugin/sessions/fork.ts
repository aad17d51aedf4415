import type { Params, Result } from '../../shared/bridge.ts'
import { AppError } from '../../shared/errors.ts'
import { requireService } from '../dsh/access.ts'
import type { Context } from '../dsh/api.ts'
import type { Event, Log } from '../dsh/events.ts'
import { abortTurn, createForkOptions, isSessionNotFoundError } from '../dsh/versions.ts'
import { SessionState } from './session-state.ts'
import type { SessionLogs } from './session-logs.ts'
import type { AgentManager } from './agent-manager.ts'

function findTurnEnd(events: readonly Event[], turn?: number) {
  return events.findLast(
    (event): event is Event<'turn/end'> =>
      event.type === 'turn/end' && (turn ?? event.data.turn) === event.data.turn,
  )
}

/** Returns the last inherited turn of an existing fork. Inherited events predate `header.createdAt`. */
function getForkTurn({ header, events }: Log, parentId: string): number {
  const turnEnd = findTurnEnd(
    events.slice(0, header.seedLength).filter(({ time }) => time <= header.createdAt),
  )
  if (header.parentSession === parentId && turnEnd) return turnEnd.data.turn
  throw new AppError(
    'operation_failed',
    `Session ${header.id} already exists, but is not a fork of ${parentId}.`,
  )
}

export async function forkSession(
  ctx: Context,
  agents: AgentManager,
  logs: SessionLogs,
  { sessionId, forkId, turn, model }: Params<'session.fork'>,
): Promise<Result<'session.fork'>> {
  try {
    return { turn: getForkTurn(await logs.read(forkId), sessionId) }
  } catch (error) {
    if (!isSessionNotFoundError(error)) throw error
  }
  const source = await logs.read(sessionId)
  const turnEnd = findTurnEnd(source.events, turn)
  if (!turnEnd) {
    throw new AppError(
      'not_found',
      `Session ${sessionId} has no finished turn${turn === undefined ? '' : ` ${turn}`}.`,
    )
  }
  // Uses the source's current mode, so that forking an older turn cannot restore a less restrictive sandbox.
  const state = SessionState.fromLog(source)
  const mode = agents.resolveMode(state)
  const seed = source.events.slice(0, turnEnd.seq + 1)
  const origin = createForkOptions(source.header, seed, { cwd: source.header.cwd, agentPreset: mode.preset })
  const agent = await agents.create(forkId, origin, mode, model ?? agents.resolveModel(sessionId, state))
  // Clears the source's queued input in dsh versions that replay a fork's inbox from the first event.
  abortTurn(agent, 'user', false)
  await requireService(ctx, 'sessions').flush(agent.session)
  await agents.release(forkId, () => false)
  return { turn: turnEnd.data.turn }
}
