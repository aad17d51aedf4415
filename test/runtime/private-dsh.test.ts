// Runs the recipes of docs/private-dsh.md, and the proxy support, under one `up`.
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { createServer, request } from 'node:http'
import { connect, type AddressInfo } from 'node:net'
import { join } from 'node:path'
import { afterAll, beforeAll, beforeEach, expect, onTestFailed, test } from 'vitest'
import { parse } from 'yaml'
import { getPackagePath } from '../../daemon/utils/package.ts'
import type { Json, TestClient } from '../../scripts/harness/client.ts'
import { Model, say, tool, type Step } from '../../scripts/harness/model.ts'
import { writeFiles } from '../../scripts/harness/system.ts'
import { UpProcess } from '../../scripts/harness/up.ts'
import { runTask } from '../support/tasks.ts'

const MCP_SERVER = `
import { createRequire } from 'node:module'
const require = createRequire(${JSON.stringify(getPackagePath('package.json'))})
const { McpServer } = require('@modelcontextprotocol/sdk/server/mcp.js')
const { StdioServerTransport } = require('@modelcontextprotocol/sdk/server/stdio.js')
const server = new McpServer({ name: 'tracker', version: '0' })
server.registerTool('count', {}, () => ({ content: [{ type: 'text', text: '7 open tickets' }] }))
await server.connect(new StdioServerTransport())`

const page = readFileSync(getPackagePath('docs/private-dsh.md'), 'utf8')
const codeBlocks = [...page.matchAll(/```\w+\n([^]*?)```/g)].map(([, code]) => code)
const findRecipe = (text: string) => String(codeBlocks.find((code) => code.includes(text)))

const model = new Model()
const up = new UpProcess(model)
const dshHome = join(up.home, 'dsh')
let client: TestClient

/** The targets that the proxy was asked for. It forwards every request to the scripted model. */
const proxiedTargets: string[] = []
const proxy = createServer((incoming, response) => {
  const { host, pathname } = new URL(String(incoming.url))
  proxiedTargets.push(host)
  const { method, headers } = incoming
  incoming.pipe(
    request(model.url + pathname, { method, headers }, (reply) =>
      reply.pipe(response.writeHead(Number(reply.statusCode), reply.headers)),
    ),
  )
}).on('connect', (incoming, socket) => {
  proxiedTargets.push(String(incoming.url))
  socket.write('HTTP/1.1 200 OK\r\n\r\n')
  const upstream = connect(Number(new URL(model.url).port), '127.0.0.1')
  socket
    .on('error', () => {})
    .pipe(upstream.on('error', () => {}))
    .pipe(socket)
})
/** Not a loopback address, so it is proxied. Without the proxy it would also lead to the scripted model. */
const getAcmeHost = () => `0.0.0.0:${new URL(model.url).port}`

beforeAll(async () => {
  await model.start()
  await once(proxy.listen(0, '127.0.0.1'), 'listening')
  writeFiles(up.base, { 'server.mjs': MCP_SERVER })
  writeFiles(dshHome, {
    '.env': 'ACME_API_KEY=acme-key\n',
    'cordis.patch.yml': findRecipe('mcp-tracker').replace('/opt/tracker', up.base),
  })
  up.configure(parse(findRecipe('confinedTools')))
  await up.start([], {
    http_proxy: `127.0.0.1:${(proxy.address() as AddressInfo).port}`,
    no_proxy: 'internal',
  })
  client = await up.connect()
  await up.waitForPids(client)
})
beforeEach(() => onTestFailed(() => console.error(up.log)))
afterAll(async () => {
  await up.close()
  await model.close()
  proxy.close()
})

/** Returns the task's result, and its last model request. */
async function runScript(args: Json, ...steps: Step[]) {
  const task = model.task(...steps, say('Done.'))
  const result = await runTask(client, { task, newSession: !args.sessionId, ...args })
  expect(result).toMatchObject({ status: 'done' })
  return { sessionId: result.sessionId, ...model.requestsFor(task).at(-1) }
}

const waitForModel = (id: string) =>
  expect.poll(async () => JSON.stringify(await client.call('model_list'))).toContain(id)

test('the default model is deepseek-flash, and a loopback server is not proxied', async () => {
  expect((await runScript({})).model).toBe('deepseek-flash')
  expect(proxiedTargets).toEqual([])
})

test('settings.yaml adds a model, and a session keeps a model that is no longer listed', async () => {
  const { sessionId } = await runScript({ model: 'deepseek-v4-flash' })
  writeFiles(dshHome, { 'settings.yaml': findRecipe('deepseek-next') })
  await waitForModel('deepseek-next')
  expect((await runScript({ model: 'deepseek-next' })).model).toBe('deepseek-next')
  expect((await runScript({ sessionId })).model).toBe('deepseek-v4-flash')
})

test('settings.yaml adds a provider, which is reached through the proxy', async () => {
  const recipe = findRecipe('acme-large').replace('https://llm.example.com/v1', `http://${getAcmeHost()}`)
  writeFiles(dshHome, { 'settings.yaml': recipe })
  await waitForModel('acme-large')
  expect(await runScript({ provider: 'acme', model: 'acme-large' })).toMatchObject({
    model: 'acme-large',
    headers: { authorization: 'Bearer acme-key' },
  })
  expect(proxiedTargets).toContain(getAcmeHost())
})

test.each([false, true])('agents get instructions and skills (isolate: %s)', async (isolate) => {
  const skill = findRecipe('name: release-notes')
  writeFiles(dshHome, { 'AGENTS.md': 'Global rule.', 'skills/release-notes/SKILL.md': skill })
  const cwd = writeFiles(join(up.root, 'project'), {
    'AGENTS.md': 'Project rule.',
    '.agents/skills/local/SKILL.md': skill.replace('release-notes', 'local').replace('first', 'last'),
  })
  const steps = ['release-notes', 'local'].map((name) => tool('skill', { name }))
  const { text } = await runScript({ cwd, isolate }, ...steps)
  expect(text).toMatch(/Global rule[^]*Project rule/)
  expect(text).toMatch(/List breaking changes first[^]*List breaking changes last/)
})

test('an agent calls a tool of an MCP server', async () => {
  const { toolResults } = await runScript({}, tool('mcp__tracker__count', {}))
  expect(toolResults).toEqual(['7 open tickets'])
})
