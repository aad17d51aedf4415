import type { ElicitRequestFormParams } from '@modelcontextprotocol/server'
import { z } from 'zod'
import type { Question } from '../../shared/prompts.ts'
import type { PromptView } from '../tools/tasks/schemas.ts'

type Fields = ElicitRequestFormParams['requestedSchema']['properties']

const AcceptedResponse = z.object({ action: z.literal('accept'), content: z.record(z.string(), z.unknown()) })
const Decision = z.object({ decision: z.enum(['approve', 'deny']) })

/** An approval is elicited only if the caller may approve it and its arguments are not truncated. */
export function isElicitable(prompt: PromptView): boolean {
  return prompt.type === 'question' || (prompt.canApprove && !prompt.argumentsCut)
}

/** Uses only the field types of protocol version 2025-06-18, which every client with elicitation supports. */
export function buildForm(prompt: PromptView): ElicitRequestFormParams {
  if (prompt.type === 'question') {
    const paragraphs = prompt.questions.flatMap(({ question, detail }) => [question, detail])
    return {
      message: joinParagraphs('The dsh agent asks:', ...paragraphs),
      requestedSchema: {
        type: 'object',
        properties: Object.assign({}, ...prompt.questions.map(buildFields)) as Fields,
      },
    }
  }
  const { toolName, escalation, reason, arguments: toolArguments } = prompt
  return {
    message: joinParagraphs(
      `The dsh agent wants to run ${toolName}${escalation ? ` with ${escalation}` : ''}:`,
      toolArguments,
      reason && `It says: ${reason}`,
    ),
    requestedSchema: {
      type: 'object',
      properties: { decision: { type: 'string', title: 'Decision', enum: Decision.shape.decision.options } },
      required: ['decision'],
    },
  }
}

/** Returns the arguments for `prompt_respond`, or undefined if the form was declined, empty or incomplete. */
export function parseFormResponse(prompt: PromptView, reply: unknown): object | undefined {
  const content = AcceptedResponse.safeParse(reply).data?.content
  if (!content) return undefined
  if (prompt.type === 'approval') return Decision.safeParse(content).data
  const answers = prompt.questions.map(({ id, options = [] }, index) => {
    const key = getFieldKey(index)
    const selected = options
      .map(({ label }) => label)
      .filter((label, optionIndex) => content[key] === label || content[`${key}_${optionIndex + 1}`] === true)
    const custom = content[`${key}_text`]
    return { id, selected, custom: typeof custom === 'string' && custom.trim() ? custom : undefined }
  })
  return answers.every(({ selected, custom }) => selected.length > 0 || custom) ? { answers } : undefined
}

function buildFields({ question, options = [], multiSelect }: Question, index: number): Fields {
  const key = getFieldKey(index)
  const fields: Fields = {}
  if (multiSelect) {
    for (const [optionIndex, { label, description }] of options.entries())
      fields[`${key}_${optionIndex + 1}`] = { type: 'boolean', title: label, description }
  } else if (options.length > 0) {
    fields[key] = { type: 'string', title: question, enum: options.map(({ label }) => label) }
  }
  fields[`${key}_text`] = { type: 'string', title: options.length > 0 ? 'Or in your own words' : question }
  return fields
}

const getFieldKey = (index: number) => `q${index + 1}`
const joinParagraphs = (...parts: (string | undefined)[]) => parts.filter(Boolean).join('\n\n')
