import { formatCliCommand } from '../../utils/package.ts'

const COMMANDS: Record<string, string> = {
  task_inbox: 'run',
  task_wait: 'wait',
  task_cancel: 'cancel',
  task_retry: 'retry',
  agent_run: 'run',
  task_diff: 'diff',
  task_file: 'file',
  task_apply: 'apply',
  task_update: 'update',
  task_revert: 'revert',
  task_discard: 'discard',
  task_list: 'tasks',
  session_list: 'sessions',
  session_tail: 'tail',
}

const FLAGS: Record<string, string> = {
  'isolate: true': '--isolate',
  isolate: '--isolate',
  'isolate: false': '--no-isolate',
  repository: '--repository',
  ref: '--ref',
  node: '--node',
  files: '--file',
  push: '--push',
  'push: true': '--push',
  'force: true': '--force',
  autoApply: '--auto-apply',
  dependsOn: '--depends-on',
  candidates: '--candidates',
  outputSchema: '--output-schema',
  changesState: '--changes',
  verify: '--verify',
  setup: '--setup',
  setupCacheKey: '--setup-cache-key',
  copyFiles: '--copy',
  protectedPaths: '--protect',
  paths: '--path',
  branch: '--branch',
  message: '--message',
  sessionId: '--session',
  newSession: '--new',
  verifyRetries: '--verify-retries',
  idempotencyKey: '--key',
  reasoningEffort: '--effort',
  maxTokens: '--max-tokens',
  maxDurationMs: '--timeout',
}

/** Returns the command for a tool or the flag for an argument, or `apiName` if the CLI has neither. */
export function getCliName(apiName: string): string {
  const command = COMMANDS[apiName]
  return command ? `\`${formatCliCommand(command)}\`` : (FLAGS[apiName] ?? apiName)
}
