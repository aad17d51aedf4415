// Validates a submission's options, and adds those that an isolated session inherits.
import { apiName, AppError, buildMessage, type Message } from '../../shared/errors.ts'
import { isIsolated, normalisePatterns } from '../utils/paths.ts'
import type { TaskRequest } from './documents.ts'

type TaskOptions = Omit<TaskRequest, 'grant' | 'switchModel'>

const CLONE_OPTIONS = ['setup', 'setupCacheKey', 'copyFiles', 'autoApply'] as const

/** `previous` is the request of the isolated session's last task, if it has one. */
export function resolveTaskOptions(
  submission: TaskOptions,
  session: { cwd: string; workdir: string },
  previous: TaskRequest | undefined,
): TaskOptions {
  const { verifyRetries, setup, autoApply, isUpdate, maxTokens, maxDurationMs } = submission
  const createError = (message: Message) => new AppError('invalid_input', message)
  const cloneOption = CLONE_OPTIONS.find((name) => [submission[name] || []].flat().length > 0)
  if (cloneOption && !isIsolated(session))
    throw createError(
      buildMessage`${apiName(cloneOption)} works on a clone, so it needs ${apiName('isolate: true')}. Add that, or leave it out.`,
    )
  const verify = submission.verify ?? previous?.verify
  if (autoApply && verify === undefined)
    throw createError(
      buildMessage`${apiName('autoApply')} applies only verified work, so it needs ${apiName('verify')}. Add a command, such as "npm test".`,
    )
  if (submission.setupCacheKey?.length && setup === undefined)
    throw createError(
      buildMessage`${apiName('setupCacheKey')} needs a ${apiName('setup')} command. Add one, or leave it out.`,
    )

  const normaliseOption = (name: 'protectedPaths' | 'setupCacheKey' | 'copyFiles') =>
    submission[name] &&
    normalisePatterns(name, submission[name], session, { allowsParents: name !== 'protectedPaths' })
  const copyFiles = normaliseOption('copyFiles') ?? previous?.copyFiles
  if (previous && copyFiles?.some((pattern) => !previous.copyFiles?.includes(pattern)))
    throw createError(
      buildMessage`${apiName('copyFiles')} applies only when a clone is created. Leave it out, or start a new isolated task.`,
    )
  // As in .gitignore, a pattern without a slash matches at any depth.
  const protectedPaths = normaliseOption('protectedPaths')?.flatMap((pattern) =>
    pattern.includes('/') || pattern === '.' ? pattern : [pattern, `**/${pattern}`],
  )
  const setupCacheKey = submission.setupCacheKey?.length ? normaliseOption('setupCacheKey') : undefined
  return {
    verify,
    verifyRetries,
    protectedPaths: protectedPaths ? [...new Set(protectedPaths)] : previous?.protectedPaths,
    setup,
    setupCacheKey,
    sessionSetup: setup === undefined ? previous?.sessionSetup : { command: setup, cacheKey: setupCacheKey },
    copyFiles,
    autoApply,
    isUpdate,
    // As in the config, 0 is unlimited.
    maxTokens: maxTokens || undefined,
    maxDurationMs: maxDurationMs || undefined,
    outputSchema: submission.outputSchema,
    questions: submission.questions,
  }
}
