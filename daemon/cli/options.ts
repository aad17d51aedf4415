import { InvalidArgumentError, Option, Command } from 'commander'
import { Sandbox } from '../../shared/sessions.ts'
import { FailureMode, Toolset } from '../config/schema.ts'
import { formatCliCommand } from '../utils/package.ts'
import { findMatchingName } from '../utils/normalise.ts'
import { parseMilliseconds, parseTime, TIME_FORMATS } from '../utils/time.ts'

export interface ListenOptions {
  host?: string
  port?: number
  root?: string[]
}

/** Argument parser for a repeatable option. */
export const collectValues = (value: string, previous: string[] = []) => [...previous, value]

function parsePort(text: string): number {
  if (/^\d+$/.test(text) && Number(text) <= 65_535) return Number(text)
  throw new InvalidArgumentError('A port is a number from 0 to 65535.')
}

export function addListenOptions(command: Command): Command {
  return command
    .option('--host <address>', 'address to listen on (default: 127.0.0.1)')
    .option('--port <number>', 'port to listen on; 0 selects a free port (default: 8090)', parsePort)
    .option(
      '--root <directory>',
      'a directory that agents may work in; repeatable (default: ~/dsh-work)',
      collectValues,
    )
}

export function buildListenArgs({ host, port, root = [] }: ListenOptions): string[] {
  const flags = [['host', host], ['port', port], ...root.map((path) => ['root', path])]
  return flags.flatMap(([name, value]) => (value === undefined ? [] : `--${name}=${value}`))
}

export const createWebOption = () =>
  new Option('--web [port]', "also serve the private dsh's web UI").preset('3080').argParser(parsePort)

export const createTokenRootOption = () =>
  new Option(
    '--root <directory>',
    "a directory that its agents may work in; repeatable (default: the daemon's roots)",
  ).argParser(collectValues)

export const createMaxSandboxOption = () =>
  new Option(
    '--max-sandbox <mode>',
    `${Sandbox.options.join(', ')} (default: the daemon's maxSandbox)`,
  ).argParser(createChoiceParser(Sandbox.options))

export const createToolsetOption = () =>
  new Option('--toolset <name>', 'core lists only the essential tools; all lists every tool').argParser(
    createChoiceParser(Toolset.options),
  )

export const createFailuresOption = () =>
  new Option(
    '--failures <mode>',
    'report a failed task as a tool "error", or as an ordinary "result"',
  ).argParser(createChoiceParser(FailureMode.options))

export function parseCount(text: string): number {
  if (/^\d{1,15}$/.test(text) && Number(text) > 0) return Number(text)
  throw new InvalidArgumentError('Expected a positive integer.')
}

export interface JsonOption {
  json?: boolean
}

export const createTaskCommand = (name: string) =>
  new Command(name).argument('<task>', 'a task id or id prefix')

/** Formats help examples. Each of `lines` holds the arguments after the executable name. */
export function formatExamples(...lines: string[]): string {
  return ['\nExamples:', ...lines.map((line) => `  ${formatCliCommand(line)}`)].join('\n')
}

export function parseTimeOption(text: string): number {
  if (!Number.isNaN(parseTime(text))) return parseTime(text)
  throw new InvalidArgumentError(`Expected ${TIME_FORMATS}.`)
}

export function parseDuration(text: string): number {
  if (parseMilliseconds(text) > 0) return parseMilliseconds(text)
  throw new InvalidArgumentError('Expected a duration with a unit, such as 90s, 15m or 2h.')
}

/** Returns a parser that accepts one of `names`, ignoring case and separators. */
export const createChoiceParser = (names: string[]) => (text: string) => {
  const name = findMatchingName(names, text)
  if (name) return name
  throw new InvalidArgumentError(`Use one of ${names.join(', ')}.`)
}
