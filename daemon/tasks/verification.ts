import { omitVerifyOutputs, type VerifyOutputs } from '../changes/change-warnings.ts'
import { HelperError } from '../changes/helper-client.ts'
import type { IgnoredFileChange } from '../git-helper/ignored-files.ts'
import { PROJECT_FILE_NAME } from '../project/file-name.ts'
import { createPathMatcher } from '../utils/globs.ts'
import { truncateEnd } from '../utils/text.ts'
import type { TaskRecord, TaskRequest, Verification } from './documents.ts'
import type { CommandContext, TaskEnvironment } from './environment.ts'

const MAX_PATH_LIST_CHARS = 1000
const MAX_CHANGED_FILES = 1000
const MAX_VERIFY_OUTPUTS = 5000

type Inspection = Awaited<ReturnType<TaskEnvironment['inspectChanges']>>

/** Returns the reason why the files fail verification, whatever the command does. */
function findProblem(
  inspection: Inspection,
  { protectedPaths = [] }: TaskRequest,
  verifyOutputs?: VerifyOutputs,
): string | undefined {
  if (inspection instanceof HelperError)
    return protectedPaths.length > 0
      ? `protectedPaths could not be checked (${inspection.reason})`
      : undefined
  const formatPaths = (paths: string[]) => truncateEnd(paths.join(', '), MAX_PATH_LIST_CHARS)
  const ignoredPaths = omitVerifyOutputs(inspection.ignoredChanges, verifyOutputs).map(({ path }) => path)
  const isProtected = createPathMatcher([...protectedPaths, `**/${PROJECT_FILE_NAME}`])
  const violations = [...inspection.paths, ...ignoredPaths].filter(isProtected)
  if (violations.length > 0)
    return `these files are in protectedPaths, and must be restored: ${formatPaths(violations)}`
  if (inspection.unresolvedPaths.length > 0)
    return `these files still have conflict markers: ${formatPaths(inspection.unresolvedPaths)}`
  return undefined
}

/** Runs the verify command, and checks the files before and after it: the command runs the agent's code. */
export async function runVerification(
  environment: TaskEnvironment,
  context: CommandContext,
  record: TaskRecord,
) {
  const { task, request } = context
  const canWrite = task.locking !== 'none'
  await environment.repeatStaleSetup(context)
  if (canWrite && !record.report?.toolCallCount) await environment.takeBaseline(task, request)
  const before = canWrite ? await environment.inspectChanges(context, 'before') : undefined
  const earlyProblem = before && findProblem(before, request, record.verifyOutputs)
  const outcome =
    earlyProblem || request.verify === undefined
      ? undefined
      : await environment.runCommand(context, 'verify', request.verify)
  const recorded = before instanceof HelperError ? undefined : before
  const after =
    outcome && recorded ? await environment.inspectChanges(context, 'after', recorded.tree) : before
  const result = after instanceof HelperError ? undefined : after
  const getSignatures = (changes: IgnoredFileChange[]) =>
    Object.fromEntries(changes.map(({ path, signature }) => [path, signature]))
  const writtenFiles = omitVerifyOutputs(
    result?.ignoredChanges ?? [],
    getSignatures(recorded?.ignoredChanges ?? []),
  )
  const verifyOutputs = {
    ...record.verifyOutputs,
    ...getSignatures(writtenFiles.slice(0, MAX_VERIFY_OUTPUTS)),
  }
  const problem = earlyProblem ?? (after && findProblem(after, request, verifyOutputs))

  const agentPaths = new Set(recorded?.paths)
  const newPaths = result?.recentPaths.filter((path) => !agentPaths.has(path)) ?? []
  const changedFiles = [...new Set([...(record.verify?.changedFiles ?? []), ...newPaths])].slice(
    0,
    MAX_CHANGED_FILES,
  )
  const verification: Verification = {
    command: request.verify ?? '',
    exitCode: outcome?.exitCode ?? null,
    passed: problem === undefined && (outcome ? outcome.exitCode === 0 : true),
    attempts: (record.verify?.attempts ?? 0) + 1,
    outputTail: outcome?.outputTail ?? problem ?? '',
    ...(problem !== undefined && { problem }),
    ...(changedFiles.length > 0 && { changedFiles }),
  }
  return {
    verification,
    sandboxError: outcome?.sandboxError,
    verifyOutputs,
    tree: verification.passed ? result?.topTree : undefined,
  }
}
