import { Command, Option } from 'commander'
import { USAGE_GROUPS, TaskRepository, type UsageGroup } from '../../tasks/repository.ts'
import { createChoiceParser, formatExamples, parseTimeOption, type JsonOption } from '../options.ts'
import { printJson, printNotice } from '../output.ts'
import { readStoreRows } from '../store-access.ts'
import { printTable } from '../table.ts'

const GROUP_NAMES = Object.keys(USAGE_GROUPS) as UsageGroup[]

interface Options extends JsonOption {
  by: UsageGroup[]
  since?: number
  until?: number
}

const parseGroups = (text: string) => [...new Set(text.split(',').map(createChoiceParser(GROUP_NAMES)))]
const formatNumber = (count: number) => count.toLocaleString('en')

export const command = new Command('usage')
  .description('sum the model tokens of the stored tasks; works while the daemon is down')
  .addOption(
    new Option('--by <groups>', 'comma-separated')
      .argParser(parseGroups)
      .default(GROUP_NAMES, GROUP_NAMES.join()),
  )
  .option(
    '--since <time>',
    'only tasks created since a date, or within a duration such as 7d',
    parseTimeOption,
  )
  .option('--until <time>', 'only tasks created before that', parseTimeOption)
  .option('--json', 'print JSON')
  .addHelpText('after', '\nDays are in the local time zone. A task counts on the day of its submission.')
  .addHelpText('after', formatExamples('usage --since 7d', 'usage --by model --json'))
  .action(async ({ by, json, ...period }: Options) => {
    const rows = await readStoreRows((store) => new TaskRepository(store).sumUsage(by, period))
    if (json) return printJson(rows)
    if (rows.length === 0) return printNotice('No stored task is in that period.')
    const formatTotal = (key: 'tasks' | 'tokens') =>
      formatNumber(rows.reduce((sum, row) => sum + row[key], 0))
    printTable(
      [...by, 'tasks', 'tokens'].map((name) => name.toUpperCase()),
      [
        ...rows.map((row) => [
          ...by.map((group) => row[group] ?? '-'),
          formatNumber(row.tasks),
          formatNumber(row.tokens),
        ]),
        [...by.map((_, index) => (index === 0 ? 'total' : '')), formatTotal('tasks'), formatTotal('tokens')],
      ],
    )
  })
