import { Command } from 'commander'
import { formatCliCommand } from '../../utils/package.ts'
import { TaskStatus } from '../../tasks/task.ts'
import { resolveSessionId } from '../client/ids.ts'
import { withDaemonClient } from '../client/daemon-client.ts'
import { expandPath } from '../../../shared/home.ts'
import { STATUS_STYLES } from '../follow/result.ts'
import { formatAge, formatDuration, shortenId, shortenPath } from '../format.ts'
import { formatExamples, parseCount, parseTimeOption, type JsonOption } from '../options.ts'
import { printNotice, printJson, applyStyle } from '../output.ts'
import { printTable } from '../table.ts'
import type { ToolResults } from '../client/tool-results.ts'

const PAGE_SIZE = 1000

interface Options extends JsonOption {
  status?: string
  session?: string
  cwd?: string
  text?: string
  since?: number
  until?: number
  changes?: string
  limit: number
}

export const command = new Command('tasks')
  .description("list every client's latest tasks, oldest first")
  .option('--status <status>', `${TaskStatus.options.join(', ')}; failed is error`, (text) =>
    text.replace(/^\s*failed\s*$/i, 'error'),
  )
  .option('-s, --session <id>', "only this session's")
  .option('-C, --cwd <directory>', 'only those in this directory or below it')
  .option('--text <words>', 'only those with these words in their id, title, text or summary')
  .option(
    '--since <time>',
    'only those created since a date, or within a duration such as 7d',
    parseTimeOption,
  )
  .option('--until <time>', 'only those created before that', parseTimeOption)
  .option('--changes <state>', 'pending, applied, reverted or discarded')
  .option('-n, --limit <count>', 'maximum number of rows', parseCount, 20)
  .option('--json', 'print JSON')
  .addHelpText('after', formatExamples('tasks', 'tasks --status error -n 100 --json'))
  .action(({ session, cwd, changes, limit, json, ...options }: Options) =>
    withDaemonClient(async (sidecar) => {
      const filter = {
        ...options,
        cwd: cwd && expandPath(cwd),
        changesState: changes,
        sessionId: session === undefined ? undefined : resolveSessionId(session),
      }
      const rows = []
      let page: ToolResults['task_list'] | undefined
      do {
        const pageSize = Math.min(limit - rows.length, PAGE_SIZE)
        page = await sidecar.call('task_list', { ...filter, before: page?.nextBefore, limit: pageSize })
        rows.unshift(...page.tasks)
      } while (page.nextBefore !== undefined && rows.length < limit)
      if (json) return printJson(rows)
      if (rows.length === 0 && Object.values(filter).some(Boolean)) return printNotice('No tasks match.')
      if (rows.length === 0) return printNotice(`No tasks. Start one with: ${formatCliCommand('run TASK')}`)
      if (page.nextBefore !== undefined) printNotice('There are older tasks; raise --limit to see them.')
      printTable(
        ['TASK', 'STATUS', 'CHANGES', 'CREATED', 'DURATION', 'CALLER', 'DIRECTORY', 'TITLE'],
        rows.map((task) => [
          shortenId(task.taskId),
          applyStyle(STATUS_STYLES[task.status], task.held ? 'held' : task.status),
          task.changesState ?? '-',
          formatAge(task.createdAt),
          task.startedAt ? formatDuration((task.finishedAt ?? Date.now()) - task.startedAt) : '',
          task.caller,
          shortenPath(task.repository ?? task.cwd) +
            (task.isolated ? ' (clone)' : '') +
            (task.node ? ` on ${task.node}` : ''),
          [
            task.title,
            task.candidateOf && `(candidate of ${shortenId(task.candidateOf)})`,
            task.retriedAs && `(retried as ${shortenId(task.retriedAs)})`,
          ]
            .filter(Boolean)
            .join(' '),
        ]),
      )
    }),
  )
