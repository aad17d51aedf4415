import { REPORT_LIMITS, type TurnReport, type Usage } from '../../shared/turns.ts'
import type { Chunk, Event, TokenUsage } from '../dsh/events.ts'
import { parseExitCode } from '../dsh/exit-codes.ts'
import { isRewrittenToolResult, extractText, parseToolArgument } from '../dsh/messages.ts'
import { getToolResult } from '../dsh/versions.ts'
import { takeFirstChars, takeLastChars } from '../text.ts'

const STREAM_TAIL_CHARS = 400
const SHELL_TOOLS = new Set(['bash', 'pwsh'])
const SANDBOX_DENIAL_PATTERN = /^(?:Error: )?\[sandbox: file access denied under /m

interface CommandRecord {
  command: string
  exitCode: number | null
  time: number
}

/** Aggregates the text, tool calls, commands and token usage of a message's turns and subagents. */
export class TurnStatistics {
  readonly usage: Usage = { inputTokens: 0, outputTokens: 0, cacheReadTokens: 0 }
  readonly toolNames = new Set<string>()
  /** Calls without a result yet, by session and call id. */
  readonly pendingCalls = new Map<string, CommandRecord | undefined>()
  toolCallCount = 0
  lastTool: string | undefined
  streamTail = ''
  readonly #texts: string[] = []
  readonly #toolCalls: TurnReport['toolCalls'] = []
  readonly #toolResults: string[] = []
  /** Exit codes of live calls whose result is not logged yet, by call id. */
  readonly #liveExitCodes = new Map<string, number | null>()
  #commands: CommandRecord[] = []
  readonly #counts = {
    toolResultCount: 0,
    commandCount: 0,
    sandboxDenials: 0,
    refusedApprovals: 0,
    grantedApprovals: 0,
  }

  get text(): string {
    return this.#texts.join('\n')
  }

  addChunk({ type, text = '' }: Chunk): void {
    if (type === 'text-delta') this.streamTail = takeLastChars(this.streamTail + text, STREAM_TAIL_CHARS)
  }

  /** Takes precedence over the exit code in the text of the result of `callId`, which dsh logs afterwards. */
  setExitCode(callId: string, exitCode: number | null): void {
    this.#liveExitCodes.set(callId, exitCode)
  }

  /** Adds an event of a turn that the message owns. */
  addOwnedEvent(event: Event): void {
    if (isRewrittenToolResult(event)) return
    this.addAgentEvent(event, '')
    if (event.type === 'assistant/chunk') this.addChunk(event.data.chunk)
    if (event.type === 'assistant/message') {
      const text = extractText(event.data.message.content)
      if (text) this.#texts.push(text)
    }
    if (event.type === 'tool/call') {
      const { name, arguments: args } = event.data
      this.lastTool = name
      this.toolNames.add(name)
      if (++this.toolCallCount <= REPORT_LIMITS.toolCalls) {
        this.#toolCalls.push({ name, args: takeFirstChars(args, REPORT_LIMITS.itemChars) })
      }
    }
    if (event.type === 'tool/result' && ++this.#counts.toolResultCount <= REPORT_LIMITS.toolResults) {
      this.#toolResults.push(
        takeFirstChars(extractText(getToolResult(event.data.message).content), REPORT_LIMITS.itemChars),
      )
    }
  }

  /** Tokens that are written to the provider's cache are billed as input. */
  addUsage(usage: TokenUsage = {}): void {
    this.usage.inputTokens += (usage.inputTokens ?? 0) + (usage.cacheWriteTokens ?? 0)
    this.usage.outputTokens += usage.outputTokens ?? 0
    this.usage.cacheReadTokens += usage.cacheReadTokens ?? 0
  }

  /** For the events of an earlier dsh process. The usage of a live request is counted from its stream. */
  addLoggedUsage({ type, data }: Event): void {
    if (type === 'assistant/message' || type === 'compaction/summary') this.addUsage(data.usage)
  }

  /** Adds the approvals and commands of an event, from the main agent or a subagent. */
  addAgentEvent(event: Event, sessionId: string): void {
    const { type, data, time } = event
    switch (type) {
      case 'approval/decided':
        if (data.outcome === 'rejected' || data.outcome === 'unavailable') this.#counts.refusedApprovals++
        if (data.outcome === 'allowed-once') this.#counts.grantedApprovals++
        break
      case 'tool/call':
        this.pendingCalls.set(
          `${sessionId}/${data.callId}`,
          this.#recordCommand(data.name, data.arguments, time),
        )
        break
      case 'tool/result': {
        const { toolCallId, content, isError } = getToolResult(data.message)
        const key = `${sessionId}/${toolCallId}`
        const command = this.pendingCalls.get(key)
        if (this.pendingCalls.delete(key))
          this.#recordResult(toolCallId, command, extractText(content), isError)
        break
      }
      // A tool call made by a `run_code` script, logged together with its result.
      case 'tool/code-dispatch':
      case 'tool/ptc-dispatch': {
        const command = this.#recordCommand(data.name, JSON.stringify(data.arguments), time)
        this.#recordResult(data.subCallId, command, extractText(data.content), data.isError)
        break
      }
      default:
    }
  }

  toReport(): Omit<TurnReport, 'ending' | 'stopped'> {
    return {
      ...this.#counts,
      text: this.text,
      usage: this.usage,
      toolCallCount: this.toolCallCount,
      toolNames: [...this.toolNames],
      toolCalls: this.#toolCalls,
      toolResults: this.#toolResults,
      commands: this.#getLatestCommands().map(({ command, exitCode }) => ({ command, exitCode })),
    }
  }

  #recordCommand(tool: string, args: string, time: number): CommandRecord | undefined {
    const script = SHELL_TOOLS.has(tool) ? parseToolArgument(args, 'command') : undefined
    if (script === undefined) return undefined
    const command = { command: takeFirstChars(script, REPORT_LIMITS.itemChars), exitCode: null, time }
    this.#counts.commandCount++
    if (this.#commands.push(command) > 2 * REPORT_LIMITS.commands) this.#commands = this.#getLatestCommands()
    return command
  }

  #recordResult(callId: string, command: CommandRecord | undefined, text: string, isError?: boolean): void {
    const liveExitCode = this.#liveExitCodes.get(callId)
    this.#liveExitCodes.delete(callId)
    if (command && !isError)
      command.exitCode = liveExitCode === undefined ? parseExitCode(text) : liveExitCode
    if ((command || isError) && SANDBOX_DENIAL_PATTERN.test(text)) this.#counts.sandboxDenials++
  }

  /** Sorts by time, because stored logs are added one session at a time. */
  #getLatestCommands(): CommandRecord[] {
    return this.#commands.toSorted((a, b) => a.time - b.time).slice(-REPORT_LIMITS.commands)
  }
}
