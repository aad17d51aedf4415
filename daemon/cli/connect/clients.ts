// Configuration templates for the supported MCP clients.
import { stringify } from 'yaml'
import { quoteShellWord } from '../format.ts'
import type { FailureMode } from '../../config/schema.ts'
import { getPackagePath } from '../../utils/package.ts'

const SERVER_NAME = 'dsh'

export type ConnectionTarget =
  | { url: string; headers: { Authorization: string } }
  | { command: string; args: string[]; env: Record<string, string> }

export interface ClientTemplate {
  title: string
  /** Tells the user where the configuration goes. */
  instruction: string
  formatConfig: (target: ConnectionTarget) => string
  nextStep: string
  failures?: FailureMode
}

const formatJson = (value: object) => JSON.stringify(value, null, 2)
const addTransportType = (target: ConnectionTarget) => ({
  type: 'url' in target ? 'http' : 'stdio',
  ...target,
})

/** JSON strings and string arrays are also valid TOML. */
function formatToml(fields: Record<string, string | string[] | Record<string, string>>): string[] {
  return Object.entries(fields).map(([key, value]) =>
    typeof value === 'string' || Array.isArray(value)
      ? `${key} = ${JSON.stringify(value)}`
      : `${key} = { ${formatToml(value).join(', ')} }`,
  )
}

export const CLIENTS = {
  hermes: {
    title: 'Hermes',
    instruction: 'Merge this into ~/.hermes/config.yaml',
    // Hermes blocks a server for 60 s after three tool errors, and truncates an error to 2,048 characters.
    failures: 'result',
    formatConfig: (target) =>
      stringify({ mcp_servers: { [SERVER_NAME]: target } }, { lineWidth: 0, version: '1.1' }).trimEnd(),
    nextStep: `Check it with \`hermes mcp test ${SERVER_NAME}\`. Over HTTP, Hermes can lose the tools for 5 minutes after daemon restarts; with --stdio it does not. To teach Hermes when and how to delegate, add the skill:\n  mkdir -p ~/.hermes/skills && cp -R ${quoteShellWord(getPackagePath('skills/dsh-delegate'))} ~/.hermes/skills/`,
  },
  claude: {
    title: 'Claude Code',
    instruction: 'Run this',
    // `add-json` rejects an existing server name.
    formatConfig: (target) =>
      `claude mcp remove --scope user ${SERVER_NAME} 2>/dev/null; claude mcp add-json --scope user ${SERVER_NAME} ${quoteShellWord(JSON.stringify(addTransportType(target)))}`,
    nextStep: 'Check it with `claude mcp list`.',
  },
  codex: {
    title: 'Codex',
    instruction: 'Put this in ~/.codex/config.toml',
    formatConfig: (target) =>
      [
        `[mcp_servers.${SERVER_NAME}]`,
        ...formatToml('url' in target ? { url: target.url, http_headers: target.headers } : target),
      ].join('\n'),
    nextStep: 'Check it with /mcp in Codex.',
  },
  opencode: {
    title: 'OpenCode',
    instruction: 'Merge this into ~/.config/opencode/opencode.json',
    formatConfig: (target) =>
      formatJson({
        mcp: {
          [SERVER_NAME]:
            'url' in target
              ? { type: 'remote', ...target, oauth: false }
              : { type: 'local', command: [target.command, ...target.args], environment: target.env },
        },
      }),
    nextStep: 'Check it with `opencode mcp list`.',
  },
  cursor: {
    title: 'Cursor',
    instruction: 'Merge this into ~/.cursor/mcp.json',
    formatConfig: (target) => formatJson({ mcpServers: { [SERVER_NAME]: target } }),
    nextStep: "Check it in Cursor's MCP settings.",
  },
  vscode: {
    title: 'VS Code',
    instruction: 'Merge this into the file that the command "MCP: Open User Configuration" opens',
    formatConfig: (target) => formatJson({ servers: { [SERVER_NAME]: addTransportType(target) } }),
    nextStep: 'Check it with the command "MCP: List Servers".',
  },
} satisfies Record<string, ClientTemplate>

export type ClientName = keyof typeof CLIENTS
