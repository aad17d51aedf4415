import { Command } from 'commander'
import { AppError, getErrno, getErrorFields } from '../../shared/errors.ts'
import { NAME, VERSION } from '../utils/package.ts'
import { collectValues, formatExamples, type JsonOption } from './options.ts'
import { escapeControlCharacters, printNotice, printJson } from './output.ts'

/** Parsed separately, because a usage error stops the main parser before it reaches a later `--json`. */
const { json: isJsonRequested } = new Command()
  .option('--json')
  .helpOption(false)
  .allowUnknownOption()
  .allowExcessArguments()
  .parse()
  .opts<JsonOption>()

export async function runCli(commandGroups: Record<string, Command[]>): Promise<void> {
  const program = new Command(NAME)
    .description('Hand coding work from any MCP client to DeepSeek Harness, and trust what comes back.')
    .version(VERSION)
    .addHelpText(
      'after',
      formatExamples('up --root ~/code', 'connect hermes', 'run "Fix the failing test" --verify "npm test"'),
    )
    .addHelpText(
      'after',
      '\nState and config.yml are stored in $DSH_SIDECAR_HOME (default: ~/.local/state/dsh-sidecar).',
    )
  for (const [heading, commands] of Object.entries(commandGroups))
    for (const command of commands) program.addCommand(command.helpGroup(heading))
  configureCommand(program)

  // A closed pipe (as with `head`) or a closed terminal is not an error.
  for (const stream of [process.stdout, process.stderr]) {
    stream.on('error', (error) => {
      if (getErrno(error) !== 'EPIPE' && getErrno(error) !== 'EIO') throw error
    })
  }

  try {
    await program.parseAsync()
  } catch (error) {
    if (!(error instanceof AppError)) throw error
    if (isJsonRequested) printJson(getErrorFields(error))
    printNotice(error.message)
    process.exitCode ??= 1
  }
}

/** Reports usage errors in the `AppError` format. Recursive, because `addCommand` copies no settings. */
function configureCommand(command: Command): void {
  command.configureOutput({
    outputError(text, write) {
      if (isJsonRequested)
        printJson({ error: text.replace(/^error: /, '').trim(), errorCode: 'invalid_input' })
      write(escapeControlCharacters(text))
    },
  })
  rejectEmptyValues(command)
  command.commands.forEach(configureCommand)
}

/** Options and arguments that often hold a command's output, which may be empty. */
const EMPTY_VALUE_PARAMETERS = new Set(['context', 'title', 'reason'])

/**
 * Adds a check for empty values to the parsers of `command`. An empty value is usually
 * an unset shell variable, and tools treat it as absent, so `--verify ''` would verify nothing.
 */
function rejectEmptyValues(command: Command): void {
  const valueOptions = command.options.filter(({ required, optional }) => required || optional)
  for (const parameter of [...valueOptions, ...command.registeredArguments]) {
    if (EMPTY_VALUE_PARAMETERS.has(parameter.name())) continue
    const label =
      'flags' in parameter
        ? `value after "${parameter.long}"`
        : `<${parameter.name()}> argument after "${command.name()}"`
    const parseValue = parameter.parseArg?.bind(parameter) ?? (parameter.variadic ? collectValues : String)
    parameter.argParser<unknown>((value, previous) => {
      if (value.trim() !== '') return parseValue(value, previous as string[])
      throw new AppError('invalid_input', `The ${label} is empty. Pass a value or omit it.`)
    })
  }
}
