import { once } from 'node:events'
import { existsSync, readFileSync } from 'node:fs'
import { createServer, type AddressInfo } from 'node:net'
import { basename, join } from 'node:path'
import type { Browser, Locator, Page } from 'playwright-core'
import { afterAll, afterEach, beforeAll, beforeEach, expect, onTestFinished, test } from 'vitest'
import { sendRequest } from '../http/raw-client.ts'
import { launchChromium } from '../../scripts/harness/browser.ts'
import { createToken } from '../../scripts/harness/cli.ts'
import { useStack } from '../support/fixtures.ts'
import { ask, bash, escalate, hold, summary, tool } from '../../scripts/harness/model.ts'
import { findFreePort } from '../../scripts/harness/system.ts'
import { UpProcess } from '../../scripts/harness/up.ts'
import { getPanelUrl } from '../../shared/panel.ts'
import { openDsh, openPanel, startPackedDsh } from './browser.ts'

const MARKUP = '<img src=x onerror=alert(1)>'

const stack = useStack({ dsh: false })
let browser: Browser
let url: string
let adminToken: string
let page: Page
let panel: Locator
let pageErrors: Error[]

beforeAll(async () => {
  browser = await launchChromium()
  url = await startPackedDsh(stack)
  adminToken = await stack.createToken('panel', '--scope', 'admin', '--max-sandbox', 'danger-full-access')
})
afterAll(() => browser.close())
beforeEach(async () => {
  pageErrors = []
  page = await openDsh(browser, url)
  page.on('pageerror', (error) => pageErrors.push(error))
  panel = await openPanel(page, adminToken)
})
afterEach(async () => {
  await page.close()
  expect(pageErrors).toEqual([])
})

const getButton = (name: string | RegExp, container = panel) =>
  container.getByRole('button', { name, exact: true })
const waitForText = (text: string | RegExp, container: Locator | Page = panel) =>
  container.getByText(text).filter({ visible: true }).first().waitFor()
const openTab = (name: string) => panel.getByRole('link', { name }).click()
const getField = (name: string) => panel.getByRole('group', { name })
const getInput = (name: string) => getField(name).locator('input')
const runScript = (cwd: string, ...script: Parameters<typeof stack.model.task>) =>
  stack.call('agent_run', { cwd, task: stack.model.task(...script) })
const submitScript = (cwd: string, ...script: Parameters<typeof stack.model.task>) =>
  stack.call('task_inbox', { cwd, task: stack.model.task(...script) })
/** Uses a new connection, because a keep-alive connection stays open briefly after its listener closes and is then reset. */
const isServing = () =>
  sendRequest(new URL('/healthz', stack.endpoint)).then(
    ({ status }) => status === 200,
    () => false,
  )

async function saveSettings(values: Record<string, string | number> = {}) {
  for (const [name, value] of Object.entries(values)) await getInput(name).fill(String(value))
  await getButton('Save').click()
}

async function occupyPort(): Promise<number> {
  const portBlocker = createServer().listen(0, '127.0.0.1')
  onTestFinished(() => void portBlocker.close())
  await once(portBlocker, 'listening')
  return (portBlocker.address() as AddressInfo).port
}

async function resetField(name: string) {
  await getButton('Reset', getField(name)).click()
  await saveSettings()
  await waitForText('Saved and applied.')
}

test('the admin token is entered once, and only the counters are shown without it', async () => {
  await waitForText('No tasks yet')
  await page.reload()
  await openPanel(page)
  await getButton('Lock').click()
  expect(await page.evaluate('JSON.stringify(localStorage)')).not.toContain(adminToken)
  await waitForText('dsh-sidecar token create panel --scope admin')
  await waitForText('Queued')
  expect(await panel.innerText()).not.toContain(stack.endpoint)

  await panel.getByLabel('Admin token').fill(stack.token)
  await getButton('Unlock').click()
  await waitForText('This is not an admin token')
  await panel.getByLabel('Admin token').fill(await stack.createToken('temporary', '--scope', 'admin'))
  await getButton('Unlock').click()
  await waitForText('No tasks yet')
  await stack.cli('token', 'revoke', 'temporary')
  await getButton('Unlock').waitFor()
})

test('shows the endpoint, the state and the clients', async () => {
  await openTab('Server')
  // The "Copied" label is visible only briefly, so a slow browser can miss it.
  const copyEndpoint = async () => {
    await panel.getByText(stack.endpoint).click()
    return panel.getByText('Copied').isVisible()
  }
  await expect.poll(copyEndpoint).toBe(true)
  expect(await page.evaluate('navigator.clipboard.readText()')).toBe(stack.endpoint)

  await stack.fetch('/mcp', {
    method: 'POST',
    headers: {
      authorization: `Bearer ${stack.token}`,
      accept: 'application/json, text/event-stream',
      'content-type': 'application/json',
      'user-agent': MARKUP,
    },
    body: JSON.stringify({
      jsonrpc: '2.0',
      id: 1,
      method: 'initialize',
      params: { protocolVersion: '2025-06-18', capabilities: {}, clientInfo: { name: 'x', version: '0' } },
    }),
  })
  await waitForText(MARKUP)
  for (const text of [
    /^\d.* up /,
    /^deepseek-/,
    'standard',
    'Token required',
    'not encrypted',
    'Clients (2)',
  ])
    await waitForText(text)
})

test('stops and starts the listener, while a task keeps running and an address is still validated', async () => {
  const barrier = hold()
  await submitScript(stack.createDirectory(), 'Run across a listener restart!', barrier, summary())
  await barrier.reached
  await openTab('Server')
  await getButton('Stop listener').click()
  await waitForText('Listener stopped')
  expect(await isServing()).toBe(false)
  barrier.release()
  await openTab('Tasks')
  await waitForText('Done', panel.getByRole('row', { name: 'Run across a listener restart' }))

  await openTab('Settings')
  await saveSettings({ Port: await occupyPort() })
  await waitForText('already in use', getField('Port'))
  await getButton('Discard').click()
  await saveSettings({ Host: '0.0.0.0' })
  await waitForText('unencrypted', getField('Host'))

  await openTab('Server')
  await getButton('Start listener').click()
  await waitForText('Listening')
  expect(await isServing()).toBe(true)
})

test('changes the port with a connected client and a running task', async () => {
  const barrier = hold()
  const { taskId } = await submitScript(stack.createDirectory(), barrier, summary({ changes: 'moved' }))
  await barrier.reached
  const port = await findFreePort()
  await openTab('Settings')
  await saveSettings({ Port: port })
  await waitForText('Saved and applied.')
  await expect.poll(isServing).toBe(false)

  // The same client in the same MCP session, with only its URL changed.
  const { transport } = stack.client
  const { sessionId } = transport
  const setClientEndpoint = (endpoint: string) => Object.assign(transport, { _url: new URL(endpoint) })
  setClientEndpoint(`http://127.0.0.1:${port}/mcp`)
  expect(await stack.call('task_result', { taskId })).toMatchObject({ status: 'running' })
  barrier.release()
  expect((await stack.call('task_wait', { taskId })).results).toMatchObject([
    { status: 'done', changes: 'moved', resumed: 0 },
  ])
  expect(transport.sessionId).toBe(sessionId)

  await resetField('Port')
  await openTab('Server')
  await waitForText(stack.endpoint)
  setClientEndpoint(stack.endpoint)
})

test('a validation error appears beside its field, and a draft can be discarded', async () => {
  await openTab('Settings')
  await saveSettings({ Port: await occupyPort() })
  await waitForText('already in use', getField('Port'))
  await getButton('Discard').click()
  expect(await getInput('Port').inputValue()).toBe(new URL(stack.endpoint).port)
  await saveSettings({ Host: '0.0.0.0' })
  await waitForText('unencrypted', getField('Host'))
  expect(await isServing()).toBe(true)
})

test('a draft is checked against concurrent saves, and the token is write-only', async () => {
  await openTab('Settings')
  await getInput('Client token').fill('a-token-of-my-own')
  const otherPage = await openDsh(browser, url)
  const otherPanel = await openPanel(otherPage, adminToken)
  await otherPanel.getByRole('link', { name: 'Settings' }).click()
  await otherPanel.getByRole('textbox', { name: 'Host' }).fill('localhost')
  await getButton('Save', otherPanel).click()
  await waitForText('Set here', getField('Host'))
  await otherPage.close()

  await saveSettings()
  await waitForText('have changed since', getField('Client token'))
  await expect(stack.connect('a-token-of-my-own')).rejects.toThrow('Unauthorized')
  await saveSettings()
  await waitForText('Saved and applied.')
  await panel.getByPlaceholder('Set. Leave blank').waitFor()
  expect([await getInput('Client token').inputValue(), await getInput('Host').inputValue()]).toEqual([
    '',
    'localhost',
  ])
  await stack.connect('a-token-of-my-own')
  await getButton('Reset', getField('Host')).click()
  await resetField('Client token')
  await panel.getByPlaceholder('Not set').waitFor()
})

test('a review covers the window, escapes markup, and applies the work', async () => {
  const cwd = stack.createRepository({ 'a.sql': '-- old\n' })
  const task = stack.model.task(
    `${MARKUP}!`,
    bash(`echo '${MARKUP}' > a.sql`),
    summary({ changes: 'Rewrote it' }, '![image](/missing.png)'),
  )
  const { taskId } = await stack.call('agent_run', { cwd, task, isolate: true })
  const link = panel.getByRole('link', { name: MARKUP })
  expect(await link.getAttribute('href')).toBe(`${getPanelUrl(stack.endpoint)}#/tasks/${taskId}`)
  await link.click()
  await waitForText('Rewrote it')
  await panel.locator('.diff-code-insert', { hasText: MARKUP }).waitFor()
  expect(await panel.locator('img').count()).toBe(0)
  expect(await panel.boundingBox()).toEqual({ x: 0, y: 0, ...page.viewportSize() })

  await getButton('Apply').click()
  await page.keyboard.press('Escape')
  await getButton('Apply').click()
  await getButton('Apply', panel.getByRole('dialog')).click()
  await waitForText('Changed 1 file.')
  expect(readFileSync(join(cwd, 'a.sql'), 'utf8')).toBe(`${MARKUP}\n`)
  await openTab('Tasks')
  await waitForText('Applied', panel.getByRole('row', { name: MARKUP }))
})

test.each([
  ['Approve', true],
  ['Deny', false],
])('%s answers an approval', async (choice, isWritten) => {
  const outsidePath = join(stack.base, choice)
  const { taskId } = await runScript(
    stack.createDirectory(),
    'Leave the sandbox!',
    escalate(`touch ${outsidePath}`),
  )
  for (const text of ['Leave the sandbox', `touch ${outsidePath}`])
    await waitForText(text, getField('Approve bash?'))
  await getButton(choice).click()
  await getField('Approve bash?').waitFor({ state: 'detached' })
  expect(await stack.call('task_wait', { taskId })).toMatchObject({ status: 'done' })
  expect(existsSync(outsidePath)).toBe(isWritten)
})

test('bidirectional control characters are escaped in an approval, a path and a diff', async () => {
  const { taskId } = await runScript(
    stack.createDirectory(),
    'Reorder!',
    escalate('echo a\u202eb > c\u202ed'),
    ask('Which\u202e?', 'o\u202ene', 'two'),
  )
  await waitForText('echo a<U+202E>b', getField('Approve bash?'))
  expect(await panel.innerText()).not.toContain('\u202e')
  await getButton('Approve').click()
  await waitForText('Which<U+202E>?')
  expect(await panel.innerText()).not.toContain('\u202e')
  await panel.getByLabel('o<U+202E>ne').check()
  await getButton('Answer').click()
  await panel.getByLabel('o<U+202E>ne').waitFor({ state: 'detached' })
  await stack.call('task_wait', { taskId })
  await panel.getByRole('link', { name: 'Reorder' }).click()
  await waitForText('a<U+202E>b', panel.locator('.sc-file'))
  expect(await panel.innerText()).not.toContain('\u202e')
})

test("an approval above the token's sandbox limit shows the CLI command instead", async () => {
  await getButton('Lock').click()
  await panel.getByLabel('Admin token').fill(await stack.createToken('restricted', '--scope', 'admin'))
  await getButton('Unlock').click()
  const { prompts } = await runScript(stack.createDirectory(), escalate('true'))
  await waitForText(`dsh-sidecar approve ${prompts[0].id}`)
  await getButton('Deny').click({ trial: true })
  expect(await getButton('Approve').isDisabled()).toBe(true)
  await getButton('Deny').click()
  await getField('Approve bash?').waitFor({ state: 'detached' })
})

test('questions accept single choice, multiple choice and free text', async () => {
  const buildOptions = (...labels: string[]) => labels.map((label) => ({ label }))
  const questions = [
    { id: 'one', question: 'Which store?', options: buildOptions('SQLite', 'Postgres') },
    {
      id: 'many',
      question: 'Which systems?',
      options: buildOptions('Linux', 'macOS', 'BSD'),
      multi_select: true,
    },
    { id: 'free', question: 'What name?' },
  ]
  const task = stack.model.task(tool('ask_user_question', { questions }))
  await stack.call('agent_run', { cwd: stack.createDirectory(), task })
  await panel.getByRole('radio', { name: 'Postgres' }).check()
  for (const name of ['Linux', 'BSD']) await panel.getByRole('checkbox', { name }).check()
  await getButton('Deny').click({ trial: true })
  expect(await getButton('Answer').isDisabled()).toBe(true)
  await panel.getByLabel('What name?').fill('kestrel')
  await getButton('Answer').click()
  await expect
    .poll(() => stack.model.requestsFor(task)[1]?.toolResults.join())
    .toMatch(/Postgres.*Linux.*BSD.*kestrel/s)
})

test("dsh's own session view shows that a prompt was forwarded and answered", async () => {
  const cwd = stack.createDirectory()
  const { prompts } = await runScript(cwd, 'Pick a colour!', ask('Which?', 'Red', 'Blue'))
  await page.keyboard.press('Escape')
  await page.getByRole('treeitem', { name: basename(cwd) }).click()
  await page.getByRole('treeitem', { name: 'Pick a colour' }).click()
  await page.getByRole('button', { name: 'Ask question waiting' }).waitFor()
  await stack.call('prompt_respond', { promptId: prompts[0].id, answer: 'Red' })
  await waitForText(`⏳ The question went to dsh-sidecar (${prompts[0].id})`, page)
  await waitForText(`✅ dsh-sidecar answered the question (${prompts[0].id})`, page)
})

test("uses Chinese when dsh's locale is Chinese", async () => {
  const chinesePage = await openDsh(browser, url, { locale: 'zh-CN' })
  onTestFinished(() => chinesePage.close())
  await waitForText('待处理', await openPanel(chinesePage, adminToken))
})

test('keeps a draft while the daemon restarts, and locks fields that its environment sets', async () => {
  await openTab('Settings')
  await getInput('Port').fill('123')
  await stack.daemon.stop()
  await waitForText(/^Reconnecting$/)
  expect(await panel.innerText()).not.toContain('dsh-sidecar serve')
  const newPage = await openDsh(browser, url)
  await waitForText('dsh-sidecar serve', await openPanel(newPage))
  await newPage.close()
  stack.daemon.options.env = { DSH_SIDECAR_HOST: '127.0.0.1' }
  await stack.daemon.start()
  await waitForText('Locked by the environment', getField('Host'))
  expect([await getInput('Host').isDisabled(), await getInput('Port').isDisabled()]).toEqual([true, false])
  expect(await getInput('Port').inputValue()).toBe('123')
})

test('appears under `up --web`, where a flag locks the port', async () => {
  const [up, webPort] = [new UpProcess(stack.model), await findFreePort()]
  onTestFinished(() => up.close())
  await up.start(['--web', String(webPort)])
  await up.waitForPids(await up.connect())
  await page.goto(`http://127.0.0.1:${webPort}`)
  await openPanel(page, await createToken(up.home, 'panel', ['--scope', 'admin']))
  await openTab('Server')
  await waitForText(up.endpoint)
  await openTab('Settings')
  await waitForText('Locked by a flag', getField('Port'))
})
