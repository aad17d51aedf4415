import { Command } from 'commander'
import { getSidecarHome } from '../../../shared/home.ts'
import { formatCliCommand, describeVersionMismatch } from '../../utils/package.ts'
import { formatCount } from '../../utils/text.ts'
import type { Prompt } from '../client/tool-results.ts'
import { resolveTaskId } from '../client/ids.ts'
import { withDaemonClient, type DaemonClient } from '../client/daemon-client.ts'
import { describePrompt, describeAnswerCommands } from '../follow/prompt-text.ts'
import { printOutage, printResult, describeState } from '../follow/result.ts'
import { formatDuration, shortenId } from '../format.ts'
import { describeMissingEndpoint } from '../startup-banner.ts'
import { formatExamples, type JsonOption } from '../options.ts'
import { printLine, printJson, applyStyle } from '../output.ts'
import { describeOutage } from '../outages.ts'
import { formatTable, labelRows } from '../table.ts'

export const command = new Command('status')
  .description('show the daemon, dsh, the queue and open prompts; or one task')
  .argument('[task]', 'an id or id prefix')
  .option('--json', 'print JSON')
  .addHelpText('after', formatExamples('status', 'status 3f2a --json'))
  .action((task: string | undefined, { json }: JsonOption) =>
    withDaemonClient((sidecar) =>
      task === undefined ? printOverview(sidecar, json) : printTask(sidecar, resolveTaskId(task), json),
    ),
  )

async function printOverview(sidecar: DaemonClient, json = false): Promise<void> {
  const [status, { prompts }] = await Promise.all([
    sidecar.call('dsh_status'),
    sidecar.call('pending_prompts'),
  ])
  if (json) return printJson({ ...status, prompts })
  const { version, pid, uptimeMs, listening, endpoint, host, config, stats, connections } = status
  const { running, queued, done, error, cancelled } = stats.queue
  const clients = connections.filter(({ userAgent }) => userAgent !== 'dsh-sidecar cli')
  const mismatch = describeVersionMismatch(status)
  const rows = [
    ['Daemon', `${version}, up ${formatDuration(uptimeMs)}, pid ${pid}`],
    ...(mismatch ? [['', applyStyle('yellow', `${mismatch} Restart it, and dsh.`)]] : []),
    [
      'dsh',
      host.state === 'up'
        ? `${host.version}, pid ${host.pid}, ${formatCount(stats.liveAgents, 'agent')} in memory`
        : applyStyle('red', `down: ${host.reason}. See \`${formatCliCommand('doctor')}\`.`),
    ],
    ...status.outages.map((outage) => [
      'Provider',
      applyStyle('red', `${describeOutage(outage)} (see \`${formatCliCommand('doctor')}\`)`),
    ]),
    [
      'Endpoint',
      listening ? endpoint : applyStyle('yellow', `none, as ${describeMissingEndpoint(getSidecarHome())}`),
    ],
    ...labelRows(
      'Cluster',
      status.cluster ? [`node ${status.cluster.node} (see \`${formatCliCommand('cluster status')}\`)`] : [],
    ),
    ...labelRows('Roots', config.workspaceRoots),
    ['Tasks', `${running} running, ${queued} queued, ${done} done, ${error} failed, ${cancelled} cancelled`],
    ['Clients', [...new Set(clients.map(({ userAgent }) => userAgent))].join(', ') || 'none'],
  ]
  console.log(formatTable(rows))
  printPrompts(prompts)
}

async function printTask(sidecar: DaemonClient, taskId: string, json = false): Promise<void> {
  const { results, unfinished, prompts = [] } = await sidecar.pollTask(taskId)
  if (json) return printJson(results[0] ?? { ...unfinished[0], prompts })
  for (const result of results) printResult(result)
  for (const task of unfinished) {
    printLine(`Task ${shortenId(taskId)}: ${describeState(task)}`)
    if (task.outage) printOutage(task.outage)
  }
  printPrompts(prompts)
}

function printPrompts(prompts: Prompt[]): void {
  for (const prompt of prompts) {
    printLine(applyStyle('bold', `\nTask ${shortenId(prompt.taskId)} waits for an answer`))
    for (const line of [...describePrompt(prompt), describeAnswerCommands(prompt)]) printLine(line)
  }
}
