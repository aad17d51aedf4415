import { resolve } from 'node:path'
import { formatHint } from '../../shared/sandbox.ts'
import type { Sandbox as SandboxMode } from '../../shared/sessions.ts'
import { requireService } from '../dsh/access.ts'
import type { Agent, Context, ToolCall } from '../dsh/api.ts'
import { extractText } from '../dsh/messages.ts'
import { findDenialHints, mergeHints, type Hints } from './denial-hints.ts'
import { confineFiles, type SandboxLookup } from './file-confinement.ts'
import { confineProcesses, runInScope } from './process-confinement.ts'
import { redirectSpilledResults } from './spill-files.ts'
import type { TaskSandbox } from './task-sandbox.ts'

const SHELL_TOOLS = new Set(['bash', 'pwsh'])
const FILE_TOOLS = new Set(['read', 'read_image', 'write', 'edit', 'apply_patch'])
/** These tools start no process. Before any other tool runs, the sandbox is started. */
const TOOLS_WITHOUT_PROCESSES = new Set(
  [
    ...FILE_TOOLS,
    ['ask_user_question', 'todo_write', 'skill', 'web_search', 'job_kill', 'job_list', 'job_output'],
    ['subagent', 'send_message', 'interrupt_agent', 'report', 'create_goal', 'get_goal', 'update_goal'],
  ].flat(),
)
const FAILURE_MARKER = /exit code: [1-9]\d*\]\s*$/
/** The exit code must remain the last line of the logged output, so hints are inserted before it. */
const END_MARKERS = /(?:\n\[(?:exit code|killed by signal|timed out)[^\n]*\])*$/

type AgentLookup<Value> = (agent: Agent | undefined) => Value | undefined

/** Runs the tool calls of tasks in their sandboxes. */
export class ToolConfinement {
  readonly #ctx: Context
  readonly #findTaskSandbox: AgentLookup<TaskSandbox>
  readonly #findSpillDirectory: AgentLookup<string>

  constructor(
    ctx: Context,
    findTaskSandbox: AgentLookup<TaskSandbox>,
    findSpillDirectory: AgentLookup<string>,
  ) {
    this.#findSpillDirectory = findSpillDirectory
    this.#ctx = ctx
    this.#findTaskSandbox = findTaskSandbox
    confineProcesses(ctx, (agent) => findTaskSandbox(agent) !== undefined)
    confineFiles(ctx, this.#findSandbox)
    redirectSpilledResults(ctx, findSpillDirectory)
    ctx.on('tools/execute', (call, next) => this.#execute(call, next))
    ctx.on('tools/post-execute', async (call, result, next) => {
      const decision = await next()
      if (decision.kind !== 'accept' || 'value' in decision) return decision
      const text = extractText(decision.content ?? result.content)
      const hints = this.#findHints(call, text, result.isError)
      const taskSandbox = findTaskSandbox(call.agent)
      if (!taskSandbox || !hints?.size) return decision
      mergeHints(taskSandbox.hints, hints)
      const lines = [...hints.values()].map((hint) => `\n${formatHint(hint)}`)
      const annotatedText = text.trimEnd().replace(END_MARKERS, (markers) => lines.join('') + markers)
      return { ...decision, content: [{ type: 'text', text: annotatedText }] }
    })
  }

  /** Starts the sandbox if `call` needs it. Rejects if it cannot start. */
  async startSandbox(call: ToolCall): Promise<void> {
    if (!TOOLS_WITHOUT_PROCESSES.has(call.name)) await this.#findCallSandbox(call)?.start()
  }

  readonly #findSandbox: SandboxLookup = (agent, requestedMode) => {
    const taskSandbox = this.#findTaskSandbox(agent)
    if (!agent || !taskSandbox) return undefined
    const mode =
      requestedMode ?? requireService(this.#ctx, 'sandboxPolicy').resolve({ session: agent.session }).mode
    return mode === 'danger-full-access' ? undefined : taskSandbox.getSandbox(mode)
  }

  /** A shell tool spawns nothing until its escalation is approved, and calls `confine` for a confined mode. */
  #findCallSandbox({ name, agent, arguments: args }: ToolCall) {
    const requestedMode = SHELL_TOOLS.has(name) ? args?.sandbox_permissions : undefined
    const isEscalation = requestedMode === 'workspace-write' || requestedMode === 'danger-full-access'
    return this.#findSandbox(agent, isEscalation ? (requestedMode satisfies SandboxMode) : undefined)
  }

  async #execute<Result>(call: ToolCall, next: () => Promise<Result>): Promise<Result> {
    const taskSandbox = this.#findTaskSandbox(call.agent)
    const spillDirectory = this.#findSpillDirectory(call.agent)
    if (!taskSandbox) return runInScope({ spillDirectory }, next)
    await this.startSandbox(call)
    const sandbox = this.#findCallSandbox(call)
    if (!sandbox) taskSandbox.hasUnconfinedProcess = true
    return runInScope({ sandbox, spillDirectory, getSandbox: (mode) => taskSandbox.getSandbox(mode) }, next)
  }

  #findHints(call: ToolCall, text: string, isError?: boolean): Hints | undefined {
    const sandbox = this.#findCallSandbox(call)
    if (!sandbox) return undefined
    if (SHELL_TOOLS.has(call.name) || call.name === 'job_output') {
      // The standard output of a successful command is data, such as the content of a file.
      const errorOutput = FAILURE_MARKER.test(text) ? text : (/^\[stderr\]$[^]*/m.exec(text)?.[0] ?? '')
      const command = call.arguments?.command
      return findDenialHints(sandbox, errorOutput, typeof command === 'string' ? command : '')
    }
    if (!isError) return undefined
    const path = call.arguments?.file_path
    if (!FILE_TOOLS.has(call.name) || typeof path !== 'string') return findDenialHints(sandbox, text)
    // A file tool's denial does not name the file.
    const [firstLine] = text.split('\n')
    return findDenialHints(sandbox, `${firstLine} ${resolve(call.agent?.session.header.cwd ?? '/', path)}`)
  }
}
