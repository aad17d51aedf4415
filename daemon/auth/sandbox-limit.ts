import { Sandbox, type SessionMode } from '../../shared/sessions.ts'
import { AppError } from '../../shared/errors.ts'
import type { ToolRule } from '../../shared/tool-rules.ts'
import type { Config } from '../config/schema.ts'
import type { Caller } from './caller.ts'

const FULL_ACCESS = 'danger-full-access'

/** dsh's tools that reach files and processes only through the sandbox, or reach neither. */
const BUILT_IN_CONFINED_TOOLS = [
  ['bash', 'pwsh', 'job_kill', 'job_list', 'job_output'],
  ['read', 'read_image', 'write', 'edit', 'apply_patch', 'glob', 'grep', 'present', 'skill'],
  ['subagent', 'subagent_fork', 'list_subagent_models', 'ralph', 'report', 'structured_output'],
  ['send_message', 'list_agents', 'interrupt_agent', 'wait_agent'],
  ['team_task_create', 'team_task_get', 'team_task_list', 'team_task_update'],
  ['ask_user_question', 'exit_plan_mode', 'todo_write', 'create_goal', 'get_goal', 'update_goal'],
  ['web_search', 'web_fetch'],
].flat()

export function isWithinLimit(sandbox: Sandbox, limit: Sandbox): boolean {
  return Sandbox.options.indexOf(sandbox) <= Sandbox.options.indexOf(limit)
}

export function getNarrowerSandbox(a: Sandbox, b: Sandbox): Sandbox {
  return isWithinLimit(a, b) ? a : b
}

export function requireSandbox(caller: Caller, required: Sandbox, action: string): void {
  if (isWithinLimit(required, caller.maxSandbox)) return
  throw new AppError(
    'forbidden',
    `${action} needs ${required}, which is above this token's sandbox limit (maxSandbox: ${caller.maxSandbox}). ` +
      `Stay within it, or ask the operator for a token created with --max-sandbox ${required}.`,
  )
}

/** Returns full access for a preset outside `confinedPresets`, whose tools can ignore the sandbox. */
export function getEffectiveSandbox(
  { preset, sandbox }: Pick<SessionMode, 'preset' | 'sandbox'>,
  config: Config,
): Sandbox {
  return config.confinedPresets.includes(preset) ? sandbox : FULL_ACCESS
}

/** Must precede every operation that starts an agent or sends it input. */
export function requireMode(
  caller: Caller,
  mode: Pick<SessionMode, 'preset' | 'sandbox'>,
  config: Config,
): void {
  const effectiveSandbox = getEffectiveSandbox(mode, config)
  const action =
    effectiveSandbox === mode.sandbox
      ? 'This session'
      : `The preset "${mode.preset}" is not in confinedPresets, so it`
  requireSandbox(caller, effectiveSandbox, action)
}

/** Denials of the tools that are known to bypass the sandbox of `config`. */
function listBypassDenials({ sandboxBackend, sandboxNetwork }: Config): ToolRule[] {
  const network = sandboxBackend === 'namespace' ? sandboxNetwork : 'host'
  return Object.entries({
    workflow: 'Its scripts are not confined, and this task may not leave the sandbox. Use the subagent tool.',
    ...(network !== 'host' && { web_fetch: "The sandbox's network does not limit it. Use curl in bash." }),
    ...(network === 'none' && { web_search: 'This task has no network access (sandboxNetwork: none).' }),
  }).map(([pattern, cause]) => ({
    pattern,
    denial: `${cause} To allow it, the operator can add its exact name to confinedTools in config.yml.`,
  }))
}

/** Below full access, allows only the tools that are known to be confined, or are in `confinedTools`. */
export function getToolRules(mode: Pick<SessionMode, 'preset' | 'sandbox'>, config: Config): ToolRule[] {
  if (getEffectiveSandbox(mode, config) === FULL_ACCESS) return []
  const allowTools = (patterns: string[]) => patterns.map((pattern) => ({ pattern }))
  return [
    // A glob must not enable a tool that is known to bypass the sandbox.
    ...listBypassDenials(config).filter(({ pattern }) => !config.confinedTools.includes(pattern)),
    ...allowTools([...BUILT_IN_CONFINED_TOOLS, ...config.confinedTools]),
    {
      pattern: '*',
      denial:
        `It is not known to be confined, and this task's sandbox is ${mode.sandbox}. Continue without it. ` +
        'To allow it, the operator can add it to confinedTools in config.yml.',
    },
  ]
}
