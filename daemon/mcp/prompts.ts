import { z } from 'zod'
import { AppError } from '../../shared/errors.ts'
import { parseInput, quoteValue } from '../utils/parse.ts'
import { createNameSchema, createPathSchema, createTextSchema } from '../tools/fields.ts'

/** The text of a prompt refers only to core tools, so that it works with every toolset. */
interface McpPrompt<Input extends z.ZodObject = z.ZodObject> {
  name: string
  title: string
  description: string
  input: Input
  render(this: void, args: z.output<Input>): string[]
}

const definePrompt = <Input extends z.ZodObject>(definition: McpPrompt<Input>): McpPrompt => definition

const task = createTextSchema().describe('What the agent should do.')
const cwd = createPathSchema().optional().describe('The directory to work in.')
const verify = createTextSchema().optional().describe('A command that must pass, such as "npm test".')

const formatRunStep = (args: object) =>
  `Call agent_run with these arguments:\n${JSON.stringify(args, null, 2)}`
const WAIT_STEP =
  'While the status is queued or running, call task_wait with the taskId. If it lists prompts, show them to me and pass my answers to prompt_respond.'
const REPORT_STEP =
  "Then tell me what the evidence shows (files, commands, verify, warnings), and where it differs from the agent's summary."

const mcpPrompts: McpPrompt[] = [
  definePrompt({
    name: 'delegate',
    title: 'Delegate a coding task',
    description: 'Submit a task to dsh, wait for it, and report what was measured.',
    input: z.object({ task, cwd, verify }),
    render: (args) => [formatRunStep(args), WAIT_STEP, REPORT_STEP],
  }),
  definePrompt({
    name: 'fix_tests',
    title: 'Make the tests pass',
    description: 'Have dsh fix the code until a command passes.',
    input: z.object({ verify: createTextSchema().describe('The failing command, such as "npm test".'), cwd }),
    render: (args) => [
      formatRunStep({
        task: `This command fails: ${args.verify}\nFind the cause and fix it. Do not weaken or skip a test.`,
        ...args,
      }),
      WAIT_STEP,
      REPORT_STEP,
    ],
  }),
  definePrompt({
    name: 'try_isolated',
    title: 'Try a change in a clone',
    description: 'Have dsh work in a private clone, and review the diff before it is applied.',
    input: z.object({ task, cwd, verify }),
    render: (args) => [
      formatRunStep({ ...args, isolate: true }),
      WAIT_STEP,
      'Then show me the diff from task_diff. Call task_apply only if I agree.',
    ],
  }),
  definePrompt({
    name: 'investigate',
    title: 'Ask about a codebase',
    description: 'Have dsh read the code and answer a question, changing nothing.',
    input: z.object({ question: createTextSchema().describe('What to find out.'), cwd }),
    render: ({ question, ...args }) => [
      formatRunStep({ task: question, ...args, sandbox: 'read-only', approval: 'never', detail: 'full' }),
      WAIT_STEP,
      'Then give me its answer.',
    ],
  }),
  definePrompt({
    name: 'review_task',
    title: "Review a task's work",
    description: 'Check what a task changed against what it claims.',
    input: z.object({ taskId: createNameSchema().describe('The task to review.') }),
    render: (args) => [
      `Call task_wait and then task_diff, each with ${JSON.stringify(args)}. Review the diff for mistakes and for changes that were not asked for.`,
      REPORT_STEP,
    ],
  }),
]

export const promptListings = mcpPrompts.map(({ input, render: _render, ...listing }) => ({
  ...listing,
  arguments: Object.entries<z.ZodType>(input.shape).map(([argument, schema]) => ({
    name: argument,
    description: schema.description,
    required: !(schema instanceof z.ZodOptional),
  })),
}))

export function renderMcpPrompt(name: string, args: unknown) {
  const prompt = mcpPrompts.find((candidate) => candidate.name === name)
  if (!prompt) {
    const names = mcpPrompts.map((candidate) => candidate.name).join(', ')
    throw new AppError('not_found', `Unknown prompt ${quoteValue(name)}. Valid values: ${names}.`)
  }
  const text = prompt.render(parseInput(prompt.input, args, `Bad arguments for ${name}`)).join('\n\n')
  const content = { type: 'text' as const, text }
  return { description: prompt.description, messages: [{ role: 'user' as const, content }] }
}
