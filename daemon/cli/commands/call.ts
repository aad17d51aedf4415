import { text } from 'node:stream/consumers'
import { Command } from 'commander'
import { AppError, getErrorFields } from '../../../shared/errors.ts'
import { formatCliCommand } from '../../utils/package.ts'
import { quoteValue } from '../../utils/parse.ts'
import { withDaemonClient, type DaemonClient } from '../client/daemon-client.ts'
import { parseToolArguments } from '../follow/events.ts'
import { formatExamples, type JsonOption } from '../options.ts'
import { printLine, printJson } from '../output.ts'
import { printTable } from '../table.ts'

export const command = new Command('call')
  .description('call any MCP tool, and print its result as JSON')
  .argument('[tool]', 'without it, the tools are listed')
  .argument('[arguments...]', 'name=value, a JSON object, or - to read that object from stdin')
  .option('--describe', "show the tool's arguments instead")
  .option('--json', 'print the list or the description as JSON too')
  .addHelpText(
    'after',
    formatExamples(
      'call',
      'call agent_steer --describe',
      'call model_list',
      `call session_list limit=5 '{"query": "login"}'`,
    ),
  )
  .action(
    (tool: string | undefined, args: string[], { describe, json }: JsonOption & { describe?: boolean }) =>
      withDaemonClient(async (sidecar) => {
        if (tool === undefined || describe) return describeTools(sidecar, tool, json)
        const parts = await Promise.all(
          args.map(async (arg) => parseFields(arg === '-' ? await text(process.stdin) : arg)),
        )
        try {
          printJson(await sidecar.callTool(tool, Object.fromEntries(parts.flat())))
        } catch (error) {
          // With --json, `runCli` prints the error fields.
          if (error instanceof AppError && !json) printJson(getErrorFields(error))
          throw error
        }
      }),
  )

/** Values stay strings: the daemon coerces them to numbers, booleans and arrays by the tool's schema. */
function parseFields(arg: string): [string, unknown][] {
  const [, name, value] = /^(\w+)=(.*)$/s.exec(arg) ?? []
  if (name) return [[name, value]]
  const object = parseToolArguments(arg)
  if (object) return Object.entries(object)
  throw new AppError(
    'invalid_input',
    `${quoteValue(arg)} is neither name=value nor a JSON object. Check the shell quoting.`,
  )
}

/** Describes the tool `name`, or lists all tools if `name` is undefined. */
async function describeTools(sidecar: DaemonClient, name: string | undefined, json?: boolean): Promise<void> {
  const tools = await sidecar.listTools()
  if (name === undefined) {
    const rows = tools.map((tool) => [tool.name, tool.title ?? ''])
    return json ? printJson(tools) : printTable(['TOOL', 'PURPOSE'], rows)
  }
  const tool = tools.find((candidate) => candidate.name === name)
  if (!tool)
    throw new AppError('not_found', `No tool is named ${quoteValue(name)}. See: ${formatCliCommand('call')}`)
  if (json) return printJson(tool)
  const { properties = {}, required = [] } = tool.inputSchema
  const fields = Object.entries(
    properties as Record<string, { type?: string; enum?: string[]; description?: string }>,
  )
  printLine(tool.description ?? '', '\n')
  printTable(
    ['ARGUMENT', 'TYPE', 'DESCRIPTION'],
    fields.map(([field, { type = '', enum: values, description = '' }]) => [
      required.includes(field) ? `${field} (required)` : field,
      type,
      [values?.join(', '), description].filter(Boolean).join('. '),
    ]),
  )
}
