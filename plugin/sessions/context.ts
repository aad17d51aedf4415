import type { Result } from '../../shared/bridge.ts'
import { AppError } from '../../shared/errors.ts'
import type { ContextUsage } from '../../shared/sessions.ts'
import { requireService } from '../dsh/access.ts'
import type { Agent, Context } from '../dsh/api.ts'
import { extractText } from '../dsh/messages.ts'

export function getContextUsage(ctx: Context, agent: Agent | undefined): ContextUsage | null {
  const measurement = agent && ctx.get('tokenMeter')?.measure(agent.session)
  if (!measurement) return null
  return {
    events: measurement.logRevision,
    tokens: measurement.surfaceTokens,
    pressure: measurement.totalTokens,
    window: agent.session.requestContext()?.contextWindow ?? null,
  }
}

export async function compactSession(
  ctx: Context,
  agent: Agent,
  timeoutMs: number,
): Promise<Result<'session.compact'>> {
  // The compaction service is scoped to the agent's preset, and is unavailable on the root context.
  const service = requireService(ctx, 'agentPresets').serviceFor(agent, 'compaction')
  if (!service) throw new AppError('dsh_unsupported', "This session's preset has no compaction.")
  const before = getContextUsage(ctx, agent)
  const result = await service.compactNow(agent, AbortSignal.timeout(timeoutMs))
  const compaction = result && {
    compactionId: result.compactionId,
    summarySeq: result.summarySeq,
    endSeq: result.endSeq,
    shadowedNodes: result.shadowedSeqs.length,
    shadowedTokens: result.shadowedTokenCount,
    summary: extractText(result.summary),
  }
  return { compaction, before, after: getContextUsage(ctx, agent) }
}
