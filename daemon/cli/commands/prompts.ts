import { Command } from 'commander'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { formatCount } from '../../utils/text.ts'
import type { Prompt } from '../client/tool-results.ts'
import { selectUniqueId } from '../client/ids.ts'
import { withDaemonClient } from '../client/daemon-client.ts'
import { formatAnswerCommand, parseAnswer, describePrompt } from '../follow/prompt-text.ts'
import { shortenId } from '../format.ts'
import { formatExamples, type JsonOption } from '../options.ts'
import { toSingleLine, printLine, printJson } from '../output.ts'

const createPromptCommand = (name: string) =>
  new Command(name)
    .argument('<prompt>', 'an id or id prefix; `status` lists them')
    .option('--json', 'print JSON')

interface Reply {
  decision?: string
  answer?: string
  answers?: ReturnType<typeof parseAnswer>[]
}

function sendReply(
  idPrefix: string,
  { json }: JsonOption,
  outcome: string,
  buildReply: (prompt: Prompt) => Reply,
) {
  return withDaemonClient(async (sidecar) => {
    const { prompts } = await sidecar.call('pending_prompts')
    const ids = prompts.map(({ id }) => id)
    rejectTaskId(idPrefix, prompts)
    const promptId = selectUniqueId(
      'open prompt',
      idPrefix,
      (prefix) => ids.filter((id) => id.startsWith(prefix)),
      'status',
    )
    const prompt = prompts[ids.indexOf(promptId)] as Prompt
    const reply = buildReply(prompt)
    const result = await sidecar.call('prompt_respond', { promptId, ...reply })
    if (json) return printJson(result)
    for (const line of describePrompt(prompt)) printLine(line)
    const answers = reply.answers?.map(
      ({ selected, custom }) => selected?.join(', ') ?? JSON.stringify(custom),
    )
    printLine(
      `${outcome}${answers ? `: ${toSingleLine(answers.join('; '))}` : ''}. Task ${shortenId(prompt.taskId)} continues.`,
    )
  })
}

/** Rejects a task id, because the task's open prompt may have changed since the user read it. */
function rejectTaskId(idPrefix: string, prompts: Prompt[]): void {
  const prefix = idPrefix.trim().toLowerCase()
  if (prefix === '' || prompts.some(({ id }) => id.toLowerCase().startsWith(prefix))) return
  const prompt = prompts.find(({ taskId }) => taskId.startsWith(prefix))
  if (!prompt) return
  throw new AppError(
    'invalid_input',
    `That is a task's id. Its open prompt is ${shortenId(prompt.id)}, which \`${formatCliCommand(`status ${shortenId(prompt.taskId)}`)}\` shows. Pass the prompt id.`,
  )
}

export const approve = createPromptCommand('approve')
  .description("approve a task's request once")
  .addHelpText('after', formatExamples('approve 9c41'))
  .action((idPrefix: string, options: JsonOption) =>
    sendReply(idPrefix, options, 'Approved', (prompt) => {
      if (prompt.type === 'approval' || prompt.questions.every(({ approveLabel }) => approveLabel))
        return { decision: 'approve' }
      throw new AppError('invalid_input', `That is a question. Run: ${formatAnswerCommand(prompt)}`)
    }),
  )

export const deny = createPromptCommand('deny')
  .description("deny a task's request")
  .argument('[reason...]', 'the message for the agent')
  .addHelpText('after', formatExamples('deny 9c41 "Use the copy in vendor/"'))
  .action((idPrefix: string, reason: string[], options: JsonOption) =>
    sendReply(idPrefix, options, 'Denied', () => ({ decision: 'deny', answer: reason.join(' ') })),
  )

export const answer = createPromptCommand('answer')
  .description("answer a task's question")
  .argument('<answers...>', "one for each question: an option's number or label, or your own text")
  .addHelpText('after', formatExamples('answer q-7be0 2', 'answer q-7be0 "Keep both formats"'))
  .action((idPrefix: string, texts: string[], options: JsonOption) =>
    sendReply(idPrefix, options, 'Answered', (prompt) => {
      if (prompt.type === 'approval')
        throw new AppError('invalid_input', 'That is an approval. Use `approve` or `deny`.')
      const { questions } = prompt
      const inputs = questions.length === 1 ? [texts.join(' ')] : texts
      if (inputs.length === questions.length)
        return { answers: questions.map((question, i) => parseAnswer(question, inputs[i] ?? '')) }
      throw new AppError(
        'invalid_input',
        `It has ${formatCount(questions.length, 'question')}. Pass one answer for each, in quotes.`,
      )
    }),
  )
