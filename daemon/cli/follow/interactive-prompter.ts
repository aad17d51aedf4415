import { createInterface } from 'node:readline'
import { getErrorMessage } from '../../../shared/errors.ts'
import type { Prompt } from '../client/tool-results.ts'
import type { DaemonClient } from '../client/daemon-client.ts'
import { applyStyle } from '../output.ts'
import { parseAnswer, describePrompt, describeQuestion, describeAnswerCommands } from './prompt-text.ts'
import type { ProgressRenderer } from './progress-renderer.ts'

/**
 * Asks a task's prompts on the terminal, one at a time. Without a TTY, prints the commands that answer them.
 */
export function createPrompter(sidecar: DaemonClient, renderer: ProgressRenderer) {
  const seenIds = new Set<string>()
  let openPrompts: Prompt[] = []
  let isClosed = false
  let activePrompt: { id: string; controller: AbortController } | undefined

  /** Replaces the list of open prompts, and aborts the current one if it was answered elsewhere or expired. */
  function setPrompts(prompts: Prompt[]): void {
    if (isClosed) return
    openPrompts = prompts
    if (!prompts.some(({ id }) => id === activePrompt?.id)) activePrompt?.controller.abort()
    if (!activePrompt) void askOpenPrompts()
  }

  /** Aborts the current prompt and ignores later updates. */
  function close(): void {
    setPrompts([])
    isClosed = true
  }

  async function askOpenPrompts(): Promise<void> {
    for (let prompt; (prompt = openPrompts.find(({ id }) => !seenIds.has(id)));) {
      const { id } = prompt
      seenIds.add(id)
      if (!process.stdin.isTTY || !process.stderr.isTTY || process.stdin.readableEnded) {
        renderer.printLines(...describePrompt(prompt), describeAnswerCommands(prompt))
        continue
      }
      const controller = new AbortController()
      activePrompt = { id, controller }
      try {
        const reply = await readReply(prompt, controller.signal)
        await sidecar.call('prompt_respond', { promptId: id, ...reply })
      } catch (error) {
        if (controller.signal.aborted) {
          // The prompt may reopen, for example after a daemon restart.
          seenIds.delete(id)
          if (!isClosed) renderer.printLines(applyStyle('dim', '  The prompt is no longer pending.'))
        } else {
          renderer.printLines(
            applyStyle('red', `  ${getErrorMessage(error)}`),
            describeAnswerCommands(prompt),
          )
        }
      }
      activePrompt = undefined
    }
  }

  async function readReply(prompt: Prompt, signal: AbortSignal): Promise<object> {
    // `terminal: false` leaves line editing to the TTY driver, so that Ctrl-C still raises SIGINT.
    using input = createInterface({ input: process.stdin, terminal: false, signal })
    const lines = input[Symbol.asyncIterator]()
    const readLine = async () => {
      const { value, done } = await lines.next()
      if (done) throw new Error('stdin is closed.')
      return value.trim()
    }
    /** Repeats the prompt until `parseInput` returns a value. */
    const readInput = async <T>(label: string, parseInput: (text: string) => T | undefined) => {
      for (;;) {
        const text = await renderer.promptInput(`  ${label} `, readLine)
        try {
          const value = text && parseInput(text)
          if (value) return value
        } catch (error) {
          renderer.printLines(applyStyle('red', `  ${getErrorMessage(error)}`))
        }
      }
    }
    if (prompt.type === 'approval') {
      renderer.printLines(...describePrompt(prompt))
      const reply = await readInput('Allow it once? [y/n]', (text) => /^(y|yes|n|no)$/i.exec(text)?.[0])
      return { decision: /^y/i.test(reply) ? 'approve' : 'deny' }
    }
    const answers = []
    for (const question of prompt.questions) {
      renderer.printLines(...describeQuestion(question))
      const choiceLabel = `${question.multiSelect ? 'Numbers' : 'A number'}, or your own answer:`
      const label = question.options?.length ? choiceLabel : 'Your answer:'
      answers.push(await readInput(label, (text) => parseAnswer(question, text)))
    }
    return { answers }
  }

  return { setPrompts, close, isPrompting: () => activePrompt !== undefined }
}
