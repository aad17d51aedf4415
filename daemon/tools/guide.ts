import { getTaskTtlMs } from '../tasks/retention.ts'
import type { Config } from '../config/schema.ts'
import { DEFAULT_WAIT_MS, MAX_TEXT_CHARS, MAX_WAIT_MS } from './fields.ts'

export const GUIDE_SECTIONS = ['concepts', 'workflows', 'errors', 'results', 'limits'] as const
type GuideSection = (typeof GUIDE_SECTIONS)[number]

const formatTimeout = (ms: number) => (ms === 0 ? 'none' : `${ms} ms`)

const SECTIONS: Record<GuideSection, (config: Config) => string> = {
  concepts: () => `## Concepts

- **dsh** is a coding agent that works on this server's files. It sees only the text that you send.
- A **task** is one piece of work: queued, running, then done, error or cancelled. Once accepted it is never lost or run twice, even if dsh restarts.
- A **session** is a conversation. Tasks in one directory continue the same one unless you pass \`newSession\`; \`sessionId\` picks one.
- **Roots** are the directories that you may work in. Tasks that write one directory run one at a time.
- The **sandbox** limits what the agent reads, writes and connects to; a warning names the setting that would allow a denied access. Your token has a sandbox limit.
- A **prompt** is an approval or a question that a task waits on.`,

  workflows: () => `## Workflows

**One task.** \`agent_run {task, cwd, verify: "npm test"}\`. While status is queued or running, call \`task_wait {taskId}\`. Follow up with \`agent_run {task, sessionId}\`.

**Parallel tasks.** Start each with \`isolate: true\` and \`timeoutMs: 0\`. Call \`task_wait {taskIds}\` until none is unfinished. Read each \`task_diff\`, then \`task_apply\` or \`task_discard\`. After a conflict, \`task_update\` has the agent resolve it. With \`autoApply: true\` and \`verify\`, each task merges, verifies and applies itself; check \`changesState\`.

**A plan.** \`dependsOn: [taskId]\` starts a task after those are done, from their work. \`task_retry\` resubmits a failed task and its dependents. \`candidates: 3\` with \`verify\` keeps the best of three attempts. \`outputSchema\` returns the answer as JSON in \`output\`.

**A prompt.** A wait returns early with \`prompts\`. Call \`prompt_respond {promptId, decision}\` for an approval, or \`{promptId, answer}\` for a question, then wait again.

**Steering.** \`agent_steer {taskId, message}\` redirects a running task. \`task_cancel\` stops it. \`task_revert\` undoes its changes.

**A safe retry.** Pass an \`idempotencyKey\`. Sending the same call again returns the first task.`,

  errors: () => `## Errors

| Text | Do this |
|---|---|
| cwd not allowed | Use a directory inside the roots that the message lists. |
| unknown model, preset or mode | Use one of the values that the message lists. |
| sandbox limit | Stay within it, or ask the operator for a wider token. |
| task queue full | Wait for a task to finish, or cancel one. |
| task not found | It expired, or is another token's. |
| dsh is down | Wait. Accepted tasks resume when it reconnects; do not resubmit them. |
| interrupted, stalled, timed out | Read the evidence, then continue by \`sessionId\`. |
| verify failed | Read \`evidence.verify.outputTail\`, then continue by \`sessionId\`, or call \`task_revert\`. |

A failed task has \`status: "error"\`, with its evidence, and \`next\` says what to do. Only \`agent_run\` also flags it as a tool error, unless the endpoint has \`?failures=result\`.`,

  results: () => `## Results

\`changes\`, \`verification\` and \`leftovers\` are the agent's claims. \`evidence\` is measured: \`files\` changed (null if that could not be measured), \`commands\` with exit codes, the \`verify\` result, and \`warnings\`. Trust the evidence.

| detail | Size | Content |
|---|---|---|
| status | tiny | The task's status |
| summary | about 3,000 characters | Claims, evidence and the end of the answer |
| normal | about 9,000 | Also the first tool calls and results |
| full | up to 150,000 | More of everything |

\`task_wait {taskId, offset: 0}\` pages the whole answer, and \`task_diff\` the whole diff.`,

  limits: (config) => `## Limits

- Waits: ${DEFAULT_WAIT_MS} ms by default, at most ${MAX_WAIT_MS}. Work then continues.
- Text: ${MAX_TEXT_CHARS} characters a field.
- Tasks: ${config.maxConcurrent} concurrent, ${config.maxQueue} unfinished. Timeout: ${formatTimeout(config.taskTimeoutMs)}. Expiry of results: ${formatTimeout(getTaskTtlMs(config))}.
- Deadline of a prompt: ${formatTimeout(config.promptTimeoutMs)}. Of a silent agent: ${formatTimeout(config.stallTimeoutMs)}. Of verify and setup: ${formatTimeout(config.verifyTimeoutMs)}.
- Isolated clones: ${config.maxClones}.`,
}

export function buildGuide(section: GuideSection | 'all', config: Config): string {
  const sections = section === 'all' ? GUIDE_SECTIONS : [section]
  return sections.map((name) => SECTIONS[name](config)).join('\n\n')
}

/** Builds the MCP server instructions that a client receives on connection. */
export function buildInstructions({ resourceFirst }: Pick<Config, 'resourceFirst'>): string {
  const instructions =
    'Delegates coding work to dsh, an agent on this server. Call agent_run with a self-contained task, its cwd, and if you can a verify command. ' +
    'While status is queued or running, call task_wait; answer any prompts with prompt_respond. Trust evidence over what the agent claims. ' +
    'Accepted tasks survive restarts, so do not submit one twice.'
  return resourceFirst
    ? `${instructions} Resources replace these tools: task_list is dsh://queue, task_result dsh://queue/{taskId}, session_list dsh://sessions, model_list dsh://models, dsh_status dsh://status. The guide is dsh://guide.`
    : instructions
}
