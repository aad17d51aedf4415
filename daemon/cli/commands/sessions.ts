import { once } from 'node:events'
import { Command } from 'commander'
import { expandPath } from '../../../shared/home.ts'
import type { ToolResults } from '../client/tool-results.ts'
import { withDaemonClient } from '../client/daemon-client.ts'
import { formatAge, shortenId, shortenPath } from '../format.ts'
import { formatExamples, parseCount, type JsonOption } from '../options.ts'
import { printNotice, printJson, printLine } from '../output.ts'
import { printTable } from '../table.ts'
import { resolveSessionId } from '../client/ids.ts'
import { getLogUri, describeEvent, createLogReader } from '../follow/events.ts'
import { createLineTruncator } from '../follow/progress-renderer.ts'

const PAGE_SIZE = 200

export const sessions = new Command('sessions')
  .description('list or search the latest sessions, oldest first')
  .argument('[words...]', 'words that must all occur in the title or the messages')
  .option('-C, --cwd <directory>', 'only this directory and those below it')
  .option('-n, --limit <count>', 'maximum number of rows', parseCount, 20)
  .option('--json', 'print JSON')
  .addHelpText('after', formatExamples('sessions', 'sessions login bug -C .'))
  .action((words: string[], { cwd, limit, json }: JsonOption & { cwd?: string; limit: number }) =>
    withDaemonClient(async (sidecar) => {
      const filter = { query: words.join(' '), cwd: cwd && expandPath(cwd) }
      const rows = []
      let page: ToolResults['session_list'] | undefined
      do {
        page = await sidecar.call('session_list', {
          ...filter,
          cursor: page?.nextCursor,
          limit: Math.min(limit - rows.length, PAGE_SIZE),
        })
        rows.push(...page.sessions)
      } while (page.nextCursor && rows.length < limit)
      rows.reverse()
      if (page.note) printNotice(page.note)
      if (json) return printJson(rows)
      if (rows.length === 0) return printNotice('No sessions were found.')
      if (page.nextCursor) printNotice('There are older sessions; raise --limit to see them.')
      printTable(
        ['SESSION', 'CREATED', 'MODEL', 'DIRECTORY', 'TITLE'],
        rows.map((session) => [
          shortenId(session.sessionId),
          formatAge(session.createdAt),
          session.model?.model ?? '',
          (session.node ? `${session.node}:` : '') +
            shortenPath(session.cwd) +
            (session.isolated ? ' (clone)' : ''),
          (session.subagent ? '(subagent) ' : '') + (session.title ?? ''),
        ]),
      )
    }),
  )

export const tail = new Command('tail')
  .description('show the last events of a session')
  .argument('<id>', 'a session or task id, or an id prefix')
  .option('-n, --lines <count>', 'number of events', parseCount, 20)
  .option('-f, --follow', 'keep showing new events, until Ctrl-C')
  .option('--json', 'print each event as a line of JSON')
  .addHelpText('after', formatExamples('tail -f 3f2a'))
  .action((id: string, { lines, follow, json }: JsonOption & { lines: number; follow?: boolean }) =>
    withDaemonClient(async (sidecar) => {
      const sessionId = resolveSessionId(id)
      const readEvents = createLogReader(sidecar, sessionId, lines)
      const printEvents = async () => {
        for (const event of await readEvents()) {
          if (json) printJson(event, 0)
          else printLine(describeEvent(event, createLineTruncator(process.stdout)))
        }
      }
      if (!follow) return printEvents()
      sidecar.connection.on('disconnect', () => printNotice('The daemon disconnected. Waiting to reconnect.'))
      const followEvents = async () => {
        for await (const _ of sidecar.watchResources([getLogUri(sessionId)])) await printEvents()
      }
      await Promise.race([followEvents(), once(process, 'SIGINT'), once(process.stdout, 'error')])
    }),
  )
