import { isDeepStrictEqual } from 'node:util'
import { Config } from '../../../daemon/config/schema.ts'
import type { ReceivedMessages } from './agent.ts'
import type { Outcome } from './client.ts'
import { listExpectedFiles } from './plan.ts'
import type { LineCounts } from './observations.ts'

export const CHECKS = [
  'lost',
  'delivered twice',
  'stuck',
  'orphans',
  'wrong outcome',
  'wrong evidence',
  'integrity_check',
  'crashes',
] as const

export interface Violation {
  check: (typeof CHECKS)[number]
  detail: string
}

/** Data about a task that is collected independently of the client. */
interface Observations {
  received: ReceivedMessages | undefined
  /** This and `storedStatus` are read at the end of the soak. */
  lineCounts: LineCounts
  storedStatus: string | undefined
}

const { maxResumes } = Config.parse({})
const toJson = JSON.stringify

export function findViolations(outcome: Outcome, observations: Observations): Violation[] {
  const { plan, taskId } = outcome
  return [...checkTask(outcome, observations)].map(([check, detail]) => ({
    check,
    detail: `task ${plan.index} (${plan.kind}, ${taskId ?? 'not accepted'}): ${detail}`,
  }))
}

type Findings = Generator<[Violation['check'], string]>

function* checkTask(outcome: Outcome, observations: Observations): Findings {
  const { taskId, result, toolError } = outcome
  const { received, lineCounts, storedStatus } = observations
  if (received && (received.tasks > 1 || received.verifyFailures > 1 || received.sessions.size > 1)) {
    const { tasks, verifyFailures, sessions } = received
    yield ['delivered twice', `received ${toJson({ tasks, verifyFailures, sessions: sessions.size })}`]
  } else if (Object.values(lineCounts).some((count) => count > 1)) {
    yield ['delivered twice', `lines on disk: ${toJson(lineCounts)}`]
  } else if (received && result && received.resumes > result.resumed) {
    yield ['delivered twice', `the model received ${received.resumes} messages for ${result.resumed} resumes`]
  }

  if (taskId !== undefined && storedStatus === undefined) yield ['lost', 'missing from the store']
  else if (toolError) yield ['wrong outcome', toolError]
  else if (!result) yield ['stuck', `no result; stored status: ${storedStatus ?? 'none'}`]
  else {
    if (storedStatus !== result.status)
      yield ['lost', `reported as ${result.status}, but stored as ${storedStatus}`]
    yield* checkResult(outcome, observations)
    yield* checkFiles(outcome, observations)
  }
}

function* checkResult(
  { plan, result = {}, dshExitCount, processes }: Outcome,
  { received }: Observations,
): Findings {
  const { status, error = '', resumed = 0, assistantTail = '', evidence } = result
  for (const process of processes) yield ['orphans', `running after the result: ${process}`]
  if (resumed > dshExitCount)
    yield ['wrong outcome', `resumed ${resumed} times for ${dshExitCount} dsh exits`]

  if (status !== 'done') {
    const isExpected =
      status === 'cancelled'
        ? plan.cancelAfterMs !== undefined
        : dshExitCount > maxResumes && error.includes('maxResumes')
    if (!isExpected) yield ['wrong outcome', `${status} after ${dshExitCount} dsh exits: ${error}`]
  } else if (!received) yield ['lost', 'status is done, but the model never received the task']
  else if (!assistantTail.includes(`Finished ${plan.index}.`))
    yield ['wrong outcome', `done, with the answer ${toJson(assistantTail)}`]
  else if (['autoApply', 'dependent'].includes(plan.kind) && result.changesState !== 'applied')
    yield ['wrong outcome', `done, with changesState ${result.changesState}`]
  else if (plan.kind === 'verify' && !(evidence.verify?.passed && evidence.verify.attempts === 2))
    yield ['wrong evidence', `verify is ${toJson(evidence.verify)}`]
}

function* checkFiles(
  { plan, result = {}, lineCounts: resultCounts, appliedCounts }: Outcome,
  { lineCounts }: Observations,
): Findings {
  const writtenCounts = appliedCounts ?? resultCounts
  if (appliedCounts && !isDeepStrictEqual(resultCounts, {}))
    yield ['wrong outcome', 'wrote files outside the clone']
  if (!isDeepStrictEqual(lineCounts, writtenCounts))
    yield [
      'orphans',
      `line counts changed from ${toJson(writtenCounts)} to ${toJson(lineCounts)} after the result`,
    ]
  if (result.status === 'done' && listExpectedFiles(plan).some((file) => !writtenCounts?.[file]))
    yield ['lost', `status is done, but the line counts are ${toJson(writtenCounts)}`]

  const { files, warnings } = result.evidence ?? { files: [] }
  const measuredCounts =
    files &&
    Object.fromEntries((files as { path: string; added: number }[]).map((file) => [file.path, file.added]))
  // A task stopped during its baseline snapshot has no snapshot and has written no file.
  const hasNoSnapshot = files === null && result.status !== 'done' && isDeepStrictEqual(writtenCounts, {})
  if (!isDeepStrictEqual(measuredCounts, writtenCounts) && !hasNoSnapshot)
    yield [
      'wrong evidence',
      `${result.status}, measured ${toJson(measuredCounts)}, on disk ${toJson(writtenCounts)} ${toJson(warnings)}`,
    ]
}
