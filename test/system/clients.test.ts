import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { createInterface } from 'node:readline'
import { beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { tools } from '../../daemon/tools/index.ts'
import { installAgents } from '../../scripts/harness/install-clients.ts'
import type { Json } from '../../scripts/harness/client.ts'
import { runProcess } from '../../scripts/harness/cli.ts'
import { createTestDirectory, useStack } from '../support/fixtures.ts'
import { getCleanEnv, writeFiles } from '../../scripts/harness/system.ts'
import { startMockModel } from './clients-model.ts'

const stack = useStack({ dsh: false })
const expectedToolNames = tools.flatMap(({ name, core }) => (core ? name : [])).toSorted()
/** A call that succeeds, and one that fails. */
const CALLS = [
  { name: 'task_list', args: {} },
  { name: 'task_wait', args: { taskId: 'none' } },
]
let binDirectory = ''
beforeAll(() => void (binDirectory = installAgents()))

/** Checks that the model received the result and the error of `CALLS`, and no output schema. */
function expectCallResults({ requests }: { requests: Json[] }): void {
  const lastRequest = JSON.stringify(requests.at(-1))
  for (const expectedText of ['{\\"tasks\\":[', 'task not found']) expect(lastRequest).toContain(expectedText)
  // Only output schemas contain this name.
  expect(lastRequest).not.toContain('earlierCommands')
}

/** Creates an empty home directory and an environment that disables the clients' external network requests. */
function createUser(overrides: NodeJS.ProcessEnv = {}) {
  const home = createTestDirectory()
  const env = {
    PATH: `${binDirectory}:${getCleanEnv().PATH}`,
    HOME: home,
    DO_NOT_TRACK: '1',
    DISABLE_TELEMETRY: '1',
    DISABLE_AUTOUPDATER: '1',
    DISABLE_ERROR_REPORTING: '1',
    CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: '1',
    // By default, the first request does not wait for a server that starts slowly.
    CLAUDE_CODE_MCP_STARTUP_WAIT_MS: '60000',
    OPENCODE_DISABLE_MODELS_FETCH: '1',
    OPENCODE_DISABLE_AUTOUPDATE: '1',
    OPENCODE_DISABLE_DEFAULT_PLUGINS: '1',
    OPENCODE_DISABLE_LSP_DOWNLOAD: '1',
    MCP_INSPECTOR_SECRET_STORE: 'memory',
    npm_config_offline: 'true',
    ...overrides,
  }
  return {
    home,
    env,
    runCommand: (command: string, ...args: string[]) => runProcess({ command, args, cwd: home, env }),
  }
}

async function getClientConfig(client: string, flags: string[] = []) {
  const { code, stdout, stderr } = await stack.cli('connect', client, ...flags)
  expect(code, stderr).toBe(0)
  return stdout
}

const stripPrefix = (names: string[], prefix: string) =>
  names.flatMap((name) => (name.startsWith(prefix) ? name.slice(prefix.length) : [])).toSorted()

describe.each([
  ['over HTTP', []],
  ['over stdio', ['--stdio']],
])('%s', (_, flags) => {
  test('Claude Code accepts the command, also a second time, and has the core tools', async () => {
    const model = await startMockModel(CALLS)
    const user = createUser({ ANTHROPIC_BASE_URL: model.url, ANTHROPIC_API_KEY: 'none' })
    for (const _attempt of ['first', 'second']) {
      expect(await user.runCommand('sh', '-c', await getClientConfig('claude', flags))).toMatchObject({
        code: 0,
      })
    }
    expect((await user.runCommand('claude', 'mcp', 'list')).stdout).toMatch(/^dsh: .*Connected/m)

    const { stdout } = await user.runCommand(
      'claude',
      '-p',
      'Hello',
      '--allowedTools=mcp__dsh',
      '--output-format',
      'stream-json',
      '--verbose',
    )
    const events = stdout
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line))
    expect(stripPrefix(events.find(({ subtype }) => subtype === 'init').tools, 'mcp__dsh__')).toEqual(
      expectedToolNames,
    )
    expectCallResults(model)
  })

  test('Codex accepts the TOML and has the core tools', async () => {
    const model = await startMockModel(CALLS)
    const user = createUser()
    const offlineConfig = `check_for_update_on_startup = false
model_provider = "local"
analytics.enabled = false
feedback.enabled = false
features = { plugins = false, apps = false, remote_models = false }
model_providers.local = { name = "local", base_url = "${model.url}" }
`
    // With `required`, the first request waits for the server.
    const serverConfig = `${await getClientConfig('codex', flags)}required = true\n`
    writeFiles(user.home, { '.codex/config.toml': offlineConfig + serverConfig })
    const codex = spawn('codex', ['app-server'], {
      cwd: user.home,
      env: user.env,
      stdio: ['pipe', 'pipe', 'inherit'],
    })
    const exited = once(codex, 'exit')
    onTestFinished(async () => {
      codex.stdin.end()
      await exited
    })
    const sendMessage = (message: object) => codex.stdin.write(`${JSON.stringify(message)}\n`)
    sendMessage({ id: 1, method: 'initialize', params: { clientInfo: { name: 'test', version: '0' } } })
    sendMessage({ method: 'initialized' })
    sendMessage({ id: 2, method: 'mcpServerStatus/list', params: {} })
    let servers
    for await (const line of createInterface(codex.stdout)) {
      const { id, result } = JSON.parse(line)
      servers = result?.data
      if (id === 2) break
    }
    expect(servers).toMatchObject([{ name: 'dsh' }])
    expect(Object.keys(servers[0].tools).toSorted()).toEqual(expectedToolNames)

    await user.runCommand('sh', '-c', 'codex exec --skip-git-repo-check --model any Hello </dev/null')
    expectCallResults(model)
  })

  test('OpenCode accepts the JSON and offers its model the core tools', async () => {
    const model = await startMockModel(CALLS)
    const local = { npm: '@ai-sdk/openai-compatible', options: { baseURL: model.url }, models: { any: {} } }
    const user = createUser({
      OPENCODE_CONFIG_CONTENT: JSON.stringify({
        provider: { local },
        enabled_providers: ['local'],
        share: 'disabled',
      }),
    })
    writeFiles(user.home, { '.config/opencode/opencode.json': await getClientConfig('opencode', flags) })
    expect((await user.runCommand('opencode', 'mcp', 'list')).stdout).toMatch(/dsh .*connected/)
    await user.runCommand('opencode', 'run', '--model', 'local/any', 'Hello')
    const offeredNames = model.requests[0]?.tools.map((tool: Json) => tool.function.name)
    expect(stripPrefix(offeredNames, 'dsh_')).toEqual(expectedToolNames)
    expectCallResults(model)
  })

  test("the Inspector accepts VS Code's entry and lists the core tools", async () => {
    const user = createUser()
    const { servers } = JSON.parse(await getClientConfig('vscode', flags))
    writeFiles(user.home, { 'mcp.json': JSON.stringify({ mcpServers: servers }) })
    const args = [
      '--cli',
      '--config',
      join(user.home, 'mcp.json'),
      '--server',
      'dsh',
      '--method',
      'tools/list',
    ]
    const { code, stdout, stderr } = await user.runCommand('mcp-inspector', ...args)
    expect(code, stderr).toBe(0)
    expect(
      JSON.parse(stdout)
        .tools.map(({ name }: { name: string }) => name)
        .toSorted(),
    ).toEqual(expectedToolNames)
  })
})
