import { text } from 'node:stream/consumers'
import { Command } from 'commander'
import { expandPath } from '../../../shared/home.ts'
import { Sandbox } from '../../../shared/sessions.ts'
import { AppError } from '../../../shared/errors.ts'
import type { FileArgument } from '../../tasks/input-files.ts'
import { LOCAL_NODE } from '../../config/schema.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { resolveSessionId, resolveTaskId } from '../client/ids.ts'
import { withDaemonClient, type DaemonClient } from '../client/daemon-client.ts'
import { readPlan } from '../plan/plan-file.ts'
import { followRetry, runPlan } from '../plan/run-plan.ts'
import { collectFiles, readSchemaFile } from '../file-option.ts'
import { followTask, submitTask, type FollowOptions, type StartTool } from '../follow/follow.ts'
import { shortenId } from '../format.ts'
import {
  collectValues,
  formatExamples,
  parseDuration,
  createTaskCommand,
  type JsonOption,
} from '../options.ts'
import { printNotice, printLine, printJson } from '../output.ts'

/** Options not listed here are passed to `task_inbox` unchanged. */
interface Options extends JsonOption {
  cwd?: string
  repository?: string
  node?: string
  file?: FileArgument[]
  plan?: string
  dependsOn?: string[]
  session?: string
  new?: boolean
  key?: string
  effort?: string
  timeout?: number
  copy?: string[]
  protect?: string[]
  detach?: boolean
  quiet?: boolean
}

export const run = new Command('run')
  .description('run a task, and follow it until it finishes')
  .argument('[task...]', 'the task text; if omitted or -, it is read from stdin')
  .option('-C, --cwd <directory>', 'the working directory (default: the current directory)')
  .option('--repository <url>', 'work in a clone of this remote repository, instead of a directory')
  .option('--ref <name>', 'its branch, tag or commit (default: its default branch)')
  .option('--node <name>', 'in a cluster, the node to run on (default for the current directory: this one)')
  .option(
    '--file <[target=]path>',
    'a file to write into the working directory first (repeatable)',
    collectFiles,
  )
  .option('--verify <command>', 'a shell command that must pass for the task to be done')
  .option('--verify-retries <count>', 'maximum retries after a failed verify command (default: 1)')
  .option('--isolate', 'work in a private clone; `apply` applies its changes')
  .option('--no-isolate', 'work in the directory itself, even if the project file says otherwise')
  .option('--setup <command>', 'a shell command that prepares that clone')
  .option(
    '--setup-cache-key <glob>',
    'the files on which the result of setup depends (repeatable)',
    collectValues,
  )
  .option('--copy <glob>', 'ignored files to copy into the clone, such as .env (repeatable)', collectValues)
  .option('--auto-apply', 'merge the origin into the clone, verify again, and apply the result')
  .option('--protect <glob>', 'files that the task must not change (repeatable)', collectValues)
  .option('--plan <file>', 'run the steps of a YAML file; the other options are their defaults')
  .option('--depends-on <task>', 'start when this task is done, from its work (repeatable)', collectValues)
  .option('--candidates <count>', 'run 2 to 8 attempts, and select the best that passes --verify')
  .option('--output-schema <file>', "a JSON Schema for the agent's final answer", readSchemaFile)
  .option('--questions <policy>', 'ask, or never, which has the agent decide for itself')
  .option('-s, --session <id>', "continue this session, or this task's")
  .option('--new', "do not continue the directory's last session")
  .option('--context <text>', 'additional context for the agent')
  .option('--title <text>', 'a name for the task')
  .option('--sandbox <mode>', Sandbox.options.join(', '))
  .option('--approval <policy>', 'ask, or never, which denies every approval request')
  .option('--preset <name>', "one of dsh's agent presets")
  .option('--provider <name>', "the model's provider")
  .option('--model <name>', 'the model')
  .option('--effort <level>', "the model's reasoning effort")
  .option('--max-tokens <count>', 'token limit of the task; 0 is unlimited')
  .option('--timeout <time>', 'timeout of the task, such as 90s or 15m', parseDuration)
  .option('--key <text>', 'an idempotency key: a retry with the same key returns the first task')
  .option('-d, --detach', "print the task's id and return immediately")
  .option('-q, --quiet', 'show no progress')
  .option('--json', 'print the result as JSON')
  .addHelpText(
    'after',
    '\nCtrl-C cancels the task. Exit code: 0 done, 1 could not run, 2 failed, 3 cancelled,\n4 held until the model key or account is fixed, 130 Ctrl-C.',
  )
  .addHelpText(
    'after',
    formatExamples(
      'run "Fix the failing test" --verify "npm test"',
      'run --isolate --setup "npm ci" < task.md',
      'run --plan plan.yml',
      'run -s 3f2a "Now add a test for it"',
    ),
  )
  .action(runTask)

async function runTask(words: string[], options: Options): Promise<void> {
  const {
    cwd,
    plan,
    dependsOn,
    file: files,
    session,
    new: newSession,
    key,
    effort,
    timeout,
    copy,
    protect,
    detach,
    quiet,
    json,
    ...toolArgs
  } = options
  if (plan !== undefined && (words.length > 0 || dependsOn))
    throw new AppError(
      'invalid_input',
      '--plan takes no task text and no --depends-on. Put them in the file.',
    )
  if (plan === undefined && words.length === 0 && process.stdin.isTTY) {
    throw new AppError(
      'invalid_input',
      `The task argument is missing. Example: ${formatCliCommand('run "Fix the failing test"')}`,
    )
  }
  const args = {
    ...toolArgs,
    files,
    cwd: cwd && expandPath(cwd),
    sessionId: session === undefined ? undefined : resolveSessionId(session),
    newSession,
    reasoningEffort: effort,
    maxDurationMs: timeout,
    copyFiles: copy,
    protectedPaths: protect,
  }
  if (plan !== undefined) {
    const steps = readPlan(
      plan,
      Object.fromEntries(Object.entries(args).filter(([, value]) => value !== undefined)),
    )
    return withDaemonClient((sidecar) => runPlan(sidecar, steps, { key, detach, quiet, json }))
  }
  await withDaemonClient(async (sidecar) => {
    const taskText = words.join(' ')
    const usesCurrentDirectory = (cwd ?? session ?? options.repository) === undefined
    const taskArgs = {
      ...args,
      task: taskText === '' || taskText === '-' ? await text(process.stdin) : taskText,
      ...(usesCurrentDirectory && { cwd: expandPath('.'), node: options.node ?? LOCAL_NODE }),
      dependsOn: dependsOn?.map(resolveTaskId),
      idempotencyKey: key,
    }
    await startTask(sidecar, 'task_inbox', taskArgs, { detach, quiet, json })
  })
}

async function startTask(
  sidecar: DaemonClient,
  tool: StartTool,
  args: object,
  { detach, quiet, json }: Options,
): Promise<void> {
  const { accepted, isInterrupted } = await submitTask(sidecar, tool, args)
  if (detach && !isInterrupted) return json ? printJson(accepted) : printLine(accepted.taskId)
  if (!quiet)
    printNotice(
      `Task ${shortenId(accepted.taskId)} is accepted, in session ${shortenId(accepted.sessionId)}.`,
    )
  await followTask(sidecar, accepted.taskId, { json, quiet, isCancellable: true, isInterrupted })
}

export const update = createTaskCommand('update')
  .description("merge the origin's current files into a task's clone; the agent resolves any conflict")
  .option('-d, --detach', "print the new task's id and return immediately")
  .option('-q, --quiet', 'show no progress')
  .option('--json', 'print the result as JSON')
  .addHelpText('after', '\nThis starts a new task in the same session. The exit code is that of `run`.')
  .addHelpText('after', formatExamples('update 3f2a'))
  .action((task: string, options: Options) =>
    withDaemonClient((sidecar) =>
      startTask(sidecar, 'task_update', { taskId: resolveTaskId(task) }, options),
    ),
  )

export const retry = createTaskCommand('retry')
  .description('submit a failed task again, with the tasks that failed because of it')
  .option('-d, --detach', 'print the new ids and return immediately')
  .option('-q, --quiet', 'show no progress')
  .option('--json', 'print the results as JSON')
  .addHelpText('after', '\nThe output and exit code are those of `run --plan`.')
  .addHelpText('after', formatExamples('retry 3f2a'))
  .action((task: string, options: Options) =>
    withDaemonClient((sidecar) => followRetry(sidecar, resolveTaskId(task), options)),
  )

export const wait = createTaskCommand('wait')
  .description("follow any client's task until it finishes, as `run` does")
  .option('-q, --quiet', 'show no progress')
  .option('--json', 'print the result as JSON')
  .addHelpText('after', '\nCtrl-C leaves the task running. The exit code is that of `run`.')
  .addHelpText('after', formatExamples('wait 3f2a'))
  .action((task: string, options: FollowOptions) =>
    withDaemonClient((sidecar) => followTask(sidecar, resolveTaskId(task), options)),
  )

export const cancel = createTaskCommand('cancel')
  .description('cancel a task, without reverting its file changes')
  .option('--json', 'print JSON')
  .addHelpText('after', formatExamples('cancel 3f2a'))
  .action((task: string, { json }: JsonOption) =>
    withDaemonClient(async (sidecar) => {
      const taskId = resolveTaskId(task)
      let { status, cancelling } = await sidecar.call('task_cancel', { taskId })
      if (cancelling)
        status = (await sidecar.call('task_wait', { taskId, detail: 'status' })).status ?? status
      if (json) return printJson({ taskId, status })
      const id = shortenId(taskId)
      if (status === 'running')
        printLine(
          `Task ${id} is stopping. Its status becomes cancelled when dsh has terminated its commands.`,
        )
      else if (status === 'cancelled') printLine(`Task ${id} is cancelled.`)
      else printLine(`Task ${id} had already finished (${status}).`)
    }),
  )
