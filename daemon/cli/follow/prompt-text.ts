import type { Question } from '../../../shared/prompts.ts'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import type { Prompt } from '../client/tool-results.ts'
import { formatDuration, shortenId } from '../format.ts'
import { indentText, toSingleLine, applyStyle, type Text } from '../output.ts'
import { parseToolArguments } from './events.ts'

/** Lists every argument untruncated, so that the user sees exactly what is approved. */
function describeApproval(prompt: Prompt & { type: 'approval' }): Text[] {
  const { toolName, escalation, reason, arguments: json = '', argumentsCut } = prompt
  const fields = Object.entries(parseToolArguments(json) ?? (json ? { arguments: json } : {}))
  const formatField = ([name, value]: [string, unknown]) => {
    const text = typeof value === 'string' ? value : JSON.stringify(value)
    return `  ${toSingleLine(name)}:${text.includes('\n') ? `\n${indentText(text, '  │ ')}` : ` ${text}`}`
  }
  return [
    applyStyle(
      'yellow',
      `? The agent requests approval to use ${toSingleLine(toolName)}${escalation ? ` with ${escalation}` : ''}.`,
    ),
    ...fields.map(formatField),
    ...(reason && fields.length === 0 ? [indentText(reason)] : []),
    ...(argumentsCut ? [applyStyle('red', '  The arguments are too long and were truncated.')] : []),
  ]
}

export function describeQuestion({ question, detail, options = [] }: Question): Text[] {
  return [
    applyStyle('yellow', `? ${toSingleLine(question)}`),
    ...(detail ? [indentText(detail, '  │ ')] : []),
    ...options.map(
      ({ label, description }, i) =>
        `  ${i + 1}. ${toSingleLine(description ? `${label}: ${description}` : label)}`,
    ),
  ]
}

/** Returns one element per output line. */
export function describePrompt(prompt: Prompt): Text[] {
  return prompt.type === 'approval' ? describeApproval(prompt) : prompt.questions.flatMap(describeQuestion)
}

export function formatAnswerCommand(prompt: Prompt): string {
  if (prompt.type === 'approval') return formatCliCommand(`approve ${shortenId(prompt.id)}`)
  const texts = prompt.questions.map((_, i, { length }) => (length === 1 ? 'TEXT' : `"TEXT ${i + 1}"`))
  return formatCliCommand(`answer ${shortenId(prompt.id)} ${texts.join(' ')}`)
}

export function describeAnswerCommands(prompt: Prompt): Text {
  const { id, deadline } = prompt
  const deadlineText = deadline ? ` within ${formatDuration(deadline - Date.now())}` : ''
  return applyStyle(
    'dim',
    `  Run \`${formatAnswerCommand(prompt)}\` or \`${formatCliCommand(`deny ${shortenId(id)}`)}\`${deadlineText}.`,
  )
}

/** A number with more digits, such as a port, is free text. So is any number if a label starts with a digit. */
function isOptionNumber(word: string, labels: string[]): boolean {
  if (labels.length === 0 || labels.some((label) => /^\d/.test(label))) return false
  return /^\d+$/.test(word) && word.length <= String(labels.length).length
}

/** Parses `input` as option numbers or labels, or otherwise as free text. */
export function parseAnswer({ id, options = [], multiSelect }: Question, input: string) {
  const labels = options.map(({ label }) => label)
  const findOption = (word: string) =>
    (/^\d+$/.test(word) ? labels[Number(word) - 1] : undefined) ??
    labels.find((label) => label.toLowerCase() === word.toLowerCase())
  const words = multiSelect && !findOption(input.trim()) ? input.split(/\s*,\s*|(?<=\d)\s+(?=\d)/) : [input]
  const selected = words.map((word) => findOption(word.trim()))
  if (!selected.includes(undefined)) return { id, selected: [...new Set(selected)] }
  if (!words.every((word) => isOptionNumber(word.trim(), labels))) return { id, custom: input }
  throw new AppError(
    'invalid_input',
    `There is no option ${words[selected.indexOf(undefined)]?.trim()}; the last is ${labels.length}. To give a number as your own answer, add a word, as in "use ${input.trim()}".`,
  )
}
