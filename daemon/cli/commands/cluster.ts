import { setTimeout as sleep } from 'node:timers/promises'
import { Command } from 'commander'
import type { ClusterStatus, NodeState } from '../../../shared/panel.ts'
import { LOCAL_NODE } from '../../config/schema.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { formatCount } from '../../utils/text.ts'
import { withClusterClient, type CallCluster } from '../client/cluster-client.ts'
import { formatAge } from '../format.ts'
import { formatExamples, type JsonOption } from '../options.ts'
import { applyStyle, printJson, printLine, printNotice, type Style } from '../output.ts'
import { printTable } from '../table.ts'

const POLL_INTERVAL_MS = 500
const STATE_STYLES: Record<NodeState, Style> = {
  ready: 'green',
  draining: 'yellow',
  unknown: 'yellow',
  dsh_down: 'red',
  down: 'red',
}

export const command = new Command('cluster')
  .description('show and manage the nodes of a cluster')
  .addHelpText('after', formatExamples('cluster status', 'cluster drain'))

command
  .command('status')
  .description('list the nodes; the exit code is 1 if the database is unavailable')
  .option('--json', 'print JSON')
  .action(async ({ json }: JsonOption) => {
    const status = await withClusterClient((callCluster) => callCluster({ action: 'status' }))
    if (status.databaseProblem !== undefined) process.exitCode = 1
    if (json) printJson(status)
    else printStatus(status)
  })

command
  .command('drain')
  .description('give a node no new tasks, and wait until those that it has are finished')
  .argument('[node]', 'default: this node')
  .option('--no-wait', 'return immediately')
  .action((node: string | undefined, { wait }: { wait: boolean }) =>
    withClusterClient(async (callCluster) => {
      const status = await callCluster({ action: 'drain', node })
      const name = resolveNodeName(node, status)
      if (wait) await waitUntilDrained(callCluster, name)
      printLine(
        `Node ${name} ${wait ? 'is drained, and can be stopped' : 'takes no new tasks'}. To undo that, run: ${formatCliCommand(`cluster resume ${name}`)}`,
      )
    }),
  )

command
  .command('resume')
  .description('give a drained node tasks again')
  .argument('[node]', 'default: this node')
  .action(async (node: string | undefined) => {
    const status = await withClusterClient((callCluster) => callCluster({ action: 'resume', node }))
    printLine(`Node ${resolveNodeName(node, status)} is no longer drained.`)
  })

command
  .command('remove')
  .description('forget a node that is gone, and fail the unfinished tasks in its directories')
  .argument('<node>')
  .action(async (node: string) => {
    await withClusterClient((callCluster) => callCluster({ action: 'remove', node }))
    printLine(`Node ${node} is removed.`)
  })

function resolveNodeName(argument = LOCAL_NODE, status: ClusterStatus): string {
  const name = argument.trim().toLowerCase()
  return name === LOCAL_NODE ? status.node : name
}

async function waitUntilDrained(callCluster: CallCluster, name: string): Promise<void> {
  for (let lastCount = 0; ; await sleep(POLL_INTERVAL_MS)) {
    const { nodes, databaseProblem, unpublishedRecords } = await callCluster({ action: 'status' })
    const { running = 0, queued = 0, state } = nodes.find((node) => node.name === name) ?? {}
    const count = running + queued
    if (count === 0 && unpublishedRecords === 0 && databaseProblem === undefined) return
    if (count !== lastCount && count > 0)
      printNotice(
        `Waiting for ${formatCount(count, 'task')} on ${name}${state === 'down' ? ', which is down' : ''}.`,
      )
    lastCount = count
  }
}

function printStatus({
  node: ownName,
  nodes,
  databaseProblem,
  waitingTasks,
  unpublishedRecords,
}: ClusterStatus): void {
  printTable(
    ['NODE', 'STATE', 'RUNNING', 'QUEUED', 'VERSION', 'LAST SEEN'],
    nodes.map(({ name, state, running, slots, queued, version = '-', seenAt }) => [
      name === ownName ? `${name} (this node)` : name,
      applyStyle(STATE_STYLES[state], state),
      `${running}/${slots}`,
      String(queued),
      version,
      formatAge(seenAt),
    ]),
  )
  if (databaseProblem === undefined)
    printLine(`\nShared queue: ${formatCount(waitingTasks, 'task')} waiting for a slot.`)
  else
    printLine(
      applyStyle(
        'red',
        `The database is unavailable (${databaseProblem}). This node has ${formatCount(unpublishedRecords, 'change')} to publish.`,
      ),
    )
}
