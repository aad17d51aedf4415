import { relative, resolve } from 'node:path'
import { getSidecarHome } from '../../../shared/home.ts'
import { AppError } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { StorageLayout } from '../../changes/storage-layout.ts'
import { PatchStore } from '../../changes/patch-store.ts'
import { resolveTaskId, readTask } from '../client/ids.ts'
import { withDaemonClient, type DaemonClient } from '../client/daemon-client.ts'
import { shortenId } from '../format.ts'
import { collectValues, formatExamples, createTaskCommand, type JsonOption } from '../options.ts'
import { printNotice, printJson, renderText, applyStyle, printLine, type Style } from '../output.ts'
import type { ToolResults } from '../client/tool-results.ts'
import { printFiles, printWarning } from '../follow/result.ts'

const LINE_STYLES: [RegExp, Style][] = [
  [/^(diff --git|index|--- a\/|\+\+\+ b\/|--- \/dev|\+\+\+ \/dev)/, 'bold'],
  [/^@@/, 'cyan'],
  [/^\+/, 'green'],
  [/^-/, 'red'],
]

export const diff = createTaskCommand('diff')
  .description('show the diff of a finished task')
  .argument('[path]', "only this file or directory, relative to the task's directory")
  .option('--json', 'print JSON')
  .addHelpText(
    'after',
    '\nIf stdout is a file or pipe, the output is the exact patch, binary files included. To apply that, run in the task\'s directory:\n  git apply --directory="$(git rev-parse --show-prefix)" FILE',
  )
  .addHelpText('after', formatExamples('diff 3f2a', 'diff 3f2a src/ > fix.patch'))
  .action((task: string, pathArgument: string | undefined, { json }: JsonOption) =>
    withDaemonClient(async (sidecar) => {
      const taskId = resolveTaskId(task)
      const cwd = readTask(taskId)?.cwd ?? '/'
      const path = pathArgument && relative(cwd, resolve(cwd, pathArgument))
      const firstPage = await readPage(sidecar, taskId, path, 0)
      const { fileCount, earlierUnapplied } = firstPage
      if (earlierUnapplied && !json) {
        printNotice(
          `\`${formatCliCommand('apply')}\` also applies these earlier tasks, so read their diffs too: ${earlierUnapplied.map(shortenId).join(', ')}.`,
        )
      }
      if (fileCount === 0 && !json) return printNotice('The task changed no file.')
      if (!json && !process.stdout.isTTY) {
        // A tool result is text, so it cannot represent arbitrary bytes.
        const patches = new PatchStore(new StorageLayout(getSidecarHome()))
        return void process.stdout.write(await patches.readExact(taskId, path))
      }
      let patch = firstPage.diff
      for (let page = firstPage; page.nextOffset !== undefined; patch += page.diff) {
        page = await readPage(sidecar, taskId, path, page.nextOffset)
      }
      if (json) return printJson({ taskId, fileCount, diff: patch, earlierUnapplied })
      const lines = patch.split(/(?<=\n)/).map((line) => {
        const style = LINE_STYLES.find(([pattern]) => pattern.test(line))?.[1]
        return [applyStyle(style, line.replace(/\r?\n$/, '')), '\n']
      })
      process.stdout.write(renderText(lines.flat()))
    }),
  )

async function readPage(sidecar: DaemonClient, taskId: string, path: string | undefined, offset: number) {
  const page = await sidecar.call('task_diff', { taskId, path, offset })
  if ('diff' in page) return page
  throw new AppError(
    'conflict',
    `The task is still ${page.status}, and its diff is available after it finishes. Run: ${formatCliCommand(`wait ${shortenId(taskId)}`)}`,
  )
}

type ChangeTool = 'task_apply' | 'task_revert' | 'task_discard'

function createChangeCommand<Tool extends ChangeTool>(
  tool: Tool,
  printResult: (result: ToolResults[Tool]) => void,
) {
  return createTaskCommand(tool.replace('task_', ''))
    .option('--json', 'print JSON')
    .action((task: string, { json, path: paths, ...args }: JsonOption & { path?: string[] }) =>
      withDaemonClient(async (sidecar) => {
        const result = await sidecar.call(tool, { taskId: resolveTaskId(task), paths, ...args })
        if (json) return printJson(result)
        printResult(result)
        if ('warning' in result && result.warning) printWarning(result.warning)
      }),
    )
}

type WriteResult = Pick<ToolResults['task_revert'], 'changed' | 'directory' | 'files' | 'fileCount'>

function printWriteResult(verb: string, { changed, directory, files, fileCount }: WriteResult): void {
  if (!changed) return printLine(`No changes remain to be ${verb.toLowerCase()}.`)
  printFiles(files, fileCount)
  printLine(`${verb} in ${directory}.`)
}

export const apply = createChangeCommand('task_apply', (result) => {
  if ('branch' in result)
    printLine(
      `The changes are on the ${result.pushed ? 'remote ' : ''}branch ${result.branch}, at ${result.commit.slice(0, 12)}.`,
      result.pushed === false ? " It is only in the sidecar's mirror; add --push to publish it." : '',
    )
  else printWriteResult('Applied', result)
})
  .description("apply an isolated task's changes to its directory; on a conflict, nothing changes")
  .option('--branch <name>', 'commit them to this new branch, without changing the working tree')
  .option('--push', 'push that branch to the repository of the task; never forces')
  .option('-m, --message <text>', "the message of the task's commit on that branch")
  .option(
    '--path <glob>',
    "apply only these files, relative to the task's directory (repeatable)",
    collectValues,
  )
  .option('--force', 'also apply the changes of a task that failed or was cancelled')
  .addHelpText(
    'after',
    formatExamples('apply 3f2a', 'apply 3f2a --path src', 'apply 3f2a --branch fix-login'),
  )

export const revert = createChangeCommand('task_revert', (result) => {
  printWriteResult('Reverted', result)
  if (result.keptIn) printLine(`The replaced files are kept in ${result.keptIn}.`)
})
  .description("revert a task's changes, and keep later edits")
  .addHelpText('after', formatExamples('revert 3f2a'))

export const discard = createChangeCommand('task_discard', ({ changed }) =>
  printLine(changed ? 'The clone is deleted.' : 'The clone was already deleted.'),
)
  .description("delete an isolated task's clone, including unapplied changes")
  .addHelpText('after', formatExamples('discard 3f2a'))
