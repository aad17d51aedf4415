// Installs the real MCP clients that the system tests run, at pinned versions, into the user's cache.
import { join } from 'node:path'
import { installNpmPackages, installPythonPackage } from './install-once.ts'

const NPM_PACKAGES = [
  '@anthropic-ai/claude-code@2.1.358',
  '@openai/codex@0.177.4',
  'opencode-ai@1.19.5',
  '@modelcontextprotocol/inspector@2.19.0',
]
const PYTHON_MCP = 'mcp==1.28.1'

/** Returns the directory of `claude`, `codex`, `opencode` and `mcp-inspector`. */
export const installAgents = () => installNpmPackages('clients', NPM_PACKAGES)

/** Returns the path of a Python interpreter with the `mcp` package. */
export const installPython = () => join(installPythonPackage('python', PYTHON_MCP), 'python')

if (import.meta.main) console.log([installAgents(), installPython()].join('\n'))
