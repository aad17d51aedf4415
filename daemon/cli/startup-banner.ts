import type { Daemon } from '../app.ts'
import { formatCliCommand } from '../utils/package.ts'
import { getConfigPath, getEnvName, getPanelConfigPath } from '../config/layers.ts'
import { loadConfig } from '../config/load.ts'
import { formatTable, labelRows } from './table.ts'

export async function printStartupBanner(home: string, daemon: Daemon): Promise<void> {
  const { endpoint, startupConfig: config } = daemon
  const rows = [
    ['Endpoint', endpoint ?? `none, as ${describeMissingEndpoint(home)}`],
    ...labelRows('Roots', config.workspaceRoots),
    ['Home', home],
    ['Connect', 'MCP Streamable HTTP, with the header "Authorization: Bearer TOKEN"'],
    ...labelRows('Token', await buildTokenLines(daemon)),
  ]
  console.log(`dsh-sidecar is running.\n${formatTable(rows.map((row) => ['', ...row]))}`)
}

/** Names the config source that set `http` to false, and how to revert it. */
export function describeMissingEndpoint(home: string): string {
  switch (loadConfig({ home }).sources.http) {
    case 'panel':
      return `it was stopped from the panel. Start it there, or remove \`http\` from ${getPanelConfigPath(home)} and restart`
    case 'file':
      return `\`http\` is false in ${getConfigPath(home)}. Remove that key, and restart`
    default:
      return `${getEnvName('http')} is false in the daemon's environment. Unset it, and restart`
  }
}

/** Prints a secret only to a TTY, because any other output may be a log. */
async function buildTokenLines({ startupConfig: config, tokens }: Daemon): Promise<string[]> {
  const createCommand = formatCliCommand('token create NAME')
  const isFirstStart = tokens.list().length === 0 && !config.authToken && config.authTokens.length === 0
  if (!isFirstStart) return [`for another client, run: ${createCommand}`]
  if (!process.stdout.isTTY) return [`none yet; run: ${createCommand}`]
  return [
    await tokens.create({ name: 'default' }),
    `Copy it now: it is shown once. For another, run: ${createCommand}`,
  ]
}
