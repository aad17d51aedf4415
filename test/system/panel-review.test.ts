// The panel that the daemon serves at /ui, with a dsh that has no web UI.
import { existsSync, readFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { createLoginLink } from '../../scripts/harness/browser.ts'
import { ask, bash, escalate, hold, say, summary, write } from '../../scripts/harness/model.ts'
import { git, initRepo, writeFiles } from '../../scripts/harness/system.ts'
import { useStack } from '../support/fixtures.ts'
import { usePanelPage } from './panel-page.ts'
import { startProxy } from './proxies.ts'
import { createCertificate, PUBLIC_HOSTNAME } from './tls.ts'

const MARKUP = '<img src=x onerror=alert(1)>'

const stack = useStack()
const ui = usePanelPage(stack)
const { getButton, waitForText, openRoute, confirmAction } = ui

type Script = Parameters<typeof stack.model.task>
const readText = (cwd: string, path: string) => readFileSync(join(cwd, path), 'utf8')
const getSection = (name: string | RegExp) => ui.page.getByRole('region', { name, exact: true })

/** Runs a task until it finishes or has a prompt. */
async function runTask(args: object, ...script: Script) {
  const { taskId, sessionId } = await stack.call('task_inbox', { ...args, task: stack.model.task(...script) })
  await stack.call('task_wait', { taskId })
  return { taskId, sessionId }
}

async function reviewIsolatedEdit(args = {}) {
  const cwd = stack.createRepository({ 'a.txt': 'old\n' })
  const task = await runTask(
    { cwd, isolate: true, ...args },
    'Edit the file!',
    bash('echo new > a.txt'),
    summary(),
  )
  await openRoute(`/tasks/${task.taskId}`)
  return { cwd, ...task }
}

test('shows the request, the whole answer with its summary, the evidence and the diff, with HTML as text', async () => {
  const cwd = stack.createRepository({ 'a.ts': 'const a = 1\n', 'a.test.ts': 'test\n' })
  const answer = `**Bold** ${MARKUP} ![i](/healthz) [link](javascript:alert(1))\n\n${'Filler. '.repeat(2000)}The end.`
  const { taskId } = await runTask(
    { cwd, verify: `echo '${MARKUP}'`, context: 'Some background.' },
    `${MARKUP}!`,
    bash(`echo 'const a = 2' > a.ts; echo '${MARKUP}' > '${MARKUP}.html'; rm a.test.ts`),
    summary({ changes: `Rewrote ${MARKUP}` }, answer),
  )
  // A login ends the browser's previous one, which the other tests share.
  ui.page = await (await ui.createContext()).newPage()
  await ui.page.goto(await createLoginLink(stack, taskId.slice(0, 8)))
  await ui.page.getByRole('heading', { level: 1, name: MARKUP }).waitFor()
  await ui.page.reload()
  expect(new URL(ui.page.url()).hash).toBe(`#/tasks/${taskId}`)

  await waitForText('Some background.', getSection('Request'))
  for (const text of [`Bold ${MARKUP}`, 'The end.', `Rewrote ${MARKUP}`])
    await waitForText(text, getSection('Answer'))
  expect(await getSection('Answer').getByText('link').getAttribute('href')).toBe('')
  for (const text of ['Passed', MARKUP]) await waitForText(text, getSection('Verification'))
  await waitForText('exit 0')
  const pageText = await ui.page.locator('main').innerText()
  expect(pageText.split('Request')[0]).toMatch('a.test.ts')

  await getButton('Go to the diff').click()
  await getButton(/^a\.ts/).click()
  await waitForText('const', ui.page.locator('.diff-code-insert .token.keyword'))
  await waitForText('2', ui.page.locator('.diff-code-insert .diff-code-edit'))
  await waitForText(MARKUP, ui.page.locator('.diff-code-insert'))
  await getButton('Split').click()
  await waitForText(/const a = 1.*const a = 2/, ui.page.locator('.diff-split tr'))
  expect(await ui.page.locator('img').count()).toBe(0)
})

test('a long diff is complete, with correct line numbers, and is rendered on demand', async () => {
  const { taskId } = await runTask(
    { cwd: stack.createRepository() },
    bash(`seq -f 'line %040g' 20000 > long.txt`),
    summary(),
  )
  await openRoute(`/tasks/${taskId}`)
  await waitForText('+20000')
  await ui.page.keyboard.press('End')
  await waitForText(/^20000line 0+20000$/, ui.page.locator('.diff-line'))
  expect(await ui.page.locator('.diff-line').count()).toBeLessThan(10_000)
})

test('applies and reverts with the keyboard alone, and Escape declines', async () => {
  const { cwd } = await reviewIsolatedEdit()
  await openRoute('/attention')
  await ui.activateByKeyboard(ui.page.getByRole('link', { name: 'Edit the file' }).first())
  await ui.activateByKeyboard(getButton('Apply'))
  await ui.page.getByRole('dialog', { name: 'Apply these changes?' }).waitFor()
  await ui.page.keyboard.press('Escape')
  await ui.page.getByRole('dialog').waitFor({ state: 'detached' })
  expect(readText(cwd, 'a.txt')).toBe('old\n')

  for (const [action, state, content] of [
    ['Apply', 'Applied', 'new\n'],
    ['Revert', 'Reverted', 'old\n'],
  ]) {
    await ui.activateByKeyboard(getButton(action))
    await ui.activateByKeyboard(getButton(action, ui.page.getByRole('dialog')))
    await waitForText(new RegExp(`^${state}$`))
    await waitForText('Changed 1 file.')
    expect(readText(cwd, 'a.txt')).toBe(content)
  }
})

test('applies to a branch, and discards', async () => {
  const { cwd } = await reviewIsolatedEdit()
  await getButton('Apply to a branch').click()
  await ui.page.getByLabel('Branch name').fill('feature/edit')
  await ui.page.getByLabel('Commit message').fill('My own message')
  await getButton('Create branch').click()
  await waitForText('Committed to the branch feature/edit.')
  expect(git(cwd, 'show', '--format=%s', 'feature/edit')).toMatch(/^My own message.*\+new/s)
  expect(readText(cwd, 'a.txt')).toBe('old\n')

  const { taskId } = await reviewIsolatedEdit()
  await confirmAction('Discard')
  await waitForText(/^Discarded$/)
  expect(await stack.call('task_result', { taskId })).toMatchObject({ changesState: 'discarded' })
  expect(await getButton('Apply').count()).toBe(0)
})

test('pushes the work of a task that has a remote repository', async () => {
  const remote = initRepo(writeFiles(join(stack.base, 'remote'), { 'a.txt': 'old\n' }))
  const repository = `file://${remote}`
  await stack.daemon.reload({ allowedRepositories: [repository] })
  const { taskId } = await runTask({ repository }, bash('echo new > a.txt'), summary())
  await openRoute(`/tasks/${taskId}`)
  await waitForText(repository)
  await getButton('Push a branch').click()
  await getButton('Push').click()
  await waitForText('The branch was pushed.')
  expect(git(remote, 'show', `dsh/${taskId.slice(0, 8)}:a.txt`)).toMatch('new')
})

test('shows the conflicts of an apply, and an update starts a task that merges the origin', async () => {
  const { cwd } = await reviewIsolatedEdit()
  writeFiles(cwd, { 'a.txt': 'mine\n' })
  await confirmAction('Apply')
  await waitForText(/have conflicts:\s*a\.txt/, ui.page.getByRole('alert'))
  expect(readText(cwd, 'a.txt')).toBe('mine\n')
  await getButton('Close').click()

  writeFiles(cwd, { 'a.txt': 'old\n', 'b.txt': 'other\n' })
  await confirmAction('Update')
  await waitForText('Merge the origin into: Edit the file')
  await confirmAction('Apply')
  await waitForText(/^Applied$/)
  expect(readText(cwd, 'a.txt')).toBe('new\n')
})

test('work that failed verification is applied only with force', async () => {
  const { cwd } = await reviewIsolatedEdit({ verify: 'echo 3 tests failed; false', verifyRetries: 0 })
  await waitForText('3 tests failed', getSection('Verification'))
  await confirmAction('Apply')
  await waitForText('Nothing was changed', ui.page.getByRole('dialog'))
  await ui.page.getByLabel('Apply even if').check()
  await getButton('Apply', ui.page.getByRole('dialog')).click()
  await waitForText('may be unfinished or failing')
  expect(readText(cwd, 'a.txt')).toBe('new\n')
})

test('a follow-up continues the session, shows live activity, and can be cancelled', async () => {
  const { sessionId } = await reviewIsolatedEdit()
  const [firstBarrier, secondBarrier] = [hold(), hold()]
  const message = stack.model.task('Continue!', firstBarrier, bash('echo live-$((6 * 7))'), secondBarrier)
  await ui.page.getByLabel('Ask the agent for more').fill(message)
  await getButton('Send').click()
  expect((await firstBarrier.reached).sessionId).toBe(sessionId)
  await getSection('Live activity').waitFor()
  firstBarrier.release()
  await waitForText('live-42', getSection('Live activity'))
  await confirmAction('Cancel task')
  await waitForText(/^Cancelled$/)
  expect((await stack.cli('status', ui.page.url().split('/').at(-1) ?? '', '--json')).stdout).toMatch(
    '"cancelled"',
  )
})

test('a plan shows its steps by stage, and a retry resubmits the failed step with its dependent', async () => {
  const cwd = stack.createDirectory()
  const verify = 'test -e fixed'
  const first = await runTask({ cwd, title: 'First step', verify, verifyRetries: 0 }, say('Done.'))
  await runTask({ cwd, title: 'Second step', dependsOn: [first.taskId] }, say('Done.'))
  await openRoute('/tasks')
  await ui.page.getByRole('row', { name: 'Second step' }).getByText('Show the plan').click()
  await waitForText(/Second step.*Failed.*Depends on First step/, getSection('Stage 2'))
  await getSection('Stage 1').getByText('First step').click()

  writeFiles(cwd, { fixed: '' })
  await confirmAction('Retry')
  await waitForText('Passed', getSection('Verification'))
  await ui.page.getByText('Show the plan').click()
  await waitForText('2 of 2 done')
  await openRoute('/attention')
  await getSection(/^Failures/)
    .locator('table, .sc-empty')
    .waitFor()
  expect(await getSection(/^Failures/).innerText()).not.toContain('step')
})

test('candidates are compared side by side, and any of them can be applied', async () => {
  const cwd = stack.createRepository({ 'a.txt': 'old\n' })
  const commands = ['echo short > a.txt', 'seq 3 > a.txt']
  const { taskId } = await runTask(
    { cwd, candidates: 2, verify: 'true' },
    () => bash(commands.shift() ?? ''),
    summary(),
  )
  await openRoute(`/tasks/${taskId}`)
  await getButton('Compare the diffs').click()
  const cards = getSection('Candidates').getByRole('listitem')
  await waitForText(/Best.*short/s, cards)
  const [left, right] = await Promise.all([cards.first().boundingBox(), cards.last().boundingBox()])
  expect(left?.y).toBe(right?.y)
  await cards.filter({ hasNotText: 'Best' }).getByRole('link').click()
  await waitForText('Candidate of')
  await confirmAction('Apply')
  await waitForText(/^Applied$/)
  expect(readText(cwd, 'a.txt')).toBe('1\n2\n3\n')
})

test('the list is searched, filtered and paged, and its URL keeps the filters', async () => {
  const [cwd, barrier] = [stack.createDirectory(), hold()]
  const blocker = await stack.call('task_inbox', {
    cwd,
    task: stack.model.task('Blocker!', barrier, say('Done.')),
  })
  await barrier.reached
  const followerIds: string[] = []
  for (let index = 1; index <= 51; index++)
    followerIds.push((await stack.call('task_inbox', { cwd, task: `Follower ${index}` })).taskId)
  const expectTitles = (...titles: string[]) =>
    expect.poll(() => ui.page.locator('.sc-title').allTextContents()).toEqual(titles)
  const search = ui.page.getByRole('searchbox')

  await openRoute('/tasks')
  await getButton(/^Queued/).click()
  await getButton('Older').click()
  await expectTitles('Follower 1')
  await getButton('Newer').click()
  await waitForText('Follower 51')
  await search.fill(followerIds[6].slice(0, 8).toUpperCase())
  await expectTitles('Follower 7')
  await search.fill('blocker')
  await waitForText('No task matches')
  await getButton('All').click()
  await ui.page.getByLabel('Directory path').fill(`${cwd}/`)
  await ui.page.getByLabel('Period').selectOption('Last 24 hours')
  await ui.page.reload()
  await expectTitles('Blocker')
  await ui.page.getByLabel('State of the changes').selectOption('Applied')
  await waitForText('No task matches')
  for (const taskId of [...followerIds, blocker.taskId]) await stack.call('task_cancel', { taskId })
})

test('an approval that arrives does not take the click on another, nor does one that moves', async () => {
  const [firstPath, secondPath] = [join(stack.base, 'first'), join(stack.base, 'second')]
  const barrier = hold()
  // The older task asks later.
  const older = await stack.call('task_inbox', {
    cwd: stack.createDirectory(),
    task: stack.model.task('Older task!', barrier, escalate(`touch ${secondPath}`)),
  })
  await barrier.reached
  const newer = await runTask({ cwd: stack.createDirectory() }, 'Newer task!', escalate(`touch ${firstPath}`))
  await openRoute('/tasks')
  await getButton('Approve').click({ trial: true })
  await getButton('Approve').hover()
  barrier.release()
  await waitForText(`touch ${secondPath}`)
  // The observer reads the state of the remaining button at the moment when it moves under the pointer.
  await ui.page.evaluate(`void new MutationObserver((_, observer) => {
    const buttons = document.querySelectorAll('.sc-prompt .sc-primary')
    if (buttons.length > 1) return
    window.wasDisabledOnMove = buttons[0].disabled
    observer.disconnect()
  }).observe(document.body, { childList: true, subtree: true })`)
  await expect.poll(() => getButton('Approve').last().isEnabled()).toBe(true)
  await ui.page.mouse.down()
  await ui.page.mouse.up()
  await expect.poll(() => existsSync(firstPath)).toBe(true)
  await expect.poll(() => ui.page.evaluate('window.wasDisabledOnMove')).toBe(true)
  await getButton('Deny').click()
  for (const { taskId } of [older, newer])
    await expect.poll(() => stack.call('task_result', { taskId })).toMatchObject({ status: 'done' })
  expect(existsSync(secondPath)).toBe(false)
})

test('typed text survives a restart of the daemon, while the page says that it is reconnecting', async () => {
  const { taskId } = await runTask({ cwd: stack.createDirectory() }, ask('What name?'), say('Done.'))
  await openRoute(`/tasks/${taskId}`)
  await ui.page.getByLabel('What name?').fill('kestrel')
  await ui.page.getByLabel('Ask the agent for more').fill('A draft')
  await ui.page.getByRole('link', { name: 'Settings' }).click()
  const hostInput = ui.page.getByRole('textbox', { name: 'Host' })
  await hostInput.fill('local')

  await stack.daemon.stop()
  await waitForText(/^Reconnecting$/)
  await ui.page.keyboard.type('host')
  await stack.daemon.start()
  await waitForText(/^Listening$/)
  expect(await hostInput.inputValue()).toBe('localhost')
  await ui.page.goBack()
  expect(await ui.page.getByLabel('Ask the agent for more').inputValue()).toBe('A draft')
  expect(await ui.page.getByLabel('What name?').inputValue()).toBe('kestrel')
  await getButton('Answer').click()
  await waitForText('Done.', getSection('Answer'))
})

test('Lock locks every tab and ends the login, and a used link does not log in again', async () => {
  const link = await createLoginLink(stack)
  const context = await ui.createContext()
  const [firstTab, secondTab] = [await context.newPage(), await context.newPage()]
  await firstTab.goto(link)
  await getButton('Lock', firstTab).waitFor()
  const token = await firstTab.evaluate<string>('Object.values(localStorage)[0]')
  await secondTab.goto(link.split('?')[0])
  await secondTab.getByRole('navigation').waitFor()
  await getButton('Lock', firstTab).click()
  for (const tab of [firstTab, secondTab]) await getButton('Unlock', tab).waitFor()
  const headers = { authorization: `Bearer ${token}` }
  await expect.poll(async () => (await stack.fetch('/metrics', { headers })).status).toBe(401)
  await firstTab.goto(link)
  await waitForText('expired or was already used', firstTab)

  await secondTab.getByLabel('Or paste a token').fill(await stack.createToken('reader', '--scope', 'read'))
  await secondTab.keyboard.press('Enter')
  await waitForText('No tasks yet', secondTab)
  expect(await secondTab.getByRole('link', { name: 'Settings' }).count()).toBe(0)
  await stack.cli('token', 'revoke', 'reader')
  await getButton('Unlock', secondTab).waitFor()
})

test('works behind a TLS proxy with a path prefix, and while dsh is down', async () => {
  const { taskId } = await runTask({ cwd: stack.createRepository() }, write('a.txt', 'proxied\n'), summary())
  const tls = createCertificate(stack.base, PUBLIC_HOSTNAME)
  const proxy = await startProxy('nginx', { upstream: new URL(stack.endpoint).host, tls })
  onTestFinished(proxy.close)
  await stack.daemon.reload({ publicUrl: proxy.baseUrl, trustProxy: ['127.0.0.1'] })
  await stack.dsh.stop()

  const page = await (await ui.createContext({ ignoreHTTPSErrors: true })).newPage()
  const link = await createLoginLink(stack, taskId)
  expect(link).toContain(`${proxy.baseUrl}/ui#`)
  await page.goto(link)
  await waitForText('proxied', page.locator('.sc-file'))
  await page.getByRole('link', { name: 'Needs attention' }).click()
  await waitForText('Tasks cannot run', page)
  await stack.daemon.stop()
  await waitForText(/^Reconnecting$/, page)
})
