// The scripted model of the soak; its replies depend only on the conversation. The first attempt appends
// unconditionally, so a duplicate delivery writes two lines. Only a retry checks the file first.
import { bash, say, subagent, summary, type Message, type ModelRequest, type Reply } from '../steps.ts'
import { getEffectFile, getFixFile, getProcessTag, getStepFile, type Plan } from './plan.ts'

const TASK_PATTERN = /^Soak (task|step|part|part again) (\d+)\./m
const RESUME_PATTERN = /^dsh was restarted/
const VERIFY_PATTERN = /^The caller checks your work/

export const buildTaskText = ({ index }: Plan) => `Soak task ${index}.`

/** Maximum count of each message type of a task in one conversation. */
export interface ReceivedMessages {
  tasks: number
  resumes: number
  verifyFailures: number
  sessions: Set<string>
}

const findMessages = (messages: Message[], pattern: RegExp) =>
  messages.filter(({ role, content }) => role === 'user' && pattern.test(content))

export class SoakAgent {
  readonly received = new Map<number, ReceivedMessages>()
  readonly #plans: Plan[]

  constructor(plans: Plan[]) {
    this.#plans = plans
  }

  readonly createReply = ({ messages, sessionId }: ModelRequest): Reply => {
    const tasks = findMessages(messages, TASK_PATTERN)
    const task = tasks.at(-1)
    const [prefix = '', role, index] = TASK_PATTERN.exec(task?.content ?? '') ?? []
    const plan = this.#plans[Number(index)]
    if (!task || !plan) throw new Error('The conversation has no task.')
    const history = messages.slice(messages.indexOf(task) + 1)
    if (role === 'step') return appendLine(plan, getStepFile(plan), history) ?? summary({ changes: 'a step' })
    if (role !== 'task')
      return (
        appendLine(plan, getEffectFile(plan), history, role === 'part again') ?? say('The part is written.')
      )

    const previousCounts = this.received.get(plan.index)
    const deliveryCount = tasks.filter(({ content }) => content.includes(prefix)).length
    this.received.set(plan.index, {
      tasks: Math.max(previousCounts?.tasks ?? 0, deliveryCount),
      resumes: Math.max(previousCounts?.resumes ?? 0, findMessages(history, RESUME_PATTERN).length),
      verifyFailures: Math.max(
        previousCounts?.verifyFailures ?? 0,
        findMessages(history, VERIFY_PATTERN).length,
      ),
      sessions: (previousCounts?.sessions ?? new Set<string>()).add(sessionId),
    })
    return getNextStep(plan, history) ?? summary({ changes: getEffectFile(plan) }, `Finished ${plan.index}.`)
  }
}

/** Returns undefined when no step remains. */
function getNextStep(plan: Plan, history: Message[]): Reply | undefined {
  const file = getEffectFile(plan)
  switch (plan.kind) {
    case 'subagent':
      return delegateWork(history, /The part is written/, (isRetry) =>
        subagent(`Soak ${isRetry ? 'part again' : 'part'} ${plan.index}.`),
      )
    case 'background':
      return delegateWork(history, /^background job [^]*completed/, (isRetry) =>
        bash(buildCommand(plan, file, isRetry), { run_in_background: true }),
      )
    case 'verify':
      return (
        appendLine(plan, file, history) ??
        (findMessages(history, VERIFY_PATTERN)[0] && appendLine(plan, getFixFile(plan), history))
      )
    default:
      return appendLine(plan, file, history)
  }
}

const listToolCalls = (messages: Message[]) => messages.flatMap(({ tool_calls = [] }) => tool_calls)

function appendLine(plan: Plan, file: string, history: Message[], isRetry = false): Reply | undefined {
  if (history.some(({ role, content }) => role === 'tool' && content.includes(`wrote ${file}`)))
    return undefined
  const hasAttempted = listToolCalls(history).some((call) => call.function.arguments.includes(file))
  return bash(buildCommand(plan, file, isRetry || hasAttempted))
}

function buildCommand(plan: Plan, file: string, isRetry: boolean): string {
  const tag = getProcessTag(plan)
  return [
    plan.kind === 'orphan' && `setsid -f bash -c 'exec -a ${tag} sleep 300' >/dev/null 2>&1`,
    `(exec -a ${tag} sleep ${plan.seconds})`,
    `${isRetry ? `[ -s ${file} ] || ` : ''}echo ran >> ${file}`,
    `echo wrote ${file}`,
  ]
    .filter(Boolean)
    .join('; ')
}

/** Starts background work and waits for a message that matches `notice`. Restarts it only after a resume. */
function delegateWork(history: Message[], notice: RegExp, startWork: (isRetry: boolean) => Reply) {
  if (findMessages(history, notice).length > 0) return undefined
  const resume = findMessages(history, RESUME_PATTERN).at(-1)
  const recentMessages = resume ? history.slice(history.indexOf(resume)) : history
  return listToolCalls(recentMessages).length > 0
    ? say('Waiting.')
    : startWork(listToolCalls(history).length > 0)
}
