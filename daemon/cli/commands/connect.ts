import { Argument, Command, Option } from 'commander'
import { AppError } from '../../../shared/errors.ts'
import { BUILT_IN_IDENTITIES } from '../../auth/token-repository.ts'
import { formatCliCommand, getPackagePath } from '../../utils/package.ts'
import { loadConfig } from '../../config/load.ts'
import type { Config } from '../../config/schema.ts'
import { getDirectEndpoint, OriginPolicy } from '../../http/origin-policy.ts'
import { parseCertificate, loadTls } from '../../http/tls.ts'
import type { Status } from '../client/tool-results.ts'
import { DaemonNotRunningError } from '../client/connection.ts'
import { fetchStatus } from '../client/daemon-client.ts'
import { formatEndpointUrl, formatStdioFlags, type EndpointOptions } from '../client/endpoint-options.ts'
import { CLIENTS, type ClientName, type ClientTemplate, type ConnectionTarget } from '../connect/clients.ts'
import { describePermissions, issueToken, type TokenOptions } from '../connect/grant.ts'
import { describeMissingEndpoint } from '../startup-banner.ts'
import { ensureHome } from '../home.ts'
import {
  createChoiceParser,
  createTokenRootOption,
  createToolsetOption,
  formatExamples,
  createMaxSandboxOption,
  type JsonOption,
} from '../options.ts'
import { escapeControlCharacters, printLine, printJson } from '../output.ts'
import { withSharedTokens } from '../client/cluster-client.ts'

interface Options extends TokenOptions, JsonOption, Pick<EndpointOptions, 'toolset'> {
  stdio?: boolean
}

const CLIENT_NAMES = Object.keys(CLIENTS)

export const command = new Command('connect')
  .description('create a token for a client, and print its configuration')
  .addArgument(new Argument('<client>', CLIENT_NAMES.join(', ')).argParser(createChoiceParser(CLIENT_NAMES)))
  .option('--name <name>', "the token's name (default: the client's)")
  .addOption(createTokenRootOption())
  .addOption(createMaxSandboxOption())
  .addOption(new Option('--rotate', "replace the existing token's secret").conflicts(['root', 'maxSandbox']))
  .addOption(
    new Option(
      '--stdio',
      'for a client on this machine: connect through `stdio`, and store no token',
    ).conflicts(['name', 'root', 'maxSandbox', 'rotate']),
  )
  .addOption(createToolsetOption().default('core'))
  .option('--json', 'print JSON')
  .addHelpText('after', '\nOnly the configuration is written to stdout.')
  .addHelpText('after', formatExamples('connect hermes --root ~/code/shop', 'connect claude --stdio | sh'))
  .action(connectClient)

async function connectClient(client: ClientName, { stdio, toolset, json, ...options }: Options) {
  const home = ensureHome()
  const { config } = loadConfig({ home })
  const status = await fetchStatus().catch((error: unknown) => {
    if (!(error instanceof DaemonNotRunningError)) throw error
  })
  const { title, instruction, formatConfig, nextStep, failures }: ClientTemplate = CLIENTS[client]
  const url = stdio
    ? undefined
    : formatEndpointUrl(resolveEndpoint(home, config, status || undefined), { toolset, failures })
  const issuedToken = url
    ? await withSharedTokens((tokens) => issueToken(tokens, client, options))
    : undefined
  const target: ConnectionTarget = url
    ? { url, headers: { Authorization: `Bearer ${issuedToken?.secret}` } }
    : {
        // The client's PATH may lack this executable, or resolve to an older Node.
        command: process.execPath,
        args: [getPackagePath('bin/dsh-sidecar.js'), 'stdio', ...formatStdioFlags({ toolset, failures })],
        env: { DSH_SIDECAR_HOME: home },
      }

  const roots = status?.config.workspaceRoots ?? config.workspaceRoots
  const permissions = describePermissions(
    issuedToken?.token ?? BUILT_IN_IDENTITIES.stdio,
    { roots: roots.length > 0 ? roots : ['~/dsh-work'], maxSandbox: config.maxSandbox },
    config.sandboxBackend,
  )
  const notes = [
    issuedToken && 'The secret is shown only once. Keep it out of version control.',
    issuedToken?.note,
    url &&
      config.tlsClientCa &&
      `The daemon also requires a client certificate signed by ${config.tlsClientCa}.`,
    !status &&
      `The daemon is not running${url ? ', so the address is that of its config' : ''}. Start it with \`${formatCliCommand('up')}\`.`,
  ].filter((note) => typeof note === 'string')
  if (json)
    return printJson({
      client,
      name: issuedToken?.token.name,
      token: issuedToken?.secret,
      url,
      configuration: formatConfig(target),
      rights: permissions,
      notes,
    })

  const heading = issuedToken
    ? `With the token "${issuedToken.token.name}", ${title} may`
    : `No token is stored. ${title} may`
  console.error(`${instruction}:\n`)
  printLine(formatConfig(target))
  console.error(
    escapeControlCharacters(
      ['', `${heading}:`, ...permissions.map((line) => `  - ${line}`), '', ...notes, nextStep].join('\n'),
    ),
  )
}

/** Prefers the running daemon's endpoint, because its command-line flags are not in the config file. */
function resolveEndpoint(home: string, config: Config, status: Status | undefined): string {
  const { publicEndpoint } = new OriginPolicy(config)
  const { http, port, listenSocket } = config
  const problem = !(status?.listening ?? http)
    ? `There is no MCP endpoint, as ${describeMissingEndpoint(home)}`
    : listenSocket && !publicEndpoint
      ? 'The daemon listens on a Unix socket. Set publicUrl to the address of its proxy'
      : !status && !publicEndpoint && port === 0
        ? 'The port is assigned at startup. Start the daemon first'
        : undefined
  if (problem) throw new AppError('conflict', `${problem}, or add --stdio.`)
  return status?.endpoint ?? publicEndpoint ?? getDirectEndpoint(config, parseCertificate(loadTls(config)))
}
